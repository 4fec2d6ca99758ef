"""What the release stored opens whole, and training goes on with the release's losses."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dtrain_nb.cli.main import main
from dtrain_nb.metrics.logger import run_state
from tests.released import jobs

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("job", EXPECTED)
def test_a_checkpoint_goes_on_with_the_same_losses(pools, folder, capsys, job, ranks):
    found = pools(ranks).call(getattr(jobs, job), folder, jobs.LAST)[0]
    assert f"Resumed from step {jobs.SAVED}" in capsys.readouterr().out
    for name, values in EXPECTED[job].items():
        assert found[name] == pytest.approx(values, rel=1e-4)


def test_the_image_cache_needs_nothing_encoded_again(folder):
    pipeline = jobs.pipeline()
    for encoder in pipeline.vae.encoder, pipeline.text_encoder, pipeline.text_encoder_2:
        encoder.register_forward_pre_hook(lambda *_: pytest.fail("an encoder ran"))
    dataset = jobs.encode(pipeline, folder)
    assert dataset.captions == ["ramp 0", "ramp 1", "ramp 2"]
    assert all(sample["latents"].any() for sample in dataset)


def test_the_video_cache_needs_nothing_encoded_again(folder):
    pipeline = jobs.pipeline("wan")
    for encoder in pipeline.vae.encoder, pipeline.text_encoder:
        encoder.register_forward_pre_hook(lambda *_: pytest.fail("an encoder ran"))
    found = jobs.tensors_of(jobs.encode_clips(pipeline, folder))
    expected = load_file(folder / "clips.safetensors")
    torch.testing.assert_close({key: found[key] for key in expected}, expected, rtol=0, atol=0)


def resumed_curves(folder):
    jobs.quantized(folder, jobs.LAST)
    curves = run_state()["curves"]
    return {name: (c["step"].tolist(), c["value"].tolist()) for name, c in curves.items()}


def test_a_checkpoint_brings_its_curves_back(pools, folder):
    curves = pools(2).call(resumed_curves, folder)[0]
    assert {"lr", "grad_norm"} <= curves.keys()
    for name, expected in EXPECTED["quantized"].items():
        steps, values = curves[name]
        assert steps == list(range(1, jobs.LAST + 1))
        assert values == pytest.approx(expected, rel=1e-4)


def test_the_command_verifies_a_quantized_checkpoint(folder):
    assert main(["checkpoint", "verify", str(folder / "quantized")]) == 0


@pytest.mark.parametrize("job", ["full", "lora"])
def test_the_command_verifies_and_exports_it(folder, job):
    assert main(["checkpoint", "verify", str(folder / job)]) == 0
    assert main(["checkpoint", "export", str(folder / job), str(folder / "out")]) == 0
    assert list((folder / "out").glob("*.safetensors"))
