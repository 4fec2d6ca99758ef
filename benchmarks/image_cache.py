"""Reopening a cache of 20,000 images, beside hashing and decoding every image."""

import io
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.report import Row, report
from dtrain_nb import encode_images
from dtrain_nb.data.visual.cache import SETTLED_SECONDS
from tests import tiny_pipelines

COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
TARGET_SECONDS = 3
SMALL = {"resolution": 16, "max_sequence_length": 32}


def fill(folder):
    """JPEG files of about 50 kB, each with other bytes and a caption of its own."""
    pixels = np.random.default_rng(0).integers(256, size=(280, 280, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(photo := io.BytesIO(), "JPEG")
    for i in range(COUNT):
        (folder / f"{i:05}.jpg").write_bytes(photo.getvalue() + str(i).encode())
        (folder / f"{i:05}.txt").write_text(f"A photo of thing number {i}.")


def timed(pipeline, folder, cache):
    start = time.perf_counter()
    assert len(encode_images(pipeline, folder, cache, **SMALL)) == COUNT
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        fill(Path(folder))
        arguments = tiny_pipelines.build("pixart"), folder, cache
        timed(*arguments)
        time.sleep(SETTLED_SECONDS)
        shutil.rmtree(Path(cache, "v1/index"))
        verifying = timed(*arguments)
        reopening = min(timed(*arguments) for _ in range(3))
    what = f"Reopening {COUNT:,} images"
    rows = [
        Row(what, reopening, verifying, "reading every file"),
        Row(what, reopening, TARGET_SECONDS * COUNT / 20_000, "the limit", target=1),
    ]
    method = (
        "encode_images in one process, on a full cache in the page cache: JPEG files of 50 kB with "
        "a .txt each, and a tiny PixArt whose entries take 2 kB. Real files and entries are far "
        "larger, which slows only the peer. Real encoders add the time to hash their "
        "weights to both."
    )
    report("image_cache", rows, method)
