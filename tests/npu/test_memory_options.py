"""The memory options where the device is not the host: on the stand-in NPUs."""

import pytest
import torch
from safetensors.torch import load_file

import dtrain_nb as dt
from dtrain_nb.sharding.gradients import accumulation
from tests import tiny
from tests.npu.test_training import loss_of, on_npu
from tests.sharding.common import fp32, lora_for


def test_a_streamed_8_bit_run_resumes_exports_and_follows_the_cpus(npus, pools, tmp_path):
    tiny.build("llama").save_pretrained(tmp_path / "base")

    def fit(steps, folder, **options):
        torch.manual_seed(0)
        config = fp32(quantize="int8", **options)
        model = dt.load_sharded(
            tiny.model_class("llama"), tmp_path / "base", config, lora=lora_for("llama")
        ).to(dt.init_distributed().device)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        data = dt.make_loader(tiny.samples("llama"), 4)
        trainer = dt.Trainer(
            model, optimizer, dt.causal_lm_loss, data, checkpoint_dir=folder, save_every=1
        )
        losses = trainer.fit(steps)["loss"]
        dt.export_pretrained(model, folder.with_suffix(".merged"), merge=True)
        return losses, {n for n, p in model.named_parameters() if p.device.type == "cpu"}

    lean = {"cpu_offload": "frozen", "recompute": "full", "tile_tokens": 9}
    npus.call(fit, 1, tmp_path / "npu", **lean)
    losses, on_host = npus.call(fit, 2, tmp_path / "npu", **lean)[0]
    expected, names = pools(1).call(fit, 2, tmp_path / "cpu")[0]
    assert losses == pytest.approx(expected, rel=1e-4)
    assert on_host == {name for name in names if "layers" in name and "lora" not in name}
    merged = (load_file(tmp_path / f"{side}.merged/model.safetensors") for side in ("npu", "cpu"))
    torch.testing.assert_close(*merged)


def test_unused_parameters_are_read_only_at_the_optimizers_step(npus):
    def run():
        model, batch = dt.fsdp_wrapper(tiny.build("flux"), fp32()), on_npu(tiny.inputs("flux"))
        waits, spare = [], model.transformer_blocks[0].attn.norm_added_q
        spare.register_forward_hook(lambda _, args, output: args[0])
        with pytest.MonkeyPatch.context() as patch, accumulation(model):
            patch.setattr(torch.npu.Event, "synchronize", lambda _: waits.append(1))
            for _ in range(2):
                loss_of(model, batch).backward()
        assert not waits and not spare.weight.grad.to_local().any()
        torch.optim.SGD(model.parameters(), 0.1).step()
        assert [p for p in model.parameters() if p.grad is None] == [spare.weight]

    npus.call(run)


def test_fp8_products_are_refused(npus):
    with pytest.raises(dt.RankError, match=r"FP8 products of an NVIDIA card.*on npu"):
        npus.call(lambda: dt.fsdp_wrapper(tiny.build("llama"), dt.FSDPConfig(fp8_matmul=True)))
