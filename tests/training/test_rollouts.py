"""GRPO on text: `make_rollouts` and `grpo_loss` against the formula, on any ranks."""

import math
import warnings
from functools import partial

import pytest
import torch

import dtrain_nb as dt
from tests import architectures
from tests import language_models as made
from tests.attention.models import refused, shard
from tests.data.text.common import make_tokenizer
from tests.training import toy
from tests.training.objectives.test_post_training import (
    LAYOUTS,
    assert_step,
    dense,
    first_step,
    split,
    stock,
    with_lora,
)

PROMPTS = [
    "A list is",
    [{"role": "user", "content": "What is a type?"}],
    {"prompt": "Objects of some other kind", "answer": 3},
]
ENDS = list(range(100, 160))  # so many that answers differ in length


def base(prefix="Llama", **options):
    model = made.decoder(prefix, vocab_size=512, **options)
    # As downloads have them. They must not reach the sampler.
    model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=2.0)
    model.generation_config.eos_token_id = ENDS
    return model


def letters(prompts, answers):
    return {"e": [text.count("e") for text in answers], "size": [len(t) / 9 for t in answers]}


def rollouts(model, reward_fn=letters, **options):
    options = {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6} | options
    return dt.make_rollouts(model, PROMPTS, reward_fn, tokenizer=make_tokenizer(), **options)


def documents_in(batch):
    for ids, labels, mask in zip(
        *map(batch.get, ("input_ids", "labels", "attention_mask")), strict=True
    ):
        yield ids[(labels < 0) & (mask == 1)], labels[labels >= 0]


def trainer_for(model, data, **options):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.02)
    return dt.Trainer(model, optimizer, dt.grpo_loss, data, **options)


def test_a_step_is_the_formula_on_any_ranks(pools):
    def run(degree, accumulation):
        model = split(shard(with_lora(base(), lora_dropout=0.5), recompute="full"), degree)[0]
        data = rollouts(model, temperature=0.8, grad_accumulation=accumulation)
        return first_step(model, partial(dt.grpo_loss, kl_weight=0.1), data)

    plain, frozen = with_lora(base()), base().requires_grad_(False)
    documents = [*documents_in(rollouts(plain, temperature=0.8).next_step()[0])]
    assert len({len(answer) for _, answer in documents}) > 2
    texts = [make_tokenizer().decode(a, skip_special_tokens=True) for _, a in documents]
    parts = torch.tensor([*letters(None, texts).values()])
    rewards = parts.sum(0).view(2, 4)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
    terms = []
    for document, advantage in zip(documents, advantages.flatten(), strict=True):
        now, before = stock(plain, document, 0.8), stock(frozen, document, 0.8)
        kl = (before - now).exp() - (before - now) - 1
        terms.append(0.1 * kl - advantage * (now - now.detach()).exp())
    for ranks, degree, accumulation in LAYOUTS:
        found = pools(ranks).call(run, degree, accumulation)[-1]
        assert_step(found, plain, torch.cat(terms).mean())
        assert found[0]["ratio"] == 1 and found[0]["sampling_gap"] < 1e-5
        assert found[0]["reward"] == pytest.approx(rewards.mean().item())
        assert found[0]["reward_e"] == pytest.approx(parts[0].mean().item())


def test_weights_that_have_moved_give_the_clipped_objective():
    model, sampler = with_lora(base()), with_lora(base())
    (batch,) = rollouts(model).next_step()
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1.05 if weight.requires_grad else 1)
    terms = []
    for document, advantage in zip(documents_in(batch), batch["advantages"], strict=True):
        ratio = (stock(model, document) - stock(sampler, document)).exp()
        terms.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    result, loss = dt.grpo_loss(model, batch), torch.cat(terms).mean()
    assert 0 < result["clipped"] < 1
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    found, wanted = (torch.autograd.grad(each, weights) for each in (result["loss"], loss))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def test_tokens_are_drawn_from_the_distribution_that_trains():
    model = base(initializer_range=0.5)
    options = {"prompts_per_step": 1, "group_size": 2000, "max_new_tokens": 1, "temperature": 1.3}
    documents = [*documents_in(rollouts(model, **options).next_step()[0])]
    shares = torch.cat([answer for _, answer in documents]).bincount(minlength=512) / 2000
    chances = dense(model, documents[0], 1.3)[0].exp()
    assert 0.05 < chances.max() < 0.9
    assert ((shares - chances).abs() < 4 * (chances / 2000).sqrt() + 1e-3).all()


