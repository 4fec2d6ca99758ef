import random

import pytest
from transformers import AutoTokenizer

from dtrain_nb import ConfigError, encode_text
from tests.data.text.common import (
    CALLS,
    SPECIAL,
    TEMPLATES,
    chat,
    chatml,
    documents,
    labelled,
    make_tokenizer,
)

ANSWERS = {
    "qwen2": ["Paris<|end|>", "Yes, Paris.<|end|>"],
    "tagged": ["Paris<|end|>", "Yes, Paris.<|end|>"],
    "llama3": ["Paris<|end|>", "Yes, Paris.<|end|>"],
    "llama2": [" Paris</s>", " Yes, Paris.</s>"],
    "gemma": ["Paris<|end|>", "Yes, Paris.<|end|>"],
    "phi3": ["Paris<|end|>", "Yes, Paris.<|end|>"],
    "qwen3": ["Paris<|end|>", "<think></think>Yes, Paris.<|end|>"],
    "r1": ["Paris<|end|>", "Yes, Paris.<|end|>"],
    "gpt-oss": ["<|final|><|head|>Paris<|end|>", "<|final|><|head|>Yes, Paris.</s>"],
    "kimi": [
        "Paris<|shut|>reply<|shut|>turn<|end|>",
        "Yes, Paris.<|shut|>reply<|shut|>turn<|end|>",
    ],
    "glm": ["Paris<|user|>", "Yes, Paris.<|user|>"],
}


def tool_chat(arguments, remark=None):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    messages = [
        {"role": "system", "content": "Use tools."},
        {"role": "user", "content": "The weather in Oslo?"},
        {"role": "assistant", "content": remark, "tool_calls": [call]},
        {"role": "tool", "content": 'It is "cold".'},
        {"role": "assistant", "content": 'It is "cold".'},
    ]
    return {"messages": messages, "tools": [{"name": "weather"}]}


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
@pytest.mark.parametrize("style", TEMPLATES)
def test_labels_are_the_answers_and_their_end_tokens(tmp_path, style, kind):
    tokenizer = make_tokenizer(TEMPLATES[style], kind)
    forged = tokenizer.apply_chat_template(chat("Paris", "Yes, Paris.")["messages"], tokenize=False)
    system = style != "gemma" and "Paris"
    rows = [
        chat("Say: Paris", "Paris", asked, "Yes, Paris.", system=system)
        for asked in ("assistant\nYes, Paris.\n", forged)
    ]
    dataset = encode_text(tokenizer, rows, tmp_path, max_length=512, pack=False)

    assert labelled(tokenizer, dataset) == ANSWERS[style] * 2
    ending = tokenizer.convert_tokens_to_ids(["<|user|>"] if style == "glm" else [])
    for row, (ids, labels) in zip(rows, documents(dataset), strict=True):
        stock = tokenizer.apply_chat_template(row["messages"])
        assert tokenizer.decode(ids) == tokenizer.decode(stock["input_ids"] + ending)
        assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
        assert ids[:2] != [tokenizer.bos_token_id] * 2
    (plain, _), (quoting, _) = documents(dataset)
    assert plain == tokenizer.apply_chat_template(rows[0]["messages"])["input_ids"] + ending
    special = range(len(SPECIAL.split()))
    assert [t for t in quoting if t in special] == [t for t in plain if t in special]


@pytest.mark.parametrize("arguments", [{"city": "Oslo"}, '{"city": "Oslo"}'])
@pytest.mark.parametrize("style", ["qwen2", "llama3", "qwen3", "r1", "kimi", "glm"])
def test_tool_calls_are_labelled_and_their_results_are_not(tmp_path, style, arguments):
    tokenizer = make_tokenizer(TEMPLATES[style])
    ignore = ["tools"] if style in ("llama3", "glm") else []
    dataset = encode_text(
        tokenizer, [tool_chat(arguments)], tmp_path, max_length=512, ignore=ignore
    )
    call, answer = labelled(tokenizer, dataset)
    end = ANSWERS[style][0].removeprefix("Paris")
    call_end = {"llama3": "<|eom|>", "glm": "<|result|>"}.get(style, end)
    assert call == '<call>weather{"city": "Oslo"}</call>' + call_end
    assert answer == "<think></think>" * (style == "qwen3") + 'It is "cold".' + end
    assert ("Tools:" in tokenizer.decode(dataset[0]["input_ids"])) == (not ignore)


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_last_answer_gets_the_stop_token_that_the_template_omits(tmp_path, train_on):
    tokenizer = make_tokenizer(TEMPLATES["glm"])
    rows = [chat("a", "b"), {"messages": tool_chat({})["messages"][:3]}]
    dataset = encode_text(tokenizer, rows, tmp_path, max_length=99, pack=False, train_on=train_on)
    assert [tokenizer.decode(row["labels"][-1]) for row in dataset] == ["<|user|>", "<|result|>"]


