"""Packed rows give the loss of their documents, whatever the positions, padding and attention."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from transformers import modeling_flash_attention_utils as flash

from dtrain_nb import ConfigError, SequenceParallel, causal_lm_loss, encode_text, global_mean
from tests import architectures
from tests import language_models as made
from tests.attention.models import shard, step_error
from tests.data.text.common import make_tokenizer
from tests.training.objectives.test_language import error, one_by_one

SIZES = (5, 12, 7)
IDS = torch.randint(3, made.END, (1, 24), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.cat([*map(torch.arange, SIZES)])[None]
PACKED = {"input_ids": IDS, "position_ids": POSITIONS}
ATTENTIONS = pytest.mark.parametrize("attention", ["sdpa", "eager"])


def attending(model, attention):
    model.set_attn_implementation(attention)
    return model


def packing_error(build, attention, batch):
    model, plain = attending(build(), attention), attending(build(), "eager")
    loss = causal_lm_loss(model, batch)[0]
    return error(model, loss, plain, one_by_one(plain, IDS.split(SIZES, 1)))


def padded(batch, length):
    fills = {"input_ids": 0, "position_ids": 0, "labels": -100}
    return {key: F.pad(value, (0, length), value=fills[key]) for key, value in batch.items()}


@ATTENTIONS
@pytest.mark.parametrize("shape", [(1, -1), (3, 1, -1), (4, 1, -1)], ids=str)
def test_mrope_positions(attention, shape):
    batch = padded(PACKED, 3)
    batch["position_ids"] = batch["position_ids"].expand(shape)
    assert packing_error(made.qwen2_vl, attention, batch) < 1e-5


@ATTENTIONS
@pytest.mark.parametrize("documents", [1, 2])
def test_an_image_in_mrope_positions_starts_no_document(attention, documents):
    model, plain = attending(made.qwen2_vl(), attention), made.qwen2_vl()
    parts = [made.picture_batch("qwen2_vl", True, seed) for seed in range(documents)]
    alone = 0
    for part in parts:
        part["labels"] = part["input_ids"].masked_fill(part["input_ids"] == made.IMAGE, -100)
        part["labels"][:, 0] = -100
        alone += plain(**part).loss / documents
        names = ("input_ids", "mm_token_type_ids", "image_grid_thw")
        part["position_ids"] = plain.model.get_rope_index(**{k: part[k] for k in names})[0]
    images = ("pixel_values", "image_grid_thw")
    batch = {k: torch.cat([part[k] for part in parts], 0 if k in images else -1) for k in parts[0]}
    assert error(model, causal_lm_loss(model, batch)[0], plain, alone) < 1e-5


def test_mrope_positions_get_no_recurrent_model_past_the_check():
    model = architectures.published_model("qwen3_5_text")[0]
    with pytest.raises(ConfigError, match="recurrent"):
        causal_lm_loss(model, PACKED | {"position_ids": POSITIONS.expand(4, 1, -1)})


@ATTENTIONS
def test_paligemma(attention):
    assert packing_error(made.paligemma, attention, PACKED) < 1e-5
    model, plain = attending(made.paligemma(), attention), attending(made.paligemma(), "eager")
    assert causal_lm_loss(model, {"input_ids": IDS})[0].item() == pytest.approx(
        one_by_one(plain, [IDS]).item(), rel=1e-5
    )

    answer = POSITIONS >= 3  # a document's prefix attends both ways
    batch = {"token_type_ids": answer.long(), "labels": IDS.masked_fill(~answer, -100), **PACKED}
    alone = 0
    for values in zip(*(value.split(SIZES, 1) for value in batch.values()), strict=True):
        document = dict(zip(batch, values, strict=True))
        alone += plain(**document, num_items_in_batch=answer.sum()).loss
    assert error(model, causal_lm_loss(model, batch)[0], plain, alone) < 1e-5


@pytest.mark.parametrize(
    ("prefix", "attention"), [("Mixtral", "sdpa"), ("Mixtral", "eager"), ("GptOss", "eager")]
)
@pytest.mark.parametrize("positions", [POSITIONS, torch.arange(24)[None]], ids=["several", "one"])
def test_the_router_loss_counts_unlabelled_text_and_no_padding(prefix, attention, positions):
    options = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 1.0}
    options |= {"output_router_logits": True, "attn_implementation": attention}
    model, plain = (made.decoder(prefix, **options) for _ in range(2))
    ids, labels = IDS.clone(), IDS.masked_fill(positions == 0, -100)
    ids[:, -3:], labels[:, -3:] = 0, -100  # text that looks like padding, but for its positions
    row = {"input_ids": ids, "labels": labels, "position_ids": positions}
    loss = causal_lm_loss(model, padded(row, 9))[0]
    assert error(model, loss, plain, plain(**row, use_cache=False).loss) < 1e-5


def test_the_router_loss_leaves_out_the_padding_of_encoded_rows(tmp_path):
    tokenizer, texts = make_tokenizer(), [{"text": "One short text"}, {"text": "And another"}]
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    model, plain = (made.decoder("Mixtral", vocab_size=len(tokenizer), **options) for _ in range(2))
    dataset = encode_text(tokenizer, texts, tmp_path, max_length=64)
    batch, row = dataset.collate([dataset[0]]), {k: v[None] for k, v in dataset[0].items()}
    assert batch["input_ids"].numel() > row["input_ids"].numel() and "attention_mask" not in batch
    loss = causal_lm_loss(model, batch)[0]
    assert error(model, loss, plain, plain(**row, use_cache=False).loss) < 1e-5


def test_padding_alone_does_not_make_a_row_packed():
    model = architectures.language_model("bart")[0]  # it takes no packed rows
    batch = padded({"input_ids": IDS, "position_ids": torch.arange(24)[None]}, 4)
    torch.testing.assert_close(causal_lm_loss(model, batch)[0], one_by_one(model, [IDS]))


def test_padding_under_sequence_parallelism(pools):
    def run():
        model = SequenceParallel("zigzag_ring_attn").apply(shard(made.decoder("Llama")))
        mean, count = causal_lm_loss(model, padded(PACKED, 7))
        plain, loss = made.decoder("Llama"), global_mean(mean * count, count)
        return step_error(model, loss, plain, one_by_one(plain, IDS.split(SIZES, 1)))

    assert max(pools(2).call(run)) < 1e-5


def test_chunked_attention_starts_anew_in_each_document():
    def llama4(**options):
        sizes = {"intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0]}
        return made.decoder("Llama4", attention_chunk_size=4, **sizes, **options)

    assert packing_error(llama4, "sdpa", padded(PACKED, 3)) < 1e-5
    with pytest.raises(ConfigError, match="rows of 16 tokens or more"):
        causal_lm_loss(llama4(floor_scale=16), PACKED)


def test_flash_attention_keeps_documents_apart_in_several_rows(monkeypatch):
    """SDPA stands in for the two kernels, which need a GPU."""

    def dense(*qkv, **_):
        heads_first = (tensor.transpose(-3, -2) for tensor in qkv)
        out = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        return out.transpose(-3, -2)

    def varlen(*qkv, cu_seqlens_q, **_):
        spans = pairwise(cu_seqlens_q.tolist())
        return torch.cat([dense(*(tensor[a:b] for tensor in qkv)) for a, b in spans])

    kernels = (dense, varlen, None, None, None), (dict, dict)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: kernels)
    batch = {key: value.repeat(2, 1) for key, value in padded(PACKED, 3).items()}
    for build in made.qwen2_vl, lambda: made.decoder("Llama"):
        model, plain = build(), build()
        model.config.get_text_config()._attn_implementation = "flash_attention_2"
        loss = causal_lm_loss(model, batch)[0]
        assert error(model, loss, plain, one_by_one(plain, IDS.split(SIZES, 1))) < 1e-5
