import json
import os
import signal
import subprocess
import sys

import pytest
import torch.distributed as dist

from dtrain_nb import Pool, RankError
from dtrain_nb.checkpoint import writer
from tests.training import toy


def test_sigkill_at_30_seeded_moments_leaves_the_last_committed_step_whole(tmp_path):
    command = [sys.executable, "-m", "tests.checkpoint.killing", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(results) == 30
    for status, committed, (resumed, left) in results:
        assert status == -signal.SIGKILL and resumed >= committed and left == ["step-00000009"]
    # Kills fell before and after the commit of each of the three saves.
    assert len({(committed, resumed) for _, committed, (resumed, _) in results}) == 6


def test_sigkill_during_the_save_on_sigterm_leaves_the_checkpoint_before(pools, tmp_path):
    def write_and_die(path, *args, write=writer.write_file):
        write(path, *args)
        (tmp_path / "written").write_text(str(path.relative_to(tmp_path)))
        os.kill(os.getpid(), signal.SIGKILL)

    def preempt(trainer):
        trainer.checkpointer.wait()
        if trainer.step == 3 and dist.get_rank() == 1:
            writer.write_file = write_and_die
            os.kill(os.getpid(), signal.SIGTERM)

    def run(*callbacks):
        options = {"checkpoint_dir": tmp_path, "save_every": 2, "keep": 1, "callbacks": callbacks}
        trainer = toy.trainer(toy.shard(toy.net()), **options)
        start = trainer.step
        trainer.fit(5)
        return start, toy.outcome(trainer)

    with Pool(2, "cpu") as pool, pytest.raises(RankError, match="SIGKILL"):
        pool.call(run, preempt)
    assert (tmp_path / "written").read_text().startswith(".saving-")
    start, found = pools(2).call(run)[0]
    assert start == 2 and not list(tmp_path.glob(".saving-*"))
    toy.assert_same(found, toy.plain_run(5))
