"""Two machines, both played by this one over loopback."""

import os
import pickle
import re
import signal
import socket
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from dtrain_nb.pool import cluster
from dtrain_nb.pool.launch.nodes import versions
from dtrain_nb.pool.transport import wire
from tests.kernel import Kernel, eventually
from tests.pool.launch.test_processes import gone

DTRAIN = [sys.executable, "-c", "import sys; from dtrain_nb.cli.main import main; sys.exit(main())"]

TRAIN = """
from torch.distributed.fsdp import fully_shard
import copy
torch.manual_seed(0)
plain, data = torch.nn.Linear(5, 3).double(), torch.randn(world_size, 2, 5).double()
model = fully_shard(copy.deepcopy(plain))
def train():
    for net, x in (model, data[rank]), (plain, data):
        net(x).square().mean().backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
        net.zero_grad()
    torch.testing.assert_close(model.weight.full_tensor(), plain.weight)
train(); train()
"""


@contextmanager
def waiting(home, ranks):
    """A kernel that waits for a second machine, and the line that it printed."""
    env = {**os.environ, "HOME": str(home)}
    with Kernel(home, env=env) as kernel:
        kernel.run("%load_ext dtrain_nb")
        cell = kernel.start(f"%dist_init --nodes 2 -n {ranks} --device cpu --address 127.0.0.1")
        words = re.search(r"dtrain (join .*)", cell.until("ssh").text)[1].split()
        yield kernel, cell, words, Path(words[-1].replace("~", str(home))), env


@contextmanager
def joined(words, env, **options):
    with subprocess.Popen([*DTRAIN, *words], env=env, stdout=subprocess.PIPE, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_two_machines_train_recover_and_refuse_strangers(tmp_path):
    with waiting(tmp_path, ranks=2) as (kernel, cell, words, token_file, env):
        token, (host, port) = token_file.read_bytes().strip(), words[1].split(":")
        assert stat.S_IMODE(token_file.stat().st_mode) == 0o600

        wrong = subprocess.run([*DTRAIN, *words[:-1], "-"], input=b"guess", capture_output=True)
        assert wrong.returncode == 1 and b"token was refused" in wrong.stderr
        with socket.create_connection((host, int(port))) as stranger:
            wire.send(stranger, Touch(tmp_path / "unpickled"))
            assert len(pickle.dumps(Touch(tmp_path))) > 64  # enough for a whole handshake
            with pytest.raises((EOFError, OSError)):
                wire.read_exactly(stranger, 200)  # more than a challenge and its refusal
        with wire.connect((host, int(port)), token) as outdated:
            wire.send(outdated, ("machine", "old", versions() | {"torch": "2.1.0"}))
            kind, reason = wire.receive(outdated)
            assert kind == "refused" and "torch 2.1.0 (notebook: " in reason

        with joined(words, env) as machine:
            assert "4 ranks on cpu across 2 machines" in cell.wait().text
            assert "old was refused" in cell.text and not (tmp_path / "unpickled").exists()
            kernel.ranks(TRAIN)
            kernel.ranks("""
                from dtrain_nb import init_distributed
                world = init_distributed()
                assert (world.local_rank, world.local_size) == (rank % 2, 2)
            """)
            assert "rank 3 raised" in kernel.fail("%%distributed\nassert rank < 3; train()").error
            kernel.ranks("train()")

            family = [psutil.Process(pid) for pid in (kernel.pid, machine.pid)]
            family += [child for process in family for child in process.children(recursive=True)]
            assert not any(token.decode() in " ".join(process.cmdline()) for process in family)
            assert token.decode() not in cell.text
            ports = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
            assert {port.laddr.ip for port in ports} == {"127.0.0.1"}

            assert "rank 2 on" in kernel.fail("%%rank 2\nimport os; os._exit(1)").error
            kernel.ranks("dist.barrier()")  # fresh ranks on both machines, with no new join
            family = psutil.Process(machine.pid).children(recursive=True)
            kernel.run("%dist_shutdown")
            assert machine.wait() == 0 and gone(family) and not token_file.exists()


def test_a_silent_machine_is_reported(tmp_path):
    assert cluster.SILENCE_SECONDS < 30
    with waiting(tmp_path, ranks=1) as (kernel, cell, words, token_file, env):
        with token_file.open() as token, joined([*words[:-1], "-"], env, stdin=token) as machine:
            assert not cell.wait().error
            family = psutil.Process(machine.pid).children(recursive=True)
            try:
                for process in family:
                    process.send_signal(signal.SIGSTOP)
                error = kernel.fail("%%distributed\ndist.barrier()").error
            finally:
                for process in family:
                    process.send_signal(signal.SIGCONT)
            assert "rank 1 was lost" in error and "was silent" in error
        eventually(lambda: gone(family))
        again = kernel.start("%%distributed\npass").until("dtrain join")
        kernel.stop()
        assert "KeyboardInterrupt" in again.wait().error
