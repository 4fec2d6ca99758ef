"""`token_logprobs`, DPO and distillation against their formulas on the stock logits."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

import dtrain_nb as dt
from dtrain_nb.models import chunked_loss
from dtrain_nb.training.accumulation import evaluate
from dtrain_nb.training.objectives import preferences
from tests import architectures, tiny
from tests import language_models as made
from tests.attention.models import gradients, refused, relative, shard
from tests.training.objectives.test_language import Shapes

# Ranks, the sequence-parallel degree, and accumulation.
LAYOUTS = [(1, 1, 2), (2, 1, 2), (3, 1, 2), (2, 2, 2)]


def pair(seed):
    """A prompt and two answers, all of lengths that depend on `seed`."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 2 + seed % 5, 1 + seed % 4, 1 + (seed + 2) % 3
    prompt, *answers = (torch.randint(3, made.END, (n,), generator=generator) for n in sizes)
    return [(prompt, answer) for answer in answers]


def row(documents):
    return {
        "input_ids": torch.cat([torch.cat(document) for document in documents]),
        "labels": torch.cat([F.pad(a, (len(p), 0), value=-100) for p, a in documents]),
        "position_ids": torch.cat([torch.arange(len(p) + len(a)) for p, a in documents]),
    }


def pair_row(documents):
    sides = [
        torch.full((len(p) + len(a),), s) for (p, a), s in zip(documents, (1, -1), strict=True)
    ]
    return row(documents) | {"preference": torch.cat(sides)}


def collate(rows):
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return {k: pad([r[k] for r in rows], padding_value=-100 * (k == "labels")) for k in rows[0]}


def dense(model, document, temperature=1.0):
    """The stock model's whole distribution at each token of the answer."""
    prompt, _ = document
    logits = model(input_ids=torch.cat(document)[None], use_cache=False).logits[0]
    return (logits[len(prompt) - 1 : -1] / temperature).log_softmax(1)


def stock(model, document, temperature=1.0):
    return dense(model, document, temperature).gather(1, document[1][:, None])[:, 0]


def with_lora(model, trained=True, **options):
    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "init_lora_weights": not trained} | options
    return get_peft_model(model, LoraConfig(r=2, **options))


def llama(**options):
    return made.decoder("Llama", **options)


