import inspect
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from diffusers.models import embeddings
from diffusers.models.transformers import transformer_flux

from dtrain_nb.compat import patch_npu_diffusers_get_1d_rotary_pos_embed as patch_rotary
from dtrain_nb.compat import patch_npu_record_stream
from dtrain_nb.runtime.npu import hccl_variables, prepare_device

FORMS = [{}, {"use_real": True}, {"use_real": True, "repeat_interleave_real": False}]


@pytest.mark.parametrize("form", FORMS)
def test_rotary_forms_match_stock_diffusers(form):
    stock = embeddings.get_1d_rotary_pos_embed
    options = {"theta": 256.0, "linear_factor": 2.0, "ntk_factor": 1.5, **form}
    with patch_rotary():
        for pos in (5000, np.arange(7) * 0.5, torch.arange(-3.0, 9.0)):
            for dtype in (torch.float32, torch.float64):
                wanted = stock(16, pos, freqs_dtype=dtype, **options)
                got = embeddings.get_1d_rotary_pos_embed(16, pos=pos, freqs_dtype=dtype, **options)
                pairs = zip(got, wanted, strict=True) if form else [(got, wanted)]
                for table, stock_table in pairs:
                    assert table.dtype == (torch.float32 if form else torch.complex64)
                    assert torch.equal(table, stock_table.to(table.dtype))


def test_rotary_patch_reaches_every_holder_and_comes_off_again(monkeypatch):
    stock = embeddings.get_1d_rotary_pos_embed
    early, late = ModuleType("early"), ModuleType("late")
    early.alias = stock
    monkeypatch.setitem(sys.modules, "early", early)
    with patch_rotary() as patch:
        safe = embeddings.get_1d_rotary_pos_embed
        assert patch_rotary() is patch and safe.__wrapped__ is stock
        assert transformer_flux.get_1d_rotary_pos_embed is early.alias is safe
        late.rotary = safe
        monkeypatch.setitem(sys.modules, "late", late)
    patch.undo()
    assert transformer_flux.get_1d_rotary_pos_embed is early.alias is late.rotary is stock
    with patch_rotary() as again:
        patch.undo()
        assert again.active and early.alias is not stock


def test_rotary_patch_follows_the_installed_signature(monkeypatch):
    def future(pos, dim, *, shift=0.0):
        return torch.full((pos, dim), shift, dtype=torch.float64)

    monkeypatch.setattr(embeddings, "get_1d_rotary_pos_embed", future)
    with patch_rotary():
        safe = embeddings.get_1d_rotary_pos_embed
        assert inspect.signature(safe) == inspect.signature(future)
        assert torch.equal(safe(1, 2, shift=3.0), torch.tensor([[3.0, 3.0]]))


def test_nothing_applies_by_itself_off_an_npu():
    before = embeddings.get_1d_rotary_pos_embed, hccl_variables(in_pool=True)
    for kind in ("cpu", "cuda"):
        prepare_device(torch.device(kind))
    assert (embeddings.get_1d_rotary_pos_embed, hccl_variables(in_pool=True)) == before


def test_the_users_hccl_settings_stand(monkeypatch):
    monkeypatch.setenv("HCCL_EXEC_TIMEOUT", "60")
    monkeypatch.setenv("HCCL_IF_BASE_PORT", "61000")
    assert set(hccl_variables(True)) == {"HCCL_CONNECT_TIMEOUT", "HCCL_ASYNC_ERROR_HANDLING"}


def test_record_stream_patch_leaves_no_trace():
    before = dict(vars(torch.Tensor))
    first, second = patch_npu_record_stream(), patch_npu_record_stream()
    assert torch.Tensor.record_stream.__wrapped__ is torch._C.TensorBase.record_stream
    first.undo()
    second.undo()
    assert dict(vars(torch.Tensor)) == before
