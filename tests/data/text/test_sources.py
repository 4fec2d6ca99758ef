import csv
import gzip
import io
import json
import os
import sys
import time
from pathlib import Path

import datasets
import pandas as pd
import pytest

from dtrain_nb import ConfigError, encode_text
from dtrain_nb.data.files import decode_lines
from tests.data.text.common import chat, documents, labelled, make_tokenizer

# Each answer is something that a reader which guesses types would change.
ANSWERS = ["007", "2024-05-01", "NA", "1.50", "true", 'a "b", c;\nd', "é\u2028🙂", "null"]
PAIRS = [{"prompt": f"Question {n}", "completion": answer} for n, answer in enumerate(ANSWERS)]
CHATS = [chat(pair["prompt"], pair["completion"]) for pair in PAIRS]


def jsonl(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def table(separator=",", rows=PAIRS, **options):
    return pd.DataFrame(rows).to_csv(index=False, sep=separator, **options)


FILES = {
    "chats.jsonl": jsonl(CHATS),
    "pairs [1].JSONL": "\ufeff" + jsonl(PAIRS, ensure_ascii=False).replace("\n", "\r\n\r\n"),
    "lines.json": jsonl(CHATS),
    "list.json": "\n" + json.dumps(CHATS, indent=2),
    "jq.jsonl": jsonl(CHATS, indent=2),
    "list.jsonl": json.dumps(PAIRS),
    "chats.jsonl.gz": gzip.compress(jsonl(CHATS).encode()),
    "pairs.csv": table(),
    "excel.csv": "\ufeffExport\r\n\r\n" + table(";", lineterminator="\r\n") + ";\r\n",
    "pairs.tsv": table("\t", header=[" Prompt", "COMPLETION"]),
    "chats.csv": table(rows=[{"messages": json.dumps(row["messages"])} for row in CHATS]),
    "utf-16.tsv": table("\t").encode("utf-16"),
    "utf-16.jsonl": ("\ufeff" + jsonl(CHATS, ensure_ascii=False)).encode("utf-16-be"),
    "alpaca.csv": table(header=["instruction", "output"]),
    "chats.parquet": pd.DataFrame(CHATS).to_parquet(),
}


def write(folder, name, contents):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return folder / name


@pytest.fixture
def encode(tmp_path):
    def run(source, **options):
        options = {"max_length": 256, "pack": False} | options
        return encode_text(make_tokenizer(), source, tmp_path / "cache", **options)

    return run


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_text_as_written(tmp_path, encode, name):
    dataset = encode(write(tmp_path, name, FILES[name]))
    assert labelled(make_tokenizer(), dataset) == [answer + "<|end|>" for answer in ANSWERS]
    assert list(documents(dataset)) == list(documents(encode(CHATS)))
    assert name in dataset.describe(0)


def test_datasets_and_generators(encode):
    rows = datasets.Dataset.from_list(CHATS)
    for source in rows, rows.with_format("numpy"), rows.to_iterable_dataset(), iter(CHATS):
        assert list(documents(encode(source))) == list(documents(encode(CHATS)))


def test_arrow_adds_no_arguments_to_a_tool_call(encode):
    def calling(**arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        asked = chat("Go")["messages"]
        return {"messages": [*asked, {"role": "assistant", "content": "", "tool_calls": [call]}]}

    rows = [calling(city="Oslo"), calling(ticker="X")]
    assert list(documents(encode(datasets.Dataset.from_list(rows)))) == [*documents(encode(rows))]


def test_a_folder_is_read_in_order_without_its_readme_or_the_cache(tmp_path, encode, capsys):
    files = {"b/x.txt": "two\r\n\r\nlines", "a.csv": "text\no, ne", "c.jsonl": '{"text": "three"}'}
    files |= {"README.md": "no", ".git/x.txt": "no", "._a.csv": "no", "x.png": "no", "d.csv": ""}
    for name, contents in files.items():
        write(tmp_path, name, contents)
    for _ in range(2):
        dataset = encode(tmp_path)
        assert labelled(make_tokenizer(), dataset) == ["o, ne</s>", "two\n\nlines</s>", "three</s>"]
    assert "2 file(s)" in (said := capsys.readouterr().out) and "README.md, x.png" in said
    assert dataset.describe(1) == "row 1 (b/x.txt)"


def test_column_names_the_text_or_the_messages(tmp_path, encode):
    long, limit = "word " * 40_000, csv.field_size_limit()
    path = write(tmp_path, "a.csv", f"id,Body\n1,{long}\n")
    assert encode(path, column="Body").report.tokens == encode([{"text": long}]).report.tokens
    assert csv.field_size_limit() == limit
    for stored in list, json.dumps:
        rows = [{"dialog": stored(row["messages"])} for row in CHATS]
        assert list(documents(encode(rows, column="dialog"))) == list(documents(encode(CHATS)))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "un café"),
        ("gbk", "一只猫在睡觉"),
        ("utf-16-le", "рыжая кошка"),
        ("utf-16-le", "一只猫"),
    ],
)
def test_an_encoding_is_for_the_files_with_no_byte_order_mark(tmp_path, encode, encoding, text):
    for name in "utf-8-sig", "utf-16":
        write(tmp_path, f"texts/{name}.txt", text.encode(name))
    folder = write(tmp_path, "texts/a.txt", text.encode(encoding)).parent
    with pytest.raises(ConfigError, match=r"a\.txt .*encoding="):
        encode(folder)
    assert labelled(make_tokenizer(), encode(folder, encoding=encoding)) == [f"{text}</s>"] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_characters_and_line_endings_may_span_the_decoders_blocks(encoding):
    lines = ["é" * 100_000 + "\n", *["🙂\n", "\n", "a\u2028b\n"] * 70_000, "end"]
    data = "".join(lines).replace("\n", "\r\n").encode(encoding)
    assert list(decode_lines(io.BytesIO(data), "utf-8")) == lines


