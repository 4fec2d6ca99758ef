"""The release's text cache has no checksums, so it is encoded again, into the very same rows.

A run that resumes therefore goes on with the same data. Never write `text/` again.
"""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
from transformers import AutoTokenizer

from dtrain_nb import encode_text

STORED = Path(__file__).parent / "text"


def test_the_released_cache_gives_the_rows_that_it_holds(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "text")
    (old,) = folder.rglob("*.arrow")
    *records, report = datasets.Dataset.from_file(str(old))
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")

    dataset = encode_text(tokenizer, folder / "rows.jsonl", folder / "cache", max_length=96)
    assert len(dataset) > 3 and dataset.report.tokens == json.loads(report["about"])["tokens"]
    for sample, record in zip(dataset, records, strict=True):
        assert sample["input_ids"].tolist() == np.frombuffer(record["ids"], "<i4").tolist()
        assert (sample["labels"] != -100).tolist() == list(map(bool, record["labelled"]))
    assert old.read_bytes() == (STORED / old.relative_to(folder)).read_bytes()
