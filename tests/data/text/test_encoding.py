import json
import pickle
import random
from pydoc_data.topics import topics
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import Subset
from transformers import LlamaConfig, LlamaForCausalLM

from dtrain_nb import (
    ConfigError,
    DtrainError,
    FSDPConfig,
    SequenceParallel,
    Trainer,
    causal_lm_loss,
    encode_text,
    fsdp_wrapper,
    make_loader,
)
from dtrain_nb.data.text import encoding
from dtrain_nb.data.text.encoding import pack_rows
from tests.data.text.common import TEMPLATES, chat, documents, labelled, make_tokenizer

WORDS = topics["types"].split()


def random_chats(count, words=8):
    draw = random.Random(0)

    def turn():
        return " ".join(draw.choices(WORDS, k=draw.randint(1, words)))

    return [chat(*(turn() for _ in range(draw.choice([2, 2, 4])))) for _ in range(count)]


@pytest.mark.parametrize(
    ("max_length", "lengths"),
    [
        (2048, lambda draw: draw.lognormal(5.7, 0.8, 3000)),
        (2048, lambda draw: draw.normal(500, 120, 3000)),
        (512, lambda draw: draw.integers(60, 121, 3000)),
        (131072, lambda draw: draw.lognormal(7, 1.2, 20000)),
    ],
)
def test_packing_fills_the_rows(max_length, lengths):
    lengths = lengths(np.random.default_rng(0)).clip(2, max_length).astype(int).tolist()
    rows = pack_rows(lengths, max_length)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert max(sum(lengths[index] for index in row) for row in rows) <= max_length
    assert sum(lengths) / (len(rows) * max_length) >= 0.98


def test_packed_rows_hold_every_chat_whole(tmp_path):
    tokenizer, chats = make_tokenizer(), random_chats(600)
    dataset = encode_text(tokenizer, chats, tmp_path, max_length=384)
    stock = [tokenizer.apply_chat_template(row["messages"])["input_ids"] for row in chats]
    assert sorted(ids for ids, _ in documents(dataset)) == sorted(stock)

    report, labels = dataset.report, torch.cat([sample["labels"] for sample in dataset])
    assert (report.documents, report.rows) == (600, len(dataset))
    assert (report.tokens, report.labelled) == (len(labels), (labels != -100).sum())
    assert report.fill == len(labels) / (len(dataset) * 384) >= 0.98


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=512, num_hidden_layers=2, initializer_range=0.3, **sizes)
    return LlamaForCausalLM(config)


MIXED = [*random_chats(7, words=3), {"text": " ".join(WORDS[:70])}]


def one_step(cache, mode=None, packed=True):
    """The loss of one step over all of `MIXED`, and its gradients, which plain SGD subtracts."""
    model = fsdp_wrapper(llama(), FSDPConfig(mixed_precision_dtype=None))
    sp = mode and SequenceParallel(mode)
    if sp:
        sp.apply(model)
    dataset = encode_text(make_tokenizer(), MIXED, cache, max_length=120, pack=packed)
    data = make_loader(dataset, len(dataset), grad_accumulation=2, sequence_parallel=sp)
    history = Trainer(model, torch.optim.SGD(model.parameters(), 1), causal_lm_loss, data).fit(1)
    after = (getattr(p, "full_tensor", p.detach)() for p in model.parameters())
    changes = [before - now for before, now in zip(llama().parameters(), after, strict=True)]
    return history["loss"][0], [change.detach() for change in changes], len(dataset)


