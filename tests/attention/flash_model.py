"""A CPU model of torch's variable-length flash attention, behind each release's signatures.

It keeps the rules of FlashAttention-2's `mha_varlen_fwd`: the last query lines up with the last
key, and a window is cut to `max_k`. It computes in the type of its inputs.
"""

from collections import Counter
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from unittest.mock import Mock, patch

import torch

from dtrain_nb.attention.algorithms import passes
from dtrain_nb.attention.kernels import dispatch
from dtrain_nb.runtime.internals import torch_attention

_LENGTHS = "SymInt max_q, SymInt max_k, float dropout_p, bool is_causal"
_OPTIONS = "*, float? scale=None, SymInt? window_size_left=None, SymInt? window_size_right=None"
_FORWARD = (
    "(Tensor query, Tensor key, Tensor value, Tensor? cum_seq_q, Tensor? cum_seq_k, "
    f"{_LENGTHS}, bool return_debug_mask, {_OPTIONS}, Tensor? seqused_k=None, "
    "Tensor? alibi_slopes=None{}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_BACKWARD = (
    "(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, "
    f"Tensor cum_seq_q, Tensor cum_seq_k, {_LENGTHS}, Tensor rng_state, Tensor unused, "
    f"{_OPTIONS}) -> (Tensor, Tensor, Tensor)"
)
# What each release adds to the forward's arguments. 2.10 has those of 2.11.
RELEASES = {"2.11": "", "2.13": ", Tensor? block_table=None, int? num_splits=None"}
calls = Counter()


def _scores(q, k, q_edges, k_edges, max_q, max_k, causal, scale, left, right):
    assert q_edges.dtype == k_edges.dtype == torch.int32 and q.stride(-1) == k.stride(-1) == 1
    assert (q_edges[-1], k_edges[-1]) == (len(q), len(k))
    assert max(q_edges.diff()) <= max_q and max(k_edges.diff()) <= max_k
    assert max_q > 1, "grouped heads would come back with their LSE in another shape"
    left, right = (-1 if side >= max_k else side for side in (left, 0 if causal else right))
    if max(left, right) >= 0 and (left, right) != (-1, 0):
        left, right = (max_k if side < 0 else side for side in (left, right))
    visible = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(q_edges.tolist()), pairwise(k_edges.tolist()), strict=True):
        ahead = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]
        visible[a:b, c:d] = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
    scores = q.transpose(0, 1) @ _by_head(k, q).mT * scale
    return scores.masked_fill(~visible, -torch.inf)


def _by_head(tensor, q):
    return tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1).transpose(0, 1)


def _forward(q, k, v, *rest, scale, window_size_left, window_size_right):
    calls["forward"] += 1
    scores = _scores(q, k, *rest[:4], rest[5], scale, window_size_left, window_size_right)
    out = (scores.softmax(-1) @ _by_head(v, q)).transpose(0, 1).contiguous()
    return out, scores.logsumexp(-1), *torch.empty(3, 0)


def _backward(grad, q, k, v, out, lse, *rest, scale, window_size_left, window_size_right):
    calls["backward"] += 1
    assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    scores = _scores(q, k, *rest[:4], rest[5], scale, window_size_left, window_size_right)
    weights, mean = (scores - lse[..., None]).exp(), (grad * out).sum(-1).T[..., None]
    grad = grad.transpose(0, 1)
    dscores = weights * (grad @ _by_head(v, q).mT - mean) * scale
    dk, dv = dscores.mT @ q.transpose(0, 1), weights.mT @ grad
    dk, dv = (t.unflatten(0, (k.shape[1], -1)).sum(1) for t in (dk, dv))
    return tuple(t.transpose(0, 1).contiguous() for t in (dscores @ _by_head(k, q), dk, dv))


@cache
def _operators(release):
    name = f"flash_model_{release.replace('.', '_')}"
    library = torch.library.Library(name, "DEF")
    library.define("_flash_attention_forward" + _FORWARD.format(RELEASES[release]))
    library.define("_flash_attention_backward" + _BACKWARD)
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    return library, getattr(torch.ops, name)


@contextmanager
def installed(release="2.13"):
    """CPU tensors take the variable-length path, to this model. Yields its counts of calls."""
    calls.clear()
    aten, model = Mock(wraps=torch.ops.aten), _operators(release)[1]
    aten._flash_attention_forward = model._flash_attention_forward
    aten._flash_attention_backward = model._flash_attention_backward
    with (
        patch.object(torch_attention, "aten", aten),
        patch.object(passes, "has_varlen", lambda q: q.numel() > 0),
        patch.object(dispatch, "has_varlen", lambda q: q.dtype == torch.float32),
    ):
        yield calls
