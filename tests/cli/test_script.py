"""A notebook as a script gives the notebook's results."""

import json
import os
import re
import socket
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from dtrain_nb import ConfigError
from dtrain_nb.cli.main import execute, main, quickstart_path
from dtrain_nb.cli.script import to_script
from dtrain_nb.pool.launch.processes import host_store
from dtrain_nb.runtime.environment import loopback_interface


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback_interface())


def torchrun(script):
    """torchrun itself, with its store kept to loopback."""
    port = free_port()
    code = (
        f"from dtrain_nb.pool.launch.processes import host_store; host_store('127.0.0.1', {port});"
        "from torch.distributed.run import main; main()"
    )
    options = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port]
    subprocess.run([sys.executable, "-c", code, *options, script], cwd=script.parent, check=True)


def accelerate_launch(script):
    # On CPUs accelerate starts one process, and leaves more to mpirun.
    command = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", script]
    subprocess.run(command, cwd=script.parent, check=True)


def srun(script):
    """The variables that Slurm gives the two tasks of a job step."""
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_JOB_ID": "7"}
    step |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2],other", "MASTER_PORT": free_port()}
    host_store("127.0.0.1", int(step["MASTER_PORT"]))  # or rank 0 would listen everywhere
    step["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    tasks = [{**os.environ, **step, "SLURM_PROCID": r, "SLURM_LOCALID": r} for r in "01"]
    started = [subprocess.Popen([sys.executable, script], cwd=script.parent, env=e) for e in tasks]
    assert [process.wait() for process in started] == [0, 0]


def both_ways(notebook, folder, launchers):
    """What the notebook writes to result.json, then what its script does under each launcher."""
    nbformat.write(notebook, folder / "job.ipynb")
    assert main(["script", str(folder / "job.ipynb"), "-o", str(folder / "job.py")]) == 0
    results = []
    for run in lambda _: execute(notebook, folder), *launchers:
        run(folder / "job.py")
        results.append(json.loads((folder / "result.json").read_text()))
        (folder / "result.json").unlink()
    return results


def test_the_quickstart_under_torchrun_gives_the_notebooks_losses(tmp_path):
    notebook = nbformat.read(quickstart_path(), as_version=4)
    for cell in notebook.cells:
        cell.source = re.sub(r"steps, batch_size = \d+", "steps, batch_size = 24", cell.source)
        cell.source = cell.source.replace("assert agreement", "# too few steps for: agreement")
        cell.source = cell.source.replace(".repeat(20)", ".repeat(4)")
    save = "import json, pathlib\npathlib.Path('result.json').write_text(json.dumps(losses))"
    notebook.cells.append(new_code_cell(save))
    in_notebook, in_script = both_ways(notebook, tmp_path, [torchrun])
    assert len(in_notebook) == 24 and in_script == in_notebook


AWKWARD = [
    "%load_ext dtrain_nb\n%dist_init -n 2 --device cpu\n%matplotlib inline",
    "from __future__ import annotations\nimport json, pathlib, torch\nunseeded = torch.randn(3)",
    "%%distributed\ntorch.manual_seed(rank)\nx = torch.tensor([rank + 1.0])\nsize = 'ranks'",
    "torch.manual_seed(5)\nsize, step = 'notebook', 1",
    """%%distributed --background
copies = [None] * world_size
dist.all_gather_object(copies, unseeded.tolist())
mine = [copies[0] == copies[-1], torch.rand(1).item(), size, step]""",
    "%dist_wait\n%dist_pull x --all\ntotal = sum(x).item()",
    "%%rank 1\ntext = '''two\nlines'''\nfor i in range(1):\n    !true\n%time x += 10",
    "options, dist, world, random, numpy, pull, type = {}, 1, 2, 3, 4, 5, 6",
    "%%distributed\nnet, world = torch.nn.Linear(1, 1), world + random",
    "net = '''\nfrom __future__ import braces\n'''\nassert (dist, world) == (1, 2)",
    "%%distributed\nassert isinstance(net, torch.nn.Module) and world == 5",
    "layer = torch.nn.Linear(1, 1)",
    "%%distributed\nlayer = torch.nn.Sequential(layer)",
    "layer = torch.nn.Linear(2, 2)",
    "%%distributed\nassert layer.in_features == 2",
    "options['total'] = total",
    "torch.save(torch.randn(3), 'drawn.pt')",
    "shared = [1]",
    "%%distributed\nholder = [shared]",
    "import os; shared.append(2); os.environ['OUT'] = 'o'; torch.save(shared, os.devnull)",
    "%%distributed\nimport os; assert holder == [[1, 2]] and os.environ['OUT'] == 'o'",
    "later = torch.randn(1).item()",
    "%%rank 0\nimport time; time.sleep(0.3); pathlib.Path('note').write_text(str(later))",
    """%%distributed
from accelerate import Accelerator
assert pathlib.Path("note").read_text() == str(later) and options == {"total": 3}
assert Accelerator().num_processes == 2
dist.barrier(); pathlib.Path("note").unlink(missing_ok=True)""",
    "step = 2\n%dist_push size",
    "%%distributed\nmine += [x.item(), total, step, size]",
    "%dist_pull mine --all\n%dist_pull text --rank 1",
    "pathlib.Path('result.json').write_text(json.dumps([mine, text, size, net]))",
]


def test_shared_names_random_state_and_pulls_mean_the_same(tmp_path):
    cells = [new_markdown_cell('# A """title"""\nimport nothing'), *map(new_code_cell, AWKWARD)]
    expected, *results = both_ways(new_notebook(cells=cells), tmp_path, [torchrun, srun])
    assert expected[0][1][2:] == ["notebook", 1, 12.0, 3.0, 2, "notebook"] and expected[0][0][0]
    assert expected[3] == "\nfrom __future__ import braces\n"
    assert results == [expected, expected]


LIBRARY = """
import numpy
def create(name):
    open(name, "x").close()
def configure(seed):
    global mode
    mode = "set"
    numpy.random.seed(seed)
"""
REPORT = """%%distributed
import logging, os, random, sys, numpy
seen.append([
    os.path.relpath(os.getcwd(), home), os.getenv("STAGE"), "extra" in sys.path,
    str(torch.get_default_dtype()), torch.are_deterministic_algorithms_enabled(),
    torch.get_float32_matmul_precision(), logging.getLogger().level,
    torch.rand(1).item(), random.random(), numpy.random.rand(),
])"""
SIDE_EFFECTS = [
    "%load_ext dtrain_nb\n%dist_init -n 2 --device cpu",
    """import datetime, io, json, logging, os, pathlib, random, shutil, sys, tempfile, uuid
import numpy, torch, library
home = os.getcwd()""",
    """%%distributed
import random, numpy
seen = []; torch.manual_seed(rank); random.seed(rank); numpy.random.seed(rank)""",
    # Drawing, and seeding for a moment, leave each rank its own stream.
    """os.mkdir("work"); os.chdir("work")
with torch.random.fork_rng():
    torch.manual_seed(1)
if not home:
    random.seed(1)
numpy.random.rand()""",
    REPORT,
    """shutil.copy("../library.py", "copied.py")
torch.manual_seed(3); torch.rand(2); library.configure(4)
logging.getLogger().setLevel(logging.ERROR)
library.create("created")
mode = library.mode
log = open("log", "a")
print("once", file=log)""",
    "log.close()\nlines = open('log').read()\nos.rename('log', 'old')",
    REPORT,
    """class Point: pass
def prepare(folder):
    global marker
    if not os.path.exists(folder):
        os.mkdir(folder)
        os.chdir(folder)
        os.environ["STAGE"], marker = "prepared", Point()
        sys.path.append("extra")
        random.seed(5)
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
        torch.set_float32_matmul_precision("high")
    return [Point(), net]
net, paths, generator = torch.nn.Linear(1, 1), [], numpy.random.default_rng(0)
made = prepare("inner")
for name in "ab":
    with open(name, "x") as file:
        file.write(str(generator.random()))
    paths.append(name)
def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model.bias.sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), "trained.pt")
trained = torch.nn.Linear(2000, 1)
train(trained)
tuned = torch.nn.Linear(1, 1)
tuner = torch.optim.SGD(tuned.parameters())
with open("c", "x"):
    tuned.eval()
buffer = io.BytesIO()
torch.save(7, buffer)
buffer.seek(0)
seven = torch.load(buffer)
temporary = tempfile.NamedTemporaryFile()
torch.save(seven, temporary.name)
seven = torch.load(temporary.name)""",
    REPORT,
    """%%distributed
assert type(made[0]) is type(marker) is Point and made[1] is net
assert torch.equal(trained.weight, torch.load("trained.pt")["weight"])
assert not tuned.training and tuner.param_groups[0]["params"][0] is tuned.weight
seen.append([mode, lines, paths, generator.random(), trained.bias.item(), seven])
os.chdir(home); os.makedirs(f"work/{rank}", exist_ok=True); os.chdir(f"work/{rank}")""",
    "here = sorted(os.listdir())",
    REPORT,
    """def new_name():
    key = uuid.uuid4()
    return key.hex
scratch = tempfile.TemporaryDirectory()
unique = {"folder": scratch.name, "name": new_name(), "rng": numpy.random.default_rng().random()}
unique["time"] = f"{datetime.datetime.now():%f}"
%cd ..
%env STAGE=magic""",
    REPORT,
    """%%distributed
copies = [None] * world_size
dist.all_gather_object(copies, unique)
seen.append([here, copies[0] == copies[1], os.path.isdir(unique["folder"])])
best = 1""",
    """%dist_pull best
os.chdir(str(best)); torch.manual_seed(best); torch.set_default_dtype(torch.half)""",
    REPORT,
    """%dist_pull seen --all
os.chdir(home); scratch.cleanup(); shutil.rmtree("work")
pathlib.Path("result.json").write_text(json.dumps(seen))""",
]


def test_files_are_written_once_and_every_rank_gets_the_notebooks_state(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    notebook = new_notebook(cells=list(map(new_code_cell, SIDE_EFFECTS)))
    expected, result = both_ways(notebook, tmp_path, [torchrun])
    first, second = expected
    folders = [row[0] for row in second if len(row) == 10]
    assert folders == ["work", "work", "work/inner", "work/1", "work", "work/1"]
    assert all(a != b for a, b in zip(first[0][-3:], second[0][-3:], strict=True))
    assert first[2] == second[2] and first[3][:3] == ["set", "once\n", ["a", "b"]]
    assert first[2][1:7] == ["prepared", True, "torch.float64", True, "high", 40]
    assert result == expected


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import os, lib\nif new:\n    os.mkdir('a')\n    lib.LR = 1", "`os.mkdir`.*`lib.LR`"),
        (
            "import dtrain_nb as dt, tempfile\ndt.export_pretrained(model, tempfile.mkdtemp())",
            "`tempfile.mkdtemp`.*`dt.export_pretrained`.*its own statement",
        ),
        ("%cd {folder}", "Use os.chdir"),
        ("%pushd data", "Use os.chdir"),
    ],
)
def test_what_would_make_the_ranks_differ_is_refused_with_its_cell(source, words):
    with pytest.raises(ConfigError, match=f"Cell 2: .*{words}"):
        to_script([("markdown", "Title"), ("code", source)], "job.ipynb")


