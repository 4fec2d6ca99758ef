"""What `fsdp_wrapper`'s checks and casts cost beside hand-written FSDP2, on two CPU ranks."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.report import Row, report
from benchmarks.workloads import median_seconds, qwen_image, qwen_image_batch, stepper
from dtrain_nb import FSDPConfig, Pool, fsdp_wrapper


def by_hand(model, dtype):
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(dtype, torch.float32)
    for module in (*model.transformer_blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def measure(dtype):
    ours = fsdp_wrapper(qwen_image(4, heads=1), FSDPConfig(mixed_precision_dtype=dtype))
    batch = qwen_image_batch(2, side=16, text=16)
    steps = [
        stepper(model, torch.optim.AdamW(model.parameters()), batch)
        for model in (ours, by_hand(qwen_image(4, heads=1), dtype))
    ]
    return median_seconds(steps, rounds=30)


if __name__ == "__main__":
    with Pool(2, "cpu") as pool:
        rows = [
            Row(f"A step in {name}", *pool.call(measure, dtype)[0], "hand-written FSDP2", "s", 0.95)
            for name, dtype in (("fp32", None), ("bf16", torch.bfloat16))
        ]
    method = (
        "Four Qwen-Image blocks of width 128 on two ranks, two samples of 256 tokens each, AdamW. "
        "Median of 30 steps, taken in turns."
    )
    report("wrapper_overhead", rows, method)
