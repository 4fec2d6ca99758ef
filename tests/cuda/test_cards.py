"""Where CUDA differs from the CPU, on simulated cards, against one plain process on the CPU."""

import threading
from contextlib import contextmanager
from functools import partial
from itertools import product
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode

import dtrain_nb as dt
from dtrain_nb.attention.kernels.dispatch import check_kernel
from dtrain_nb.runtime.internals.torch_tracing import FlopCounter
from tests import tiny
from tests.sharding.common import error, fp32, share, step

CARDS = list(product(["T4", "RTX 4090", "H100"], ["2.10", "2.14"]))


@contextmanager
def being(card, release="2.14"):
    """The rank has that card. Yields a config in its half precision, and its attention kernels."""
    import simulated_cuda
    from simulated_cuda.kernels import attention_calls

    attention_calls.clear()
    with simulated_cuda.being(card, release):
        dtype = torch.float16 if card == "T4" else torch.bfloat16
        yield partial(dt.FSDPConfig, mixed_precision_dtype=dtype), attention_calls


def test_the_cards_are_strict(cards):
    def check():
        x, side, seen = torch.ones(4, device="cuda"), torch.cuda.Stream(), []
        with pytest.raises(RuntimeError, match="Missing wait"), torch.cuda.stream(side):
            x + 1
        pinned = x.to("cpu", non_blocking=True)
        assert pinned.is_pinned() and pinned.isnan().all()
        torch.cuda.synchronize()
        assert pinned.eq(1).all()
        pinned.to("cuda", non_blocking=True), pinned.zero_()
        with pytest.raises(RuntimeError, match="host wrote to pinned memory"):
            torch.cuda.synchronize()
        with pytest.raises(RuntimeError, match="same device"):
            torch.cat([x, torch.ones(4)])
        with pytest.raises(RuntimeError, match="No backend"):
            dist.all_reduce(torch.ones(1))
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_device()))
        thread.start(), thread.join()
        return x.device.index, *seen

    assert cards.call(check) == [(0, 0), (1, 0)]


