"""How ranks start, what they listen on, and that none outlives its kernel."""

import os
import signal
import stat
import subprocess
import sys
import threading

import psutil
import pytest
import torch

from dtrain_nb import ConfigError, DtrainError, Pool, RankError, launch
from dtrain_nb.pool.launch import processes
from dtrain_nb.pool.transport.messages import Spec
from dtrain_nb.pool.transport.wire import private_folder
from dtrain_nb.runtime.environment import count_ranks
from tests.kernel import Kernel, eventually


def gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


def test_no_process_outlives_a_killed_kernel_and_no_other_is_touched(tmp_path):
    bystander = subprocess.Popen(
        [sys.executable, "-c", "input('dtrain_nb')"], stdin=subprocess.PIPE
    )
    with Kernel(tmp_path) as kernel:
        kernel.run("%load_ext dtrain_nb\n%dist_init -n 2 --device cpu")
        cell = kernel.start("""
            %%distributed
            import ctypes, subprocess
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            print("stuck", rank)
            ctypes.PyDLL(None).sleep(600) if rank else dist.barrier()
        """)
        cell.until("stuck 0").until("stuck 1")
        family = psutil.Process(kernel.pid).children(recursive=True)
        assert len(family) >= 8
        os.kill(kernel.pid, signal.SIGKILL)
        eventually(lambda: gone(family))
    assert bystander.poll() is None
    bystander.communicate(b"\n")


def test_a_pool_listens_only_on_loopback_and_in_a_private_folder(monkeypatch, no_preload):
    modes, start = [], processes.Watchdog.__init__

    def noting(self, spec, where):
        modes.append(stat.S_IMODE(os.stat(os.path.dirname(spec.kernel)).st_mode))
        start(self, spec, where)

    monkeypatch.setattr(processes.Watchdog, "__init__", noting)
    before, hosts, done = set(psutil.Process().children(recursive=True)), set(), threading.Event()

    def watch():
        while not done.wait(0.05):
            for process in set(psutil.Process().children(recursive=True)) - before:
                try:
                    listening = [c for c in process.net_connections() if c.status == "LISTEN"]
                except psutil.Error:
                    continue
                hosts.update(connection.laddr.ip for connection in listening)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        with Pool(device="cpu") as pool:
            assert pool.size == 2
            pool.run("dist.barrier(dist.new_group([0, 1]))")
            eventually(lambda: hosts)
            family = set(psutil.Process().children(recursive=True)) - before
    finally:
        done.set()
        watcher.join()
    assert hosts <= {"127.0.0.1", "::1"} and modes == [0o700] and gone(family)
    with pytest.raises(DtrainError, match="closed"):
        pool.run("pass")


def test_closing_flushes_files_and_waits_for_exit_hooks(tmp_path, no_preload):
    with Pool(1, "cpu") as pool:
        pool.run(f"""
import time
from dtrain_nb.runtime.events import before_exit
notes = open("{tmp_path}/notes", "w"); notes.write("buffered")
def slow_save():
    time.sleep({processes.GRACE_SECONDS + 1}); notes.write(" and saved")
before_exit.add(slow_save)
""")
    assert (tmp_path / "notes").read_text() == "buffered and saved"


def test_a_death_between_cells_is_announced(capsys, no_preload):
    with Pool(1, "cpu") as pool:
        os.kill(pool.call(os.getpid)[0], signal.SIGTERM)
        eventually(lambda: pool.status()[0].state == "ended")
        pool.run("pass")
    assert "was killed by SIGTERM" in capsys.readouterr().err


def test_launch_works_from_a_plain_script(tmp_path):
    (tmp_path / "job.py").write_text("""
import dtrain_nb
SCALE = 10
def work(offset):
    return SCALE * dtrain_nb.init_distributed().rank + offset
print(dtrain_nb.launch(work, 1, num_processes=2, device="cpu"))
""")
    assert subprocess.check_output([sys.executable, tmp_path / "job.py"], text=True) == "[1, 11]\n"


def test_together_names_the_rank_that_failed(pools):
    def check():
        from dtrain_nb.runtime.collectives import together

        with together():
            if torch.distributed.get_rank() == 1:
                raise ConfigError("no such folder")

    with pytest.raises(RankError, match="rank 1 raised ConfigError: no such folder") as caught:
        pools(3).call(check)
    assert caught.value.ranks == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"num_processes": 0},
        {"num_processes": "2"},
        {"num_processes": 10**6},
        {"device": "gpu"},
        {"devices": [0, 0]},
        {"nodes": 0},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError):
        Pool(**options)


def test_a_missing_device_is_a_clear_error():
    missing = "cuda" if hasattr(torch, "npu") else "npu"
    with pytest.raises(ConfigError, match="sees no such device"):
        launch(print, device=missing)


def test_ranks_for_accelerators():
    assert count_ranks("npu", 8, None, False) == 8 and count_ranks("cuda", 4, 1, False) == 1
    with pytest.raises(ConfigError, match=r"3 ranks.* 2 cuda.*--share-devices"):
        count_ranks("cuda", 2, 3, False)
    with pytest.raises(ConfigError, match="can't share"):
        count_ranks("npu", 2, 3, True)


@pytest.mark.gpu
def test_ranks_start_after_the_kernel_used_cuda_and_get_its_tensors():
    on_card = torch.ones(2, device="cuda")
    with pytest.raises(ConfigError, match="--share-devices"):
        Pool(torch.cuda.device_count() + 1)
    with Pool(2, share_devices=True) as pool:
        pool.push(x=on_card)
        pool.run("assert x.device == device and dist.get_backend() == 'nccl'; dist.all_reduce(x)")
        assert torch.equal(pool.pull("x"), torch.full((2,), 2.0))


def test_a_watchdog_hears_what_it_was_told_while_it_started():
    folder = private_folder()
    spec = Spec(1, "cpu", folder=folder, kernel=f"{folder}/kernel")
    started = processes.Watchdog(spec, processes.Environment.here())
    started.shut_down(0)
    started.kill()
    eventually(started.has_ended)
    started.wait()
    assert not os.path.exists(folder)
