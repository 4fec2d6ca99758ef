"""A CPU model of `npu_fusion_attention` and its gradient, as torch_npu documents them.

It keeps the operator's defaults, and refuses what the documentation rules out. It computes in the
type of its inputs, so that it can be checked in fp64, which the real operator doesn't take.
"""

import sys
from types import ModuleType

import torch


def _scores(query, key, value, head_num, input_layout, atten_mask, scale, sparse_mode):
    batch, heads, queries, dim = query.shape
    keys = key.shape[2]
    assert input_layout == "BNSD" and head_num == heads <= 256 and heads % key.shape[1] == 0
    assert key.shape == value.shape and query.dtype == key.dtype == value.dtype
    assert queries >= 1 and keys >= 1 and 1 <= dim <= 768
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ _repeat(key.to(wide), heads).mT * scale
    if atten_mask is None:  # then `sparse_mode` has no effect
        return scores
    assert atten_mask.dtype in (torch.bool, torch.uint8)
    if sparse_mode == 2:
        assert atten_mask.shape == (2048, 2048)
        if atten_mask.device.type == "cpu" and max(queries, keys) <= 2048:
            return scores.masked_fill(atten_mask[:queries, :keys].bool(), -torch.inf)
        atten_mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).triu(1)
    else:
        assert sparse_mode in (0, 1) and atten_mask.shape[-2:] == (queries, keys)
        assert atten_mask.shape[:-2] in ((batch, heads), (batch, 1), (1, 1), ())
    # A wholly hidden row is imprecise on the device, and NaN here.
    return scores.masked_fill(atten_mask.bool(), -torch.inf)


def _repeat(tensor, heads):
    return tensor.repeat_interleave(heads // tensor.shape[1], 1)


def npu_fusion_attention(
    query, key, value, head_num, input_layout, *, atten_mask=None, scale=1.0, sparse_mode=0
):
    scores = _scores(query, key, value, head_num, input_layout, atten_mask, scale, sparse_mode)
    largest = scores.amax(-1, keepdim=True)
    weights = (scores - largest).exp()
    total = weights.sum(-1, keepdim=True)
    out = (weights / total) @ _repeat(value, head_num).to(scores.dtype)
    statistics = (t.repeat(1, 1, 1, 8) for t in (largest, total))
    return out.to(query.dtype), *statistics, query.new_empty(0), 0, 0, 0


def npu_fusion_attention_grad(
    query,
    key,
    value,
    dy,
    head_num,
    input_layout,
    *,
    atten_mask=None,
    softmax_max=None,
    softmax_sum=None,
    attention_in=None,
    scale_value=1.0,
    sparse_mode=0,
):
    scores = _scores(
        query, key, value, head_num, input_layout, atten_mask, scale_value, sparse_mode
    )
    assert softmax_max.shape == softmax_sum.shape == (*query.shape[:3], 8)
    assert softmax_max.dtype == softmax_sum.dtype == scores.dtype
    assert dy.dtype == attention_in.dtype == query.dtype
    q, k, v, dy, out = (t.to(scores.dtype) for t in (query, key, value, dy, attention_in))
    weights = (scores - softmax_max[..., :1]).exp() / softmax_sum[..., :1]
    dweights = dy @ _repeat(v, head_num).mT - (dy * out).sum(-1, keepdim=True)
    dscores = weights * dweights * scale_value
    dk, dv = (t.unflatten(1, (key.shape[1], -1)).sum(2) for t in (dscores.mT @ q, weights.mT @ dy))
    return *(t.to(query.dtype) for t in (dscores @ _repeat(k, head_num), dk, dv)), None


def install():
    """Put both operators into `torch_npu`, which is made if it isn't there."""
    module = sys.modules.setdefault("torch_npu", ModuleType("torch_npu"))
    module.npu_fusion_attention = npu_fusion_attention
    module.npu_fusion_attention_grad = npu_fusion_attention_grad
