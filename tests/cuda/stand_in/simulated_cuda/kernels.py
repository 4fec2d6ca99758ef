"""Where CUDA's kernels differ from the CPU's. Each rule names its file in torch's aten/src/ATen."""

import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import simulated_cuda

HALF = torch.float16, torch.bfloat16
library = torch.library.Library("simulated_cuda", "DEF")
replaced = {space: torch.library.Library(space, "IMPL") for space in ("aten", "c10d")}
attention_calls = []  # the kernel that each call of scaled_dot_product_attention got


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def capability():
    return simulated_cuda.card.capability


def register(name, kernel, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once")  # that a kernel is being replaced
        replaced[name.partition("::")[0]].impl(name, kernel, "CUDA", **options)


def before_kernel(name, check):
    """Show the operator's arguments to `check` first, which may return others."""
    stock = torch.library.get_kernel(name, "CUDA")

    def kernel(keys, *args, **kwargs):
        return stock.call_boxed(keys, *check(*args) or args, **kwargs)

    register(name, kernel, with_keyset=True)


# Which attention kernel takes a call: native/transformers/cuda/sdp_utils.cpp


def is_dense(p, takes_groups):
    if not (p.query.is_cuda and p.query.ndim == 4 and p.query.shape[2] and p.key.shape[2]):
        return False
    same_heads = p.query.shape[1] == p.key.shape[1]
    in_rows = all(t.stride(-1) == 1 for t in (p.query, p.key, p.value))
    return bool(in_rows and (same_heads or (takes_groups and p.enable_gqa)))


def can_use_flash(p, debug=False):
    if capability() < (8, 0) or p.query.dtype not in HALF or p.attn_mask is not None:
        return False
    dim = p.query.shape[-1]
    if capability() == (8, 9) and p.query.requires_grad and 192 < dim <= 224:
        return False
    is_square = not p.is_causal or p.query.shape[-2] == p.key.shape[-2]
    fits = is_dense(p, True) and dim == p.value.shape[-1] <= 256 and is_square
    return bool(fits and torch.backends.cuda.flash_sdp_enabled())


def can_use_efficient(p, debug=False):
    if capability() < (8, 0):
        alignment = {torch.float16: 8, torch.float32: 1}.get(p.query.dtype)
    else:
        alignment = {torch.float16: 8, torch.bfloat16: 8, torch.float32: 4}.get(p.query.dtype)
    if alignment is None or p.query.shape[-1] % alignment or p.value.shape[-1] % alignment:
        return False
    takes_groups = simulated_cuda.card.torch == "2.14"
    return is_dense(p, takes_groups) and torch.backends.cuda.mem_efficient_sdp_enabled()


def can_use_cudnn(p, debug=False):
    if capability() < (8, 0) or p.query.dtype not in HALF or not is_dense(p, True):
        return False
    if p.attn_mask is not None and p.attn_mask.requires_grad:
        return False
    fits = all(t.shape[-1] % 8 == 0 and t.shape[-1] <= 128 for t in (p.query, p.value))
    fits = fits and p.key.shape[2] > 1 and (16 * p.dropout).is_integer()
    return bool(fits and torch.backends.cuda.cudnn_sdp_enabled())


def choose_attention(*arguments):
    order = {
        SDPBackend.FLASH_ATTENTION: can_use_flash,
        SDPBackend.EFFICIENT_ATTENTION: can_use_efficient,
    }
    if simulated_cuda.card.cudnn > 91500 and capability()[0] in (9, 10):
        order = {SDPBackend.CUDNN_ATTENTION: can_use_cudnn, **order}
    params = torch.backends.cuda.SDPAParams(*arguments)
    chosen = next((name for name, takes in order.items() if takes(params)), SDPBackend.MATH)
    attention_calls.append(chosen.name)
    return int(chosen)


# The attention kernels: native/transformers/cuda/attention.cu and attention_backward.cu


def by_head(q, *tensors):
    return [t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in tensors]


def scores_of(q, k, bias, causal, scale):
    scores = q.float() @ k.mT * scale
    if causal:
        scores.masked_fill_(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -torch.inf)
    return scores if bias is None else scores + bias


def kept(like, dropout, seed):
    """Dropout's factors, which backward draws again from the seed."""
    if not dropout:
        return 1.0
    generator = torch.Generator().manual_seed(int(seed.cpu()))
    drawn = torch.rand(like.shape, generator=generator, device="cpu")
    return (drawn.to(like.device) >= dropout) / (1 - dropout)


def attend(q, k, v, bias, dropout, causal, scale):
    """The output, with tokens before heads in memory, the log-sum-exp and dropout's seed."""
    k, v = by_head(q, k, v)
    scores = scores_of(q, k, bias, causal, scale or q.shape[-1] ** -0.5)
    lse = scores.logsumexp(-1).nan_to_num(torch.nan, torch.inf, 0)  # a row may be wholly masked
    seed = torch.randint(2**62, (), device=q.device) if dropout else q.new_zeros(()).long()
    out = ((scores - lse[..., None]).exp() * kept(scores, dropout, seed)) @ v
    return out.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2), lse, seed


