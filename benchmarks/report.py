"""What all benchmarks share: a ratio to a peer, printed and stored with its hardware."""

import json
import os
import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

RESULTS = Path(__file__).parent / "results"


@dataclass
class Row:
    """One measurement beside its peer. Less is better for both, so a ratio above 1 is a win."""

    what: str
    ours: float
    peer: float
    peer_name: str
    unit: str = "s"
    target: float | None = None

    @property
    def ratio(self) -> float:
        return self.peer / self.ours if self.ours else float("inf")

    def __str__(self) -> str:
        target = "" if self.target is None else f" (target {self.target:.3g})"
        peer = f"{self.peer_name}: {self.peer:.4g} {self.unit}"
        return f"{self.what}: {self.ours:.4g} {self.unit}; {peer}; ratio {self.ratio:.2f}{target}"


def hardware(device: str = "cpu") -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    host = f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}"
    if device == "cpu":
        return host
    import torch

    module = getattr(torch, device)
    return f"{module.device_count()} x {module.get_device_name()}, {host}"


def report(name: str, rows: list[Row], method: str, device: str = "cpu") -> None:
    """Print the rows and write them to `results/<name>.json`."""
    print(*rows, sep="\n")
    RESULTS.mkdir(exist_ok=True)
    record = {
        "hardware": hardware(device),
        "torch": version("torch"),
        "method": method,
        "rows": [asdict(row) for row in rows],
    }
    (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
