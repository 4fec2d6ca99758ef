import threading
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

from dtrain_nb import ConfigError, FSDPConfig, fsdp_wrapper, init_distributed, plan_memory
from dtrain_nb.sharding.planner import planner
from dtrain_nb.sharding.planner.cards import Card, parse_card
from dtrain_nb.sharding.planner.planner import (
    GIB,
    USABLE,
    Estimator,
    MemoryPlan,
    MemorySetting,
    PlanRequest,
    search,
)
from dtrain_nb.sharding.planner.simulation import BATCH_SIZES, memory_curve, shorten, simulate
from tests import tiny
from tests.sharding.common import Homemade, allocated, homemade_inputs, loss_of


def estimate(request):
    return search(Estimator(request))


def allocator_peak(config, batch):
    """What a real step with AdamW takes from torch's CPU allocator, by the profiler's account."""
    model = fsdp_wrapper(Homemade(depth=7), config)
    lasting = 3 * sum(p.to_local().nbytes for p in model.parameters())
    return lasting + allocated(lambda: loss_of(model, homemade_inputs(batch, 64)).backward()).max()


def test_a_plan_made_in_a_live_rank_predicts_real_steps(pools):
    def check():
        plan = None
        if init_distributed().rank == 0:
            job = partial(Homemade, depth=7), partial(homemade_inputs, length=64)
            plan = plan_memory(*job, world_size=2, memory="8MB")
        return plan, {mode: allocator_peak(FSDPConfig(recompute=mode), 40) for mode in modes}

    modes = ("none", "selective", "attention", "full")
    plan, measured = pools(2).call(check)[0]
    for setting in plan.settings[:4]:
        assert sum(setting.peak(40).values()) == pytest.approx(measured[setting.name], rel=0.1)

    batches = [row["batch"] for row in plan.rows]
    assert batches == sorted(batches) and plan.batch_size == batches[-1]
    assert plan.config == FSDPConfig(recompute="offload")
    assert plan.config_for(batches[0]) == FSDPConfig()
    for setting, batch in zip(plan.settings, batches, strict=True):
        here, beyond = (sum(setting.peak(n).values()) for n in (batch, batch + 1))
        assert here <= USABLE * plan.memory < beyond


def test_five_blocks_stand_in_for_many(pools):
    def peaks(shortened):
        model, config = Homemade(depth=8), FSDPConfig(recompute="offload")
        repeats = shorten(model, config) if shortened else {}
        assert len(model.blocks) == (5 if shortened else 8)
        job = model, repeats, config, init_distributed(), Card(GIB)
        curve = memory_curve(*(simulate(*job, homemade_inputs(n)) for n in BATCH_SIZES))
        return [(curve.fixed + curve.gradients + n * curve.per_sample).max() for n in (1, 1000)]

    short, full = pools(1).call(lambda: (peaks(True), peaks(False)))[0]
    assert short == full


def test_lora_sequence_degree_and_accumulation(pools):
    def plan(**options):
        with patch.object(planner, "RECOMPUTE_MODES", ("none",)):
            build = partial(tiny.build, "llama", num_hidden_layers=1)
            batch = partial(tiny.inputs, "llama", seq=4096)
            request = PlanRequest(build, batch, 1, Card(80 * GIB), FSDPConfig(), **options)
            return estimate(request).settings[0].peak(1)

    def check():
        from peft import LoraConfig

        base = plan()
        assert base["activations"] < 4096**2  # no mask of that size was built
        lora = plan(lora=LoraConfig(r=1), optimizer=torch.optim.SGD)
        assert lora["parameters"] < base["parameters"] and lora["optimizer"] == 0
        split = plan(sequence_degree=4, grad_accumulation=2)
        assert split["activations"] == base["activations"] / 4
        assert split["gradients"] == split["optimizer"] / 2 > base["gradients"]

    pools(1).call(check)


def test_cpu_offload_is_offered_only_when_nothing_else_fits(pools):
    def plan(memory):
        def build():
            return nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(64)))  # 16 GiB to train

        request = PlanRequest(build, lambda n: torch.zeros(n, 4096), 1, Card(memory), FSDPConfig())
        return estimate(request)

    small = pools(1).call(plan, 4 * GIB)[0]
    assert small.config.cpu_offload and small.rows[0]["batch"] == 0
    assert small.rows[0]["optimizer"] == pytest.approx(12 * GIB, rel=0.01)


