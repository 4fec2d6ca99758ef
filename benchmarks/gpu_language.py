"""Llama 8B on one GPU: a step beside stock transformers and Liger, a packed row, and 256k tokens.

`--dry-run` runs every recipe but Liger's on a tiny model on the CPU, and stores nothing.
"""

import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.report import Row, report
from benchmarks.workloads import median_seconds, need_gpu
from dtrain_nb import FSDPConfig, causal_lm_loss, fsdp_wrapper, init_distributed, launch
from dtrain_nb.runtime.devices import memory_peak
from dtrain_nb.runtime.tensors import upload

LLAMA_8B = {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
CARD_GIB = 80e9 / 2**30


@dataclass(frozen=True)
class Job:
    tokens: int
    layers: int = 8
    lora: bool = False
    document: int | None = None  # the mean length of packed documents
    rounds: int = 10
    tiny: bool = False


def build(job, device):
    torch.manual_seed(0)
    sizes = TINY if job.tiny else LLAMA_8B
    config = LlamaConfig(num_hidden_layers=job.layers, max_position_embeddings=job.tokens, **sizes)
    with device:
        dtype = torch.bfloat16 if job.lora else torch.float32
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
    model = fsdp_wrapper(build(job, device), FSDPConfig(**{"recompute": "full", **options}))
    return model, lambda batch: causal_lm_loss(model, batch)[0]


def stock(job, device):
    model = build(job, device)
    model.activation_checkpointing_enable()

    def loss(batch):
        with torch.autocast(device.type, torch.bfloat16):
            return model(**batch, use_cache=False).loss

    return model, loss


def liger(job, device):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return stock(job, device)


def on_rank(recipe, job, options):
    device = init_distributed().device
    (model, loss), batch = recipe(job, device, **options), row_of(job, device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)

    def step():
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    (seconds,) = median_seconds([step], job.rounds, warm_up=min(job.rounds, 3))
    return seconds, memory_peak(device) / 2**30


def main(dry_run):
    def measure(recipe, job, **options):
        """Seconds a step and peak GiB, in a process of its own, as Liger patches classes."""
        if dry_run:
            job = replace(job, tokens=128, layers=1, document=job.document and 16)
            job, options = replace(job, rounds=1, tiny=True), options | {"compile": False}
        given = options if recipe is ours else {}
        return launch(on_rank, recipe, job, given, num_processes=1)[0]

    peers = {"stock transformers": stock}
    if not dry_run:
        need_gpu()
        if not find_spec("liger_kernel"):
            sys.exit("This benchmark's peer is Liger: pip install liger-kernel.")
        peers["Liger"] = liger
    whole, packed = Job(8192), Job(16_384, document=512)
    long = Job(32_768, layers=32, lora=True, rounds=1)
    lean = {"recompute": "offload", "tile_tokens": 32 if dry_run else 8192}
    works = [  # what, the job, our options, the unit, and the target beside each peer
        ("8,192 tokens", whole, {"compile": True}, "s", {"Liger": 1.1}),
        ("The same in FP8", whole, {"compile": True, "fp8_matmul": True}, "s", {"Liger": 1.35}),
        ("A packed row of 16,384", packed, {"compile": True}, "s", {"stock transformers": 1.5}),
        ("LoRA at 32k tokens, peak", long, lean, "GiB", {}),
    ]
    theirs = {(n, job): measure(r, job) for n, r in peers.items() for job in (whole, packed, long)}
    rows = []
    for what, job, options, unit, targets in works:
        mine, at = measure(ours, job, **options), ("s", "GiB").index(unit)
        rows += [Row(what, mine[at], theirs[n, job][at], n, unit, targets.get(n)) for n in peers]
    peak = measure(ours, replace(long, tokens=262_144), **lean)[1]
    rows.append(Row("LoRA at 256k tokens, peak", peak, CARD_GIB, "an 80 GB card", "GiB", 1.0))
    if dry_run:
        print(f"All recipes ran, for {len(rows)} rows.")
        return
    method = (
        "Forward, backward and fused AdamW on one row, with random weights. Timed: 8 of Llama 8B's "
        "layers with its embedding and head, all trained, fp32 weights, bf16 compute, every layer "
        "recomputed; ours with compiled blocks; median of 10. Packed documents average 512 tokens. "
        "LoRA: all 32 layers in bf16, rank 16; ours with recompute='offload' and tile_tokens=8192, "
        "which at 256k tokens takes 64 GiB of host memory."
    )
    report("gpu_language", rows, method, "cuda")


if __name__ == "__main__":
    main("--dry-run" in sys.argv)
