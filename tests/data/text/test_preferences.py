"""A preference row, in any of its forms, is one sample of two documents."""

import csv
import json
from types import SimpleNamespace

import datasets
import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer

from dtrain_nb import ConfigError, encode_text
from dtrain_nb.data.text.documents import Report, RowEncoder
from tests.data.text.common import TEMPLATES, chat, documents, labelled, make_tokenizer


def turns(*contents, system=None):
    return chat(*contents, system=system)["messages"]


def answer(content):
    return [{"role": "assistant", "content": content}]


def sharegpt(role, value):
    return {"from": role, "value": value}


ASKED = turns("Hi", "Hello", "Add\n2, 2", system="S")
GOOD, POOR = ASKED + answer("It is 4"), ASKED + answer("It is 22")
STRINGS = {"chosen": "It is 4", "rejected": "It is 22"}
SIMPLE = {"prompt": "Add 2, 2", **STRINGS}
FORMS = {
    "explicit": {"prompt": ASKED, "chosen": GOOD[-1:], "rejected": POOR[-1:]},
    "implicit": {"chosen": GOOD, "rejected": POOR},
    "both": {"prompt": ASKED, "chosen": GOOD, "rejected": POOR},
    "ultrafeedback": {
        "prompt": "Hi",
        "chosen": GOOD,
        "rejected": POOR,
        "messages": GOOD,
        "score_chosen": 8.0,
        "score_rejected": 3.5,
    },
    "sharegpt": {
        "system": "S",
        "conversations": [
            sharegpt("human", "Hi"),
            sharegpt("gpt", "Hello"),
            sharegpt("human", "Add\n2, 2"),
        ],
        "chosen": sharegpt("gpt", "It is 4"),
        "rejected": sharegpt("gpt", "It is 22"),
    },
    "alpaca": {"system": "S", "instruction": "Add", "input": "2, 2", "history": [["Hi", "Hello"]]}
    | STRINGS,
}


@pytest.fixture
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def encode(tmp_path, tokenizer):
    def encode(source, max_length=256, **options):
        return encode_text(tokenizer, source, tmp_path / "cache", max_length=max_length, **options)

    return encode


@pytest.mark.parametrize("row", FORMS.values(), ids=FORMS)
def test_every_form_and_source_gives_the_same_pair(tmp_path, tokenizer, encode, row):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    pd.DataFrame([row]).to_parquet(tmp_path / "a.parquet")
    with open(tmp_path / "a.csv", "w", newline="") as file:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
        csv.writer(file).writerows([[name.title() for name in row], cells])
    files = [tmp_path / f"a.{suffix}" for suffix in ("jsonl", "parquet", "csv")]
    stock = [tokenizer.apply_chat_template(side)["input_ids"] for side in (GOOD, POOR)]
    for source in [row], pd.read_parquet(files[1]), datasets.Dataset.from_list([row]), *files:
        dataset = encode(source)
        assert len(dataset) == 1 and [ids for ids, _ in documents(dataset)] == stock
        assert labelled(tokenizer, dataset) == ["It is 4<|end|>", "It is 22<|end|>"]


@pytest.mark.parametrize("template", sorted(TEMPLATES.keys() - {"gemma"}))
def test_a_side_is_what_its_prompt_and_completion_give(tokenizer, encode, template):
    tokenizer.chat_template = TEMPLATES[template]
    sides = {"chosen": "Write <|end|> or </s>", "rejected": "No"}
    pair = encode([{"system": "S", "question": "End with <|start|>?", **sides}])
    rows = [
        {"system": "S", "prompt": "End with <|start|>?", "completion": side}
        for side in sides.values()
    ]
    assert list(documents(pair)) == list(documents(encode(rows, pack=False)))