@pytest.mark.parametrize(
    "build",
    [
        partial(base, "Mistral", sliding_window=3),
        partial(base, "Gemma2", sliding_window=3, attn_implementation="eager"),
        lambda: architectures.published_model("qwen3_5_text")[0],
        lambda: made.gpt2().train(),
    ],
    ids=["window", "eager", "hybrid", "learned positions"],
)
def test_the_sampler_and_the_loss_agree(build):
    model = build()
    model.resize_token_embeddings(512, mean_resizing=False)
    options = {"tokenizer": make_tokenizer(), "prompts_per_step": 2, "max_new_tokens": 3}
    data = dt.make_rollouts(model, ["<s>A", "<s>A list is"], letters, **options)
    assert dt.grpo_loss(model, data.next_step()[0])["sampling_gap"] < 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_first_ratio_is_1_in_bf16_with_quantize_and_without_gathering(pools, device):
    def run(degree, **options):
        model = shard(with_lora(base()), mixed_precision_dtype=torch.bfloat16, **options)
        data = rollouts(split(model, degree)[0], grad_accumulation=2, updates=2)
        history = trainer_for(model, data).fit(3)
        return [ratio == 1 for ratio in history["ratio"]], history["sampling_gap"][0]

    for degree, options in (1, {"quantize": "int8"}), (2, {"gather_for_sampling": False}):
        for exact, gap in pools(2, device).call(partial(run, degree, **options)):
            assert exact == [True, False, True] and gap < 0.1


def test_the_first_ratio_is_1_with_compile(pools):
    def run():
        model = with_lora(base(num_hidden_layers=1), target_modules=["v_proj"])
        model = shard(model, compile=True)
        history = trainer_for(model, rollouts(model)).fit(2)
        return history["ratio"], max(history["sampling_gap"])

    ((ratios, gap),) = pools(1).call(run)
    assert ratios == [1, 1] and gap < 1e-5


@pytest.mark.parametrize("updates", [1, 2])
def test_a_run_is_the_same_across_a_resume_on_other_ranks(pools, tmp_path, updates):
    def run(steps, folder):
        model = shard(with_lora(base()))
        data = rollouts(model, updates=updates, grad_accumulation=2)
        history = trainer_for(model, data, checkpoint_dir=folder).fit(steps)
        return {name: history[name] for name in ("reward", "loss", "grad_norm", "ratio")}

    (wanted,) = pools(1).call(run, 5, None)
    pools(2).call(run, 3, tmp_path)
    torch.testing.assert_close(pools(3).call(run, 5, tmp_path)[2], wanted, rtol=1e-3, atol=1e-4)
    (saved,) = dt.load_runs(tmp_path).values()
    assert saved.curves["reward_size"]["step"] == [1, 2, 3, 4, 5]
    assert {"best", "worst"} < {sample["caption"] for sample in saved.samples}


def test_a_reward_that_fails_costs_its_sample_on_any_ranks(pools):
    def flaky(prompts, answers):
        if any(len(text) % 4 == 0 for text in answers):
            raise TimeoutError("the judge is away")
        return [math.nan if len(text) % 4 == 1 else len(text) for text in answers]

    def run():
        model = shard(with_lora(base()))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            history = trainer_for(model, rollouts(model, flaky, group_size=8)).fit(2)
        told = [str(each.message) for each in caught if "no reward" in str(each.message)]
        return {name: history[name] for name in ("reward", "failed_rewards", "grad_norm")}, told

    (wanted, told), (found, _) = pools(1).call(run)[0], pools(3).call(run)[1]
    toy.assert_same(found, wanted)
    assert all(0 < share < 1 for share in found["failed_rewards"])
    assert sorted("the judge is away" in message for message in told) == [False, True]


def test_the_reward_function_can_be_replaced_and_equal_rewards_teach_nothing(pools):
    def run():
        model = shard(with_lora(base()))
        trainer = trainer_for(model, rollouts(model, lambda prompts, answers: 1 / 0))
        with pytest.raises(dt.DtrainError, match="ZeroDivisionError"):
            trainer.fit(1)
        trainer.data.reward_fn = lambda prompts, answers: [0.5]
        with refused("a number for each sample"):
            trainer.fit(1)
        trainer.data.reward_fn = lambda prompts, _: [0.1 * (p in PROMPTS) for p in prompts]
        with warnings.catch_warnings(record=True) as caught:
            trainer.fit(1)
        trainer.data.reward_fn = letters
        return dict(trainer.fit(2)), [str(each.message) for each in caught]

    history, told = pools(2).call(run)[0]
    assert history["equal_groups"] == [1, 0] and history["reward"][0] == pytest.approx(0.1)
    assert history["grad_norm"][0] == 0 < history["grad_norm"][1]
    assert any("all rewards were equal" in message for message in told)


def test_an_answer_ends_at_a_stop_string():
    (batch,) = rollouts(base(), stop_strings=["e"], eos_token_id=1, max_new_tokens=40).next_step()
    for _, answer in documents_in(batch):
        assert "e" in make_tokenizer().decode(answer[-1]) or answer[-1] == 1
        assert "e" not in make_tokenizer().decode(answer[:-1], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "num_beams"),
        ({"do_sample": False}, "do_sample"),
        ({"group_size": 1}, "group_size"),
        ({"temperature": 0}, "above 0"),
        ({"max_new_tokens": 10**6}, "lower max_new_tokens"),
        ({"reward_fn": [letters]}, "return a dict"),
    ],
)
def test_bad_options_are_refused_before_sampling(options, message):
    with refused(message):
        rollouts(base(), **options)


def test_another_models_tokenizer_is_refused_before_sampling():
    with refused("its own tokenizer"):
        rollouts(made.decoder("Llama", vocab_size=16))
