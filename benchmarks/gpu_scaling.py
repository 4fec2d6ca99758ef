"""A Qwen-Image step on 1, 2, 4 and 8 GPUs with the same batch on each, beside FSDP1."""

import torch

from benchmarks.gpu_step import measure, ours, usual
from benchmarks.report import Row, report
from benchmarks.workloads import need_gpu
from dtrain_nb import launch

if __name__ == "__main__":
    need_gpu()
    rows = []
    for count in (n for n in (1, 2, 4, 8) if n <= torch.cuda.device_count()):
        times = [max(launch(measure, each, "full", num_processes=count)) for each in (ours, usual)]
        rows.append(Row(f"A step on {count} GPU(s)", *times, "the FSDP1 recipe"))
        if count > 1:
            rows.append(Row(f"A step on {count} GPUs", times[0], rows[0].ours, "perfect scaling"))
    method = (
        "The model and recipes of gpu_step with full recompute, batch 4 on each GPU, one rank for "
        "each GPU. The slowest rank's median of 20 steps."
    )
    report("gpu_scaling", rows, method, "cuda")