class Encoder(nn.Module):
    """torch's own attention layer, with a bias that stays in fp32."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(16, 4)
        self.register_buffer("bias", 3 * torch.randn(8, 8))

    def forward(self, x):
        return self.head(self.encoder(x, mask=self.bias))


def with_masks():
    """Models, each with a batch that has no mask in fp32, and one that has."""
    generator = torch.Generator().manual_seed(0)
    x, ids, image = (
        torch.randn(2, 8, 16, generator=generator),
        *map(tiny.inputs, ["llama", "pixart"]),
    )
    lowest = torch.finfo(torch.float32).min
    causal = torch.full((2, 1, 16, 16), lowest).triu(1)
    bias = torch.randn(2, 1, 5, generator=generator)
    yield Encoder, {"x": x}, {"x": x}
    yield partial(tiny.build, "llama"), ids, ids | {"attention_mask": causal}
    yield partial(tiny.build, "pixart"), image, image | {"encoder_attention_mask": bias}


@pytest.mark.parametrize(("card", "release"), CARDS)
def test_an_fp32_mask_beside_half_queries_also_in_a_later_batch(cards, card, release):
    def check():
        with being(card, release) as (config, kernels):
            for build, first, later in with_masks():
                model = dt.fsdp_wrapper(build(), config(recompute="full"))
                step(model, share(first))
                assert error(step(model, share(later))[1], step(build(), later)[1]) < 0.06
            return set(kernels)

    kernels = cards.call(check)[0]
    assert "MATH" not in kernels
    assert ("CUDNN_ATTENTION" in kernels) == ((card, release) == ("H100", "2.14"))


def test_an_fp32_mask_in_a_compiled_block_and_in_inference_mode(cards):
    def check():
        build, _, batch = list(with_masks())[1]
        model = dt.fsdp_wrapper(build(), dt.FSDPConfig(compile=True))
        assert error(step(model, share(batch))[1], step(build(), batch)[1]) < 0.06
        q, mask = torch.randn(1, 2, 4, 8), torch.randn(4, 4)
        with torch.inference_mode():
            out = F.scaled_dot_product_attention(*[q.cuda().bfloat16()] * 3, mask.cuda())
        assert (out.cpu() - F.scaled_dot_product_attention(q, q, q, mask)).abs().max() < 0.05

    cards.call(check)


@pytest.mark.parametrize(("card", "release"), CARDS)
def test_grouped_heads_never_get_the_quadratic_kernel(cards, card, release):
    def check():
        batch = tiny.inputs("llama")
        expected = step(tiny.build("llama"), batch)[0]
        with being(card, release) as (config, kernels):
            for each in config(), fp32():
                model = dt.fsdp_wrapper(tiny.build("llama"), each)
                loss, _ = dt.causal_lm_loss(model, {k: v.cuda() for k, v in batch.items()})
                loss.backward()
                assert loss.item() == pytest.approx(expected, rel=0.02)
            return kernels

    assert all(kernels and "MATH" not in kernels for kernels in cards.call(check))


@pytest.mark.parametrize(("card", "release"), CARDS)
def test_cudnn_runs_only_where_torch_would_take_it(cards, card, release):
    def check():
        with being(card, release):
            return check_kernel("cuda")

    assert ("cuDNN" in cards.call(check)[0]) == ((card, release) == ("H100", "2.14"))


def test_a_rank_opens_no_context_on_another_card(cards, tmp_path):
    def check():
        model = dt.fsdp_wrapper(tiny.build("llama", hidden_size=256))
        optimizer, data = torch.optim.AdamW(model.parameters()), tiny.samples("llama")
        loader = dt.make_loader(data, 4, num_workers=1)
        dt.Trainer(model, optimizer, dt.causal_lm_loss, loader).fit(1)
        checkpointer = dt.Checkpointer(tmp_path, {"model": model})
        checkpointer.save(1, overlap=True)
        checkpointer.wait()
        return [index for index in range(2) if torch._C._cuda_hasPrimaryContext(index)]

    assert cards.call(check) == [[0], [1]]


def test_a_norm_in_fp32_takes_a_half_input(cards):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), Norm(8), nn.Linear(8, 8))
        model._keep_in_fp32_modules = ["1"]
        return model

    class Norm(nn.LayerNorm):
        pass

    def check():
        batch = {"input": torch.arange(32.0).view(4, 8).sin()}
        model = dt.fsdp_wrapper(build())
        return [error(step(model, share(batch))[1], step(build(), batch)[1]) for _ in range(2)]

    assert max(cards.call(check)[0]) < 0.03


def test_a_sharded_heads_gradient_is_a_product_in_half_precision(cards):
    class Factors(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.addmm.dtype_out:
                self.dtypes = args[1].dtype, args[2].dtype
            return func(*args, **kwargs or {})

    def check():
        model, ids = dt.fsdp_wrapper(tiny.build("llama")), torch.ones(1, 8, device="cuda").long()
        with Factors() as factors:
            loss, _ = dt.causal_lm_loss(model, {"input_ids": ids, "labels": ids})
        loss.backward()
        return factors.dtypes

    assert cards.call(check)[0] == (torch.bfloat16, torch.bfloat16)


def test_a_barrier_is_silent(cards, capfd):
    cards.run("dist.barrier()")
    assert not capfd.readouterr().err


def test_flops_of_grouped_heads_need_no_formula_that_old_releases_lack(cards):
    def as_in_2_10(query, key, value, stock=flop_counter.sdpa_flop_count):
        assert query[1] == key[1] == value[1]
        return stock(query, key, value)

    def check():
        q, k = (torch.randn(1, n, 6, 8, device="cuda").bfloat16().requires_grad_() for n in (4, 2))
        with patch.object(flop_counter, "sdpa_flop_count", as_in_2_10), FlopCounter() as counter:
            F.scaled_dot_product_attention(q, k, k, enable_gqa=True).sum().backward()
        return counter.failure, counter.total

    assert cards.call(check)[0] == (None, 12 * 4 * 6 * 6 * 8)


def test_a_card_without_bf16_says_what_to_pass_and_that_trains(cards):
    def check():
        with being("T4", "2.10") as (config, _):
            with pytest.raises(dt.ConfigError, match=r"mixed_precision_dtype=torch\.float16"):
                dt.fsdp_wrapper(tiny.build("llama"))
            with pytest.raises(dt.ConfigError, match=r"Tesla T4 has 7\.5"):
                dt.fsdp_wrapper(tiny.build("llama"), config(fp8_matmul=True))
            model = dt.fsdp_wrapper(tiny.build("llama"), config())
            optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
            data = dt.make_loader(tiny.samples("llama"), 8)
            return dt.Trainer(model, optimizer, dt.causal_lm_loss, data).fit(6)["loss"]

    losses = cards.call(check)[0]
    assert losses[-1] < 0.9 * losses[0]


def test_the_doctor_trains_on_a_t4(cards, tmp_path):
    from dtrain_nb.cli.training_check import check_training

    def check():
        with being("T4", "2.10"):
            return check_training(str(tmp_path))

    assert "float16" in cards.call(check)[0].split()


def test_a_step_with_cached_modulation_does_not_wait_for_the_card(cards):
    from tests.sharding.test_modulation import adapted

    def check():
        model = dt.fsdp_wrapper(adapted(), dt.FSDPConfig(cache_modulation=True, recompute="full"))
        samples = [
            sample | {"prompt_mask": torch.ones(5).bool()} for sample in tiny.samples("qwen_image")
        ]
        (batch,) = next(iter(dt.make_loader(samples, 4)))
        dt.flow_matching_loss(model, batch).backward()
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = dt.flow_matching_loss(model, batch)
            loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return loss.isfinite().item()

    assert all(cards.call(check))


def test_the_benchmarks_peer_runs_on_the_oldest_transformers(cards):
    def check():
        from transformers import PreTrainedModel

        from benchmarks import gpu_language

        enable = PreTrainedModel.activation_checkpointing_enable
        with pytest.MonkeyPatch.context() as old:
            old.delattr(PreTrainedModel, "activation_checkpointing_enable")
            old.setattr(PreTrainedModel, "gradient_checkpointing_enable", enable)
            job = gpu_language.Job(16, layers=1, tiny=True)
            model, _ = gpu_language.stock(job, dt.init_distributed().device)
        return model.is_gradient_checkpointing

    assert all(cards.call(check))
