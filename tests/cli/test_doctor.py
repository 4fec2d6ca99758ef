from unittest.mock import patch

import pytest

from dtrain_nb import DtrainError
from dtrain_nb.cli import doctor
from dtrain_nb.cli.main import main


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_doctor_reports_versions_devices_and_each_collective(capsys, no_preload, device):
    assert main(["doctor", "-n", "3", "--device", device, "--share-devices"]) == 0
    report = capsys.readouterr().out
    assert all(f"{name:<18}ok" in report for name in doctor.COLLECTIVES)
    assert all(word in report for word in ("torch", "rank 2", device, "attention kernel"))
    assert "with a save and a resume" in report and report.endswith("all checks passed\n")
    assert ("gloo" if device == "cpu" else "nccl") in report


@pytest.mark.parametrize("fault", ["packing", "resume"])
def test_the_training_check_finds_a_fault(pools, tmp_path, fault):
    def run():
        from dtrain_nb.cli import training_check

        def unpacked(model, batch, stock=training_check.causal_lm_loss):
            return stock(model, {"input_ids": batch["input_ids"]})

        faults = {
            "packing": patch.object(training_check, "causal_lm_loss", unpacked),
            "resume": patch("dtrain_nb.checkpoint.resuming.prepare_optimizer", return_value=list),
        }
        with faults[fault], pytest.raises(DtrainError, match="don't train on this setup"):
            training_check.check_training(str(tmp_path))

    pools(1).call(run)


def test_a_check_that_hangs_is_reported(pools, capsys, monkeypatch):
    def hang():
        import time

        time.sleep(1000)

    monkeypatch.setattr(doctor, "PATIENCE_SECONDS", 0.5)
    assert not doctor._check(pools(2), "all_reduce", hang)
    assert "FAILED: no answer" in capsys.readouterr().out
