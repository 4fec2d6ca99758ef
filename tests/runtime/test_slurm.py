"""The guide's Slurm lines, on a real cluster of two nodes on one private loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.hosts import host
from tests.kernel import PATIENCE, Kernel, eventually
from tests.pool.launch.test_namespaces import JOB, join_words

pytestmark = pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs Slurm")

PAGE = json.loads((Path(__file__).parents[2] / "nbs/guide/machines.ipynb").read_text("utf-8"))
GUIDE = "".join(line for cell in PAGE["cells"] for line in cell["source"])
CONFIG = """
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
NodeName={name} NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=z-other NodeHostname=z-other NodeAddr=127.0.0.1 Port=17002 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
TRAIN = """
import json, os, subprocess
from dtrain_nb import init_distributed

world = init_distributed("cpu")
def note(trainer):
    if trainer.step == 3 and world.rank == 0 and "ENDLESS" in os.environ:
        subprocess.run(["scancel", "--signal=TERM", os.environ["SLURM_JOB_ID"]])
trainer = build(True, checkpoint_dir="run", callbacks=[note])
first = trainer.step
losses = trainer.fit(10**9 if "ENDLESS" in os.environ else first + 3)["loss"]
if world.rank == 0:
    json.dump([world.size, first, losses], open("result.json", "w"))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Options that start a process on the cluster's first node."""
    folder, name = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(name=name, folder=folder))
    env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf"), "HOME": str(folder)}
    env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"MASTER_ADDR": "127.0.0.1"}  # the host's own name may have an address outside
    with host() as machine, ExitStack() as daemons:
        # Without another address than the loopback one, Slurm's name lookups find nothing.
        machine.ip("address add 10.77.0.1/32 dev lo")
        here = {"env": env, "preexec_fn": machine.enter}
        for command in "slurmctld -D", f"slurmd -D -N {name}", "slurmd -D -N z-other":
            daemon = daemons.enter_context(subprocess.Popen(command.split(), **here))
            daemons.callback(daemon.terminate)
        eventually(lambda: shell("sinfo -h -o '%D %T'", here, check=False) == "2 idle\n")
        yield here
        run_to_its_end("scancel --partition all", here)


def shell(line, here, check=True, **options):
    options |= {"shell": True, "text": True, "stdout": subprocess.PIPE, "timeout": PATIENCE}
    return subprocess.run(line, check=check, **here, **options).stdout


def run_to_its_end(line, here, **options):
    shell(line, here, **options)
    eventually(lambda: not shell("sleep 0.3; squeue -h", here))


def test_a_batch_job_saves_on_its_signal_and_resumes_on_fewer_nodes(cluster, tmp_path):
    script = re.search(r"(?s)#!/bin/bash.*?(?=```)", GUIDE)[0]
    script = script.replace("=8 --gpus-per-node=8", "=1")
    (tmp_path / "job.sh").write_text(script)
    (tmp_path / "train.py").write_text(JOB + TRAIN)
    run_to_its_end("ENDLESS=1 sbatch job.sh", cluster, cwd=tmp_path)
    said = "".join(path.read_text() for path in tmp_path.glob("slurm-*.out"))
    assert "Told to terminate" in said, said
    stopped_at = int(re.search(r"stopped after step (\d+)", said)[1])
    run_to_its_end("sbatch --nodes=1 --ntasks-per-node=2 job.sh", cluster, cwd=tmp_path)

    size, first, losses = json.loads((tmp_path / "result.json").read_text())
    assert (size, first) == (2, stopped_at)
    exec(JOB, plain := {})
    assert losses == pytest.approx(plain["build"](False).fit(first + 3)["loss"], rel=1e-4)


def test_an_interactive_shell_is_one_process(cluster):
    screen, terminal = os.openpty()
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    command = ["srun", "--ntasks", "2", "--pty", "bash", "--norc"]
    with subprocess.Popen(command, **cluster, **ends) as step, open(screen, "r+b", 0) as keyboard:
        code = "import dtrain_nb; exit(40 + dtrain_nb.init_distributed().size)"
        keyboard.write(f"python -c '{code}'; exit\n".encode())
        assert step.wait(PATIENCE) == 41
    os.close(terminal)


def test_the_join_line_adds_one_machine_from_an_allocation(cluster, tmp_path):
    granted = shell("salloc --no-shell --nodes 2 --ntasks 4 2>&1", cluster)
    job = re.search(r"allocation (\d+)", granted)[1]
    inside = cluster | {"env": cluster["env"] | {"SLURM_JOB_ID": job, "SLURM_NTASKS": "4"}}
    launcher = re.search(r"(?m)^(srun .*) dtrain join", GUIDE)[1]
    with Kernel(tmp_path, **inside) as kernel:
        kernel.run("%load_ext dtrain_nb")
        cell = kernel.start("%dist_init --nodes 2 -n 1 --device cpu --address 127.0.0.1")
        line = " ".join([launcher, "dtrain", *join_words(cell)])
        with subprocess.Popen(line, shell=True, **inside) as step:
            assert "2 ranks on cpu across 2 machines" in cell.wait().text
            kernel.ranks("x = torch.ones(1); dist.all_reduce(x); assert x == 2")
            kernel.run("%dist_shutdown")
            assert step.wait(PATIENCE) == 0
