"""The time and memory of `encode_text` at ten times the rows, and beside `Dataset.map`.

python -m benchmarks.text_encoding [chats]
"""

import json
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets
from transformers import AutoTokenizer

from benchmarks.report import Row, report
from benchmarks.text_workloads import MODEL, chats
from dtrain_nb import encode_text

TOOL_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def ours(tokenizer, path, cache):
    return encode_text(tokenizer, path, cache, max_length=2048).report.fill


def stock(tokenizer, path, cache):
    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_json(str(path), cache_dir=str(cache))
    rows.map(lambda batch: tokenizer.apply_chat_template(batch["messages"]), batched=True)


def measure(encode, path, cache):
    tokenizer, start = AutoTokenizer.from_pretrained(MODEL), time.perf_counter()
    result = encode(tokenizer, path, cache)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - start, peak, result


def agent_runs(calls):
    """Chats of so many tool calls each, with 4,000 calls in all."""
    for run in range(4000 // calls):
        messages = [{"role": "user", "content": f"Look up the orders of shop {run}."}]
        for number in range(calls):
            call = {"type": "function", "function": {"name": "order", "arguments": {"id": number}}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "content": f"Order {number} has been sent."})
        yield {"messages": [*messages, {"role": "assistant", "content": "All have been sent."}]}


def with_tools(tokenizer, path, cache):
    tokenizer.chat_template = TOOL_TEMPLATE
    encode_text(tokenizer, path, cache, max_length=2**16)


def in_fresh_process(encode, count, rows=chats):
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
        with (path := Path(folder, "chats.jsonl")).open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))
        return process.submit(measure, encode, path, Path(folder, "cache")).result()


def main(count=20_000):
    small, large = (in_fresh_process(ours, n) for n in (count, 10 * count))
    peer, tenth = in_fresh_process(stock, count), f"{count:,} chats"
    short, long = (in_fresh_process(with_tools, n, agent_runs)[0] for n in (10, 400))
    rows = [
        Row(
            f"Time for {10 * count:,} chats",
            large[0],
            10 * small[0],
            f"ten times {tenth}",
            "s",
            0.9,
        ),
        Row(f"Peak memory for {10 * count:,} chats", large[1], small[1], tenth, "MiB", 0.9),
        Row(
            f"Time for {tenth}", small[0], peer[0], "Dataset.map, with no labels or packing", "s", 1
        ),
        Row("4,000 tool calls in 10 chats", long, short, "the same in 400 chats"),
    ]
    method = (
        "Generated chats in a JSONL file, with SmolLM2's tokenizer and template, or one for "
        "tools, into an empty cache. "
        f"Rows of 2,048 tokens come out {large[2]:.1%} full. Each run is a fresh process, "
        "whose peak resident memory includes its imports."
    )
    report("text_encoding", rows, method)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
