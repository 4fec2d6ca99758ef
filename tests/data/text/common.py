"""Small tokenizers of both common kinds, and chat templates in the styles of published models."""

from copy import deepcopy
from functools import cache
from itertools import groupby, pairwise
from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

SPECIAL = "<s> </s> <|start|> <|end|> <|eom|> <|head|> <|final|> <|user|> <|bot|> [INST] [/INST]"
SPECIAL += " <|shut|> <|result|>"
CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
)


def chatml(body="{{ m.content }}" + CALLS, prompt="<|start|>assistant\n"):
    return (
        "{% if tools %}<|start|>system\nTools: {{ tools | tojson }}<|end|>\n{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n" + body + "<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    )


TEMPLATES = {
    "qwen2": chatml(),
    "tagged": chatml(
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}"
    ),
    # Has a BOS, trims, prints a tool's result as JSON, and ends a tool call with another token.
    "llama3": "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}<|head|>\n\n"
    "{{ m.content | tojson if m.role == 'tool' else m.content | trim }}"
    + CALLS
    + "{{ '<|eom|>' if m.tool_calls else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant<|head|>\n\n{% endif %}",
    # Has no generation prompt, and puts the system prompt inside the user's first turn.
    "llama2": "{% set system = messages[0].role == 'system' %}"
    "{% for m in messages[1 if system else 0:] %}{% if m.role == 'user' %}{{ bos_token }}[INST] "
    "{% if system and loop.first %}<<SYS>>{{ messages[0].content }}<</SYS>> {% endif %}"
    "{{ m.content | trim }} [/INST]{% elif m.role == 'assistant' %} {{ m.content | trim }}"
    "{{ eos_token }}{% endif %}{% endfor %}",
    # Renames the assistant, and refuses a system turn.
    "gemma": "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
    "{{ raise_exception('System role not supported') }}{% endif %}"
    "<|start|>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>model\n{% endif %}",
    # Ends the whole chat with an EOS, so that no chat is the start of a longer one.
    "phi3": "{% for m in messages %}{{ '<|bot|>' if m.role == 'assistant' else '<|user|>' }}\n"
    "{{ m.content }}<|end|>\n{% endfor %}"
    "{{ '<|bot|>\\n' if add_generation_prompt else eos_token }}",
    # Keeps the reasoning of the last turn alone.
    "qwen3": chatml(
        "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>"
        "{% endif %}{{ m.content }}" + CALLS
    ),
    # Its generation prompt opens a thought that no stored turn has.
    "r1": chatml(prompt="<|start|>assistant\n<think>\n"),
    # Its generation prompt stops inside the header, and the last turn has its own end token.
    "gpt-oss": "{% for m in messages %}<|start|>{{ m.role }}"
    "{{ '<|final|>' if m.role == 'assistant' }}<|head|>{{ m.content }}"
    "{{ eos_token if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    # Closes tags before its end token.
    "kimi": chatml("{{ m.content }}" + CALLS + "<|shut|>reply<|shut|>turn"),
    # Has no end token: the next role's token ends an answer.
    "glm": "{% for m in messages %}"
    "{% set tags = {'assistant': '<|bot|>', 'tool': '<|result|>', 'user': '<|user|>'} %}"
    "{{ tags.get(m.role, '<|head|>') }}"
    ":{{ m.content }}" + CALLS + "{% endfor %}{{ '<|bot|>:' if add_generation_prompt }}",
}


@cache
def _trained(kind):
    alphabet = [chr(code) for code in (10, *range(32, 127))]
    backend = Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
    options = {"special_tokens": SPECIAL.split(), "initial_alphabet": alphabet}
    trainer = trainers.BpeTrainer(vocab_size=512, show_progress=False, **options)
    backend.train_from_iterator([topics["types"]], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", name_or_path="tiny/model"
    )


def make_tokenizer(template=TEMPLATES["qwen2"], kind="bytes"):
    """It adds a BOS by itself, as Llama's does."""
    tokenizer = deepcopy(_trained(kind))
    tokenizer.chat_template = template
    return tokenizer


def chat(*contents, system=None):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def documents(dataset):
    """Each document's ids and labels, as lists."""
    for sample in dataset:
        starts = (sample["position_ids"] == 0).nonzero()[:, 0].tolist()
        for start, end in pairwise([*starts, None]):
            yield sample["input_ids"][start:end].tolist(), sample["labels"][start:end].tolist()


def labelled(tokenizer, dataset):
    """The text of each run of labelled tokens."""
    runs = (groupby(labels, lambda label: label != -100) for _, labels in documents(dataset))
    return [tokenizer.decode(list(run)) for groups in runs for on, run in groups if on]
