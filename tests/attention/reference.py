"""One-process attention under a dense mask, and seeded cases to compare with it."""

import random

import torch
import torch.nn.functional as F

from dtrain_nb import SequenceParallel

SPLITTING = ("zigzag_ring_attn", "dist_flash_attn", "ulysses_attn", "hybrid")


def dense_mask(length, is_causal=False, window=None, key_mask=None, documents=None, scale=None):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    mask = torch.ones(1, length, length, dtype=torch.bool)
    if is_causal:
        mask = mask & (distance >= 0)
    if window is not None:
        mask = mask & (distance.abs() < window)
    if key_mask is not None:
        mask = mask & key_mask[:, None, :]
    if documents is not None:
        mask = mask & (documents[:, :, None] == documents[:, None, :])
    return mask[:, None]


def random_options(rng, batch, length):
    """Any mix of causality, a window, padding of three kinds and packed documents."""
    options = {"is_causal": rng.random() < 0.7}
    if rng.random() < 0.35:
        options["window"] = rng.randint(1, length + 1)
    if rng.random() < 0.5:
        index = torch.arange(length)
        kinds = (
            lambda: index >= rng.randint(0, length),
            lambda: index < rng.randint(0, length),
            lambda: torch.tensor([rng.random() < 0.7 for _ in range(length)]),
        )
        options["key_mask"] = torch.stack([rng.choice(kinds)() for _ in range(batch)])
    if rng.random() < 0.4:
        starts = [[rng.random() < 3 / length for _ in range(length)] for _ in range(batch)]
        options["documents"] = torch.tensor(starts).cumsum(1)
    return options


def random_case(seed, longest=45):
    """q, k, v and the output's gradient in fp64, and options for the attention."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    batch, kv_heads, group = rng.randint(1, 3), rng.randint(1, 4), rng.randint(1, 3)
    length = rng.randint(1, 5 if rng.random() < 0.15 else longest)
    dim, value_dim = rng.choice([(8, 8), (16, 16), (12, 12), (16, 8)])
    heads = kv_heads * group
    sizes = [(heads, dim), (kv_heads, dim), (kv_heads, value_dim), (heads, value_dim)]
    tensors = [
        torch.randn(batch, h, length, d, dtype=torch.float64, generator=generator) for h, d in sizes
    ]
    return tensors, {**random_options(rng, batch, length), "scale": rng.choice([None, 0.3])}


def one_process(tensors, options):
    """The output and the gradients of q, k and v."""
    q, k, v = (t.clone().requires_grad_() for t in tensors[:3])
    mask = dense_mask(q.shape[2], **options)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out = F.scaled_dot_product_attention(
            q, k, v, mask, scale=options.get("scale"), enable_gqa=True
        )
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), tensors[3])]


def case_error(sp, tensors, options, device="cpu", dtype=torch.float64):
    """The largest error of this rank's output and gradients."""
    tensors = [t.to(dtype) for t in tensors]
    layout = sp.layout(tensors[0].shape[2])
    q, k, v = (layout.split(t, 2).to(device).requires_grad_() for t in tensors[:3])
    out = layout.attention(q, k, v, **options)
    grads = torch.autograd.grad(out, (q, k, v), layout.split(tensors[3], 2, fill=0).to(device))
    wanted = one_process([t.double() for t in tensors], options)
    errors = [
        (layout.gather(got.detach(), 2).cpu() - want).abs().max() / want.abs().max().clamp_min(1)
        for got, want in zip((out, *grads), wanted, strict=True)
    ]
    return float(torch.stack(errors).max())


def case_errors(algo, seeds, degree=None, longest=45, **where):
    sp = SequenceParallel(algo, degree=degree)
    return {seed: case_error(sp, *random_case(seed, longest), **where) for seed in seeds}


def failures(results, tolerance):
    """The cases, from any rank, whose error isn't within the tolerance. NaN isn't."""
    assert all(results)
    return {case: e for errors in results for case, e in errors.items() if not e < tolerance}
