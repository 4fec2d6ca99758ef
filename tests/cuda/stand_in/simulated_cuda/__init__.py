"""Simulated NVIDIA cards: a `cuda` device that computes on the CPU, and fails where a card would.

device.cpp has the devices, streams and memory, runtime.py is `torch.cuda`, kernels.py has the
rules of CUDA's kernels, and nccl.py the collectives. None of it shows speed, Triton's code,
NCCL's aborts, or that a real card works.
"""

import ctypes
import fcntl
import hashlib
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    gib: int
    torch: str = "2.14"  # the release whose rules hold

    @property
    def cudnn(self):
        return {"2.10": 91002, "2.14": 92000}[self.torch]


CARDS = {
    "T4": Card("Tesla T4", (7, 5), 15),
    "RTX 4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 24),
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 80),
}
card = CARDS["H100"]
native = None  # device.cpp


@contextmanager
def being(name, torch="2.14"):
    """In this block the process has that card, under the rules of that release."""
    global card
    before, card = card, CARDS[name]._replace(torch=torch)
    try:
        yield
    finally:
        card = before


def build(torch_folder):
    """The path of device.cpp as a library, which is compiled once for each torch."""
    source = HERE / "device.cpp"
    key = source.read_bytes() + (torch_folder / "version.py").read_bytes() + bytes(torch_folder)
    library = HERE / "__pycache__" / f"device-{hashlib.sha256(key).hexdigest()[:16]}.so"
    library.parent.mkdir(exist_ok=True)
    with source.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            include, lib = torch_folder / "include", torch_folder / "lib"
            command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{include}", source]
            command += [f"-L{lib}", f"-Wl,-rpath,{lib}", "-ltorch_cpu", "-lc10"]
            subprocess.run([*command, "-o", library.with_suffix(".part")], check=True)
            library.with_suffix(".part").rename(library)
    return library


def around_import(import_torch, torch):
    """torch asks only once whether it has CUDA, so the library is loaded before it."""
    global native
    native = ctypes.CDLL(build(Path(torch.__file__).parent))
    import_torch(torch)
    from . import kernels, nccl, runtime

    native.register_kernels()
    for part in runtime, kernels, nccl:
        part.install()
