import json
import signal
import subprocess
import sys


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
