"""`Trainer.fit` with its live dashboard, beside a bare loop, in a cell of a real kernel.

python -m benchmarks.trainer [rounds]
"""

import json
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import nbformat

from benchmarks.report import Row, report
from dtrain_nb.cli.main import execute

RANKS, STEP_SECONDS = 2, 0.1
BLOCK = 15  # steps: enough to spread the start of `fit`, few enough for drift to meet both loops

SETUP = """%%distributed
import time
from diffusers import QwenImageTransformer2DModel
from dtrain_nb import FSDPConfig, Trainer, flow_matching_loss, fsdp_wrapper, make_loader

torch.manual_seed(0)
model = QwenImageTransformer2DModel(
    patch_size=2, in_channels=16, out_channels=4, num_layers=2, num_attention_heads=4,
    attention_head_dim=16, joint_attention_dim=16, axes_dims_rope=(4, 6, 6),
)
fsdp_wrapper(model, FSDPConfig(mixed_precision_dtype=None))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
dataset = [
    {"latents": torch.randn(4, 32, 32), "prompt_embeds": torch.randn(8, 16)} for _ in range(512)
]
times = {"bare": [], "trainer": []}

def bare(steps):
    for step in range(steps):
        flow_matching_loss(model, ready[step % len(ready)]).backward()
        optimizer.step()
        optimizer.zero_grad()

def trainer(steps):
    running.fit(running.step + steps)

def seconds_per_step(loop, steps):
    dist.barrier()
    start = time.perf_counter()
    loop(steps)
    seconds = torch.tensor(time.perf_counter() - start, device=device)
    dist.all_reduce(seconds)
    return seconds.item() / world_size / steps

# The batch grows until a bare step takes as long as it should.
for size in range(1, 65):
    data = make_loader(dataset, size * world_size)
    ready = [data.next_step()[0] for _ in range(4)]
    bare(1)
    if seconds_per_step(bare, 3) > 0.93 * STEP_SECONDS:
        break
running = Trainer(model, optimizer, flow_matching_loss, data)
trainer(10)
bare(10)
"""


def main(rounds=8):
    cells = [
        f"%load_ext dtrain_nb\n%dist_init -n {RANKS} --device cpu\nSTEP_SECONDS = {STEP_SECONDS}",
        SETUP,
        "import time; began = time.process_time(), time.perf_counter()",
        f"%%distributed\nfor loop in [bare, trainer, trainer, bare] * {rounds}:\n"
        f"    times[loop.__name__].append(seconds_per_step(loop, {BLOCK}))",
        "share = (time.process_time() - began[0]) / (time.perf_counter() - began[1])",
        "%dist_pull times size",
        "import json; print(json.dumps([times, size, share]))",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    with TemporaryDirectory() as folder:
        execute(notebook, Path(folder))
    assert "image/png" in str(notebook.cells[3].outputs), "the dashboard was not drawn"

    times, size, share = json.loads(notebook.cells[-1].outputs[0].text)
    ours, peer = (1000 * median(times[name]) for name in ("trainer", "bare"))
    rows = [
        Row("A step of the trainer, logging to the dashboard", ours, peer, "bare loop", "ms", 0.97),
        Row("The same, with no core free for drawing", ours * (1 + share), peer, "bare loop", "ms"),
    ]
    method = (
        f"A small Qwen-Image on {RANKS} CPU ranks, batch {size} on each, in a Jupyter kernel with "
        "no browser. The bare loop has its batches ready, and only runs forward, backward and "
        "AdamW. The trainer also loads data, checks the gradients and logs. Median of "
        f"{2 * rounds} alternating blocks of {BLOCK} steps each. The median leaves out the moments "
        f"when the kernel draws, so the second row adds all of its CPU time: {share:.1%} of a core."
    )
    report("trainer", rows, method)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