def gradients(grad, q, k, v, out, lse, bias, dropout, causal, scale, seed):
    scale = scale or q.shape[-1] ** -0.5
    grad, keys, values = by_head(q, grad, k, v)
    weights = (scores_of(q, keys, bias, causal, scale) - lse[..., None]).exp()
    factors = kept(weights, dropout, seed)
    dscores = weights * (grad @ values.mT * factors - (grad * out).sum(-1, keepdim=True))
    dk, dv = dscores.mT @ q.float() * scale, (weights * factors).mT @ grad
    dk, dv = (t.unflatten(1, (k.shape[1], -1)).sum(2) for t in (dk, dv))
    found = (q, dscores @ keys * scale), (k, dk), (v, dv)
    return *(torch.empty_like(like).copy_(t) for like, t in found), dscores.to(q.dtype)


def require_flash(q):
    require(capability() >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    require(q.dtype in HALF, "FlashAttention only support fp16 and bf16 data type")
    require(q.shape[-1] % 8 == 0, "head_size must be a multiple of 8")


def flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    require_flash(q)
    out, lse, seed = attend(q, k, v, None, dropout, causal, scale)
    return out, lse, None, None, q.shape[2], k.shape[2], seed.repeat(2), seed, q.new_empty(0)


def flash_backward(*args, scale=None):
    *_, dropout, causal, state, _ = args
    return gradients(*args[:6], None, dropout, causal, scale, state[0])[:3]


def varlen(direction, *args, **options):
    from tests.attention import flash_model

    require_flash(args[0])
    on_host = [arg.cpu() if torch.is_tensor(arg) else arg for arg in args]
    on_host = [t.float() if getattr(t, "dtype", None) in HALF else t for t in on_host]
    results = [t.to(args[0].device) for t in getattr(flash_model, direction)(*on_host, **options)]
    return tuple(t.to(args[0].dtype) if t.ndim == 3 else t for t in results)


def efficient(q, k, v, bias, with_lse, dropout=0.0, causal=False, *, scale=None):
    params = torch.backends.cuda.SDPAParams(q, k, v, None, dropout, causal, True)
    require(can_use_efficient(params), "cutlassF: no kernel found to launch!")
    if bias is not None:
        require(bias.dtype == q.dtype, "invalid dtype for bias - should match query's dtype")
        require(bias.shape == (*q.shape[:3], k.shape[2]), "attn_bias: wrong shape")
        require(bias.stride(2) % 4 == 0 or q.shape[2] == 1, "attn_bias is not correctly aligned")
    out, lse, seed = attend(q, k, v, bias, dropout, causal, scale)
    return out, F.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf), seed, seed.clone()


def efficient_backward(grad, q, k, v, bias, out, lse, seed, _, dropout, wanted, causal=False, **kw):
    require(lse.shape[2] % 32 == 0, "LSE is not correctly aligned")
    lse = lse[..., : q.shape[2]]
    *found, dbias = gradients(grad, q, k, v, out, lse, bias, dropout, causal, kw.get("scale"), seed)
    return *found, dbias if wanted[3] else None


def as_cudnn_reads(bias, q):
    """It takes a mask's bytes for the queries' dtype, without a word (pytorch 191612)."""
    if bias is None or bias.dtype == q.dtype:
        return bias
    return bias.contiguous().flatten().view(q.dtype)[: bias.numel()].view(bias.shape)


