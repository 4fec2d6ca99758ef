"""A prompt to sample from has the tokens that `encode_text` puts before an answer."""

import subprocess
import sys

import pytest

from dtrain_nb import ConfigError, encode_text
from dtrain_nb.data.text.prompts import encode_prompts
from tests.data.text.common import TEMPLATES, chat, documents, make_tokenizer

TURNS = chat("One?", "Yes", "Is <|end|> a token?", system="S")["messages"]


@pytest.mark.parametrize(
    ("template", "row"),
    [
        (None, {"prompt": "The sky is"}),
        ("qwen2", {"prompt": "Is <|end|> a token?"}),
        ("qwen2", {"prompt": "<|start|>user\nHi<|end|>\n"}),
        ("qwen2", {"prompt": TURNS, "tools": [{"name": "clock"}]}),
        ("llama3", {"prompt": TURNS}),
        ("glm", {"prompt": [{"from": "human", "value": "Hi"}]}),
    ],
)
def test_a_prompt_is_what_comes_before_the_answer(tmp_path, template, row):
    tokenizer = make_tokenizer(TEMPLATES.get(template))
    dataset = encode_text(tokenizer, [row | {"completion": "7"}], tmp_path, max_length=256)
    ((ids, labels),) = documents(dataset)
    start = next(at for at, label in enumerate(labels) if label != -100)
    (prompt,) = encode_prompts(tokenizer, [row | {"image": object(), "label": 0}])
    # Two line breaks are one token at the end of a text, and two before a word.
    assert prompt[:-1] == ids[: len(prompt) - 1]
    assert tokenizer.decode(prompt) == tokenizer.decode(ids[:start])


def test_the_forms_agree_and_follow_a_new_template():
    tokenizer, messages = make_tokenizer(), chat("Hi")["messages"]
    for template in "qwen2", "llama3":
        tokenizer.chat_template = TEMPLATES[template]
        stock = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        forms = ["Hi", messages, tuple(messages), {"messages": messages}, {"prompt": "Hi"}]
        assert encode_prompts(tokenizer, forms) == [stock] * 5


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (" ", "is empty"),
        ([], "is empty"),
        (None, "must be text"),
        ("\ud83d", "half of a character"),
        ({"question": "Hi"}, "needs 'prompt' or 'messages'"),
        (chat("Q", "A"), "ends with the assistant's turn"),
        ({"prompt": "Hi", "tools": [{"name": "clock"}]}, "leaves out entry 1 of 'tools'"),
    ],
)
def test_a_bad_prompt_is_named(prompt, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        encode_prompts(make_tokenizer(TEMPLATES["llama3"]), ["Fine", prompt])
    assert repr(prompt) in str(caught.value)


def test_prompts_need_no_text_extra():
    code = (
        "import sys; sys.modules.update(datasets=None, pyarrow=None, pandas=None)\n"
        "from dtrain_nb.data.text.prompts import encode_prompts\n"
        "from tests.data.text.common import make_tokenizer\n"
        "assert encode_prompts(make_tokenizer(), ['Hi'])[0]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
