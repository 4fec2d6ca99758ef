"""Devices, patches, metrics and recovery on the stand-in NPU."""

import os

import pytest
import torch
import torch.distributed as dist

from dtrain_nb import compat, init_distributed, log
from dtrain_nb.metrics import logger
from dtrain_nb.runtime import devices, events
from dtrain_nb.runtime.rng import resume_rng_state, rng_state


def test_ranks_find_their_npus_and_hccl(npus):
    def spec_of():
        from accelerate import Accelerator

        device = init_distributed().device
        total = torch.ones(1, device=device)
        dist.all_reduce(total)
        assert os.environ["HCCL_EXEC_TIMEOUT"] == "0" and "HCCL_CONNECT_TIMEOUT" in os.environ
        assert Accelerator().distributed_type == "MULTI_NPU"
        return device.type, dist.get_backend(), torch.npu.selected, total.item()

    assert npus.call(spec_of) == [("npu", "hccl", 0, 2), ("npu", "hccl", 1, 2)]


def test_the_stand_in_refuses_what_an_npu_lacks(npus):
    def check():
        ones = torch.ones(4, device="npu")
        with pytest.raises(TypeError, match="float64"):
            ones.double()
        with pytest.raises(TypeError, match="complex"):
            torch.complex(ones, ones)[torch.tensor([0], device="npu")]
        with pytest.raises(RuntimeError, match=r"npu.* and cpu"):
            torch.cat([ones, torch.ones(4)])
        with pytest.raises(RuntimeError, match="No backend"):
            dist.all_reduce(torch.ones(1))

    npus.call(check)


def test_memory_figures_pinned_buffers_and_rng_state(npus):
    def check():
        device, pins = init_distributed().device, torch.npu.calls["pin_memory"]
        devices.host_buffer((4,), torch.float32, device)
        assert torch.npu.calls["pin_memory"] == pins + 1
        state, first = rng_state(device), torch.rand(3, device=device)
        resume_rng_state(state, device, None)
        assert torch.equal(torch.rand(3, device=device), first) and devices.supports_bf16(device)
        figures = devices.memory_in_use, devices.memory_peak, devices.memory_total
        return [figure(device) // 2**30 for figure in figures]

    assert npus.call(check) == [[1, 2, 64]] * 2


def test_the_rotary_patch_applies_by_itself_with_stock_values(npus):
    forms = [{}, {"use_real": True}, {"use_real": True, "repeat_interleave_real": False}]

    def check():
        from diffusers.models.transformers.transformer_flux import get_1d_rotary_pos_embed as safe

        stock, pos = safe.__wrapped__, torch.arange(5000)
        with pytest.raises(TypeError, match="float64"):
            stock(8, pos.to("npu"), freqs_dtype=torch.float64)
        for form in forms:
            wanted = stock(8, pos, freqs_dtype=torch.float64, **form)
            from_tensor = safe(8, pos.to("npu"), freqs_dtype=torch.float64, **form)
            with torch.device("npu"):
                from_count = safe(8, 5000, freqs_dtype=torch.float64, **form)
            for got in (from_tensor, from_count):
                for table, stock_table in (
                    zip(got, wanted, strict=True) if form else [(got, wanted)]
                ):
                    assert table.device.type == "npu"
                    assert torch.equal(table.cpu(), stock_table.to(table.dtype))

    npus.call(check)


def test_record_stream_synchronises_once_and_only_while_patched(npus):
    def counts():
        tensor, before = torch.ones(1, device="npu"), torch.npu.calls.copy()
        tensor.record_stream(torch.Stream("npu"))
        return dict(torch.npu.calls - before)

    def check():
        unasked = counts()
        with compat.patch_npu_record_stream(), compat.patch_npu_record_stream():
            patched = counts()
        return unasked, patched, counts()

    plain = {"record_stream": 1}
    assert npus.call(check)[0] == (plain, plain | {"synchronize": 1}, plain)


def test_log_never_waits_for_the_device(npus):
    def check():
        seen, loss = [], torch.zeros((), device="npu")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(events, "publish", lambda topic, event: seen.append(event) or True)
            patch.setattr(torch.npu, "busy", True)
            before = torch.npu.calls.copy()
            for step in (1, 2):
                log(step, loss=loss.add_(1), norm=loss * 10, lr=0.5)
            assert not seen and torch.npu.calls - before == {"pin_memory": 2}
            torch.npu.busy = False
            logger.flush()
        return [[event["numbers"][name] for name in ("loss", "norm", "lr")] for event in seen]

    assert npus.call(check) == [[[1, 10, 0.5], [2, 20, 0.5]]] * 2