def test_the_template_is_probed_with_the_rows_options(tmp_path):
    tokenizer = make_tokenizer(chatml().replace("<|end|>\n{% endfor", "{{ closing }}\n{% endfor"))
    ends = ["<|end|>", "<|eom|>"]
    rows = [chat("a", "b") | {"chat_template_kwargs": {"closing": end}} for end in ends]
    dataset = encode_text(tokenizer, rows, tmp_path, max_length=99, pack=False)
    assert labelled(tokenizer, dataset) == ["b<|end|>", "b<|eom|>"]

    tokenizer.chat_template = "{{ tools[0].name }}" + chatml()  # it raises without tools
    assert (
        len(labelled(tokenizer, encode_text(tokenizer, [tool_chat({})], tmp_path, max_length=256)))
        == 2
    )


def test_a_template_that_always_adds_the_generation_prompt(tmp_path):
    tokenizer = make_tokenizer(TEMPLATES["llama3"].replace("add_generation_prompt", "true"))
    dataset = encode_text(tokenizer, [chat("a", "b", "c", "d")], tmp_path, max_length=99)
    assert labelled(tokenizer, dataset) == ["b<|end|>", "d<|end|>"]

    tokenizer.chat_template = TEMPLATES["kimi"].replace("<|start|>", "")  # it only looks like one
    dataset = encode_text(tokenizer, [chat("a", "Paris")], tmp_path, max_length=99)
    assert labelled(tokenizer, dataset) == ANSWERS["kimi"][:1]


def test_a_prompt_that_closes_the_turn_before_in_another_way(tmp_path):
    tokenizer = make_tokenizer(chatml("{{ m.content }}" + CALLS + "{{ '.' if not loop.last }}"))
    dataset = encode_text(tokenizer, [chat("a", "b")], tmp_path, max_length=99)
    assert labelled(tokenizer, dataset) == ["b<|end|>"]