@pytest.mark.parametrize(
    ("contents", "texts"),
    [
        ("Text\n\nid,text\n1,hello\n", ["hello"]),
        ("Text,,\nid,text,lang\n1,hello,en\n", ["hello"]),
        ("Text, as exported\nid,text\n1,hello\n", ["hello"]),
        ("# Source: a,b,c\nid,text\n1,hello\n", ["hello"]),
        ("My export\n\ntext\nhello\n", ["hello"]),
        ('sep=,\nMy export\n""\ntext\nhello\n', ["hello"]),
        ("type,text\ntext,hello\n", ["hello"]),
        ("text\nHello, text\nWell, yes\ntext, more\n", ["Hello, text", "Well, yes", "text, more"]),
        (
            'id\ttext\n1\t"def f():\n\treturn 1"\n2\ta 5" disk\n',
            ["def f():\n\treturn 1", 'a 5" disk'],
        ),
    ],
)
def test_the_header_is_told_from_titles_and_rows(tmp_path, encode, contents, texts):
    dataset = encode(write(tmp_path, "a.csv", contents))
    assert labelled(make_tokenizer(), dataset) == [f"{text}</s>" for text in texts]


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "test.jsonl"],
        ["chats.jsonl", "validation.jsonl"],
        ["data/train_sft-00000-of-00001.jsonl", "data/test_sft-00000-of-00001.jsonl"],
        ["Train/a.txt", "dev/a.txt"],
        ["wiki.train.txt", "wiki.valid.txt"],
        ["input.txt", "val.txt"],
        ["chats.jsonl", "chats_eval.jsonl"],
        ["chats.jsonl", "test-00000-of-00001.jsonl"],
        ["trainData.jsonl", "testData.jsonl"],
    ],
)
def test_a_folder_with_several_splits_is_refused_and_a_pattern_picks_one(tmp_path, encode, names):
    for name, text in zip(names, ["learn", "hold out"], strict=True):
        write(tmp_path / "set", name, text if name.endswith(".txt") else jsonl([{"text": text}]))
    with pytest.raises(ConfigError, match=f"several splits, such as {names[0]} and {names[1]}"):
        encode(tmp_path / "set")
    assert labelled(make_tokenizer(), encode(tmp_path / "set" / f"{names[0][:7]}*")) == [
        "learn</s>"
    ]


