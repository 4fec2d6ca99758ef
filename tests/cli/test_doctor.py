import pytest

from dtrain_nb.cli import doctor
from dtrain_nb.cli.main import main


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_doctor_reports_versions_devices_and_each_collective(capsys, no_preload, device):
    assert main(["doctor", "-n", "3", "--device", device, "--share-devices"]) == 0
    report = capsys.readouterr().out
    assert all(f"{name:<18}ok" in report for name in doctor.COLLECTIVES)
    assert all(word in report for word in ("torch", "rank 2", device, "attention kernel"))
    assert ("gloo" if device == "cpu" else "nccl") in report


def test_a_check_that_hangs_is_reported(pools, capsys, monkeypatch):
    def hang():
        import time

        time.sleep(1000)

    monkeypatch.setattr(doctor, "PATIENCE_SECONDS", 0.5)
    assert not doctor._check(pools(2), "all_reduce", hang)
    assert "FAILED: no answer" in capsys.readouterr().out