@pytest.mark.parametrize(
    ("ranks", "mode", "packed"),
    [
        (1, None, True),
        (1, None, False),
        (2, None, True),
        (2, "zigzag_ring_attn", True),
        (2, "ulysses_attn", True),
    ],
)
def test_a_packed_step_equals_its_documents_one_by_one(tmp_path, pools, ranks, mode, packed):
    alone = encode_text(make_tokenizer(), MIXED, tmp_path, max_length=120, pack=False)
    model, expected = llama(), 0
    for sample in alone:
        ids, labels = sample["input_ids"][None], sample["labels"][None]
        loss = model(ids, labels=labels, num_items_in_batch=alone.report.labelled).loss
        loss.backward()
        expected += loss.item()

    run = lambda: one_step(tmp_path, mode, packed)  # noqa: E731
    loss, gradients, rows = run() if ranks == 1 else pools(ranks).call(run)[0]
    assert (rows < len(alone)) == packed
    assert loss == pytest.approx(expected, rel=1e-5)
    stock = [parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(gradients, stock, rtol=1e-4, atol=1e-6)


def test_a_stock_model_keeps_the_documents_of_a_batch_apart(tmp_path):
    losses = []
    for packed in True, False:
        dataset = encode_text(make_tokenizer(), MIXED, tmp_path, max_length=120, pack=packed)
        losses.append(llama()(**dataset.collate(list(dataset)), use_cache=False).loss)
    torch.testing.assert_close(*losses)


def test_long_text_is_cut_into_rows_and_loses_no_token(tmp_path, monkeypatch):
    tokenizer, text = make_tokenizer(), topics["types"] * 5
    (tmp_path / "book.txt").write_text(text)
    dataset = encode_text(tokenizer, tmp_path / "book.txt", tmp_path / "cache", max_length=64)
    whole = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    assert [token for ids, _ in documents(dataset) for token in ids] == whole
    assert all(labels == [-100, *ids[1:]] for ids, labels in documents(dataset))
    assert dataset.report.documents == 1 and not any(dataset.report.counts.values())

    monkeypatch.setattr(encoding, "PART_CHARACTERS", 1)
    blocks = encode_text(tokenizer, tmp_path / "book.txt", tmp_path / "cache", max_length=64)
    joined = tokenizer.decode([token for ids, _ in documents(blocks) for token in ids])
    assert joined == f"<s>{text}</s>" and "book.txt, from line" in blocks.describe(len(blocks) - 1)


def test_the_report_says_what_was_truncated_or_dropped(tmp_path, capsys):
    tokenizer, long = make_tokenizer(), "a long text " * 50
    rows = [
        chat("a", "b"),
        chat("a", long),
        chat(long, "b"),
        chat("a"),
        chat("", "b"),
        {"text": " "},
    ]
    lost = len(tokenizer.apply_chat_template(rows[1]["messages"])["input_ids"]) - 64
    for _ in "encoded", "cached":
        dataset = encode_text(tokenizer, rows, tmp_path, max_length=64)
        first, *others = capsys.readouterr().out.splitlines()
        share = dataset.report.labelled / dataset.report.tokens
        assert first.startswith("2 documents in 2 rows") and f"{share:.1%} of the" in first
        assert others == [
            f"Truncated 1 to 64 tokens, which cut off {lost}: source[1].",
            "Dropped 1 with no answer in the first 64 tokens: source[2].",
            "Dropped 3 with no text, no prompt or no answer: source[3]; source[4]; source[5].",
        ]
    assert long.startswith(labelled(tokenizer, dataset)[1])


def test_the_dataset_shows_its_labels_and_the_text_stays_text(tmp_path):
    dataset = encode_text(make_tokenizer(), [chat("<img>\x1b", "a<b")], tmp_path, max_length=99)
    assert "<img>\\x1b" in repr(dataset) and "assistant\n⟦a<b<|end|>⟧" in repr(dataset)
    html = dataset._repr_html_()
    assert "<mark>a&lt;b&lt;|end|&gt;</mark>" in html and "<img>" not in html


def test_the_cache_is_reused_until_something_changes(tmp_path):
    path, tokenizer = tmp_path / "a.jsonl", make_tokenizer()

    def encodes(tokenizer=tokenizer, answer="b", max_length=99, **options):
        path.write_text(json.dumps(chat("a", answer)))
        with patch.object(encoding, "_encode", wraps=encoding._encode) as encode:
            encode_text(tokenizer, path, tmp_path / "cache", max_length=max_length, **options)
        return encode.called

    assert encodes()
    tokenizer(["a", "b c"], truncation=True, max_length=5)  # this stays in the tokenizer's state
    assert not encodes() and not encodes(make_tokenizer())
    assert encodes(answer="c") and encodes(max_length=98) and encodes(train_on="all")
    assert encodes(pack=False) and encodes(make_tokenizer(TEMPLATES["phi3"]))
    assert encodes(ignore=["tools"])
    tokenizer.add_tokens(["user"])
    assert encodes()


def test_a_damaged_part_is_encoded_again_wherever_the_damage_is(tmp_path):
    tokenizer, rows = make_tokenizer(), random_chats(3)

    def encoded():
        dataset = encode_text(tokenizer, rows, tmp_path, max_length=128)
        return list(documents(dataset)), dataset.report, dataset.describe(0)

    expected = encoded()
    (file,) = tmp_path.rglob("*.arrow")
    whole = file.read_bytes()
    damaged = [whole[:at] for at in (0, 100, len(whole) // 2, len(whole) - 4)]
    for at in random.Random(0).sample(range(len(whole)), 100):
        damaged.append(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
    for contents in damaged:
        file.write_bytes(contents)
        assert encoded() == expected


def test_a_row_that_is_damaged_while_in_use_is_not_served(tmp_path):
    dataset = encode_text(make_tokenizer(), random_chats(3), tmp_path, max_length=128)
    (file,) = tmp_path.rglob("*.arrow")
    at = file.read_bytes().index(dataset[0]["input_ids"].int().numpy().tobytes())
    with file.open("r+b") as opened:
        opened.seek(at)
        opened.write(b"\7")
    with pytest.raises(DtrainError, match="Row 0 of the text cache is damaged"):
        dataset[0]


def test_rows_stay_on_disk_and_reach_workers(tmp_path):
    small, large = (
        encode_text(make_tokenizer(), random_chats(count), tmp_path, max_length=256)
        for count in (20, 400)
    )
    assert len(pickle.dumps(large)) < len(pickle.dumps(small)) + 1000
    data = make_loader(Subset(large, [5, 7]), 2, shuffle=False, num_workers=1)
    ((batch,),) = data
    assert batch["input_ids"][1].tolist()[:200] == large[7]["input_ids"].tolist()[:200]
    assert data.describe(1) == large.describe(7) and "source[" in large.describe(7)


def test_an_interrupted_encoding_goes_on_from_the_last_whole_part(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "PART_CHARACTERS", 1)
    rows, encode = [{"text": f"{n} " + "word " * 2000} for n in range(3)], encoding._encode
    first = lambda *args: encode(*args) if args[1][0].place == "source[0]" else 1 / 0  # noqa: E731
    with patch.object(encoding, "_encode", first), pytest.raises(ZeroDivisionError):
        encode_text(make_tokenizer(), rows, tmp_path, max_length=8)
    with patch.object(encoding, "_encode", wraps=encode) as again:
        assert encode_text(make_tokenizer(), rows, tmp_path, max_length=8).report.documents == 3
    assert again.call_count == 2


def test_ranks_share_the_work_and_get_the_same_dataset(tmp_path, pools):
    ranks = 2
    rows = [{"text": " ".join(WORDS[n : n + 500])} for n in range(22)]

    def run(cache):
        with (
            patch.object(encoding, "PART_CHARACTERS", 1),
            patch.object(encoding, "_encode", wraps=encoding._encode) as encode,
        ):
            dataset = encode_text(make_tokenizer(), rows, cache, max_length=16)
        return list(documents(dataset)), dataset.report, encode.call_count

    *expected, parts = run(tmp_path / "alone")
    by_rank = pools(ranks).call(lambda: run(tmp_path / "shared"))
    assert all(result[:2] == tuple(expected) for result in by_rank) and parts > ranks
    assert [result[2] for result in by_rank] == [len(range(r, parts, ranks)) for r in range(ranks)]


def test_all_ranks_raise_together(tmp_path, pools):
    def run():
        tokenizer, rank = make_tokenizer(), dist.get_rank()
        for rows, why in [
            ([{"text": "a"}, {}], r"source\[1\]"),
            ([{"text": f"rank {rank}"}], "differ in their rows"),
            ([] if rank else [{"text": "a"}], "differ in their rows"),
            (tmp_path / "missing.txt" if rank else [{"text": "a"}], "no file"),
        ]:
            with pytest.raises(ConfigError, match=why):
                encode_text(tokenizer, rows, tmp_path, max_length=8)

    pools(2).call(run)
