"""A Qwen-Image step on one GPU: compiled blocks and fused AdamW, beside the usual FSDP1 recipe."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from benchmarks.report import Row, report
from benchmarks.workloads import median_seconds, need_gpu, qwen_image, qwen_image_batch, stepper
from dtrain_nb import FSDPConfig, fsdp_wrapper, init_distributed, launch


def ours(recompute):
    model = fsdp_wrapper(qwen_image(blocks=4), FSDPConfig(recompute=recompute, compile=True))
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def usual(recompute):
    model = qwen_image(blocks=4)
    if recompute == "full":
        model.enable_gradient_checkpointing()
    model = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy({type(model.transformer_blocks[0])}),
        mixed_precision=MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16),
        use_orig_params=True,
        device_id=init_distributed().device,
    )
    return model, torch.optim.AdamW(model.parameters())


def measure(recipe, recompute):
    return median_seconds([stepper(*recipe(recompute), qwen_image_batch(4))], rounds=20)[0]


if __name__ == "__main__":
    need_gpu()
    rows = []
    for mode in ("full", "none"):
        # A process for each, since both at once don't fit into 80 GB.
        times = [launch(measure, recipe, mode, num_processes=1)[0] for recipe in (ours, usual)]
        rows.append(Row(f"A step with recompute={mode!r}", *times, "the FSDP1 recipe", target=1.3))
    method = (
        "Four full-width Qwen-Image blocks in bf16, batch 4, 4,096 image and 256 padded text "
        "tokens. The peer is FSDP1 by block with use_orig_params and default AdamW. Median of 20."
    )
    report("gpu_step", rows, method, "cuda")
