"""How long `plan_memory` takes for full-size models."""

import time

from benchmarks.report import Row, report
from benchmarks.workloads import (
    pixart_batch,
    pixart_xl,
    qwen_image,
    qwen_image_batch,
    qwen_image_lora,
)
from dtrain_nb import plan_memory

JOBS = {
    "PixArt-XL on 8 × 24 GB": (pixart_xl, pixart_batch, "24GB"),
    "Qwen-Image (20B) on 8 × 80 GB": (qwen_image, qwen_image_batch, "80GB"),
}
ON_ONE_CARD = "Planning a LoRA of Qwen-Image on 1 × 24 GB, with streaming and quantization"

if __name__ == "__main__":
    rows = []
    for name, (build_model, build_batch, memory) in JOBS.items():
        start = time.perf_counter()
        print(plan_memory(build_model, build_batch, world_size=8, memory=memory))
        rows.append(Row(f"Planning {name}", time.perf_counter() - start, 60, "a minute", target=1))
    start, job = time.perf_counter(), (qwen_image, qwen_image_batch)
    print(plan_memory(*job, world_size=1, memory="24GB", lora=qwen_image_lora()))
    rows.append(Row(ON_ONE_CARD, time.perf_counter() - start, 10, "the target", target=1))
    report("planning", rows, "One call each, for all five recompute modes, imports included.")