def test_a_value_that_rank_0_cannot_pass_on_is_an_error_on_all_ranks(tmp_path):
    def script(*cells):
        cells = ["import os", *cells, "%%distributed\nshared"]
        text, _ = to_script([("code", cell) for cell in cells], "job.ipynb")
        return text.partition("# %% Cell 1")

    held = "shared = []", "%%distributed\nholder = [shared]", "shared.append(os.mkdir('a'))"
    cases = {
        "Cell 4 .*`shared`.*changed in place": script(*held)[2],
        "Cell 2 .*`shared`.*pickle": script("shared = os.mkdir('b') or (x for x in 'a')")[2],
    }
    (tmp_path / "job.py").write_text(f"""{script()[0]}
import dtrain_nb, pytest
for words, script in {cases!r}.items():
    with pytest.raises(dtrain_nb.ConfigError, match=words):
        exec(script)
""")
    srun(tmp_path / "job.py")


@pytest.mark.parametrize(
    "source",
    [
        "names.remove('a'); text = text.replace('a', 'b'); data = open(path, 'rb').read()",
        "import os\nos.makedirs('a', exist_ok=True)",
        "import sys; from tqdm.auto import tqdm\nsys.stdout.write('a'); tqdm.write('b')",
        "def save():\n    open('a', 'w')\ncallbacks = [save]",
        "from dtrain_nb import Checkpointer\nckpt = Checkpointer('run', state)\nckpt.save(1)",
    ],
)
def test_what_every_rank_may_or_must_do_is_left_as_it_is(source):
    text, _ = to_script([("code", source), ("code", "%%distributed\npass")], "job.ipynb")
    assert "_pool.alone" not in text


