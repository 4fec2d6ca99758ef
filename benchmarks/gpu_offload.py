"""What `recompute="offload"` costs and saves beside `"full"`, at 32k tokens on one GPU."""

import torch

from benchmarks.report import Row, report
from benchmarks.workloads import median_seconds, need_gpu, stepper
from dtrain_nb import FSDPConfig, fsdp_wrapper, launch


def measure(recompute, tokens=32768, layers=16):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    config = LlamaConfig(num_hidden_layers=layers, max_position_embeddings=tokens, **sizes)
    model = fsdp_wrapper(LlamaModel(config), FSDPConfig(recompute=recompute))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step = stepper(model, optimizer, {"input_ids": torch.randint(config.vocab_size, (1, tokens))})
    return median_seconds([step], rounds=8)[0], torch.cuda.max_memory_allocated() / 2**30


if __name__ == "__main__":
    need_gpu()
    ours, peer = (launch(measure, mode, num_processes=1)[0] for mode in ("offload", "full"))
    rows = [
        Row("A step with offload", ours[0], peer[0], 'recompute="full"', target=0.97),
        Row("Peak memory with offload", ours[1], peer[1], 'recompute="full"', "GiB"),
    ]
    method = "A 1B Llama without its head, in bf16, on one row of 32,768 tokens. Median of 8 steps."
    report("gpu_offload", rows, method, "cuda")
