"""A loss takes its noise levels from the scheduler that came with the model."""

import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from diffusers import DDPMScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from huggingface_hub import constants
from peft import LoraConfig
from PIL import Image

import dtrain_nb as dt
from dtrain_nb.models.family import Family
from dtrain_nb.models.registry import family_of
from dtrain_nb.sharding.loading.loader import open_pretrained
from dtrain_nb.sharding.loading.weights import Source
from dtrain_nb.training.objectives.noise_schedules import training_scheduler
from tests import tiny, tiny_pipelines

FLOW = ["qwen_image", "flux", "flux2", "sd3", "z_image", "wan"]


def saved(folder, name, scheduler):
    tiny.build(name).save_pretrained(folder / "transformer")
    scheduler.save_pretrained(folder / "scheduler")
    return folder


def loss(model, batch, **options):
    """A random model's loss tells its noise levels apart."""
    with torch.no_grad():
        return dt.flow_matching_loss(model, batch, **options).item()


def encoded(folder, pipeline):
    (folder / "images").mkdir(exist_ok=True)
    Image.new("RGB", (16, 16), "teal").save(folder / "images/a.png")
    options = {"resolution": 16, "default_caption": "a", "max_sequence_length": 16}
    return dt.encode_images(pipeline, folder / "images", folder / "cache", **options)


@pytest.mark.parametrize("name", FLOW)
def test_the_shift_is_that_of_the_download(tmp_path, name):
    saved(tmp_path, name, FlowMatchEulerDiscreteScheduler(shift=6.0))
    cls, batch = tiny.model_class(name), tiny.batch(name)
    models = [
        cls.from_pretrained(tmp_path, subfolder="transformer"),
        cls.from_pretrained(tmp_path / "transformer"),
    ]
    for model in models:
        assert loss(model, batch) == loss(model, batch, shift=6) != loss(model, batch, shift=3)
    shutil.rmtree(tmp_path / "scheduler")
    assert loss(model, batch) == loss(model, batch, shift=6)


