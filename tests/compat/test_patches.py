import inspect
import sys

import numpy as np
import pytest
import torch
from diffusers.models import embeddings
from diffusers.models.transformers import transformer_flux

from dtrain_nb.compat import patch_npu_diffusers_get_1d_rotary_pos_embed as patch_rotary
from dtrain_nb.compat import patch_npu_record_stream
from dtrain_nb.runtime.devices import prepare_device
from dtrain_nb.runtime.environment import hccl_variables

FORMS = [{}, {"use_real": True}, {"use_real": True, "repeat_interleave_real": False}]


@pytest.mark.parametrize("form", FORMS)
def test_rotary_forms_match_stock_diffusers(form):
    options = {"theta": 256.0, "linear_factor": 2.0, "ntk_factor": 1.5, **form}
    with patch_rotary():
        stock = embeddings.get_1d_rotary_pos_embed.__wrapped__
        for pos in (5000, np.arange(7) * 0.5, torch.arange(-3.0, 9.0)):
            for dtype in (torch.float32, torch.float64):
                wanted = stock(16, pos, freqs_dtype=dtype, **options)
                got = embeddings.get_1d_rotary_pos_embed(16, pos=pos, freqs_dtype=dtype, **options)
                pairs = zip(got, wanted, strict=True) if form else [(got, wanted)]
                for table, stock_table in pairs:
                    assert table.dtype == (torch.float32 if form else torch.complex64)
                    assert torch.equal(table, stock_table.to(table.dtype))


def test_rotary_patch_reaches_every_holder_and_rebinds_no_name(monkeypatch):
    held = embeddings.get_1d_rotary_pos_embed
    monkeypatch.setattr(sys.modules["__main__"], "alias", held, raising=False)

    def patched():
        holders = held, sys.modules["__main__"].alias, transformer_flux.get_1d_rotary_pos_embed
        assert all(holder is embeddings.get_1d_rotary_pos_embed for holder in holders)
        return held(8, 4, freqs_dtype=torch.float64).dtype == torch.complex64

    with patch_rotary() as patch:
        assert patch_rotary() is patch and patched()
    patch.undo()
    assert not patched()
    with patch_rotary() as again:
        patch.undo()
        assert again.active and patched()


def test_rotary_patch_follows_the_installed_signature(monkeypatch):
    def future(pos, dim, *, shift=0.0):
        return torch.full((pos, dim), shift, dtype=torch.float64)

    monkeypatch.setattr(embeddings, "get_1d_rotary_pos_embed", future)
    signature = inspect.signature(future)
    with patch_rotary():
        safe = embeddings.get_1d_rotary_pos_embed
        assert inspect.signature(safe) == signature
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