def test_an_answer_that_is_json_stays_text(tokenizer, encode):
    sides = {"chosen": '[{"name": "Bo", "role": "user"}]', "rejected": '{"value": 4}'}
    expected = [f"{side}<|end|>" for side in sides.values()]
    assert labelled(tokenizer, encode([SIMPLE | sides])) == expected


def test_tools_reach_both_sides_and_results_are_not_labelled(tokenizer, encode):
    call = {"role": "assistant", "tool_calls": [{"name": "clock", "arguments": {}}]}
    chosen = [call, {"role": "tool", "content": "9"}, *answer("Nine")]
    row = {"prompt": "Time?", "chosen": chosen, "rejected": "Noon", "tools": '[{"name": "clock"}]'}
    dataset = encode([row])
    expected = ["<call>clock{}</call><|end|>", "Nine<|end|>", "Noon<|end|>"]
    assert labelled(tokenizer, dataset) == expected
    assert all("Tools: " in tokenizer.decode(ids) for ids, _ in documents(dataset))


@pytest.mark.parametrize("pack", [True, False])
def test_the_batch_and_the_display(encode, pack):
    dataset = encode([SIMPLE, FORMS["implicit"]], pack=pack)
    batch = dataset.collate([dataset[0], dataset[1]])
    assert batch.keys() == {"input_ids", "labels", "position_ids", "preference"}
    assert batch["preference"].dtype == torch.int64
    (chosen, _), (rejected, _), *_ = documents(dataset)
    padding = [0] * (batch["labels"].shape[1] - len(chosen) - len(rejected))
    assert batch["preference"][0].tolist() == [1] * len(chosen) + [-1] * len(rejected) + padding
    positions = [*range(len(chosen)), *range(len(rejected)), *padding]
    assert padding and batch["position_ids"][0].tolist() == positions
    assert (batch["labels"][batch["position_ids"] == 0] == -100).all()

    first, second = repr(dataset).split("Rejected:")
    assert first.startswith("2 preference pairs") and "pair 0 (source[0]):\nChosen:" in first
    assert "⟦It is 4<|end|>⟧" in first and "⟦It is 22<|end|>⟧" in second


def test_what_is_cut_or_dropped_is_reported_also_from_the_cache(encode):
    long = "word " * 100
    rows = [
        SIMPLE,
        SIMPLE | {"rejected": long},
        SIMPLE | {"prompt": long},
        SIMPLE | {"chosen": long + "a", "rejected": long + "b"},
        {"chosen": GOOD, "rejected": GOOD},
        {"chosen": GOOD, "rejected": ASKED + answer("")},
    ]
    for _ in range(2):
        dataset = encode(rows, max_length=80)
        assert len(dataset) == dataset.report.pairs == 2
        assert dataset.report.examples == {
            "truncated": ["source[1]"],
            "unanswered": ["source[2]"],
            "identical": ["source[3]", "source[4]"],
            "empty": ["source[5]"],
        }
        assert (dataset[1]["preference"] == -1).sum() == 80
        assert "Dropped 2 whose sides are the same" in str(dataset.report)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": "Yes", "rejected": "No"}, "has no prompt"),
        ({"chosen": answer("Yes"), "rejected": answer("No")}, "has no prompt"),
        ({"chosen": turns("A?", "Yes"), "rejected": turns("B?", "No")}, "part at message 1"),
        (FORMS["implicit"] | {"prompt": "Another"}, r"ignore=\['prompt'\]"),
        (SIMPLE | {"rejected": ""}, "both 'chosen' and 'rejected'"),
        (SIMPLE | {"rejected": "\ud83d"}, "half of a character"),
        (SIMPLE | {"images": ["a.png"]}, r"ignore=\['images'\]"),
        (SIMPLE | {"context": "More"}, r"ignore=\['context'\]"),
        (SIMPLE | {"chosen": str(answer("4"))}, "'chosen' that isn't valid JSON"),
        (SIMPLE | {"chosen": [answer("Hm " * 20)[0] | {"weight": 0}, *turns("?", "4")]}, "differ"),
    ],
)
def test_a_bad_pair_is_named_and_can_be_skipped(encode, row, cause):
    with pytest.raises(ConfigError, match=rf"source\[1\] .*{cause}"):
        encode([SIMPLE, row, SIMPLE])
    dataset = encode([SIMPLE, row, SIMPLE], skip_bad=True)
    assert list(documents(dataset)) == list(documents(encode([SIMPLE]))) * 2