def first_step(model, loss_fn, data):
    """The metrics of one step of the trainer, and its gradient."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    found = []
    optimizer = torch.optim.SGD(trainable, 0.0)
    optimizer.register_step_pre_hook(lambda *_: found.append(gradients(model)))
    history = dt.Trainer(model, optimizer, loss_fn, data).fit(1)
    return {name: values[0] for name, values in history.items() if values}, found[0]


def assert_step(found, plain, loss):
    metrics, gradient = found
    plain.zero_grad()
    loss.backward(retain_graph=True)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=2e-5, abs=1e-6)
    assert relative(gradient, gradients(plain)) < 2e-5


def split(model, degree):
    sp = dt.SequenceParallel(degree=degree) if degree > 1 else None
    return (sp.apply(model) if sp else model), sp


PAIRS = [pair(seed) for seed in range(5)]
DOCUMENTS = [document for documents in PAIRS for document in documents]


def logprob_error(model, plain, batch, temperature=1.0):
    """The larger relative error: of the values, or of the gradient for random weights."""
    found = dt.token_logprobs(model, batch, temperature=temperature)
    labelled = batch["labels"] != -100
    assert not found[~labelled].any()
    wanted = torch.cat([stock(plain, document, temperature) for document in DOCUMENTS])
    weights = torch.randn(len(wanted), generator=torch.Generator().manual_seed(0))
    for values in found[labelled], wanted:
        (values.cpu() * weights).sum().backward()
    errors = relative(found[labelled].cpu(), wanted), relative(gradients(model), gradients(plain))
    return float(torch.tensor(errors).max())


MODELS = {
    "tied": partial(llama, tie_word_embeddings=True),
    "lora": lambda: with_lora(llama()),
    "lora on the head": lambda: with_lora(llama(), target_modules=["q_proj", "lm_head"]),
    "window": partial(made.decoder, "Mistral", sliding_window=3),
    "cap": partial(made.decoder, "Gemma3", sliding_window=4, final_logit_softcapping=2.0),
    "scale": lambda: with_lora(made.decoder("Granite", logits_scaling=4.0)),
    "experts": partial(made.decoder, "Mixtral", num_local_experts=4, output_router_logits=True),
    "eager": partial(llama, attn_implementation="eager"),
    "learned positions": lambda: made.gpt2().eval(),
    "hybrid": lambda: architectures.published_model("qwen3_5_text")[0],
    "learned mask": lambda: architectures.language_model("doge")[0],
    "vision-language": made.llava,
}


@pytest.mark.parametrize("name", MODELS)
def test_packed_and_padded_rows_take_any_gradient_in_chunks(monkeypatch, name):
    monkeypatch.setitem(chunked_loss.CHUNK_LOGITS, "cpu", 3 * 64)
    for rows in map(row, PAIRS), (row([document]) for document in DOCUMENTS):
        assert logprob_error(MODELS[name](), MODELS[name](), collate([*rows]), 0.7) < 2e-5


def test_left_padding_is_read_as_it_is():
    batch = {}
    for key in "input_ids", "labels":
        rows = [row([document])[key] for document in DOCUMENTS]
        batch[key] = torch.nn.utils.rnn.pad_sequence(rows, True, -100 * (key == "labels"), "left")
    batch["attention_mask"] = (batch["input_ids"] != 0).long()
    assert logprob_error(llama(), llama(), batch) < 2e-5


def test_no_pass_holds_all_logits_or_computes_a_prompt_twice(monkeypatch):
    monkeypatch.setitem(chunked_loss.CHUNK_LOGITS, "cpu", 3 * 72)
    prompt = torch.arange(3, 53)
    batch = collate([row([(prompt, torch.tensor([token, 5]))]) for token in range(6)])
    model, teacher, seen = llama(vocab_size=72), llama(vocab_size=72), []
    model.model.norm.register_forward_hook(lambda _, args, out: seen.append(out.shape[:2].numel()))
    with Shapes() as shapes:
        dt.token_logprobs(model, batch).square().sum().backward()
        dt.distillation_loss(model, batch, teacher=teacher)[0].backward()
    logits = [math.prod(shape) // 72 for shape in shapes.seen if shape[-1:] == (72,)]
    assert max(size for size in logits if size != 32) == 3  # the head's matrix has 32 rows
    assert seen == [128, 128]  # 49 + 6 × 3 tokens and their padding, in place of 312


def test_a_trained_head_is_recomputed_with_the_dropout_of_its_forward():
    build = partial(with_lora, target_modules=["lm_head"], lora_dropout=0.5)
    model, batch = build(llama()), collate([row(PAIRS[3])])
    weight = model.get_output_embeddings().lora_B["default"].weight

    def total(step):
        with torch.no_grad():
            weight.add_(step)
        torch.manual_seed(0)
        return dt.token_logprobs(model, batch).sum()

    first = total(0)
    torch.rand(5)
    first.backward()
    direction = weight.grad / weight.grad.norm() / 100
    slope = (total(direction) - total(-2 * direction)) * 50
    assert slope.item() == pytest.approx(weight.grad.norm().item(), rel=1e-2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sharded_and_split_models(pools, device):
    def run():
        batch = {k: v.to(device) for k, v in collate([*map(row, PAIRS)]).items()}
        errors = []
        for name, degree in ("tied", 1), ("lora on the head", 1), ("window", 2), ("lora", 2):
            model = split(shard(MODELS[name](), recompute="full"), degree)[0]
            errors.append(logprob_error(model, MODELS[name](), batch))
        on_host = collate([*map(row, PAIRS)])  # FSDP moves it
        return [*errors, logprob_error(shard(llama()), llama(), on_host)]

    assert torch.tensor(pools(2, device).call(run)).max() < 2e-5


def test_a_custom_loss_is_a_mean_over_samples_whatever_it_gave_to_sp_shard(pools):
    rows = [row([document]) for document in DOCUMENTS[:7]]

    def by_logprobs(sp, model, batch):
        return -(dt.token_logprobs(model, batch).sum(1) / (batch["labels"] >= 0).sum(1)).mean()

    def by_logits(sp, model, batch):
        inputs = sp.shard(batch)
        del inputs["labels"]
        logits = inputs["sequence_shard"].layout.gather(model(**inputs).logits, 1)
        losses = F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none")
        return (losses.sum(1) / (batch["labels"] >= 0).sum(1)).mean()

    def scaled(sp, model, batch):
        return model(**sp.shard(batch)).loss / 2

    def run(loss_fn):
        model, sp = split(shard(llama()), 2)
        data = dt.make_loader(
            rows, 7, grad_accumulation=3, sequence_parallel=sp, collate_fn=collate
        )
        if loss_fn is not scaled:
            return first_step(model, partial(loss_fn, sp), data)
        with refused(r"\(mean, count\)"):
            first_step(model, partial(loss_fn, sp), data)

    plain = llama()
    loss = -torch.stack([stock(plain, document).mean() for document in DOCUMENTS[:7]]).mean()
    for loss_fn in by_logprobs, by_logits:
        assert_step(pools(2).call(run, loss_fn)[0], plain, loss)
    pools(2).call(run, scaled)


def test_evaluation_weights_a_shard_with_no_label_as_the_others(pools):
    rows = [row([(torch.arange(3, 3 + n), torch.tensor([5]))]) for n in (6, 9, 12)]

    def run():
        model, sp = split(shard(llama()), 2)
        data = dt.make_loader(rows, 1, sequence_parallel=sp, collate_fn=collate)
        losses = (
            lambda model, batch: model(**sp.shard(batch)).loss,
            lambda model, batch: model(**sp.shard(batch)).loss / 2,
        )
        return [evaluate(model, loss_fn, data).metrics["loss"] for loss_fn in losses]

    wanted = dt.causal_lm_loss(llama(), collate(rows))[0].item()
    assert pools(2).call(run)[0] == pytest.approx([wanted, wanted / 2], rel=1e-5)


def test_a_z_loss_changes_no_log_probability():
    ids = torch.arange(3, 12)[None]
    for first in dt.token_logprobs, dt.causal_lm_loss:
        options = {"mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
        model = made.decoder("Bamba", z_loss_coefficient=0.1, attn_layer_indices=[1], **options)
        with pytest.warns(UserWarning, match="all the logits"):
            first(model, {"input_ids": ids})
            loss, _ = dt.causal_lm_loss(model, {"input_ids": ids})
        torch.testing.assert_close(loss, model(ids, labels=ids, use_cache=False).loss)
        found = dt.token_logprobs(model, {"input_ids": ids})[0, 1:]
        torch.testing.assert_close(found, stock(model, (ids[0, :1], ids[0, 1:])))


def pair_loader(accumulation=1, sp=None, size=5):
    options = {"grad_accumulation": accumulation, "sequence_parallel": sp, "collate_fn": collate}
    return dt.make_loader([*map(pair_row, PAIRS)], size, **options)


@pytest.mark.parametrize("given", [False, True], ids=["adapters off", "a reference"])
def test_dpo_is_its_formula_on_any_ranks(pools, given):
    build = partial(llama, initializer_range=0.25) if given else lambda: with_lora(llama())

    def run(degree, accumulation):
        model, sp = split(shard(build()), degree)
        reference = shard(llama().requires_grad_(False)) if given else None
        loss_fn = partial(dt.dpo_loss, beta=0.3, reference=reference)
        return first_step(model, loss_fn, pair_loader(accumulation, sp))

    plain, base = build(), llama().requires_grad_(False)
    rewards = 0.3 * torch.stack([(stock(plain, d) - stock(base, d)).sum() for d in DOCUMENTS])
    margins = rewards[::2] - rewards[1::2]
    for ranks, degree, accumulation in LAYOUTS:
        found = pools(ranks).call(run, degree, accumulation)[-1]
        assert_step(found, plain, -F.logsigmoid(margins).mean())
        assert found[0]["margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
        assert found[0]["accuracy"] == pytest.approx((margins > 0).float().mean().item())


def test_dpo_starts_at_ln_2_in_bf16_and_with_dropout(pools):
    def run():
        model = with_lora(made.gpt2(), trained=False, lora_dropout=0.3, fan_in_fan_out=True)
        model = shard(model, mixed_precision_dtype=torch.bfloat16, recompute="full")
        metrics, _ = first_step(model, dt.dpo_loss, pair_loader(2))
        return metrics["loss"], metrics["margin"], all(m.training for m in model.modules())

    assert pools(2).call(run) == [(pytest.approx(math.log(2), rel=1e-6), 0, True)] * 2


def test_dropout_stays_off_while_transformers_recomputes_a_layer():
    found = []
    for rate in 0.0, 0.5:
        model, calls = with_lora(llama(attention_dropout=rate), lora_dropout=rate).train(), []
        tiny.enable_checkpointing(model)
        layer = model.get_decoder().layers[0].mlp
        layer.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        dt.dpo_loss(model, pair_loader().next_step()[0])["loss"].backward()
        assert len(calls) == 3  # the reference, the policy and its recomputation
        found.append(gradients(model))
    assert relative(*found) < 1e-5


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_reference_runs_once_for_each_pair_until_its_weights_change(pools, ranks):
    def run(forget):
        model, passes = shard(with_lora(llama())), []
        model.register_forward_pre_hook(lambda *_: passes.append(not torch.is_grad_enabled()))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)

        def loss_fn(model, batch):
            if forget:
                preferences._known.clear()
            return dt.dpo_loss(model, batch)

        trainer = dt.Trainer(model, optimizer, loss_fn, pair_loader(2, size=3))
        trainer.fit(epochs=1)
        passes.clear()
        trainer.fit(epochs=3)
        later = sum(passes)
        model.get_decoder().norm.weight.data.to_local().mul_(1.5)
        return trainer.fit(epochs=4)["loss"], later

    (kept, later), (again, _) = (pools(ranks).call(run, forget)[0] for forget in (False, True))
    assert later == 0 and kept == pytest.approx(again, rel=1e-4)


def test_dpo_has_the_gradients_of_trl_on_smollm2(tmp_path):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    name = "HuggingFaceTB/SmolLM2-135M"
    rows = [
        {"prompt": "The sky is", "chosen": " blue by day.", "rejected": " green."},
        {"prompt": "Two and two make", "chosen": " four.", "rejected": " five, or even six."},
    ]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = with_lora(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), False)
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    dataset = dt.encode_text(tokenizer, rows, tmp_path, max_length=64)
    loss = dt.dpo_loss(model, dataset.collate([dataset[0], dataset[1]]))["loss"]
    assert loss.item() == pytest.approx(math.log(2), rel=1e-6)

    config, stored = DPOConfig(str(tmp_path), **options), Dataset.from_list(rows)
    peer = DPOTrainer(model, args=config, train_dataset=stored, processing_class=tokenizer)
    for key, weight in model.named_parameters():
        if "lora_B.default" in key:
            torch.nn.init.normal_(weight, std=0.02)
    theirs = peer.compute_loss(model, peer.data_collator(list(peer.train_dataset)))
    theirs.backward()
    wanted = gradients(model)
    model.zero_grad()
    loss = dt.dpo_loss(model, dataset.collate([dataset[0], dataset[1]]))["loss"]
    loss.backward()
    assert abs(theirs.item() - math.log(2)) > 1e-3
    assert loss.item() == pytest.approx(theirs.item(), rel=1e-4)
    assert relative(gradients(model), wanted) < 1e-4


TEACHERS = {
    "wider": partial(llama, hidden_size=48),
    "capped, with a lora on its head": lambda: with_lora(
        made.decoder("Gemma3", final_logit_softcapping=3.0), target_modules=["lm_head"]
    ),
}


@pytest.mark.parametrize("name", TEACHERS)
def test_distillation_is_the_dense_kl_on_any_ranks(pools, name):
    student = MODELS["cap" if name == "wider" else "scale"]

    def run(degree, accumulation):
        model, sp = split(shard(student()), degree)
        teacher = shard(TEACHERS[name]().requires_grad_(False))
        loss_fn = partial(dt.distillation_loss, teacher=sp.apply(teacher) if sp else teacher)
        options = {"grad_accumulation": accumulation, "sequence_parallel": sp}
        data = dt.make_loader([*map(row, PAIRS)], 5, collate_fn=collate, **options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(chunked_loss.CHUNK_LOGITS, "cpu", 3 * 64)
            return first_step(model, partial(loss_fn, temperature=2.0), data)

    plain, teacher = student(), TEACHERS[name]().requires_grad_(False)
    log_q, log_p = (torch.cat([dense(m, d, 2.0) for d in DOCUMENTS]) for m in (plain, teacher))
    loss = F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")
    for ranks, degree, accumulation in LAYOUTS:
        assert_step(pools(ranks).call(run, degree, accumulation)[-1], plain, loss)


def test_mistakes_are_named():
    pairs, text = collate([*map(pair_row, PAIRS)]), collate([*map(row, PAIRS)])
    model, thawed = with_lora(llama()), with_lora(llama())
    thawed.get_input_embeddings().requires_grad_()
    split_model = dt.SequenceParallel("data_parallel").apply(llama())
    for message, call in {
        "Use dpo_loss": lambda: dt.causal_lm_loss(model, pairs),
        "'chosen' and 'rejected'": lambda: dt.dpo_loss(model, text),
        "embed_tokens.weight trains": lambda: dt.dpo_loss(thawed, pairs),
        "the reference would change": lambda: dt.dpo_loss(model, pairs, reference=model),
        "frozen=True": lambda: dt.dpo_loss(llama(), pairs),
        "beta=0": lambda: dt.dpo_loss(model, pairs, beta=0),
        "one of 72": lambda: dt.distillation_loss(model, text, teacher=llama(vocab_size=72)),
        "'weight'": lambda: dt.dpo_loss(model, pairs | {"weight": torch.rand(5)}),
        "'loss_mask'": lambda: dt.distillation_loss(
            model, text | {"loss_mask": text["labels"] % 2}, teacher=llama()
        ),
        "split alike": lambda: dt.distillation_loss(split_model, text, teacher=llama()),
        "an encoder too": lambda: dt.token_logprobs(made.t5(), text),
    }.items():
        with refused(message):
            call()
