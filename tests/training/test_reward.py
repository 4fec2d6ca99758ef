"""Flow-GRPO through `make_rollouts`, and in a loop of the user's own."""

from functools import partial

import numpy as np
import pytest
import torch
from diffusers import QwenImageTransformer2DModel
from peft import LoraConfig

from dtrain_nb import (
    ConfigError,
    FSDPConfig,
    SequenceParallel,
    Trainer,
    fsdp_wrapper,
    grpo_loss,
    make_rollouts,
    sample_randn,
)
from dtrain_nb.checkpoint.snapshot import DivergedError
from dtrain_nb.metrics.store import Store
from dtrain_nb.notebook.dashboard import Dashboard
from dtrain_nb.runtime import events
from dtrain_nb.runtime.tensors import whole_tensor
from dtrain_nb.training.rollouts.scoring import score
from tests import tiny_pipelines
from tests.training.test_flow_policy import FLOWS
from tests.training.test_samples import options_of

PROMPTS = ["a fox", "an owl", {"prompt": "a wide fox", "width": 48}]
SAMPLING = {"height": 32, "width": 32, "num_inference_steps": 3, "max_sequence_length": 12}
GROUP, KL_WEIGHT = 3, 0.5


@pytest.fixture(autouse=True)
def scratch_logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def brightness(prompts, samples):
    return [np.mean(sample) for sample in samples]


def with_lora(name="sd3"):
    pipeline = tiny_pipelines.build(name)
    torch.manual_seed(0)
    lora = LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False)
    pipeline.transformer.add_adapter(lora)
    return pipeline


def adapter_of(model):
    return {k: whole_tensor(p).clone() for k, p in model.named_parameters() if p.requires_grad}


def train(steps, folder=None, split=False, **options):
    """What `steps` of plain gradient descent have subtracted from the adapter."""
    pipeline = with_lora()
    model = fsdp_wrapper(pipeline.transformer, FSDPConfig(mixed_precision_dtype=None))
    if split:
        SequenceParallel("ulysses_attn").apply(model)
    options |= {"prompts_per_step": 3, "group_size": GROUP, **SAMPLING}
    data = make_rollouts(model, PROMPTS, brightness, pipeline=pipeline, **options)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1)
    loss_fn, start = partial(grpo_loss, kl_weight=KL_WEIGHT), adapter_of(model)
    saving = {"checkpoint_dir": folder, "save_every": 1} if folder else {}
    Trainer(model, optimizer, loss_fn, data, **saving).fit(steps)
    return {name: start[name] - weight for name, weight in adapter_of(model).items()}


def assert_alike(found, expected):
    found, expected = (torch.cat([x.flatten() for x in d.values()]) for d in (found, expected))
    assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.fixture(scope="module")
def papers_gradient():
    """The first step's gradient, from the stock parts. Only the seeds come from the loader."""
    pipeline, base = with_lora(), tiny_pipelines.build("sd3").transformer
    model, options = pipeline.transformer, {"prompts_per_step": 3, "group_size": GROUP}
    data = make_rollouts(model, PROMPTS, brightness, pipeline=pipeline, **options, **SAMPLING)
    seeds = {}
    for batch in data.next_step():
        seeds.update(zip(batch.indices, batch["sample_seed"].tolist(), strict=True))
    pipeline.scheduler.set_timesteps(3)
    sigmas, rewards, logprobs, kls = pipeline.scheduler.sigmas, [], [], []
    for place, seed in sorted(seeds.items()):
        row = PROMPTS[int(data.describe(place)[-2])]
        row = row if isinstance(row, dict) else {"prompt": row, "width": 32}
        with torch.no_grad():
            good, bad, *pooled = pipeline.encode_prompt(
                row["prompt"], None, None, max_sequence_length=12
            )
        text = torch.cat([good, bad]), torch.cat(pooled)

        def step(model, x, t, dt, noise, text=text):
            good, bad = model(torch.cat([x, x]), *text, 1000 * t.expand(2)).sample
            v = bad + 7 * (good - bad)
            return x + (v + noise**2 / (2 * t) * (x + (1 - t) * v)) * dt

        randn = partial(sample_randn, {"sample_seed": [seed]})
        x = randn(torch.empty(1, 4, 16, row["width"] // 2))
        for i, (t, dt) in enumerate(zip(sigmas, sigmas.diff(), strict=False)):
            if i == 2:
                x = step(model, x, t, dt, 0).detach()
                break
            noise = 0.7 * (t / (1 - sigmas[1])).sqrt()
            ours, theirs = (
                torch.distributions.Normal(step(m, x, t, dt, noise), noise * (-dt).sqrt())
                for m in (model, base)
            )
            x = (ours.mean + ours.stddev * randn(x, stream=f"step {i}")).detach()
            logprobs.append(ours.log_prob(x).mean())
            kls.append(torch.distributions.kl_divergence(ours, theirs).mean())
        vae = pipeline.vae
        image = vae.decode(x / vae.config.scaling_factor + vae.config.shift_factor).sample
        rewards += brightness([row], pipeline.image_processor.postprocess(image.detach()))
    groups = torch.tensor(rewards).view(-1, GROUP)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    gain = (advantages.view(-1, 1) * torch.stack(logprobs).view(-1, 2)).mean()
    (KL_WEIGHT * torch.stack(kls).mean() - gain).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    "ranks, options",
    [(1, {}), (2, {"grad_accumulation": 2}), (2, {"split": True}), (3, {"grad_accumulation": 2})],
)
def test_the_gradient_is_the_papers(pools, papers_gradient, ranks, options):
    assert_alike(pools(ranks).call(train, 1, **options)[0], papers_gradient)


@pytest.mark.parametrize("updates", [1, 2])
def test_a_run_resumes_on_another_number_of_ranks(pools, tmp_path, updates):
    whole = pools(1).call(train, 2, updates=updates)[0]
    pools(2).call(train, 1, tmp_path / "run", updates=updates)
    assert_alike(pools(3).call(train, 2, tmp_path / "run", updates=updates)[0], whole)


def small_trainer(reward_fn=brightness, updates=1, evaluates=False, **options):
    pipeline = with_lora()
    model, sizes = pipeline.transformer, {"prompts_per_step": 1, "group_size": 2, **SAMPLING}
    rollouts = partial(make_rollouts, model, ["a fox"], reward_fn, pipeline=pipeline, **sizes)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1)
    eval_data = rollouts(seed=1) if evaluates else None
    loss_fn = partial(grpo_loss, kl_weight=0.1)
    return Trainer(
        model, optimizer, loss_fn, rollouts(updates=updates), eval_data=eval_data, **options
    )