def test_accelerate_launch_runs_a_script(tmp_path):
    cells = [("code", "%%distributed\nopen('size', 'w').write(str(world_size))")]
    (tmp_path / "job.py").write_text(to_script(cells, "job.ipynb")[0])
    accelerate_launch(tmp_path / "job.py")
    assert (tmp_path / "size").read_text() == "1"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("!pip install x", "`!pip install x` is left out"),
        ("!time python prep.py", "`!time python prep.py` is left out"),
        ("files = !ls", "is left out"),
        ("%%bash\necho 'hi", "`%%bash` cell is left out"),
        ("%dist_init --devices 2,3", "--devices is left out"),
        ("%dist_reset", "can't restart"),
        ("%dist_status", "no meaning in a script"),
        ("%%distributed --background\npass", "--background is dropped"),
    ],
)
def test_what_a_script_cannot_do_is_reported_with_its_cell(source, words):
    text, notes = to_script([("markdown", "Title"), ("code", source)], "job.ipynb")
    assert len(notes) == 1 and notes[0].startswith("Cell 2: ") and words in notes[0]
    compile(text, "job.py", "exec")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_notebooks_as_people_save_them(tmp_path, capsys, encoding):
    cell = {"cell_type": "code", "source": ["\r\n%%distributed\r\n", "print('é')\r\n"]}
    (tmp_path / "a.ipynb").write_text(json.dumps({"cells": [cell]}, ensure_ascii=False), encoding)
    assert main(["script", str(tmp_path / "a.ipynb")]) == 0
    assert "\nprint('é')\n" in capsys.readouterr().out


