"""A ComfyUI file has the strength of training, by ComfyUI's rule and in diffusers' loader."""

import contextlib
import inspect
import io

import diffusers
import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from safetensors.torch import load_file
from torch import nn

from dtrain_nb import Checkpointer, ConfigError, export_pretrained, fsdp_wrapper, load_sharded
from tests import tiny
from tests.checkpoint.export.test_export import output
from tests.checkpoint.helpers import dtrain, on_one_rank
from tests.sharding.common import fp32

PIPELINES = {"flux": "FluxPipeline", "qwen_image": "QwenImagePipeline", "wan": "WanPipeline"}
SCALED = {
    "plain": {"r": 16, "lora_alpha": 4},
    "rslora": {"r": 4, "lora_alpha": 1, "use_rslora": True},
    "by layer": {
        "r": 2,
        "lora_alpha": 1,
        "rank_pattern": {"to_v": 8},
        "alpha_pattern": {"to_k": 3},
    },
}


def adapted(name, **options):
    torch.manual_seed(0)
    options = {"target_modules": ["to_q", "to_k", "to_v", "to_out.0"]} | options
    return inject_adapter_in_model(LoraConfig(init_lora_weights=False, **options), tiny.build(name))


def pipeline_of(name, **parts):
    cls = getattr(diffusers, PIPELINES[name])
    absent = dict.fromkeys(p for p in inspect.signature(cls).parameters if p != "expand_timesteps")
    return cls(**absent | {"transformer": tiny.build(name)} | parts)


def comfyui_changes(path):
    """What ComfyUI adds to each weight: B A, times alpha over the rank if there is an alpha."""
    tensors, changes = load_file(path), {}
    for key in [key.removesuffix(".lora_A.weight") for key in tensors if ".lora_A." in key]:
        a, b = (tensors.pop(f"{key}.lora_{part}.weight") for part in "AB")
        changes[key] = b.flatten(1) @ a.flatten(1) * tensors.pop(f"{key}.alpha", len(a)) / len(a)
    assert not tensors
    return changes


@pytest.mark.parametrize("scaled", SCALED)
@pytest.mark.parametrize("name", PIPELINES)
def test_both_loaders_get_the_strength_of_training(tmp_path, name, scaled):
    model = adapted(name, **SCALED[scaled])
    path = export_pretrained(model, tmp_path / "mine.safetensors", format="comfyui")
    assert list(tmp_path.iterdir()) == [path]
    layers = {key: layer for key, layer in model.named_modules() if hasattr(layer, "lora_A")}
    wan = {"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": ""}
    expected = {}
    for key, layer in layers.items():
        for old, new in wan.items() if name == "wan" else ():
            key = key.replace(old, new)
        prefix = "diffusion_model" if name == "wan" else "transformer"
        expected[f"{prefix}.{key}"] = layer.get_delta_weight("default")
    torch.testing.assert_close(comfyui_changes(path), expected)

    pipeline = pipeline_of(name)
    pipeline.load_lora_weights(path)
    torch.testing.assert_close(output(pipeline.transformer, name), output(model, name))


def test_every_linear_layer_of_wan_is_placed(tmp_path):
    every = [key for key, part in tiny.build("wan").named_modules() if type(part) is nn.Linear]
    for targets in (every, ["ffn.net.2"], ["attn1.to_q"]):
        model, pipeline = (
            adapted("wan", r=2, lora_alpha=1, target_modules=targets),
            pipeline_of("wan"),
        )
        pipeline.load_lora_weights(export_pretrained(model, tmp_path, format="comfyui"))
        torch.testing.assert_close(output(pipeline.transformer, "wan"), output(model, "wan"))


def test_sharded_wrapped_and_from_the_command(pools, tmp_path):
    def run():
        config = LoraConfig(r=2, lora_alpha=6, target_modules=["to_q"], init_lora_weights=False)
        model = fsdp_wrapper(get_peft_model(tiny.build("wan"), config), fp32())
        Checkpointer(tmp_path / "run", {"model": model}, trainable_only=True).save(1, blocking=True)
        return export_pretrained(model, tmp_path / "style", format="comfyui"), output(model, "wan")

    (path, expected), pipeline = pools(2).call(run)[0], pipeline_of("wan")
    assert path == tmp_path / "style/style.safetensors"
    dtrain("export", tmp_path / "run", tmp_path / "command.safetensors", "--format", "comfyui")
    assert path.read_bytes() == (tmp_path / "command.safetensors").read_bytes()
    pipeline.load_lora_weights(path)
    torch.testing.assert_close(output(pipeline.transformer, "wan"), expected)


@pytest.mark.parametrize("format", [None, "comfyui"])
@pytest.mark.parametrize("expert", ["transformer", "transformer_2"])
@on_one_rank
def test_an_experts_adapter_says_where_it_goes(tmp_path, expert, format):
    pipeline = pipeline_of("wan", transformer_2=tiny.build("wan", seed=1), boundary_ratio=0.875)
    pipeline.save_pretrained(tmp_path / "wan")
    lora = LoraConfig(r=2, lora_alpha=1, target_modules=["to_q"], init_lora_weights=False)
    model = load_sharded(
        tiny.model_class("wan"), tmp_path / "wan", fp32(), subfolder=expert, lora=lora
    )
    with contextlib.redirect_stdout(io.StringIO()) as said:
        path = export_pretrained(model, tmp_path / "out", format=format)
    second = expert == "transformer_2"
    assert f"load_into_transformer_2={second}" in said.getvalue()
    pipeline.load_lora_weights(path, load_into_transformer_2=second)
    torch.testing.assert_close(output(getattr(pipeline, expert), "wan"), output(model, "wan"))


def test_what_the_format_cannot_hold_is_refused(tmp_path):
    llama = get_peft_model(tiny.build("llama"), LoraConfig())
    for model, options, message in [
        (adapted("flux", use_dora=True), {}, "lora_magnitude_vector"),
        (adapted("flux", lora_bias=True), {}, "lora_B.default.bias"),
        (adapted("flux", bias="all"), {}, r"no place for .*\.bias"),
        (adapted("wan", modules_to_save=["proj_out"]), {}, "proj_out.modules_to_save"),
        (llama, {}, "diffusion models"),
        (tiny.build("flux"), {}, "no adapter"),
        (adapted("flux"), {"merge": True}, "Drop one"),
        (adapted("flux"), {"format": "kohya"}, "comfyui"),
    ]:
        with pytest.raises(ConfigError, match=message):
            export_pretrained(model, tmp_path / "out", **{"format": "comfyui"} | options)
    assert not (tmp_path / "out").exists()
