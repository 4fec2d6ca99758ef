"""Llama 8B on one GPU: a step beside Liger and stock transformers, a packed row, 256k tokens."""

from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.report import Row, report
from benchmarks.workloads import (
    LLAMA_1B,
    alone,
    card_gib,
    enable_checkpointing,
    half_precision,
    median_seconds,
    need_gpu,
)
from dtrain_nb import FSDPConfig, causal_lm_loss, fsdp_wrapper, init_distributed
from dtrain_nb.runtime.devices import memory_peak
from dtrain_nb.runtime.tensors import upload

LLAMA_8B = {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}


@dataclass(frozen=True)
class Job:
    tokens: int
    layers: int = 8
    lora: bool = False
    document: int | None = None  # the mean length of packed documents
    rounds: int = 10
    warm_up: int = 3
    tiny: bool = False


def fits_8b():
    return card_gib() > 70


def build(job, device):
    torch.manual_seed(0)
    sizes = TINY if job.tiny else LLAMA_8B if fits_8b() else LLAMA_1B
    config = LlamaConfig(num_hidden_layers=job.layers, max_position_embeddings=job.tokens, **sizes)
    with device:
        dtype = half_precision() if job.lora else torch.float32
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    adapter = LoraConfig(r=16, target_modules="all-linear")
    return (get_peft_model(model, adapter) if job.lora else model).train()


def row_of(job, device):
    generator, index = torch.Generator().manual_seed(0), torch.arange(job.tokens)[None]
    ids = torch.randint(TINY["vocab_size"], index.shape, generator=generator)
    batch = {"input_ids": ids, "labels": ids}
    if job.document:
        starts = torch.rand(index.shape, generator=generator) < 1 / job.document
        batch["position_ids"] = index - (index * starts).cummax(1).values
        batch["labels"] = ids.masked_fill(starts, -100)
    return {key: upload(value, device) for key, value in batch.items()}


def ours(job, device, **options):
    config = FSDPConfig(mixed_precision_dtype=half_precision(), **{"recompute": "full", **options})
    model = fsdp_wrapper(build(job, device), config)
    return model, lambda batch: causal_lm_loss(model, batch)[0]


def stock(job, device):
    enable_checkpointing(model := build(job, device))

    def loss(batch):
        with torch.autocast(device.type, half_precision()):
            return model(**batch, use_cache=False).loss

    return model, loss


def liger(job, device):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return stock(job, device)


def on_rank(recipe, job, **options):
    device = init_distributed().device
    (model, loss), batch = recipe(job, device, **options), row_of(job, device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)

    def step():
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    (seconds,) = median_seconds([step], job.rounds, job.warm_up)
    return seconds, memory_peak(device) / 2**30


def comparisons(measure, toy=False):
    """Functions that each return some rows, the most telling first."""
    has_liger = find_spec("liger_kernel") and not toy
    peers = ({"Liger": liger} if has_liger else {}) | {"stock transformers": stock}

    def run(recipe, job, **options):
        if toy:
            job = Job(128, 1, job.lora, job.document and 16, rounds=1, warm_up=1, tiny=True)
        return dict(zip(("s", "GiB"), measure(on_rank, recipe, job, **options), strict=True))

    def compare(what, job, unit, targets, **options):
        mine = run(ours, job, **options)[unit]
        return [
            Row(what, mine, run(recipe, job)[unit], name, unit, targets.get(name))
            for name, recipe in peers.items()
        ]

    def longest():
        job = replace(long, tokens=262_144, warm_up=0)  # a step takes minutes
        peak = run(ours, job, **lean)["GiB"]
        return [Row("LoRA at 256k tokens, peak", peak, card_gib(), "the card", "GiB", 1.0)]

    whole, packed = Job(8192), Job(16_384, document=512)
    long = Job(32_768, layers=32, lora=True, rounds=1, warm_up=1)
    lean = {"recompute": "offload", "tile_tokens": 32 if toy else 8192}
    fast = partial(compare, compile=True)
    fp8 = partial(fast, "8,192 tokens in FP8", whole, "s", {"Liger": 1.35}, fp8_matmul=True)
    return [
        partial(fast, "8,192 tokens", whole, "s", {"Liger": 1.1}),
        partial(fast, "A packed row of 16,384", packed, "s", {"stock transformers": 1.5}),
        *([fp8] if torch.cuda.get_device_capability() >= (8, 9) else []),
        partial(compare, "LoRA at 32k tokens, peak", long, "GiB", {}, **lean),
        *([longest] if fits_8b() else []),
    ]


def method():
    return (
        "Forward, backward and fused AdamW on one row, with random weights, computing in "
        f"{half_precision()}. Timed: 8 layers of Llama {'8B' if fits_8b() else '1B'} with its "
        "embedding and head, all trained, fp32 weights, every layer recomputed; ours with compiled "
        "blocks; median of 10. Packed documents average 512 tokens. LoRA: 32 layers, rank 16; ours "
        "with recompute='offload' and tile_tokens=8192; the peak of two steps, or at 256k tokens "
        "of one, which takes 64 GiB of host memory. Liger is measured where liger-kernel is "
        "installed."
    )


if __name__ == "__main__":
    need_gpu()
    rows = [row for compare in comparisons(cache(alone)) for row in compare()]
    report("gpu_language", rows, method(), "cuda")