def test_a_rewind_into_a_round_trains_on_its_samples_again(tmp_path):
    trainer = small_trainer(updates=2, evaluates=True, checkpoint_dir=tmp_path, save_every=1)
    first = trainer.fit(3)
    trainer.rewind(1)
    again = trainer.fit(3)
    for name in "reward", "grad_norm", "ratio", "eval_reward":
        assert again[name] == first[name]


def test_weights_that_sample_nan_are_a_diverged_run(tmp_path, capsys):
    trainer = small_trainer(checkpoint_dir=tmp_path)
    trainer.fit(1)
    trainer.optimizer.param_groups[0]["lr"] = 1e30
    with pytest.raises(DivergedError, match="weights of step 2"):
        trainer.fit(3)
    assert "a sample of prompts[0]" in capsys.readouterr().out
    assert trainer.checkpointer.steps() == [1]


def test_keep_best_is_refused_for_rollouts(tmp_path):
    with pytest.raises(ConfigError, match="eval_reward"):
        small_trainer(evaluates=True, checkpoint_dir=tmp_path, keep_best=1)


def test_the_dashboard_plots_each_of_many_rewards(monkeypatch):
    def many(prompts, samples):
        return {part: brightness(prompts, samples) for part in "abcdef"}

    outputs = []
    dashboard = Dashboard(bool, False, lambda _, data, __: outputs.append(data), Store())
    monkeypatch.setattr(events, "publish", lambda _, event: dashboard.add(0, event))
    small_trainer(many).fit(2)
    dashboard.finish(None)
    shown = outputs[0]["text/html"]
    assert all(f">reward_{part} " in shown for part in "abcdef")  # the title of a plot
    assert 'alt="best"' in shown and 'alt="worst"' in shown


def test_a_sharded_judge_that_raises_on_one_rank_costs_one_sample(pools):
    def run():
        def judge(prompts, texts):
            torch.distributed.all_reduce(torch.zeros(3))
            return [int(text) for text in texts]

        texts = [["1", "two", "3"], ["4", "5"]][torch.distributed.get_rank()]
        return [each.total for each in score(judge, texts, texts)]

    np.testing.assert_equal(pools(2).call(run), [[1, np.nan, 3], [4, 5]])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", FLOWS)
@tiny_pipelines.small_sources()
def test_every_family_takes_a_step(name):
    pipeline, options = with_lora(name), options_of(name) | {"prompts_per_step": 1, "group_size": 2}
    if name == "wan_i2v":
        options["max_sequence_length"] = 512
    model, start = pipeline.transformer, adapter_of(pipeline.transformer)
    data = make_rollouts(model, ["a fox"], brightness, pipeline=pipeline, **options)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1)
    history = Trainer(model, optimizer, partial(grpo_loss, kl_weight=0.1), data).fit(1)
    assert history["sampling_gap"][0] == 0 and history["kl"][0] > 0
    assert any(not weight.equal(start[key]) for key, weight in adapter_of(model).items())


def own_loop(**options):
    """The ratios of each update, in two rounds of a loop that calls the sharded model itself."""
    torch.manual_seed(0)
    shape = {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 16}
    model = QwenImageTransformer2DModel(
        in_channels=4, out_channels=1, joint_attention_dim=16, axes_dims_rope=(4, 6, 6), **shape
    )
    model = fsdp_wrapper(model, FSDPConfig(**{"mixed_precision_dtype": None, **options}))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(torch.distributed.get_rank())
    prompts, ratios = torch.eye(6, 16)[:, None], []

    def policy(x, t):
        time, sizes = x.new_full((6,), t), [[(1, 4, 4)]] * 6
        velocity = model(x, prompts, timestep=time, img_shapes=sizes).sample
        return torch.distributions.Normal(x - velocity / 2, 0.35)

    for _ in range(2):
        x, steps = torch.randn(6, 16, 4), []
        with torch.no_grad():
            for t in 1.0, 0.5:
                step = policy(x, t)
                chosen = step.sample()
                steps.append((x, t, chosen, step.log_prob(chosen).sum((1, 2))))
                x = chosen
        for x, t, chosen, sampled in steps:
            ratio = (policy(x, t).log_prob(chosen).sum((1, 2)) - sampled).exp()
            (ratio * torch.randn(6)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            ratios.append(ratio.detach())
    return ratios


@pytest.mark.timeout(900)  # for a cold inductor cache
@pytest.mark.parametrize(
    "options",
    [
        {"recompute": "full"},
        {"mixed_precision_dtype": torch.bfloat16, "compile": True},
    ],
    ids=["recomputed", "compiled"],
)
def test_an_own_loops_ratio_is_exactly_one_at_the_first_update(pools, options):
    for ratios in pools(2).call(own_loop, **options):
        assert [(ratio == 1).sum() for ratio in ratios] == [6, 0, 6, 0]
