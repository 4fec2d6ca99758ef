"""Jobs whose files the release wrote into `stored/`. Never write those files again.

To add those of a later release, run this module on it:  python -m tests.released.jobs FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from PIL import Image
from safetensors.torch import save_file

import dtrain_nb as dt
from tests import tiny_pipelines
from tests.data.visual.clips import write_clip
from tests.training import toy

SAVED, LAST = 3, 7


def fill(module):
    """Weights that are the same to the bit on every machine, as random ones needn't be."""
    for index, (_, tensor) in enumerate(sorted(module.named_parameters())):
        values = (torch.arange(tensor.numel()) * 7919 + index * 104_729) % 257
        tensor.data.copy_((values.view(tensor.shape) - 128) / 1024)
    return module


def pipeline(name="flux"):
    made = tiny_pipelines.build(name)
    for part in made.components.values():
        if isinstance(part, torch.nn.Module):
            fill(part)
    return made


def encode(made, folder):
    options = {"resolution": 32, "aspect_ratios": [1, 3], "max_sequence_length": 16}
    return dt.encode_images(made, folder / "images", folder / "cache", **options)


def encode_clips(made, folder):
    options = {"frames": 5, "fps": 8, "resolution": 32, "max_sequence_length": 16}
    return dt.encode_videos(made, folder / "clips", folder / "clip_cache", **options)


def full(folder, steps):
    """All weights, with AdamW, a scheduler, an EMA and several sample shapes."""
    trainer = toy.trainer(toy.shard(fill(toy.net())), ema_decay=0.8, checkpoint_dir=folder / "full")
    losses = trainer.fit(steps)["loss"]
    return {"loss": losses, "ema": toy.whole(trainer.ema.weights)["last.bias"].tolist()}


def lora(folder, steps):
    """An adapter alone, on images from the cache."""
    made = pipeline()
    data, model = dt.make_loader(encode(made, folder), 2), made.transformer
    torch.manual_seed(0)
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "proj_out"]))
    optimizer = torch.optim.AdamW(toy.shard(model).parameters(), 0.05)
    options = {"checkpoint_dir": folder / "lora", "trainable_only": True}
    trainer = dt.Trainer(model, optimizer, dt.flow_matching_loss, data, **options)
    return {"loss": trainer.fit(steps)["loss"]}


def quantized(folder, steps):
    """An adapter on a 4-bit base, with a curve of the user's own beside the trainer's."""

    def loss_fn(model, batch):
        return {"loss": toy.denoise(model, batch), "size": batch["x"].square().mean()}

    model = inject_adapter_in_model(LoraConfig(r=2, target_modules=["linear"]), toy.net())
    model = toy.shard(fill(model), quantize="nf4")
    trainer = toy.trainer(model, loss_fn, checkpoint_dir=folder / "quantized")
    history = trainer.fit(steps)
    return {"loss": history["loss"], "size": history["size"]}


def write_clips(folder):
    (folder / "clips").mkdir()
    for index, size in enumerate([(32, 32), (32, 64)]):
        ramp = np.indices(size).sum(0)[..., None] * [3, 5, 7]
        frames = [((ramp + 20 * frame) % 256).astype(np.uint8) for frame in range(10)]
        write_clip(folder / f"clips/{index}.mp4", frames)
        (folder / f"clips/{index}.txt").write_text(f"clip {index}")
    dataset = encode_clips(pipeline("wan"), folder)
    save_file(tensors_of(dataset), folder / "clips.safetensors")


def tensors_of(dataset):
    samples = enumerate(dataset)
    return {f"{i}/{key}": value.clone() for i, sample in samples for key, value in sample.items()}


def write(folder):
    (folder / "images").mkdir(parents=True)
    for index, size in enumerate([(32, 32), (16, 48), (40, 40)]):
        ramp = np.indices(size).sum(0)[..., None] * [3, 5, 7 + index] % 256
        Image.fromarray(ramp.astype(np.uint8)).save(folder / f"images/{index}.png")
        (folder / f"images/{index}.txt").write_text(f"ramp {index}")
    write_clips(folder)
    expected = {}
    with dt.Pool(2, "cpu") as pool:
        for job in full, lora, quantized:
            pool.call(job, folder, SAVED)
            expected[job.__name__] = pool.call(job, folder, LAST)[0]
            shutil.rmtree(folder / job.__name__ / f"step-{LAST:08d}")
    for log in folder.rglob("metrics*.jsonl"):
        log.unlink()
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