def test_a_name_that_only_mentions_a_test_is_no_split(tmp_path, encode):
    for name in "docs/test.md", "docs/dev/setup.md", "docs/latest.md", "docs/unit-test.md":
        write(tmp_path, name, "words")
    write(tmp_path, "docs/how-to-train-a-model.md", "words")
    for name in "the_girl_on_the_train.txt", "the_acid_test.txt":
        write(tmp_path / "docs", name, "words")
    assert len(encode(tmp_path / "docs")) == 7


def test_a_data_frame_from_arrow_gives_a_call_no_arguments_of_another(encode):
    rows = [chat("a", "b"), chat("c", "d")]
    for row, key in zip(rows, "xy", strict=True):
        row["messages"][1]["tool_calls"] = [{"name": "f", "arguments": {key: "1"}}]
    frame = datasets.Dataset.from_list(rows).to_pandas()
    assert list(documents(encode(frame))) == list(documents(encode(rows)))


def test_a_data_frame_and_its_missing_values(encode):
    rows = [*CHATS[:2], *PAIRS[2:]]
    frame = pd.DataFrame(rows).assign(score=float("nan"), day=pd.Timestamp("2024-05-01"))
    assert list(documents(encode(frame))) == list(documents(encode(rows)))


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ('{"text": "cut off', "isn't valid JSON"),
        ('"text"', "must be a dict"),
        ('{"question": "a"}', r"has \['question'\], but needs 'text'"),
        ('{"prompt": "a", "completion": null}', "needs 'text'"),
        ('{"prompt": "a", "completion": 4}', "has 4 as the content of message 2"),
        ('{"text": 5}', "must be a string"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ('{"messages": {"role": "user"}}', "list of messages"),
        ('{"messages": ["a"]}', "'role' and a 'content'"),
        ('{"messages": [{"role": "bot", "content": "a"}]}', "role 'bot' in message 1"),
        ('{"messages": [{"role": "user"}]}', "None as the content"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "must be text"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "no function name"),
        pytest.param(json.dumps(chat(*"ab" * 1001)), "over 2,000 messages", id="many"),
        pytest.param(json.dumps(chat("a", "b" * 2**24)), "characters. Divide", id="long"),
        pytest.param("[" * 10**5, "JSON that can be read", id="deep"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_line(tmp_path, encode, line, why):
    path = write(tmp_path, "a.jsonl", jsonl(CHATS[:1]) + f"\n{line}\n" + jsonl(CHATS[:1]))
    with pytest.raises(ConfigError, match=rf"(?s)a\.jsonl, line 3 .*{why}.*skip_bad=True"):
        encode(path)
    dataset = encode(path, skip_bad=True)
    assert len(dataset) == 2 and "Skipped 1 bad: a.jsonl, line 3" in str(dataset.report)


@pytest.mark.parametrize(
    ("name", "contents", "why"),
    [
        ("a.csv", 'id,text\n1,"two\nlines"\n2,Hello, you', "a.csv, line 4 has more cells"),
        ("a.csv", 'text\nfine\n"Hello" he said', "a.csv .* line 3 is badly quoted"),
        ("a.csv", 'text\n"never closed\nnext', "a.csv .* line 2 is badly quoted"),
        ("a.csv", "prompt,completion\nonly a prompt", "a.csv, line 2 has .*'completion'"),
        ("a.csv", "q,a\n1,2", "no header .* 'q,a'.*column="),
        ("a.csv", "id,type,content\n1,image,a cat\n2,text,hello\n3,text,bye", "no header"),
        ("a.csv", ",type,content\n\n0,text,hello\n\n1,text,bye", "no header"),
        ("a.csv", "id,role,type,content\n1,prompt,text,hi\n2,answer,text,bye", "no header"),
        ("a.csv", "word\nimage\ntext\nsound", "no header"),
        ("a.csv", "Text\n\nid,content\n1,hello\n2,bye", "no header"),
        ("a.tsv", 'id\ttext\n1\t"Call me\n2\tfine\n3\ta disk of 5"\n', "line 2 is badly quoted"),
        ("a.tsv", 'text\tid\n"Call me\t1\na disk of 5"\t2\n', "line 2 is badly quoted"),
        ("a.tsv", 'text\n"Call me\na disk of 5"\n', "line 2 is badly quoted"),
        ("a.csv", "text,Text\n1,2", "two columns named 'text'"),
        ("a.json", '\n[\n{"text": "a"}\n{"text": "b"}]', "a.json .* line 4"),
        ("a.json", '[{"text": "a"}, 5]', "a.json, item 2"),
        ("a.parquet", "no Parquet", "a.parquet can't be read"),
        ("a.parquet", pd.DataFrame({"text": ["a", None]}).to_parquet(), "a.parquet, row 2"),
        ("a.jsonl.gz", gzip.compress(jsonl(CHATS).encode())[:60], "a.jsonl.gz can't be read"),
        ("a.xlsx", "", r"a\.xlsx .* reads \.jsonl"),
        ("a.jsonl", "\n", "nothing to train on"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_a_bad_file_is_named(tmp_path, encode, name, contents, why):
    with pytest.raises(ConfigError, match=why):
        encode(write(tmp_path, name, contents))


def test_bad_arguments(tmp_path, encode, monkeypatch):
    for source, options, why in [
        (tmp_path / "missing.jsonl", {}, "no file or folder"),
        ({"train": CHATS}, {}, "one split"),
        (CHATS, {"train_on": "assistent"}, "Did you mean 'assistant'"),
        (CHATS, {"max_length": 1}, "max_length=1"),
        (CHATS, {"encoding": "utf-9"}, "encoding='utf-9'"),
        (CHATS, {"max_length": 4}, "nothing to train on.*no answer in the first 4 tokens"),
    ]:
        with pytest.raises(ConfigError, match=why):
            encode(source, **options)
    with pytest.raises(ConfigError, match="AutoTokenizer"):
        encode_text("gpt2", CHATS, tmp_path, max_length=8)
    with pytest.raises(ConfigError, match="cache"):
        encode_text(make_tokenizer(), CHATS, write(tmp_path, "file", ""), max_length=64)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ConfigError, match=r"pip install .?dtrain_nb\[text\]"):
        encode(CHATS)


def test_a_folder_that_links_reach_again_is_read_once(tmp_path, encode):
    folder = write(tmp_path, "texts/v2/a.jsonl", '{"text": "one"}').parent
    (folder.parent / "latest").symlink_to(folder)
    (folder / "again").symlink_to(folder)
    assert labelled(make_tokenizer(), encode(folder.parent)) == ["one</s>"]


def test_a_cache_that_is_slow_to_show_its_files_is_waited_for(encode, monkeypatch):
    expected, exists, listdir = list(documents(encode(CHATS))), Path.exists, os.listdir
    shown = []

    def hidden(name):
        return str(name).endswith(".arrow") and not shown

    monkeypatch.setattr(time, "sleep", shown.append)
    monkeypatch.setattr(Path, "exists", lambda path: not hidden(path) and exists(path))
    monkeypatch.setattr(os, "listdir", lambda at: [n for n in listdir(at) if not hidden(n)])
    assert list(documents(encode(CHATS))) == expected and shown
