"""A folder of data for each tiny pipeline, and ways to watch the stock pipeline at work."""

import inspect
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import av
import diffusers
import numpy as np
import torch
from PIL import Image

import dtrain_nb as dt
from dtrain_nb.models.registry import pipeline_family
from tests import tiny, tiny_pipelines
from tests.data.visual.clips import noisy, write_clip

WIDTH, HEIGHT, FRAMES = 96, 64, 5
CAPTIONS = ("A fox.", "A grey heron that stands in the reeds of a pond at dawn.")


class Case:
    """A pipeline, with two samples that it has encoded."""

    def __init__(self, name, folder):
        self.name, self.pipeline = name, tiny_pipelines.build(name)
        self.family = pipeline_family(self.pipeline)
        self.loss_fn = getattr(dt, self.family.objective)
        self.is_flow = self.loss_fn is dt.flow_matching_loss
        self.denoisers = self.family.denoisers(self.pipeline)
        self.sources, self.encoded_pixels = [], []
        if not self.family.text_keys:
            self.samples, self.collate = tiny.samples(name, 2), torch.utils.data.default_collate
            return
        with recorded(self.pipeline.vae, "encode") as calls:
            dataset = self._encode(folder)
        self.encoded_pixels = [row for call in calls for row in call["x"]]
        self.samples, self.collate = [dataset[0], dataset[1]], dataset.collate

    def _encode(self, folder):
        """`pixels` and `sources` are those of the first sample."""
        pipeline, data = self.pipeline, folder / "data"
        options = {"resolution": 78, "aspect_ratios": [WIDTH / HEIGHT, HEIGHT / WIDTH]}
        data.mkdir()
        for i, caption in enumerate(CAPTIONS):
            (data / f"{i}.txt").write_text(caption)
        if self.family.frame_step(pipeline):
            for i in range(2):
                frames = noisy(FRAMES, (WIDTH, HEIGHT), seed=i)
                write_clip(data / f"{i}.mkv", frames, codec="ffv1", pix_fmt="bgr0", color_range=2)
            with av.open(str(data / "0.mkv")) as file:
                frames = [frame.to_image() for frame in file.decode(video=0)]
            self.sources, self.pixels = (
                frames[:1],
                pipeline.video_processor.preprocess_video(frames),
            )
            return dt.encode_videos(pipeline, data, folder / "cache", frames=FRAMES, **options)
        # A second source stands upright, so that no two images of a sample have one shape.
        count = min(2, self.family.source_counts(pipeline)[-1])
        places = [data, *(folder / f"source{n}" for n in range(count))]
        for n, place in enumerate(places):
            place.mkdir(exist_ok=True)
            for i, pixels in enumerate(noisy(2, (WIDTH, HEIGHT)[:: -1 if n == 2 else 1], seed=n)):
                Image.fromarray(pixels).save(place / f"{i}.png")
        image, *self.sources = (Image.open(place / "0.png").convert("RGB") for place in places)
        self.pixels = pipeline.image_processor.preprocess(image)
        sources = places[1:] or None
        return dt.encode_images(pipeline, data, folder / "cache", sources=sources, **options)

    def batch(self, *rows):
        """The samples at `rows`, counted round and round, with their row as their seed."""
        samples = [self.samples[row % 2] for row in rows]
        return {**self.collate(samples), "sample_seed": torch.tensor(rows)}

    def small_batch(self, *rows):
        """A corner of `batch(*rows)` with an odd number of tokens, and of its captions."""
        batch = self.batch(*rows)
        for key, value in batch.items():
            if "latents" in key and self.family.text_keys:
                batch[key] = value[..., :6, :10].clone()
            elif key in ("prompt_embeds", "prompt_mask") and "image_embeds" not in batch:
                batch[key] = (value[:, -67:] if self.family.masks_text else value[:, :67]).clone()
        return batch

    def sample(self, **options):
        """Call the stock pipeline on the first sample's sources, with the options that it takes."""
        defaults = {
            "height": HEIGHT,
            "width": WIDTH,
            "num_frames": FRAMES,
            "image": self.sources[0] if len(self.sources) == 1 else self.sources,
            "max_area": WIDTH * HEIGHT,
            "use_resolution_binning": False,
            "output_type": "np",
        }
        if self.name == "flux":
            defaults["max_sequence_length"] = 256  # as the card of FLUX.1-schnell says
        taken = inspect.signature(self.pipeline.__call__).parameters
        return self.pipeline(**{k: v for k, v in (defaults | options).items() if k in taken})


@contextmanager
def recorded(owner, method):
    """Each call of a method: its arguments by name, and its "result"."""
    stock, calls = getattr(owner, method), []
    # The VAEs' methods hide their signature behind a decorator.
    signature = inspect.signature(stock if method not in ("encode", "decode") else lambda x, **_: x)

    def record(*args, **kwargs):
        calls.append(dict(signature.bind(*args, **kwargs).arguments))
        calls[-1]["result"] = result = stock(*args, **kwargs)
        return result

    record.__signature__ = signature
    with mock.patch.object(owner, method, record):
        yield calls


@contextmanager
def one_step(pipeline, scheduler, level):
    """Have `pipeline` take one step of `scheduler`, from `level` to no noise."""
    stock = scheduler.set_timesteps

    def set_timesteps(num_inference_steps=None, device=None, sigmas=None, mu=None):
        if isinstance(scheduler, diffusers.DDIMScheduler):
            stock(1)
            scheduler.timesteps = level
        else:
            stock(sigmas=np.array([float(level)]), mu=mu)

    with (
        mock.patch.object(scheduler, "set_timesteps", set_timesteps),
        mock.patch.dict(vars(pipeline), scheduler=scheduler),
    ):
        yield


def starting_from(pipeline, latents):
    """Have `pipeline` draw `latents` as its first noise, so that it packs them itself."""

    def draw(shape, **_):
        in_patches = shape[-1] != latents.shape[-1]  # as FLUX.2 draws them
        return (pipeline._patchify_latents(latents) if in_patches else latents).reshape(shape)

    return mock.patch.object(import_module(type(pipeline).__module__), "randn_tensor", draw)


def model_inputs(call):
    """The arguments of a recorded forward, free of the differences that the model can't see."""
    inputs = {k: v for k, v in call.items() if v is not None and k not in ("result", "return_dict")}
    inputs = {k: v for k, v in inputs.items() if not k.endswith("attention_kwargs") or v}
    for key in {"encoder_attention_mask", "encoder_hidden_states_mask"} & inputs.keys():
        inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"][inputs.pop(key).bool()]
    if "encoder_hidden_states" in inputs:
        inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"].flatten(0, -2)
    if "timestep" in inputs and len(levels := inputs["timestep"].unique()) == 1:
        inputs["timestep"] = levels  # Wan's 5B pipeline repeats it for each token
    return inputs