def cudnn(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    params = torch.backends.cuda.SDPAParams(q, k, v, None, dropout, causal, True)
    require(can_use_cudnn(params), "cuDNN Frontend error: No execution plans support the graph.")
    is_mended = simulated_cuda.card.cudnn > 91500 or q.shape[2] % 128 == k.shape[2] % 128 == 0
    require(is_mended, "CUDA error: an illegal memory access (pytorch 169849)")
    out, lse, seed = attend(q, k, v, as_cudnn_reads(bias, q), dropout, causal, scale)
    return out, lse[..., None], None, None, q.shape[2], k.shape[2], seed, seed.clone(), None


def cudnn_backward(grad, q, k, v, out, lse, seed, _, bias, *rest, scale=None):
    bias = as_cudnn_reads(bias, q)
    return gradients(grad, q, k, v, out, lse.squeeze(3), bias, *rest[-2:], scale, seed)[:3]


# Dtypes and shapes


def one_dtype(input, *rest):
    """layer_norm_kernel.cu and group_norm_kernel.cu read weights as the input's type."""
    for weight in filter(torch.is_tensor, rest):
        require(weight.dtype == input.dtype, f"expected scalar type {input.dtype}")


def no_bf16(tensors, *_):
    """native/cuda/AmpKernels.cu"""
    require(tensors[0].dtype != torch.bfloat16, "not implemented for 'BFloat16'")


def counts_integers(values, *rest):
    """native/cuda/SummaryOps.cu takes integers, and the CPU's kernel doesn't."""
    return values if values.is_floating_point() else values.float(), *rest


def fp8_product(a, b, *_):
    """native/cuda/ScaledBlas.cpp"""
    require(capability() >= (8, 9), "torch._scaled_mm needs compute capability 8.9")
    require(b.shape[0] % 16 == b.shape[1] % 16 == 0, "mat2's sizes must be divisible by 16")
    require(a.stride(1) == b.stride(0) == 1, "Only row-major times column-major is supported")
    require(not a.dtype == b.dtype == torch.float8_e5m2, "Can't multiply two Float8_e5m2 matrices")


def addmm_in_fp32(total, a, b, out_dtype, *, beta=1, alpha=1, out):
    """native/cuda/Blas.cpp, and cuda/CUDABlas.cpp"""
    require(a.dtype == b.dtype, "mat1 and mat2 must have the same dtype")
    widens = out_dtype == torch.float32 and a.dtype in HALF
    require(widens or out_dtype == a.dtype, "out_dtype must be the input's, or fp32 for half")
    require(out.dtype == out_dtype and total.dtype in (out_dtype, a.dtype), "wrong dtype of self")
    require(a.dtype != torch.bfloat16 or capability() >= (8, 0), "bf16 needs capability 8.0")
    return out.copy_(torch.addmm(*(t.to(out_dtype) for t in (total, a, b)), beta=beta, alpha=alpha))


def install():
    library.define(
        "choose_attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout, bool causal, "
        "bool grouped) -> int"
    )
    library.impl("choose_attention", choose_attention, "CompositeImplicitAutograd")
    vars(torch.backends.cuda).update(
        can_use_flash_attention=can_use_flash,
        can_use_efficient_attention=can_use_efficient,
        can_use_cudnn_attention=can_use_cudnn,
    )
    for forward in flash, efficient, cudnn:
        name = f"aten::_scaled_dot_product_{forward.__name__}_attention"
        register(name, forward)
        register(f"{name}_backward", globals()[f"{forward.__name__}_backward"])
    for direction in "_forward", "_backward":
        register(f"aten::_flash_attention{direction}", partial(varlen, direction))
    register("aten::addmm.dtype_out", addmm_in_fp32)
    before_kernel("aten::native_layer_norm", one_dtype)
    before_kernel("aten::native_group_norm", one_dtype)
    before_kernel("aten::_amp_foreach_non_finite_check_and_unscale_", no_bf16)
    before_kernel("aten::histc", counts_integers)
    before_kernel("aten::_scaled_mm", fp8_product)
