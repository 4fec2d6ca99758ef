"""A LoRA step of Qwen-Image on one GPU, in half precision, in 8 bits and streamed, beside stock."""

from functools import cache, partial

import torch

from benchmarks.report import Row, report
from benchmarks.workloads import (
    alone,
    card_gib,
    enable_checkpointing,
    half_precision,
    median_seconds,
    need_gpu,
    qwen_image,
    qwen_image_batch,
    qwen_image_lora,
    stepper,
)
from dtrain_nb import FSDPConfig, fsdp_wrapper
from dtrain_nb.runtime.devices import host_buffer
from dtrain_nb.sharding.loading.meta_model import empty_parameters, replace_parameters


def blocks_that_fit():
    """As many of the 60 as leave the stock recipe 8 GiB for its activations."""
    return min(60, int((card_gib() - 8) / 0.66))


def is_cached():
    """In fp16 too few noise levels repeat."""
    return half_precision() == torch.bfloat16


def outline(toy):
    with empty_parameters():
        return qwen_image(blocks=2, heads=1) if toy else qwen_image(blocks_that_fit())


def build(toy):
    """The model on the card: a random base in half precision, and an adapter in fp32."""
    model, where = outline(toy), {"device": "cuda", "dtype": half_precision()}
    replace_parameters(model, lambda _, p: torch.randn(p.shape, **where).mul_(0.02))
    model.add_adapter(qwen_image_lora())
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data = parameter.data.float()
    return model.cuda()


def timed(model, forward, toy):
    """The seconds of a step, and its peak GiB."""
    batch = qwen_image_batch(1, side=4 if toy else 64)
    batch["encoder_hidden_states_mask"] = None  # one caption has no padding
    for key in ("hidden_states", "encoder_hidden_states"):
        batch[key] = batch[key].to(half_precision())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    step = stepper(forward, optimizer, batch)
    torch.cuda.reset_peak_memory_stats()
    seconds = median_seconds([step], rounds=1 if toy else 10)[0]
    return seconds, torch.cuda.max_memory_allocated() / 2**30


def stock(toy):
    enable_checkpointing(model := build(toy))
    return timed(model, torch.autocast("cuda", half_precision())(model), toy)


def ours(toy, **options):
    tuned = {"recompute": "full", "compile": True, "cache_modulation": is_cached()}
    config = FSDPConfig(mixed_precision_dtype=half_precision(), **tuned, **options)
    model = fsdp_wrapper(build(toy), config)
    return timed(model, model, toy)


def copy_seconds(toy):
    """How long the streamed weights take from pinned memory to the card, once for each pass."""
    blocks, device = outline(toy).transformer_blocks, torch.device("cuda", 0)
    weights = blocks[0].named_parameters()
    size = sum(p.numel() for name, p in weights if not (is_cached() and "_mod." in name))
    host = host_buffer((size,), half_precision(), device)
    target = torch.empty_like(host, device=device)
    return 2 * len(blocks) * median_seconds([lambda: target.copy_(host, non_blocking=True)], 10)[0]


def comparisons(measure, toy=False):
    """Functions that each return some rows, the most telling first."""

    def beside_stock(label, target, most_gib, **options):
        peer, mine = measure(stock, toy), measure(ours, toy, **options)
        return [
            Row(f"A step {label}", mine[0], peer[0], "stock", target=target),
            Row(f"Peak {label}", mine[1], peer[1], "stock", "GiB", peer[1] / most_gib),
        ]

    def streamed(label, share, **options):
        bound = max(measure(ours, toy, **options)[0], share * measure(copy_seconds, toy))
        seconds, peak = measure(ours, toy, cpu_offload="frozen", **options)
        return [
            Row(f"A step {label}", seconds, bound, "compute or copy", target=1 / 1.15),
            Row(f"Peak {label}", peak, 10, "the target", "GiB", 1),
        ]

    return [
        partial(beside_stock, "in half precision", 2, 28.5),
        partial(beside_stock, "with int8 weights", 1, 15.5, quantize="int8"),
        partial(beside_stock, "with nf4 weights", 1, 10, quantize="nf4"),
        partial(streamed, "streamed", 1),
        partial(streamed, "streamed in int8", 0.5, quantize="int8"),
    ]


def method():
    return (
        f"{blocks_that_fit()} of the 60 blocks, with random {half_precision()} weights, one image "
        "of 1024 px with 256 text tokens, rank 16 on the attention projections, fused AdamW, each "
        "block checkpointed. Ours has compile=True, and in bf16 cache_modulation=True with its "
        "cache filled. Stock is diffusers with peft, an fp32 adapter and autocast. A streamed step "
        "stands beside the longer of an unstreamed one and the copy of its weights. Median of 10 "
        "steps. The peak is their max_memory_allocated. It takes 60 GB of host memory."
    )


if __name__ == "__main__":
    need_gpu()
    rows = [row for compare in comparisons(cache(alone)) for row in compare()]
    report("gpu_qwen_image", rows, method(), "cuda")