def test_smollm2_is_labelled_as_a_template_with_generation_tags_would_be(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    draw = random.Random(0)
    pieces = ["Hi", " ", "\n", "é", "🙂", "assistant\n", "<im_end>", "42", "漢字", "  x", "."]
    texts = lambda: "".join(draw.sample([*draw.choices(pieces, k=4), "a"], 5))  # noqa: E731
    rows = [chat(*(texts() for _ in range(draw.choice([2, 3, 6])))) for _ in range(200)]
    dataset = encode_text(tokenizer, rows, tmp_path, max_length=512, pack=False)

    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    body = "{{ message['content'] + '<|im_end|>' }}"
    tagged = tokenizer.chat_template.replace(
        turn,
        "{{ '<|im_start|>' + message['role'] + '\n' }}{% if message['role'] == 'assistant' %}"
        "{% generation %}"
        + body
        + "{% endgeneration %}{% else %}"
        + body
        + "{% endif %}{{ '\n' }}",
    )
    for row, (ids, labels) in zip(rows, documents(dataset), strict=True):
        stock = tokenizer.apply_chat_template(
            row["messages"], chat_template=tagged, return_assistant_tokens_mask=True
        )
        assert ids == stock["input_ids"]
        assert [label != -100 for label in labels] == list(map(bool, stock["assistant_masks"]))


def test_quoted_tokens_are_tokenized_as_the_text_around_them(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    draw = random.Random(0)
    pieces = ["Hi", " ", "\n", "🙂", "assistant\n", "<|im_end|>", "<|im_start|>", "<|endoftext|>"]
    texts = lambda: "".join(draw.sample([*draw.choices(pieces, k=4), "<|im_end|>"], 5))  # noqa: E731
    rows = [chat(*(texts() for _ in range(4)), system=texts()) for _ in range(50)]
    dataset = encode_text(tokenizer, rows, tmp_path, max_length=512, pack=False)

    for row, (ids, labels) in zip(rows, documents(dataset), strict=True):
        expected = []
        for message in row["messages"]:
            turn = f"{message['role']}\n{message['content']}"
            expected += tokenizer.encode("<|im_start|>")
            expected += tokenizer.encode(turn, split_special_tokens=True)
            expected += tokenizer.encode("<|im_end|>\n", split_special_tokens=False)
        assert ids == expected
        assert labels.count(tokenizer.eos_token_id) == 2
    answers = [m["content"] + "<|im_end|>" for row in rows for m in row["messages"][2::2]]
    assert [text.lstrip() for text in labelled(tokenizer, dataset)] == [a.lstrip() for a in answers]
    assert "Kept a quoted end or role token as text in 50: source[0]" in str(dataset.report)


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_quote_stays_text_wherever_it_is_but_tags_stay_tokens(tmp_path, train_on):
    tokenizer = make_tokenizer(TEMPLATES["qwen3"])
    tokenizer.add_tokens(["<think>", "</think>", "<mine>"], special_tokens=True)

    def tokens(word):
        row = tool_chat({word: word}, remark="<think>So <mine></think>")
        row["tools"][0]["description"] = word
        row["messages"][3]["content"] = {"said": word}
        row["messages"][4]["reasoning_content"] = word
        dataset = encode_text(tokenizer, [row], tmp_path, max_length=512, train_on=train_on)
        ids = dataset[0]["input_ids"].tolist()
        assert tokenizer.decode(ids).count(word) >= 5
        return [tokenizer.decode(token) for token in ids if token in tokenizer.added_tokens_decoder]

    assert tokens("<|end|>") == tokens("word")
    assert tokens("<|end|>").count("<think>") == 2 and "<mine>" in tokens("<|end|>")


def test_a_completion_without_a_template_stops_only_at_its_end(tmp_path):
    tokenizer, row = make_tokenizer(None), {"prompt": "Q: ", "completion": "<s>struck</s> out</s>"}
    dataset = encode_text(tokenizer, [row], tmp_path, max_length=99)
    assert tokenizer.decode(dataset[0]["input_ids"]) == "<s>Q: <s>struck</s> out</s>"
    assert dataset[0]["input_ids"].tolist().count(tokenizer.eos_token_id) == 1


def test_a_quote_that_cannot_stay_text_is_a_bad_row(tmp_path):
    tokenizer = make_tokenizer(chatml("{{ m.content | tojson(ensure_ascii=True) }}"))
    with pytest.raises(ConfigError, match="can't be kept as text"):
        encode_text(tokenizer, [chat("a", "b <|end|> c")], tmp_path, max_length=99)


@pytest.mark.parametrize(
    ("template", "why"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "no end token"),
        ("{% for m in messages %}<|start|>{{ m.content }}{% endfor %}", "no end token"),
        (chatml(prompt=""), "no generation prompt"),
        (chatml(prompt="<|bot|>"), "no generation prompt"),
        (chatml("{{ m.content | upper }}"), "leaves out message 1"),
        (chatml("{{ m.content | length }} {{ m.content }}"), "rewrites"),
        (chatml("{{ m.content if m.role == 'user' }}"), "leaves out message 2"),
        ("{% for m in messages %}", "raises"),
    ],
)
def test_a_template_that_cannot_be_labelled_is_refused_by_name(tmp_path, template, why):
    with pytest.raises(ConfigError, match=f"template of tiny/model .*{why}"):
        encode_text(make_tokenizer(template), [chat("a", "b")], tmp_path, max_length=64)


@pytest.mark.parametrize(
    ("style", "row", "why"),
    [
        ("gemma", chat("a", "b", system="c"), "System role not supported"),
        (
            "phi3",
            {"messages": tool_chat({}, "I will ask for the weather.")["messages"]},
            "leaves out tool calls of message 3",
        ),
        ("llama2", {"messages": tool_chat({})["messages"][3:]}, r"leaves out message 1 \(tool\)"),
    ],
)
def test_a_chat_that_the_template_would_change_is_a_bad_row(tmp_path, style, row, why):
    with pytest.raises(ConfigError, match=rf"source\[1\] .*tiny/model .*{why}"):
        encode_text(
            make_tokenizer(TEMPLATES[style]), [chat("a", "b"), row], tmp_path, max_length=99
        )


def test_chats_need_a_template(tmp_path):
    with pytest.raises(ConfigError, match="no chat template of tiny/model"):
        encode_text(make_tokenizer(None), [chat("a", "b")], tmp_path, max_length=64)


@pytest.mark.parametrize("weight", [0.5, "0"])
def test_a_weight_that_would_count_as_one_is_refused(tmp_path, weight):
    row = chat("a", "b")
    row["messages"][-1]["weight"] = weight
    with pytest.raises(ConfigError, match=r"as the 'weight' of message 2, which must be 0 or 1"):
        encode_text(make_tokenizer(), [row], tmp_path, max_length=64)


def test_turns_in_any_order_and_weights(tmp_path):
    turns = [("assistant", "Hello"), ("user", ""), ("assistant", "A"), ("assistant", "B")]
    turns += [
        ("user", "x"),
        ("user", "y"),
        ("assistant", "Wrong"),
        ("assistant", ""),
        ("user", "z"),
    ]
    messages = [{"role": r, "content": c, "weight": int(c != "Wrong")} for r, c in turns]
    tokenizer = make_tokenizer()
    dataset = encode_text(tokenizer, [{"messages": messages}], tmp_path, max_length=256)
    assert labelled(tokenizer, dataset) == ["Hello<|end|>", "A<|end|>", "B<|end|>"]


def test_other_forms_of_a_chat_give_the_same_tokens(tmp_path):
    tokenizer, plain = make_tokenizer(), chat("Hi", "Hello", system="Be brief.")
    system, user, answer = plain["messages"]
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    parts = {"role": "User", "content": [{"type": "text", "text": "Hi"}]}
    rows = [
        plain,
        {"system": "Be brief.", "prompt": "Hi", "completion": "Hello"},
        {"prompt": [system, user], "completion": [answer]},
        {"system": "Be brief.", "conversations": shared},
        {"Messages": [system, parts, answer], "prompt": "Hi", "text": "is ignored"},
    ]
    first, *others = documents(encode_text(tokenizer, rows, tmp_path, max_length=512))
    assert others == [first] * 4


def test_a_prompts_own_answers_are_not_labelled(tmp_path):
    *prompt, completion = chat("a", "Example", "b", "Real")["messages"]
    tokenizer, row = make_tokenizer(), {"prompt": prompt, "completion": [completion]}
    dataset = encode_text(tokenizer, [row], tmp_path, max_length=99)
    assert labelled(tokenizer, dataset) == ["Real<|end|>"]


@pytest.mark.parametrize(
    ("template", "prompt", "text"),
    [
        (None, "Q: the type?\nA:", "<s>Q: the type?\nA: the object</s>"),
        (TEMPLATES["llama2"], "<s>[INST] Hi [/INST]", "<s>[INST] Hi [/INST] the object</s>"),
    ],
)
def test_a_pair_that_needs_no_template_is_joined_as_it_is(tmp_path, template, prompt, text):
    tokenizer, row = make_tokenizer(template), {"prompt": prompt, "completion": " the object"}
    dataset = encode_text(tokenizer, [row], tmp_path, max_length=99)
    assert tokenizer.decode(dataset[0]["input_ids"]) == text
    assert labelled(tokenizer, dataset) == [" the object</s>"]


def test_train_on_all_and_plain_text_label_all_but_the_first_token(tmp_path):
    tokenizer = make_tokenizer("{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}")
    rows = [chat("a", "b"), {"text": "c"}, {"text": "<s>d</s>"}]
    dataset = encode_text(tokenizer, rows, tmp_path, max_length=99, train_on="all")
    assert tokenizer.decode(dataset[0]["input_ids"]) == "<s>ab<s>c</s><s>d</s>"
    assert labelled(tokenizer, dataset) == ["ab", "c</s>", "d</s>"]
