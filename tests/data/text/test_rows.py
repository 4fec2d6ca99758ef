"""All that a row says is learnt as meant, or the row is an error."""

import json

import pytest
from PIL import Image

from dtrain_nb import ConfigError, encode_text
from tests.data.text.common import (
    CALLS,
    TEMPLATES,
    chat,
    chatml,
    documents,
    labelled,
    make_tokenizer,
)

CLOCK = {"name": "clock", "arguments": {"zone": "UTC"}}
CUTS_THINKING = chatml("{{ m.content.split('</think>')[-1] }}")
# As Qwen3's: it finds the reasoning in the content, and keeps it in the last turn alone.
MOVES_THINKING = chatml(
    "{% if loop.last and '</think>' in m.content %}{{ m.content.split('</think>')[0] }}</think>"
    "{% endif %}{{ m.content.split('</think>')[-1] }}"
)


def asked(*answers, **row):
    """A chat with these answers, each given as its fields."""
    messages = []
    for number, answer in enumerate(answers):
        messages += [{"role": "user", "content": f"Q{number}"}, {"role": "assistant", **answer}]
    return {"messages": messages, **row}


@pytest.fixture
def learnt(tmp_path):
    def run(row, template=TEMPLATES["qwen2"], **options):
        tokenizer = make_tokenizer(template)
        dataset = encode_text(tokenizer, [row], tmp_path, max_length=512, **options)
        run.report = dataset.report
        return labelled(tokenizer, dataset)

    return run


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize(
    ("template", "row", "lost"),
    [
        (
            chatml(),
            asked({"content": "42", "reasoning_content": "42"}),
            "the reasoning of message 2",
        ),
        (chatml(), asked({"content": "", "thinking": "Hm"}), "the reasoning of message 2"),
        (chatml(), asked({"content": "a", "reasoning": "Hm"}, {"content": "b"}), "the reasoning"),
        (CUTS_THINKING, chat("Q", "<think>Hm</think>42"), "the reasoning of message 2"),
        (MOVES_THINKING, chat("Q", "<think>a</think>b<think>c</think>d"), "the reasoning"),
        (
            MOVES_THINKING,
            asked({"content": "<think>a</think>b"}, {"content": "d", "reasoning": "c"}),
            "the reasoning of message 4",
        ),
        (  # as Gemma 4's, it has reasoning only before a call
            chatml("{{ m.reasoning if m.tool_calls and loop.last }}{{ m.content }}" + CALLS),
            asked(
                {"reasoning": "a", "tool_calls": [CLOCK]},
                {"reasoning": "b", "content": "c"},
                {"content": "d"},
            ),
            "the reasoning of message 4",
        ),
        (chatml("{{ m.content.split('|')[-1] }}"), chat("Q|R", "A"), "the start of message 1"),
        (chatml("{{ m.content.split('|')[0] }}"), chat("Q|R", "A"), "message 1"),
        (
            chatml("{{ m.content if not m.tool_calls }}" + CALLS),
            asked({"content": "One moment.", "tool_calls": [CLOCK]}),
            "the text beside the tool calls of message 2",
        ),
        (
            chatml().replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            asked({"tool_calls": [CLOCK, CLOCK]}),
            "tool calls of message 2",
        ),
        (
            chatml().replace("{{ c.function.arguments | tojson }}", ""),
            asked({"tool_calls": [{"name": "sleep", "arguments": {"seconds": 3}}]}),
            "tool calls of message 2",
        ),
        (TEMPLATES["phi3"], asked({"content": "A", "function_call": CLOCK}), "tool calls"),
        (TEMPLATES["phi3"], chat("Q", "A") | {"tools": [{"name": "f"}]}, "entry 1 of 'tools'"),
        (TEMPLATES["phi3"], chat("Q", "A") | {"functions": [{"name": "f"}]}, "entry 1 of 'tools'"),
        (chatml(), chat("Q", "A") | {"documents": [{"text": "A"}]}, "entry 1 of 'documents'"),
        (
            TEMPLATES["llama2"].replace("system and", "0 and"),
            chat("Q", "A", system="S"),
            "message 1",
        ),
    ],
)
def test_what_the_template_drops_is_an_error(learnt, template, row, lost, train_on):
    with pytest.raises(ConfigError, match=f"leaves out {lost}"):
        learnt(row, template, train_on=train_on)


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "42", "reasoning_content": "Hm"},
        {"content": "42", "thinking": "Hm"},
        {"content": [{"type": "reasoning", "text": "Hm"}, {"type": "text", "text": "42"}]},
        {"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "value": "42"}]},
    ],
)
@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_reaches_the_template_under_its_own_name(learnt, answer, key):
    template = TEMPLATES["qwen3"].replace("reasoning_content", key)
    assert learnt(asked(answer), template) == ["<think>Hm</think>42<|end|>"]
    assert not learnt.report.counts["reasoning"]
    assert learnt(asked(answer), ignore="reasoning") == ["42<|end|>"]


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (TEMPLATES["qwen3"], {"content": "42", "reasoning_content": "Hm"}),
        (MOVES_THINKING, {"content": "<think>Hm</think>42"}),
    ],
)
def test_reasoning_that_only_earlier_turns_lose_is_counted(learnt, template, answer):
    assert learnt(asked(answer, answer), template) == ["42<|end|>", "<think>Hm</think>42<|end|>"]
    assert "Left out the reasoning of earlier turns in 1" in str(learnt.report)
    assert learnt(asked(answer), CUTS_THINKING, ignore=["reasoning"]) == ["42<|end|>"]


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"train": False}, {"loss_weight": 0.0}, {"masked": True}]
)
def test_a_turn_that_is_marked_not_to_learn(learnt, flag):
    (key,) = flag
    row = asked({"content": "five", **flag}, {"content": "four", key: not flag[key]})
    assert learnt(row) == ["four<|end|>"]
    assert learnt(row, ignore=[key]) == ["five<|end|>", "four<|end|>"]
    with pytest.raises(ConfigError, match=f"exempts message 2 with '{key}', but train_on='all'"):
        learnt(row, train_on="all")

    row["messages"][0][key] = not flag[key]
    with pytest.raises(ConfigError, match="to label message 1, which needs train_on='all'"):
        learnt(row)


