"""The planner's peaks for PixArt-XL beside those of real steps on one GPU."""

import torch

from benchmarks.report import Row, report
from benchmarks.workloads import need_gpu, pixart_batch, pixart_xl, stepper
from dtrain_nb import fsdp_wrapper, launch, plan_memory

GIB = 2**30


def measure(config, batch_size):
    model = fsdp_wrapper(pixart_xl(), config)
    step = stepper(model, torch.optim.AdamW(model.parameters()), pixart_batch(batch_size))
    for _ in range(3):
        step()
    return torch.cuda.max_memory_allocated() / GIB


if __name__ == "__main__":
    need_gpu()
    plan, rows = plan_memory(pixart_xl, pixart_batch, world_size=1, memory="24GB"), []
    for setting, row in zip(plan.settings, plan.rows, strict=True):
        peak = launch(measure, setting.config, row["batch"], num_processes=1)[0]
        what = f"Predicted peak, recompute={setting.name!r}, batch {row['batch']}"
        rows.append(Row(what, row["peak"] / GIB, peak, "the measured peak", "GiB"))
    method = (
        "PixArt-XL at 512 px with AdamW, at each mode's largest batch for 24 GB. The peak is "
        "torch's max_memory_allocated over three steps. A ratio from 0.9 to 1.1 meets the aim."
    )
    report("gpu_planner", rows, method, "cuda")
