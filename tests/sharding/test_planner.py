import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from dtrain_nb import ConfigError, FSDPConfig, fsdp_wrapper, init_distributed, plan_memory
from dtrain_nb.sharding.estimate import Question, estimate
from dtrain_nb.sharding.plan import GIB, USABLE, MemoryPlan, Setting
from dtrain_nb.sharding.simulation import shorten, simulate
from tests import tiny
from tests.sharding.common import Homemade, homemade_inputs, loss_of


def allocator_peak(config, batch):
    """What a real step with AdamW takes from torch's CPU allocator, by the profiler's account."""
    model = fsdp_wrapper(Homemade(depth=7), config)
    lasting = 3 * sum(p.to_local().nbytes for p in model.parameters())
    with torch.profiler.profile(profile_memory=True) as profile:
        loss_of(model, homemade_inputs(batch, length=64)).backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return lasting + np.cumsum(changes).max()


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
        curve = simulate(model, repeats, config, init_distributed(), homemade_inputs)
        return [(curve.fixed + curve.gradients + n * curve.per_sample).max() for n in (1, 1000)]

    short, full = pools(1).call(lambda: (peaks(True), peaks(False)))[0]
    assert short == full


def test_lora_sequence_degree_and_accumulation(pools):
    def plan(**options):
        from dtrain_nb.sharding import estimate as module

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, "RECOMPUTE_MODES", ("none",))
            build = partial(tiny.build, "llama", num_hidden_layers=1)
            batch = partial(tiny.inputs, "llama", seq=4096)
            return estimate(Question(build, batch, 1, 80 * GIB, FSDPConfig(), **options))[0].peak(1)

    def check():
        from peft import LoraConfig

        base = plan()
        assert base["activations"] < 4096**2  # no mask of that size was built
        lora = plan(lora=LoraConfig(r=1), optimizer=torch.optim.SGD)
        assert lora["parameters"] < base["parameters"] and lora["optimizer"] == 0
        split = plan(sequence_degree=4, grad_accumulation=2)
        assert split["activations"] < base["activations"] / 4
        assert split["gradients"] == split["optimizer"] / 2 > base["gradients"]

    pools(1).call(check)


def test_cpu_offload_is_offered_only_when_nothing_else_fits(pools):
    def plan(memory):
        def build():
            return nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(64)))  # 16 GiB to train

        question = Question(build, lambda n: torch.zeros(n, 4096), 1, memory, FSDPConfig())
        return MemoryPlan(estimate(question), 1, memory)

    small = pools(1).call(plan, 4 * GIB)[0]
    assert small.config.cpu_offload and small.rows[0]["batch"] == 0
    assert small.rows[0]["optimizer"] == pytest.approx(12 * GIB, rel=0.01)


def test_a_plan_shows_itself_even_when_nothing_fits():
    config = FSDPConfig(block_types="<b>")
    setting = Setting(config, np.array([[4.0, 4, 8, 2]]) * GIB)
    plan = MemoryPlan([setting], 8, 16 * GIB)
    assert plan.batch_size == 0 and "Nothing fits on 8 × 16 GiB" in repr(plan)
    with pytest.raises(ConfigError, match=r"needs devices of 20\.0 GiB"):
        _ = plan.config
    assert [bar.get_width() for bar in plan.plot().axes[0].patches] == [4, 4, 8, 2]
    html = MemoryPlan([setting], 8, 24 * GIB)._repr_html_()
    assert "<td>8.00</td>" in html and "image/png" in html and "<b>" not in html


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"memory": 24}, '"24GB"'),
        ({"memory": "lots"}, '"24GB"'),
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
def test_bad_questions(changes, message):
    question = {"build_model": Homemade, "build_batch": homemade_inputs, "world_size": 8}
    with pytest.raises(ConfigError, match=message):
        plan_memory(**{**question, "memory": "24GB", **changes})
