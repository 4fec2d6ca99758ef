"""`%%distributed --profile` on real ranks."""

import gzip
import json
import re

import pytest
import torch

from dtrain_nb.notebook.reports import profile_report, straggler
from dtrain_nb.pool.output import Screen
from dtrain_nb.pool.transport.messages import RankProfile
from tests.kernel import tidy_kernel  # noqa: F401

SLOW_DATA = """
import time
class Slow:
    def __len__(self): return 4
    def __getitem__(self, index):
        time.sleep(0.5 * rank)
        return torch.ones(256)
weight = torch.ones(256, 256, device=device)
for batch in torch.utils.data.DataLoader(Slow(), 1):
    dist.all_reduce(batch.to(device) @ weight)
"""


def profiles_of(pool, code):
    return pool._session.submit(code, Screen(), profile=True).wait()


def test_the_report_names_the_straggler_and_saves_a_trace(kernel):
    cell = kernel.ranks(SLOW_DATA, "--profile")
    text = cell.displays[-1]["text/plain"]
    assert re.search("Rank 1 is the straggler: .* waiting for data", text)
    if torch.version.cuda and not torch.cuda.is_available():  # torch remarks on the missing card
        assert all("gpuGetDeviceCount" in line for line in cell.text.splitlines())
    else:
        assert not cell.text
    assert "aten::mm" in text and "peak memory" in cell.displays[-1]["text/html"]
    path = kernel.folder / re.search(r"dtrain_profiles/\S+", text)[0]
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    reduces = [names[e["pid"]] for e in events if e["name"] == "gloo:all_reduce"]
    assert sorted(reduces) == ["rank 0"] * 4 + ["rank 1"] * 4


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(real="CUPTI"))]
)
def test_each_wait_lands_in_its_column(pools, device):
    # Without `item`, a card would still be in the last collective while its host sleeps.
    code = SLOW_DATA + "weight.sum().item(); time.sleep(0.5)"
    first, second = profiles_of(pools(2, device), code)
    assert second.seconds["data"] >= 2 > first.seconds["data"]
    assert first.seconds["collectives"] > 1 and first.seconds["compute"] > 0
    assert min(first.seconds["idle"], second.seconds["idle"]) > 0.45


def test_the_peak_is_the_cells_own(pools):
    large = profiles_of(pools(2), "torch.ones(2**26 * rank);")
    small = profiles_of(pools(2), "pass")
    assert large[1].peak_memory - small[1].peak_memory > 200 * 2**20


def test_errors_single_ranks_and_a_running_job(kernel):
    assert (
        "ZeroDivisionError"
        in kernel.fail("%%distributed --profile\n1 / rank; dist.barrier()").error
    )
    assert "straggler" not in kernel.run("%%rank 1 --profile\npass").displays[-1]["text/plain"]
    assert "not allowed" in kernel.start("%%distributed --profile --background\npass").wait().text
    kernel.ranks("""
        from dtrain_nb import Trainer, fsdp_wrapper, make_loader
        model, data = fsdp_wrapper(torch.nn.Linear(2, 1)), make_loader([{"x": [1.0, 2.0]}] * 2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trainer = Trainer(model, optimizer, lambda model, batch: model(batch["x"]).mean(), data)
    """)
    kernel.ranks("trainer.fit(10**6)", "--background")
    cell = kernel.ranks("trainer.fit(until := trainer.step + 3);", "--profile")
    assert "top operators" in cell.displays[-1]["text/plain"]
    kernel.ranks("assert trainer.step > until")
    assert "It has stopped." in kernel.run("%dist_interrupt").text


@pytest.mark.parametrize(
    "code",
    [
        "with torch.profiler.profile(): pass",
        "with torch.autograd.profiler.profile(): pass",
        "with torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=1))"
        " as own: own.step()",
    ],
)
def test_a_second_profiler_is_refused_and_costs_one_cell(kernel, code):
    kernel.ranks("kept = 1")
    assert "Use either --profile or" in kernel.fail(f"%%distributed --profile\n{code}").error
    kernel.ranks(f"assert kept\n{code}")


def test_a_profiler_that_an_earlier_cell_started_keeps_its_trace(kernel):
    start = """
        own = torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1))
        own.start()
    """
    kernel.ranks("own = torch.profiler.profile(); own.start()")
    kernel.ranks(start)  # the first one is dropped, as when a cell is run again
    assert "call stop()" in kernel.fail("%%distributed --profile\npass").error
    kernel.ranks("""
        own.step(); torch.ones(2, 2) @ torch.ones(2, 2); own.stop()
        own.export_chrome_trace(f"own{rank}.json")
    """)
    assert "aten::mm" in (kernel.folder / "own1.json").read_text()
    assert kernel.ranks("pass", "--profile").displays


def test_even_ranks_and_a_folder_that_cannot_be_made(tmp_path):
    seconds = {"compute": 1.0, "collectives": 0.5, "data": 0.0, "idle": 0.1}
    profiles = [RankProfile(rank, seconds, {"<b>": 1.0}, 0) for rank in range(2)]
    assert straggler(profiles) == "No rank is a straggler."
    html = profile_report(profiles, tmp_path / "no" / "parent")._repr_html_()
    assert "could not be saved" in html and "&lt;b&gt;" in html