def test_pairs_are_trained_on_in_no_other_way_unless_that_is_asked_for(tokenizer, encode):
    with pytest.raises(ConfigError, match=r"pairs \(source\[1\]\) with .* \(source\[0\]\)"):
        encode([chat("Q", "A"), SIMPLE], skip_bad=True)
    with pytest.raises(ConfigError, match="Leave out train_on='all'"):
        encode([SIMPLE], train_on="all")
    for options in {"column": "chosen"}, {"ignore": ["chosen", "rejected"]}:
        dataset = encode([FORMS["ultrafeedback"]], **options)
        assert labelled(tokenizer, dataset) == ["Hello<|end|>", "It is 4<|end|>"]
        assert "preference" not in dataset[0]


def test_a_cache_from_when_pairs_were_bad_rows_is_not_reused(encode, monkeypatch):
    def refuse(self, rows, report):
        report.note("bad", "source[0] has ['rejected'].")
        return []

    with monkeypatch.context() as earlier, pytest.raises(ConfigError, match="1 bad row"):
        earlier.setattr(RowEncoder, "with_kinds", lambda self, rows: rows)
        earlier.setattr(RowEncoder, "documents", refuse)
        encode([SIMPLE])
    assert len(encode([SIMPLE])) == 1
    assert "pairs" not in Report(8).to_json() and "identical" not in Report(8).to_json()


TEXTS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green.<|endoftext|>"},
    {"prompt": "The sky is ", "chosen": "blue.", "rejected": "green."},
    {"prompt": "The cat", "chosen": " sat down.", "rejected": "s sat down."},
    {"prompt": "Q: 2 + 2?\nA:\n", "chosen": "4", "rejected": "\n\n22"},
]
WHOLE_TEXTS = [
    {"chosen": "\n\nHuman: Hi\n\nAssistant: Hello.", "rejected": "\n\nHuman: Hi\n\nAssistant: Go."},
    {"chosen": "The sky is blue.", "rejected": "The sky is black."},
    {"chosen": "The cat sat.", "rejected": "The cats sat."},
]


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        ("SmolLM2-135M", TEXTS),
        ("SmolLM2-135M", WHOLE_TEXTS),
        ("SmolLM2-135M-Instruct", WHOLE_TEXTS),
        ("SmolLM2-135M-Instruct", [FORMS["explicit"]]),
        ("SmolLM2-135M-Instruct", [FORMS["implicit"]]),
    ],
)
def test_ids_and_labels_are_those_of_trl(tmp_path, model, rows):
    from trl import DPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(f"HuggingFaceTB/{model}")
    # Its preprocessing reads no more of the trainer than this, so no model is needed.
    trainer = SimpleNamespace(_tokenizer=tokenizer)
    args = SimpleNamespace(dataset_num_proc=None, max_length=None)
    source = datasets.Dataset.from_list(rows)
    expected = []
    for row in DPOTrainer._prepare_dataset(trainer, source, tokenizer, args, "train"):
        for side in row["chosen_ids"], row["rejected_ids"]:
            labels = [-100] * len(row["prompt_ids"]) + side
            if isinstance(row["chosen"], list):
                assert tokenizer.decode(side[-2:]) == "<|im_end|>\n"
                labels[-1] = -100  # no model writes the line break after its stop token
            expected.append((row["prompt_ids"] + side, labels))
    assert list(documents(encode_text(tokenizer, source, tmp_path, max_length=256))) == expected
