"""A mean over tokens that comes without its count gives one process's step."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

import dtrain_nb as dt
from dtrain_nb.runtime.internals.torch_state import divisors
from tests import language_models as made
from tests.training import toy

IDS = torch.randint(3, 60, (7, 10), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(10) < torch.tensor([10, 3, 7, 2, 9, 4, 5])[:, None]).long()
ROWS = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100)}
ROWS["labels"][1] = -100  # alone in a micro-batch, its mean is NaN
llama = partial(made.decoder, "Llama")


def stock(model, batch):
    return model(**{key: batch[key] for key in ROWS}).loss


def own_labels(model, batch):
    ids = batch["x"]
    logits = model(ids).logits[:, :-1]
    return {"loss": F.cross_entropy(logits.mT, ids.masked_fill(batch["real"] == 0, -100)[:, 1:])}


def guarded(model, batch):
    if (batch["labels"] != -100).any():
        return stock(model, batch)
    return model(batch["input_ids"]).logits.sum() * 0


def token_losses(model, batch):
    logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    return F.cross_entropy(logits.mT, labels, reduction="none"), labels != -100


def mean_of_rows(model, batch):
    output = model(**{key: batch[key] for key in ROWS})  # its loss isn't used
    counts = (batch["labels"] != -100).sum(1).clamp(min=1)
    return (output.logits.square().sum((1, 2)) / counts).mean()


def sums_of_rows(model, batch):
    return token_losses(model, batch)[0].sum() / len(batch["labels"])


def embedding(model, batch):
    """A mean over 8 numbers for each row, and one row has 8 tokens to predict."""
    return model(batch["input_ids"]).logits[:, 0, :8].square().mean()


def weighted_classes(model, batch):
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]), label_smoothing=0.1)
    return criterion(model(batch["x"]), batch["y"])


def with_lora():
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(llama(), config)


def masked_lm():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 64}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertForMaskedLM(
        transformers.BertConfig(num_hidden_layers=1, **sizes, **dropout)
    )


def trainer_for(model, loss_fn, rows, accumulation):
    dt.log_to(None)
    samples = [{key: value[i] for key, value in rows.items()} for i in range(7)]
    data = dt.make_loader(samples, 7, grad_accumulation=accumulation)
    return dt.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn, data), data


def first_step(build, loss_fn, rows, accumulation):
    trainer, data = trainer_for(toy.shard(build()), loss_fn, rows, accumulation)
    evaluated, history = trainer.evaluate(data), trainer.fit(1)
    return evaluated, history["loss"][0], history["grad_norm"][0]


def one_process(build, loss_fn, rows):
    loss = loss_fn(model := build(), rows)
    (loss := loss["loss"] if isinstance(loss, dict) else loss).backward()
    return loss.item(), loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1).item()


JOBS = {
    "decoder": (llama, stock, ROWS),
    "peft": (with_lora, stock, ROWS),
    "encoder-decoder": (made.t5, stock, ROWS),
    "masked": (masked_lm, stock, ROWS),
    "own labels": (llama, own_labels, {"x": IDS, "real": MASK}),
    "a zero without labels": (llama, guarded, ROWS),
    "a mean over rows": (llama, mean_of_rows, ROWS),
    "sums of rows": (llama, sums_of_rows, ROWS),
    "as many numbers as tokens": (llama, embedding, {"input_ids": IDS, "attention_mask": MASK}),
    "weighted classes": (toy.net, weighted_classes, {"x": IDS[:, :3] / 60, "y": IDS[:, 3] % 3}),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_loss_without_a_count_is_that_of_one_process(pools, name):
    def run():
        return [first_step(*JOBS[name], accumulation) for accumulation in (1, 4)]

    for found in pools(2).call(run)[0]:
        assert found == pytest.approx(one_process(*JOBS[name]), rel=1e-5)


def by_hand(model, batch):
    losses, counted = token_losses(model, batch)
    return losses.sum() / (counted.sum() + 1e-8)


def selected(model, batch):
    losses, counted = token_losses(model, batch)
    return losses[counted].mean()


def with_another_term(model, batch):
    output = model(**{key: batch[key] for key in ROWS})
    return 0.5 * output.loss + output.logits.square().mean()


def compiled(model, batch):
    logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    mean = torch.compile(lambda *pair: F.cross_entropy(*pair), backend="aot_eager")
    return mean(logits.mT, labels)


def by_a_mask(model, batch):
    losses, mask = token_losses(model, batch)[0], batch["loss_mask"][:, 1:]
    return (losses * mask).sum() / mask.sum().clamp(min=1)


def own_labels_scaled(model, batch):
    return 2 * own_labels(model, batch)["loss"]


def columns(loss_fn, mask):
    if loss_fn is by_a_mask:
        return {"input_ids": IDS, "labels": IDS, "loss_mask": mask.float()}
    if loss_fn is own_labels_scaled:
        return {"x": IDS, "real": mask}
    return ROWS | {"labels": IDS.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize(
    "loss_fn", [by_hand, selected, with_another_term, compiled, by_a_mask, own_labels_scaled]
)
def test_other_means_over_tokens_are_refused_only_where_they_would_be_wrong(pools, loss_fn):
    uneven, even = columns(loss_fn, MASK), columns(loss_fn, (torch.arange(10) >= 4).expand(7, -1))

    def run():
        for accumulation in 1, 4:  # with 4, each micro-batch is one row
            trainer, _ = trainer_for(toy.shard(llama()), loss_fn, uneven, accumulation)
            with pytest.raises(dt.ConfigError, match=r"for each sample.*\(mean, count\)"):
                trainer.fit(1)
            toy.assert_same(toy.weights(trainer.model), toy.weights(llama()))
        return first_step(llama, loss_fn, even, 2)

    assert pools(2).call(run)[0] == pytest.approx(one_process(llama, loss_fn, even), rel=1e-5)
    alone = trainer_for(llama(), loss_fn, uneven, 1)[0].fit(1)["loss"][0]
    assert alone == pytest.approx(one_process(llama, loss_fn, uneven)[0], rel=1e-5)


def test_rows_that_turn_uneven_in_a_later_step_are_refused_then(pools):
    def run():
        rows = [{"input_ids": ids, "labels": ids.clone()} for ids in IDS[:4]]
        rows[3]["labels"][5:] = -100
        model, data = toy.shard(llama()), dt.make_loader(rows, 2, shuffle=False)
        trainer = dt.Trainer(model, torch.optim.SGD(model.parameters()), by_hand, data)
        with pytest.raises(dt.ConfigError, match="from 4 to 9 for each sample"):
            trainer.fit(2)
        return trainer.step

    assert pools(2).call(run) == [1, 1]


def test_ignored_pixels_need_a_count_and_images_of_several_sizes_dont():
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch["x"]).mT, batch["y"])

    images = [{"x": torch.ones(size, 3), "y": torch.ones(size).long()} for size in (4, 6)]
    model, data = toy.net(), dt.make_loader(images, 2, grad_accumulation=2)
    trainer = dt.Trainer(model, torch.optim.SGD(model.parameters()), loss_fn, data)
    trainer.fit(1)
    images[0]["y"][0] = -100
    with pytest.raises(dt.ConfigError, match=r"from 0\.75 to 1 for"):
        trainer.fit(2)


def test_a_compiled_loss_function_is_compiled_once():
    graphs, stock_function = [], F.cross_entropy

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def classes(logits, labels):
        return F.cross_entropy(logits, labels)

    def loss_fn(model, batch):
        return classes(model(batch["x"]), batch["y"])

    trainer_for(toy.net(), loss_fn, JOBS["weighted classes"][2], 1)[0].fit(3)
    assert len(graphs) == 1 and F.cross_entropy is stock_function


def test_torchs_graph_shows_what_a_loss_is_divided_by():
    logits, labels = torch.randn(2, 3, 4, requires_grad=True), torch.tensor([[0, 1, 2, -100]] * 2)
    terms = F.cross_entropy(logits, labels), logits.mean(), logits.sum() / 7
    loss = sum(terms) + (logits / 9).sum() / torch.tensor(5.0)
    assert sorted(map(int, divisors(loss))) == [5, 6, 7, 24]
    assert list(divisors(torch.compile(torch.mean, backend="aot_eager")(logits))) == [None]