@pytest.mark.parametrize(
    "fields",
    [
        {"label": False},
        {"label": 0},
        {"Label": "False"},
        {"weight": 0.5},
        {"chosen": {"from": "gpt", "value": "Yes"}, "rejected": {"from": "gpt", "value": "No"}},
        {"rejected_response": "No"},
        {"rejected": "A"},
        {"system_prompt": "Another system prompt"},
        {"img": "ball.png"},
        {"image_1": "ball.png"},
        {"input": "More of the question"},
        {"response": "The last answer"},
        {"system": "Another system prompt"},
        {"images": ["ball.png"]},
        {"image": Image.new("RGB", (2, 2))},
        {"audios": ["a.mp3"]},
        {"video_path": "a.mp4"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_column_that_changes_the_meaning_is_an_error_until_it_is_ignored(learnt, fields):
    row, names = chat("Q", "A", system="S") | fields, [name.lower() for name in fields]
    with pytest.raises(ConfigError) as caught:
        learnt(row)
    assert f"pass ignore={names}" in str(caught.value)
    assert learnt(row, ignore=list(fields)) == ["A<|end|>"]


@pytest.mark.parametrize(
    ("message", "name"),
    [
        ({"content": [{"type": "image", "text": ""}, {"type": "text", "text": "A"}]}, "image"),
        ({"content": "A", "audio": {"id": "a"}}, "audio"),
        ({"content": "A", "loss_weight": 0.5}, "loss_weight"),
        ({"content": "A", "train_detail": [{"begin_offset": 0}]}, "train_detail"),
    ],
)
def test_so_is_a_field_of_a_message(learnt, message, name):
    with pytest.raises(ConfigError, match=rf"message 2.*ignore=\['{name}'\]"):
        learnt(asked(message))
    assert learnt(asked(message), ignore=name) == ["A<|end|>"]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (chat("Q", "A") | {"id": 7, "label": True, "images": [], "input": ""}, {}, "A<|end|>"),
        (chat("Q", "A") | {"instruction": "Q", "response": "A"}, {}, "A<|end|>"),
        ({"text": "A review", "label": 0}, {}, "A review</s>"),
        ({"instruction": "Q", "output": "A", "text": "Q: A"}, {}, "Q: A</s>"),
        ({"chosen": chat("Q", "A")["messages"], "rejected": "B"}, {"column": "chosen"}, "A<|end|>"),
    ],
)
def test_columns_that_change_nothing_are_no_error(learnt, row, options, expected):
    assert learnt(row, **options) == [expected]


@pytest.mark.parametrize("more", [{"system": "S"}, {"tools": [{"name": "f"}]}])
def test_a_pair_that_goes_through_no_template_loses_nothing(learnt, more):
    with pytest.raises(ConfigError, match="goes through no chat template"):
        learnt({"prompt": "Q", "completion": "A"} | more, template=None)


def test_the_forms_of_a_tool_chat_give_the_same_tokens(tmp_path):
    tool, result = {"name": "clock", "description": "The time"}, {"hour": 9, "day": "lundi é"}
    tools, text = [{"type": "function", "function": tool}], json.dumps(result, ensure_ascii=False)
    older = {"name": "clock", "arguments": json.dumps(CLOCK["arguments"])}

    def turns(call, answer, role="assistant"):
        return [
            {"role": "user", "content": "Q"},
            {"role": role, **call},
            answer,
            {"role": role, "content": "A"},
        ]

    calling = {"tool_calls": [{"type": "function", "function": CLOCK}]}
    as_text = {"role": "tool", "content": text}
    as_part = {"content": [{"type": "tool_call", "value": json.dumps(CLOCK)}]}
    shared = {"human": "Q", "function_call": json.dumps(CLOCK), "observation": text, "gpt": "A"}
    rows = [
        {"messages": turns(calling, as_text), "tools": tools},
        {"messages": turns(calling, {"role": "tool", "content": result}, "model"), "tools": tools},
        {"messages": turns(as_part, as_text), "tools": tools},
        {
            "messages": turns({"function_call": older}, as_text | {"role": "function"}),
            "functions": [tool],
        },
        {
            "conversations": [{"from": k, "value": v} for k, v in shared.items()],
            "tools": json.dumps(tools),
        },
    ]
    tokenizer = make_tokenizer()
    first, *others = documents(encode_text(tokenizer, rows, tmp_path, max_length=512, pack=False))
    assert first[0] == tokenizer.apply_chat_template(rows[0]["messages"], tools)["input_ids"]
    assert others == [first] * 4


def test_alpaca_is_a_chat(tmp_path):
    row = {"instruction": "Add.", "input": "2, 2", "output": "4"}
    rows = [row | {"system": "S", "history": [["Hi", "Hello"]]}, row | {"input": ""}]
    chats = [chat("Hi", "Hello", "Add.\n2, 2", "4", system="S"), chat("Add.", "4")]
    ours, expected = (
        encode_text(make_tokenizer(), r, tmp_path, max_length=99) for r in (rows, chats)
    )
    assert list(documents(ours)) == list(documents(expected))


def test_a_part_cannot_be_exempted_on_its_own(learnt):
    row = asked({"content": [{"text": "five", "train": False}, {"text": "four", "train": True}]})
    with pytest.raises(ConfigError, match=r"a part of message 2.*ignore=\['train'\]"):
        learnt(row)
    assert learnt(row, ignore="train") == ["fivefour<|end|>"]


@pytest.mark.parametrize(
    ("key", "value"),
    [("tools", [{"name": "f"}]), ("functions", '[{"name": "f"}]'), ("function_calls", "f()")],
)
def test_tools_in_a_field_of_a_message_must_be_rendered(learnt, key, value):
    row = asked({"content": "A", key: value})
    with pytest.raises(ConfigError, match=rf"the '{key}' of message 2.*ignore=\['{key}'\]"):
        learnt(row)
    assert learnt(row, ignore=key) == ["A<|end|>"]
    assert learnt(row, chatml("{{ m.content }}{{ m." + key + " }}")) == [f"A{value}<|end|>"]


def test_a_turn_that_only_has_function_calls_is_an_answer(learnt):
    template = chatml("{{ m.content }}{{ m.function_calls }}")
    row = asked({"content": "", "function_calls": "f()"}, {"content": "A"})
    assert learnt(row, template) == ["f()<|end|>", "A<|end|>"]


def test_the_input_of_alpaca_is_text_or_missing(learnt):
    row = {"instruction": "Q", "output": "A"}
    missing = dict.fromkeys(["input", "system", "image"], float("nan"))  # as pandas gives them
    assert learnt(row | missing, train_on="all") == learnt(row, train_on="all")
    with pytest.raises(ConfigError, match="as its 'input', which must be a string"):
        learnt(row | {"input": {"a": True}})
