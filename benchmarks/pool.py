"""The magics beside ipyparallel's, each in a fresh Jupyter kernel with two CPU ranks."""

import json
import os
import re
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.report import Row, report
from tests.kernel import Kernel

ROUNDS = 3
ALL_REDUCE = "x = torch.ones(1); dist.all_reduce(x); assert x == 2"
TIMER = """
import json, statistics, time, numpy
cell, line = get_ipython().run_cell_magic, get_ipython().run_line_magic
def seconds(action, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter(); action(); times.append(time.perf_counter() - start)
    return statistics.median(times)
array = numpy.random.rand(12_500_000)
"""
OURS = f"""
def start():
    line("load_ext", "dtrain_nb"); line("dist_init", "-n 2 --device cpu")
    cell("distributed", "", {ALL_REDUCE!r})
def empty(): cell("distributed", "", "pass")
def push(): line("dist_push", "array")
def end(): line("dist_shutdown", "")
"""
NAMED = OURS.replace("--device cpu", f"--device cpu --name benchmark-{os.getpid()}")
JOIN = """
import os, torch, torch.distributed as dist
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
"""
PEER = f"""
def start():
    global cluster, view
    import os, ipyparallel
    cluster = ipyparallel.Cluster(n=2, profile_dir=os.getcwd(), log_level=40)
    view = cluster.start_and_connect_sync()[:]
    view.block = True; view.activate()
    view.scatter("rank", [0, 1], flatten=True); view["folder"] = os.getcwd()
    cell("px", "", {JOIN + ALL_REDUCE!r})
def empty(): cell("px", "", "pass")
def push(): view.push(dict(array=array), block=True)
def end(): cluster.stop_cluster_sync()
"""
MEASURE = """
result = dict(start=seconds(start, 1), empty=seconds(empty, 100), push=seconds(push, 5))
"""
# One rank prints alone, so the line waits as long as any can for the other to print it too.
PRINTS = """
import time
for _ in range(10):
    time.sleep(0.11)
    if rank == 0: print("at", time.time())
"""


def print_delay(kernel: Kernel, magic: str) -> float:
    """From a rank's `print` until a front end has the text."""
    cell, delays, done = kernel.start(f"{magic}\n{PRINTS}"), {}, False
    while not done:
        done = cell.done
        shown = str(cell.of("stream", "display_data", "update_display_data"))
        for stamp in re.findall(r"at (\d+\.\d+)\\n", shown):
            delays.setdefault(stamp, time.time() - float(stamp))
        time.sleep(0.001)
    return statistics.median(delays.values())


def failed_cell(kernel: Kernel) -> float:
    start = time.perf_counter()
    kernel.fail("%%distributed\nassert rank == 0; dist.barrier()")
    return time.perf_counter() - start


def measure(setup: str, magic: str) -> dict[str, float]:
    with TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.run(TIMER + setup + MEASURE)
        result = json.loads(kernel.run("print(json.dumps(result))").text)
        result["print"] = print_delay(kernel, magic)
        if setup is OURS:
            result["failure"] = failed_cell(kernel)
        kernel.run("end()")
    return result


def main() -> None:
    contenders = [(OURS, "%%distributed"), (NAMED, "%%distributed"), (PEER, "%%px")]
    rounds = [[measure(*contender) for contender in contenders] for _ in range(ROUNDS)]
    ours, named, peer = (
        {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for runs in zip(*rounds, strict=True)
    )
    compared = {
        "start": ("Start to first all-reduce", 3),
        "empty": ("An empty cell", 2.5),
        "push": ("Pushing 100 MB to both ranks", 3),
        "print": ("A print reaches the front end", None),
    }
    rows = [
        Row(what, ours[key], peer[key], "ipyparallel", target=target)
        for key, (what, target) in compared.items()
    ]
    for key in "start", "empty", "push":
        rows.append(
            Row(f"{compared[key][0]}, named", named[key], peer[key], "ipyparallel", target=2)
        )
    rows.append(Row("A print reaches the front end", ours["print"], 0.05, "the limit", target=1))
    rows.append(Row("A cell fails while a rank waits", ours["failure"], 3, "the limit", target=1))
    method = (
        f"Two CPU ranks, driven by magics from a fresh Jupyter kernel. Medians of {ROUNDS} "
        "alternating rounds, with default settings on both sides."
    )
    report("pool", rows, method)


if __name__ == "__main__":
    main()