def test_a_sharded_adapter_finds_its_scheduler(tmp_path, pools):
    saved(tmp_path, "wan", UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=5.0))

    def on_rank():
        lora = LoraConfig(target_modules=["to_q"])
        model = dt.load_sharded(
            tiny.model_class("wan"), tmp_path, subfolder="transformer", lora=lora
        )
        return [loss(model, tiny.batch("wan"), shift=shift) for shift in (None, 5, 3)]

    for default, five, three in pools(2).call(on_rank):
        assert default == five != three


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback that serves `tmp_path`, and an empty cache. Yields the paths asked for."""
    asked = []

    class Hub(SimpleHTTPRequestHandler):
        def end_headers(self):
            revision = self.path.split("/")[4]
            self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
            self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
            if "mirror" not in self.path:
                self.send_header("X-Error-Code", "EntryNotFound")  # read only with a 404
            super().end_headers()

        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Hub, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield asked
        server.shutdown()


def test_a_download_from_the_hub_has_its_scheduler_at_its_revision(tmp_path, hub, monkeypatch):
    def shift(name, **batch):
        model = tiny.build("z_image")
        model.register_to_config(_name_or_path=name)
        return training_scheduler(family_of(model), model, batch, None)["shift"]

    for revision, value in ("v2", 6.0), ("main", 5.0):
        scheduler = FlowMatchEulerDiscreteScheduler(shift=value)
        saved(tmp_path / "maker/model/resolve" / revision, "z_image", scheduler)
    assert shift("maker/model") == 5 and shift("maker/alone") == shift(f"{tmp_path}/gone") == 3
    scheduler.save_pretrained(tmp_path / "mirror/model/resolve/main")
    assert shift("mirror/model") == 5
    hub.clear()
    assert shift("maker/model") == 5 and shift("maker/alone") == 3 and not hub
    source = Source("maker/model", "transformer", "v2")
    model, *_ = open_pretrained(tiny.model_class("z_image"), source)
    assert training_scheduler(family_of(model), model, {}, None)["shift"] == 6

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(dt.ConfigError, match=r"can't be reached.*scheduler="):
        shift("maker/other")
    assert shift("maker/other", scheduler_config=torch.tensor([list(b'{"shift": 4}')])) == 4


def test_a_family_of_ones_own_may_choose_its_shift(tmp_path, monkeypatch):
    folder = saved(tmp_path, "z_image", FlowMatchEulerDiscreteScheduler(shift=6.0))
    model = tiny.model_class("z_image").from_pretrained(folder / "transformer")
    stock, batch = type(family_of(model)), tiny.batch("z_image")
    monkeypatch.setattr(Family, "known", list(Family.known))

    class Own(stock):
        def scheduler_config(self, model):
            return {"shift": 2.0}

    assert loss(model, batch) == loss(model, batch, shift=2)


def test_a_model_that_came_alone_takes_the_scheduler_of_its_data(tmp_path):
    pipeline = tiny_pipelines.build("z_image")
    datasets = []
    for shift in 6.0, 2.25:
        pipeline.scheduler = FlowMatchEulerDiscreteScheduler(shift=shift)
        datasets.append(encoded(tmp_path, pipeline))
    (batch,) = dt.make_loader(datasets[0], 1).next_step()
    alone = pipeline.transformer
    assert loss(alone, batch) == loss(alone, batch, shift=6) != loss(alone, batch, shift=3)

    # One cache serves Z-Image and its Turbo, so the model's own scheduler comes first.
    folder = saved(tmp_path, "z_image", FlowMatchEulerDiscreteScheduler(shift=4.0))
    loaded = type(alone).from_pretrained(folder / "transformer")
    (mixed,) = dt.make_loader(datasets[0] + datasets[1], 2).next_step()
    assert loss(loaded, mixed) == loss(loaded, mixed, shift=4)
    with pytest.raises(dt.ConfigError, match="schedulers differ"):
        loss(alone, mixed)


@pytest.mark.parametrize(
    "name, folders", [("pixart", ("transformer", "scheduler")), ("unet", ("", ""))]
)
@torch.no_grad()
def test_ddpm_takes_the_betas_and_the_target_of_the_download(tmp_path, name, folders):
    scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
    for part, folder in zip((tiny.build(name), scheduler), folders, strict=True):
        part.save_pretrained(tmp_path / folder)
    model, batch = tiny.model_class(name).from_pretrained(tmp_path / folders[0]), tiny.batch(name)
    own, usual = (dt.ddpm_loss(model, batch, scheduler=s) for s in (scheduler, DDPMScheduler()))
    assert dt.ddpm_loss(model, batch) == own != usual


def test_settings_that_a_scheduler_doesnt_use_are_ignored(tmp_path):
    published = UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=3.0)
    euler = FlowMatchEulerDiscreteScheduler.from_config(published.config, shift=5.0)
    model = tiny.model_class("wan").from_pretrained(saved(tmp_path, "wan", euler) / "transformer")
    batch = tiny.batch("wan")
    assert loss(model, batch) == loss(model, batch, scheduler=euler) == loss(model, batch, shift=5)
    euler.set_shift(8.0)
    assert loss(model, batch, scheduler=euler) == loss(model, batch, shift=8)


@pytest.mark.parametrize("pixels, shift", [(512, 1.88), (1024, 3.16)])
def test_flux2_trains_with_less_shift_than_it_samples_with(pixels, shift):
    model, levels = tiny.build("flux2", num_layers=0, num_single_layers=0), []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: levels.append(kwargs["timestep"]), with_kwargs=True
    )
    batch = tiny.batch("flux2", 4)
    batch["latents"] = torch.zeros(4, batch["latents"].shape[1], pixels // 8, pixels // 8)
    loss(model, batch)
    loss(model, batch, shift=shift)
    torch.testing.assert_close(*levels, rtol=0, atol=0.004)  # one step between bf16's levels