class Wide(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        return x + self.mlp(x)


def adapted(width, depth):
    """Frozen bf16 matrices, and biases that train."""
    model = nn.Sequential(*(Wide(width) for _ in range(depth)))
    for name, parameter in model.named_parameters():
        if name.endswith("weight"):
            parameter.requires_grad_(False).data = parameter.data.bfloat16()
    return model


@pytest.mark.parametrize(
    "options, tokens",
    [({"quantize": "nf4"}, 8), ({"cpu_offload": "frozen"}, 8), ({"tile_tokens": 128}, 256)],
)
def test_each_option_is_predicted(pools, options, tokens):
    def check():
        config, batch = (
            FSDPConfig(recompute="full", **options),
            lambda n: torch.ones(n, tokens, 256),
        )
        request = PlanRequest(partial(adapted, 256, 6), batch, 1, Card(GIB), config)
        predicted = sum(Estimator(request).setting(config).peak(4).values())
        model = fsdp_wrapper(adapted(256, 6), config)
        kept = (p for p in model.parameters() if p.requires_grad or not config.cpu_offload)
        lasting = sum(p.to_local().nbytes * (1 + 2 * p.requires_grad) for p in kept)
        working = allocated(lambda: model(batch(4)).square().mean().backward()).max()
        return predicted, lasting + working

    predicted, measured = pools(1).call(check)[0]
    assert predicted == pytest.approx(measured, rel=0.1)


def test_exact_options_come_first_and_those_that_round_apart(pools):
    def plan(depth, tokens):
        job = partial(adapted, 4096, depth), lambda n: torch.empty(n, tokens, 4096)
        with patch.object(planner, "RECOMPUTE_MODES", ("none", "full")):
            return estimate(PlanRequest(*job, 1, Card(12 * GIB), FSDPConfig()))

    heavy = pools(1).call(plan, 64, 512)[0]  # 16 GiB of weights
    assert heavy.fastest == FSDPConfig(cpu_offload="frozen")
    assert not any(setting.config.quantize for setting in heavy.settings)
    assert heavy.rounded.fastest == FSDPConfig(quantize="int8")
    assert heavy.rounded.config == FSDPConfig(quantize="nf4", recompute="full")
    assert "full + nf4" in repr(heavy).partition("These round")[2]


def test_a_long_sample_gets_tiles(pools):
    def plan():
        job = partial(adapted, 256, 2), lambda n: torch.empty(n, 2**15, 256)
        with patch.object(planner, "RECOMPUTE_MODES", ("none", "full")):
            request = PlanRequest(*job, 1, Card(300 * 2**20), FSDPConfig(quantize="int8"))
            return estimate(request)

    long = pools(1).call(plan)[0]
    assert long.fastest.tile_tokens == 4096 and long.rounded is None


def test_a_language_models_logits_are_planned_in_chunks(pools):
    def check():
        build = partial(tiny.build, "llama", num_hidden_layers=1, vocab_size=2**17)
        request = PlanRequest(
            build, partial(tiny.inputs, "llama", seq=2**15), 1, Card(GIB), FSDPConfig()
        )
        return sum(Estimator(request).setting(FSDPConfig()).peak(1).values())

    assert GIB < pools(1).call(check)[0] < 2 * GIB  # all logits would be 16 GiB in fp32


def test_attention_is_planned_with_the_kernel_of_the_card(pools):
    def activations(card, head_dim, dtype=torch.float16, **settings):
        build = partial(tiny.build, "llama", num_hidden_layers=1, head_dim=head_dim, **settings)
        config = FSDPConfig(mixed_precision_dtype=dtype)
        batch = partial(tiny.inputs, "llama", seq=4096)
        request = PlanRequest(build, batch, 1, parse_card(card), config)
        return Estimator(request).setting(config).peak(1)["activations"]

    def check():
        scores = 4 * 4096**2 * 4  # four heads in fp32
        assert activations("H100", 16) < activations("T4", 16) < scores / 4  # repeated heads
        assert activations("H100", 12) < scores / 4 and activations("T4", 12) > scores
        assert activations("T4", 16, None) < scores / 4
        assert activations("RTX 4090", 16, attention_dropout=0.1) < scores / 4

    pools(1).call(check)


def test_cached_modulation_and_compiling_are_proposed(pools):
    def plan(targets):
        from peft import LoraConfig

        job = partial(tiny.build, "qwen_image"), partial(tiny.inputs, "qwen_image")
        with patch.object(planner, "RECOMPUTE_MODES", ("full",)):
            lora = LoraConfig(r=2, target_modules=targets)
            return estimate(PlanRequest(*job, 1, Card(GIB), FSDPConfig(), lora))

    cached, everywhere = pools(1).call(lambda: (plan(["to_q"]), plan("all-linear")))[0]
    assert cached.fastest.cache_modulation and cached.rounded.fastest.cache_modulation
    assert not everywhere.fastest.cache_modulation and "compile=True" in repr(cached)


def test_a_plan_shows_itself_even_when_nothing_fits():
    config = FSDPConfig(block_types="<b>")
    setting = MemorySetting(config, np.array([[4.0, 4, 8, 2]]) * GIB)
    plan = MemoryPlan([setting], 8, 16 * GIB)
    assert plan.batch_size == 0 and "Nothing fits on 8 × 16 GiB" in repr(plan)
    with pytest.raises(ConfigError, match=r"needs devices of 20\.0 GiB"):
        _ = plan.config
    assert [bar.get_width() for bar in plan.plot().axes[0].patches] == [4, 4, 8, 2]
    html = MemoryPlan([setting], 8, 24 * GIB)._repr_html_()
    assert ">8.00</td>" in html and "image/png" in html and "<b>" not in html


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"memory": 24}, '"24GB"'),
        ({"memory": "lots"}, '"24GB"'),
        ({"memory": "A100"}, "V100 32GB"),
        ({"memory": "T4"}, "T4 has no bf16.*float16"),
        ({"world_size": 0}, "at least 1"),
        ({"sequence_degree": 3}, "multiple of sequence_degree=3"),
        ({"build_model": nn.Linear(1, 1)}, "must be a function"),
        ({"build_batch": partial(print, threading.Lock())}, "another process"),
        (
            {"build_batch": lambda n: {"wrong": torch.zeros(n)}},
            "(?s)unexpected keyword.*build_batch",
        ),
    ],
)
def test_bad_arguments(changes, message):
    request = {"build_model": Homemade, "build_batch": homemade_inputs, "world_size": 8}
    with pytest.raises(ConfigError, match=message):
        plan_memory(**{**request, "memory": "24GB", **changes})
