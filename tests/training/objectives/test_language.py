"""`causal_lm_loss` against the stock models' own logits."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import dtrain_nb as dt
from dtrain_nb import ConfigError, causal_lm_loss
from dtrain_nb.models import chunked_loss
from dtrain_nb.runtime.internals.torch_tracing import FlopCounter
from tests import architectures, tiny
from tests import language_models as made
from tests.attention import flash_model
from tests.attention.models import gradients, relative, shard, step_error

SIZES = (5, 1, 11, 7)
IDS = tiny.inputs("llama", 1, seq=sum(SIZES))["input_ids"]
PACKED = {"input_ids": IDS, "position_ids": torch.cat([*map(torch.arange, SIZES)])[None]}


def one_by_one(model, documents):
    """The mean next-token loss, from each document's own logits."""
    logits = torch.cat([model(input_ids=d, use_cache=False).logits[0, :-1] for d in documents])
    return F.cross_entropy(logits, torch.cat([d[0, 1:] for d in documents]))


def error(model, loss, plain, plain_loss):
    loss.backward()
    plain_loss.backward()
    pairs = (loss, plain_loss), (gradients(model), gradients(plain))
    return float(torch.tensor([relative(*pair) for pair in pairs]).max())  # keeps a NaN


class Shapes(TorchDispatchMode):
    """Records the shape of every tensor that is made."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.seen.update([tuple(out.shape)] if torch.is_tensor(out) else [])
        return out


@pytest.mark.parametrize(
    ("prefix", "options"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("Mistral", {"sliding_window": 4}),
        ("Gemma2", {"sliding_window": 4, "final_logit_softcapping": 2.0}),
        ("Gemma3", {"sliding_window": 4, "final_logit_softcapping": 2.0}),
        ("Cohere", {"logit_scale": 0.3}),
        ("Granite", {"logits_scaling": 4.0}),
        ("Mixtral", {"num_local_experts": 4}),
    ],
)
def test_a_packed_row_is_its_documents_one_by_one_in_chunks(monkeypatch, prefix, options):
    monkeypatch.setitem(chunked_loss.CHUNK_LOGITS, "cpu", 3 * 72)
    model, plain = (made.decoder(prefix, vocab_size=72, **options) for _ in range(2))
    tiny.enable_checkpointing(model)
    with Shapes() as shapes:
        loss, count = causal_lm_loss(model, PACKED)
    rows = [torch.Size(s[:-1]).numel() for s in shapes.seen if s[-1:] == (72,) and s != (32, 72)]
    assert max(rows) == 3 and count == 20
    assert error(model, loss, plain, one_by_one(plain, IDS.split(SIZES, 1))) < 1e-5
    assert model.config._attn_implementation == plain.config._attn_implementation


def test_packed_rows_get_one_kernel_call_a_layer_and_no_dense_mask():
    model, plain = (tiny.build("mistral", sliding_window=4) for _ in range(2))
    with flash_model.installed() as calls:
        with Shapes() as shapes:
            loss = causal_lm_loss(model, PACKED)[0]
        assert error(model, loss, plain, one_by_one(plain, IDS.split(SIZES, 1))) < 1e-5
    assert calls == {"forward": 2, "backward": 2}
    assert not [shape for shape in shapes.seen if shape[-2:] == (24, 24)]


@pytest.mark.parametrize("options", [{"recompute": "full"}, {"recompute": "attention"}], ids=str)
def test_packed_rows_on_a_sharded_model(pools, options):
    def run():
        model, plain = shard(tiny.build("llama"), **options), tiny.build("llama")
        loss = causal_lm_loss(model, PACKED)[0]
        return step_error(model, loss, plain, one_by_one(plain, IDS.split(SIZES, 1)))

    assert max(pools(2).call(run)) < 1e-5


def test_the_head_takes_three_products():
    head, hidden = torch.nn.Linear(8, 50, bias=False), torch.randn(1, 6, 8, requires_grad=True)
    with FlopCounter() as counter:
        chunked_loss.summed_loss(head, hidden, torch.arange(6)[None], 50).backward()
    assert counter.total == 3 * (2 * 6 * 8 * 50)


@pytest.mark.parametrize("kind", ["bart", "minicpm3", "gpt2", "falcon"])
def test_decoders_with_habits_of_their_own(kind):
    model, inputs = architectures.language_model(kind)
    ids = inputs(0)["input_ids"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*all the logits")
        loss = causal_lm_loss(model, {"input_ids": ids})[0]
    torch.testing.assert_close(loss, one_by_one(model, ids.split(1)))


@pytest.mark.parametrize("kind", ["bart", "llama"])
def test_finding_how_a_model_takes_its_loss_runs_no_layer(kind):
    model, calls = architectures.language_model(kind)[0].train(), []
    model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    losses = []
    for _ in range(2):
        torch.manual_seed(0)
        losses.append(causal_lm_loss(model, {"input_ids": IDS})[0])
    assert len(calls) == 2 and losses[0] == losses[1]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("roberta", "don't start from 0"),
        ("openai-gpt", "mask by itself"),
        ("bart", "no position_ids"),
    ],
)
def test_packing_is_refused_where_documents_would_meet(kind, cause):
    with pytest.raises(ConfigError, match=cause):
        causal_lm_loss(architectures.language_model(kind)[0], PACKED)


def test_a_model_that_does_more_with_its_logits_keeps_its_loss():
    class ZLoss(transformers.LlamaForCausalLM):
        def forward(self, input_ids, **options):
            output = super().forward(input_ids, **options)
            output.loss = output.loss + output.logits.logsumexp(-1).square().mean()
            return output

    own, hooked = ZLoss(tiny.build("llama").config), tiny.build("llama")
    assert causal_lm_loss(own, {"input_ids": IDS})[0] == own(IDS, labels=IDS).loss
    hooked.lm_head.register_forward_hook(lambda _, args, logits: logits.square())
    with pytest.warns(UserWarning, match="all the logits"):
        assert causal_lm_loss(hooked, {"input_ids": IDS})[0] == hooked(IDS, labels=IDS).loss


def test_the_router_loss_is_the_stock_one_of_this_batch():
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    model, plain = (made.decoder("Mixtral", **options) for _ in range(2))
    batch = tiny.inputs("llama", 3, padded=True)
    assert error(model, causal_lm_loss(model, batch)[0], plain, plain(**batch).loss) < 1e-5


def picture_loss(model, name):
    """The mean loss of a row with an image and one without, each run alone."""
    total = count = 0
    for seed in range(2):
        batch = made.picture_batch(name, image=seed == 0, seed=seed)
        targets = batch["input_ids"][0, 1:]
        logits = model(**batch).logits[0, :-1][targets != made.IMAGE]
        total += F.cross_entropy(logits, targets[targets != made.IMAGE], reduction="sum")
        count += len(logits)
    return total / count


@pytest.mark.parametrize(
    ("name", "trains"), [("llava", ""), ("llava", "projector"), ("gemma3", ""), ("qwen2_vl", "")]
)
def test_a_rank_without_an_image(pools, name, trains):
    def build():
        model = getattr(made, name)()
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(trains in key)
        return model

    def run():
        rank, model, plain = dist.get_rank(), shard(build(), recompute="full"), build()
        mean, count = causal_lm_loss(model, made.picture_batch(name, rank == 0, rank))
        loss = dt.global_mean(mean * count, count)
        return step_error(model, loss, plain, picture_loss(plain, name))

    assert max(pools(2).call(run)) < 1e-5


def sgd_steps(build, samples, **options):
    dt.log_to(None)
    model = shard(build(), **options)
    data = dt.make_loader(samples, 4, grad_accumulation=2)
    trainer = dt.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), causal_lm_loss, data)
    return trainer.fit(2)["loss"]


def test_an_encoder_decoder_trains_on_its_stock_loss(pools):
    rows, plain = tiny.inputs("llama", 4, padded=True), made.t5()
    rows["labels"] = tiny.inputs("llama", 4, seed=1, seq=6, padded=True)["labels"]
    optimizer, wanted = torch.optim.SGD(plain.parameters(), 0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        (loss := plain(**rows).loss).backward()
        optimizer.step()
        wanted.append(loss.item())
    samples = [{key: value[i] for key, value in rows.items()} for i in range(4)]
    run = partial(sgd_steps, made.t5, samples)
    assert pools(2).call(run)[0] == pytest.approx(wanted, rel=1e-5)
    with pytest.raises(ConfigError, match="needs 'labels'"):
        causal_lm_loss(plain, {"input_ids": IDS})


def test_an_encoder_decoders_logits_come_in_chunks(monkeypatch):
    monkeypatch.setitem(chunked_loss.CHUNK_LOGITS, "cpu", 3 * 64)
    model, plain, batch = made.t5(), made.t5(), {"input_ids": IDS, "labels": IDS[:, :9]}
    with Shapes() as shapes:
        loss = causal_lm_loss(model, batch)[0]
    assert (3, 64) in shapes.seen and not {(9, 64), (1, 9, 64)} & shapes.seen
    assert error(model, loss, plain, plain(**batch).loss) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
def test_the_trainer_takes_samples_with_and_without_images(pools, dtype, tolerance):
    rows = [made.picture_batch("llava", image=seed == 0, seed=seed) for seed in (0, 1, 0, 1)]
    samples = [{key: value[0] for key, value in row.items()} for row in rows]

    def run():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*all the logits")
            return sgd_steps(made.llava, samples, mixed_precision_dtype=dtype)

    first, second = pools(2).call(run)[0]
    assert second < first == pytest.approx(picture_loss(made.llava(), "llava").item(), tolerance)