def test_bad_input_is_refused_and_edits_are_not_lost(tmp_path, capsys):
    notebook, script = tmp_path / "a.ipynb", tmp_path / "a.py"
    command = ["script", str(notebook), "-o", str(script)]
    notebook.write_text("not json")
    assert main(command) == 1 and "not a notebook" in capsys.readouterr().err
    notebook.write_text(json.dumps({"cells": [{"cell_type": "Code", "source": "x = 1"}]}))
    assert main(command) == 1 and "'Code'" in capsys.readouterr().err
    nbformat.write(new_notebook(cells=[new_code_cell("x = (")]), notebook)
    assert main(command) == 1 and "Cell 1" in capsys.readouterr().err
    nbformat.write(new_notebook(cells=[new_code_cell("x = 1")]), notebook)
    assert main(command) == 0 and main(command) == 0
    script.write_text(script.read_text().replace("x = 1", "x = 2"))
    assert main(command) == 1 and "x = 2" in script.read_text()
    assert main([*command[:-1], str(notebook), "--force"]) == 1
    assert main([*command, "--force"]) == 0 and "x = 1" in script.read_text()
    assert main([*command[:-1], "s3://bucket/a.py"]) == 1 and "a URL" in capsys.readouterr().err


def test_steering_debugging_and_profiling_get_notes():
    cells = [
        "%%distributed --background\ntrainer.fit(9)",
        "%%distributed\nrate = 0",
        "%dist_wait\n%dist_pull rate\n%dist_debug --rank 1\nall = %dist_metrics --runs",
        "%%rank 0 --profile\nbreakpoint()\nmodel?",
    ]
    text, notes = to_script([("code", cell) for cell in cells], "job.ipynb")
    compile(text, "job.py", "exec")
    found = "\n".join(notes)
    assert found.count("not between its steps") == 1 and "Cell 2: this runs after cell 1" in found
    for words in "%dist_debug --rank 1", "--runs", "--profile is dropped", "breakpoint() has no":
        assert words in found
