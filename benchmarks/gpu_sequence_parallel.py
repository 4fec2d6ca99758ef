"""On one GPU: a rank's share of a long attention, and a language model's peak memory."""

from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.benchmark import Timer
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.report import Row, report
from benchmarks.workloads import LLAMA_1B, enable_checkpointing, need_gpu
from dtrain_nb import SequenceParallel
from dtrain_nb.attention.algorithms.partition import Partition
from dtrain_nb.attention.algorithms.passes import Backward, Forward, plan_for
from dtrain_nb.attention.kernels.adapters import Flash
from dtrain_nb.attention.kernels.dispatch import KERNELS

RANKS, TOKENS, STEP_TOKENS = 8, 65_536, 32_768


def milliseconds(run):
    return 1000 * Timer("run()", globals={"run": run}).blocked_autorange(min_run_time=2).median


def heads(tokens, device):
    return [torch.randn(1, n, tokens, 128, device=device, dtype=torch.bfloat16) for n in (32, 8, 8)]


def whole_attention(q, k, v):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        torch.autograd.grad(out, (q, k, v), out)


def one_rank(plan, q, k, v, rank=3):
    """All that one rank of the ring computes. Its own keys stand in for those that would arrive."""

    def rounds(work):
        sums, earlier = work.query_sums(work.queries), work.key_sums(work.keys)
        for owner in range(RANKS):
            key_sums = work.key_sums(work.keys)
            work.attend((rank, owner), work.queries, work.keys, (sums, key_sums))
            work.add(key_sums, earlier)
        return sums

    out, lse = rounds(Forward(plan, rank, 128**-0.5, [q], [k, v]))
    out = out.to(q.dtype)
    return rounds(Backward(plan, rank, 128**-0.5, [q, out, out, lse], [k, v]))[0].to(q.dtype)


def speed_rows():
    tensors = [t.requires_grad_() for t in heads(TOKENS, "cuda")]
    whole = milliseconds(partial(whole_attention, *tensors))
    plan = plan_for(Partition("zigzag_ring_attn", RANKS, 1, (TOKENS,)), 1, causal=True)
    run = partial(one_rank, plan, *heads(TOKENS // RANKS, "cuda"))
    ours = milliseconds(run)
    with patch.dict(KERNELS, cuda=lambda x: Flash()):
        flash = milliseconds(run)
    what = f"One rank of {RANKS} in the zigzag ring, transfers left out"
    return [
        Row(what, ours, whole / RANKS, "an eighth of whole cuDNN attention", "ms", 0.85),
        Row(what, ours, flash, "the same ring on the flash kernel", "ms", 1.5),
    ]


def peak_gib(split):
    config = LlamaConfig(num_hidden_layers=16, max_position_embeddings=STEP_TOKENS, **LLAMA_1B)
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).bfloat16()
        ids = torch.randint(LLAMA_1B["vocab_size"], (1, STEP_TOKENS))
    enable_checkpointing(model)
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    if split:
        sp = SequenceParallel("data_parallel")
        model, inputs = sp.apply(model), sp.shard(inputs)
    torch.cuda.reset_peak_memory_stats()
    model(**inputs).loss.backward()
    return torch.cuda.max_memory_allocated() / 2**30


def main():
    need_gpu()
    rows = speed_rows()
    stock = peak_gib(split=False)  # first, as a split model lives on until garbage is collected
    what = f"Peak memory of a 1B Llama step at {STEP_TOKENS:,} tokens"
    rows.append(Row(what, peak_gib(split=True), stock, "stock loss", "GiB", round(stock / 13, 2)))
    method = (
        f"Attention: forward and backward, causal, {TOKENS:,} tokens, 32 query and 8 key-value "
        "heads of 128, bf16; one rank's compute alone, with no transfers. Memory: forward and "
        "backward on one GPU, bf16 weights, full recompute, no optimizer; the target is 13 GiB."
    )
    report("gpu_sequence_parallel", rows, method, "cuda")


if __name__ == "__main__":
    main()
