"""A saved adapter comes back at its strength, trains, and exports again."""

import copy
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model, inject_adapter_in_model
from peft.functional import set_adapter
from safetensors.torch import load_file, save_file

from dtrain_nb import EMA, Checkpointer, ConfigError, FSDPConfig, export_pretrained, load_sharded
from dtrain_nb.checkpoint.recipes import recipes_in
from dtrain_nb.runtime.errors import CheckpointError
from dtrain_nb.sharding.loading import meta_model
from dtrain_nb.sharding.loading.adapter_files import read_adapter
from dtrain_nb.sharding.planner import planner
from tests import architectures, tiny, tiny_pipelines
from tests.checkpoint.export.test_comfyui import SCALED, pipeline_of
from tests.checkpoint.export.test_export import same_files
from tests.checkpoint.export.test_merge import LORAS, trained
from tests.checkpoint.helpers import dtrain, on_one_rank
from tests.sharding.common import BATCH, assert_same_step, fp32, whole
from tests.sharding.loading.test_single_file import original, stock_of
from tests.training.test_text_encoder import build as build_pipeline
from tests.training.test_text_encoder import latents


def output(model, name):
    with torch.no_grad():
        return torch.stack(list(tiny.output_of(model.eval()(**tiny.inputs(name)))))


def assert_same_output(model, expected, name):
    torch.testing.assert_close(output(model, name), output(expected, name), atol=1e-4, rtol=1e-4)


def load(name, folder, lora, config=None, **options):
    if not (folder / name).exists():
        tiny.build(name).save_pretrained(folder / name)
    cls = tiny.model_class(name)
    return load_sharded(cls, folder / name, config or fp32(), lora=lora, **options)


def save_bases(folder, *names):
    for name in names:
        tiny.build(name).save_pretrained(folder / name)


def adapted(name, wrap=False, **options):
    torch.manual_seed(0)
    config, base = LoraConfig(**{"r": 2, "lora_alpha": 6} | options), tiny.build(name)
    return trained(get_peft_model(base, config) if wrap else inject_adapter_in_model(config, base))


def trainable(model):
    return {key for key, parameter in model.named_parameters() if parameter.requires_grad}


KINDS = [
    *LORAS,
    ("flux", {"target_modules": ["to_q"], "bias": "lora_only", "modules_to_save": ["norm_out"]}),
    ("qwen_image", {"target_modules": ["to_q", "to_k", "to_v"], **SCALED["by layer"]}),
]


@pytest.mark.parametrize(("name", "options"), KINDS)
def test_each_kind_comes_back_trains_and_exports_the_same(pools, tmp_path, name, options):
    save_bases(tmp_path, name)
    export_pretrained(adapted(name, **options), tmp_path / "first")

    def check():
        model, plain = load(name, tmp_path, tmp_path / "first"), adapted(name, **options)
        assert trainable(model) == trainable(plain)
        assert_same_step(model, plain.eval(), tiny.inputs(name, BATCH))
        export_pretrained(model, tmp_path / "second")

    pools(3).call(check)
    for file in (tmp_path / "first").glob("*.safetensors"):
        again = load_file(tmp_path / "second" / file.name)
        torch.testing.assert_close(again, load_file(file), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["flux", "qwen_image", "wan", "pixart", *tiny.MORE])
@on_one_rank
def test_every_family_in_every_format(tmp_path, name):
    # The last layer of FLUX is `proj_out`, and so is the end of the names of others.
    targets = r".*\.(to_q|to_k|to_v|to_out\.0)|proj_out"
    options = {"target_modules": targets, "use_rslora": True, **SCALED["by layer"]}
    model = adapted(name, **options)
    paths = [export_pretrained(model, tmp_path / "own")]
    adapted(name, wrap=True, **options).save_pretrained(tmp_path / "peft")
    paths.append(tmp_path / "peft")
    if name != "unet":
        paths.append(export_pretrained(model, tmp_path / "comfy.safetensors", format="comfyui"))
    for path in paths:
        assert_same_output(load(name, tmp_path, path), model, name)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ("gemma3", {"target_modules": ["q_proj"]}),
    ],
)
def test_published_language_models(pools, tmp_path, kind, options):
    base, auto = architectures.published_model(kind)
    base.save_pretrained(tmp_path / "base")
    ids = torch.arange(2, 18)[None]
    stock = trained(get_peft_model(base, LoraConfig(r=2, **options))).eval()
    stock.save_pretrained(tmp_path / "lora")
    if kind == "gemma3":  # as peft saved it before transformers renamed the layers
        file = tmp_path / "lora/adapter_model.safetensors"
        new, old = "model.model.language_model.", "model.language_model.model."
        assert any(new in key for key in load_file(file))
        save_file({k.replace(new, old): v for k, v in load_file(file).items()}, file)

    def run():
        model = load_sharded(auto, tmp_path / "base", fp32(), lora=tmp_path / "lora")
        return model(ids).logits.detach()

    torch.testing.assert_close(pools(2).call(run)[0], stock(ids).logits)


@pytest.mark.parametrize(
    ("size", "tied", "saved"), [(70, True, []), (60, False, []), (70, False, ["lm_head"])]
)
def test_a_resized_vocabulary_comes_back_twice(pools, tmp_path, size, tied, saved):
    tiny.build("llama", tie_word_embeddings=tied).save_pretrained(tmp_path / "llama")
    base = tiny.model_class("llama").from_pretrained(tmp_path / "llama")
    base.resize_token_embeddings(size, mean_resizing=False)
    stock = trained(get_peft_model(base, LoraConfig(r=2, modules_to_save=saved))).eval()
    export_pretrained(stock, tmp_path / "first")
    ids = torch.arange(size)[None, -16:]

    def run():
        export_pretrained(load("llama", tmp_path, tmp_path / "first"), tmp_path / "second")
        return load("llama", tmp_path, tmp_path / "second")(ids).logits.detach()

    torch.testing.assert_close(pools(2).call(run)[0], stock(ids).logits)


def foreign_file(path, layers, spell=("lora_down", "lora_up")):
    """Random factors for `layers`, of these (out, in) sizes. Returns ComfyUI's change of each."""
    torch.manual_seed(0)
    tensors, changes = {}, {}
    for number, (layer, (rows, columns)) in enumerate(layers.items()):
        rank = 2 + number % 2
        down, up = torch.randn(rank, columns) / 8, torch.randn(rows, rank) / 8
        tensors |= {f"{layer}.{spell[0]}.weight": down, f"{layer}.{spell[1]}.weight": up}
        changes[layer] = up @ down
        if number != 1:
            tensors[f"{layer}.alpha"] = torch.tensor(5 + number)
            changes[layer] *= (5 + number) / rank
    save_file(tensors, path)
    return changes


QKV = [f"transformer_blocks.0.attn.to_{x}" for x in "qkv"]
# The layers of diffusers that make up each original one, in its order.
ORIGINAL = {
    "flux": {
        "double_blocks.0.img_attn.qkv": QKV,
        "double_blocks.0.txt_mlp.0": ["transformer_blocks.0.ff_context.net.0.proj"],
        "single_blocks.0.linear2": ["single_transformer_blocks.0.proj_out"],
        "time_in.in_layer": ["time_text_embed.timestep_embedder.linear_1"],
        "final_layer.linear": ["proj_out"],
        "final_layer.adaLN_modulation.1": ["norm_out.linear"],
    },
    "flux2": {
        "double_blocks.0.img_attn.qkv": QKV,
        "single_blocks.0.linear1": ["single_transformer_blocks.0.attn.to_qkv_mlp_proj"],
        "final_layer.adaLN_modulation.1": ["norm_out.linear"],
        "double_stream_modulation_img.lin": ["double_stream_modulation_img.linear"],
    },
    "wan": {
        "blocks.1.cross_attn.k": ["blocks.1.attn2.to_k"],
        "blocks.0.ffn.0": ["blocks.0.ffn.net.0.proj"],
        "time_projection.1": ["condition_embedder.time_proj"],
    },
    "z_image": {
        "layers.0.attention.qkv": [f"layers.0.attention.to_{x}" for x in "qkv"],
        "layers.1.attention.out": ["layers.1.attention.to_out.0"],
        "final_layer.linear": ["all_final_layer.2-1.linear"],
    },
    "qwen_image": {name: [name] for name in [*QKV, "transformer_blocks.1.img_mod.1"]},
}


@pytest.mark.parametrize("kohya", [False, True])
@pytest.mark.parametrize("name", ORIGINAL)
def test_comfyui_and_kohya_files(pools, tmp_path, name, kohya):
    save_bases(tmp_path, name)
    merged, weights, sizes = tiny.build(name), {}, {}
    for layer, paths in ORIGINAL[name].items():
        key = f"lora_unet_{layer.replace('.', '_')}" if kohya else f"diffusion_model.{layer}"
        weights[key] = [merged.get_submodule(path).weight.data for path in paths]
        sizes[key] = torch.cat(weights[key]).shape
    spell = ("lora_down", "lora_up") if kohya else ("lora_A", "lora_B")
    for key, change in foreign_file(tmp_path / "style.safetensors", sizes, spell).items():
        if "adaLN" in key:  # (shift, scale) there, and (scale, shift) in diffusers
            change = torch.cat(change.chunk(2)[::-1])
        for weight, rows in zip(weights[key], change.chunk(len(weights[key])), strict=True):
            weight += rows

    def run():
        model = load(name, tmp_path, tmp_path / "style.safetensors")
        again = load(name, tmp_path, export_pretrained(model, tmp_path / "again"))
        return output(model, name), output(again, name)

    for ours in pools(2).call(run)[0]:
        torch.testing.assert_close(ours, output(merged, name), atol=1e-4, rtol=1e-4)
    if name in tiny.DIFFUSION:
        pipeline = pipeline_of(name)
        pipeline.load_lora_weights(tmp_path / "again")
        assert_same_output(pipeline.transformer, merged, name)


@on_one_rank
def test_kohyas_sd3_file_changes_the_weights_as_in_the_original_layout(tmp_path):
    tensors = original("sd3", tmp_path, dual_attention_layers=(0,))
    keys = {
        f"lora_unet_{key.removesuffix('.weight').replace('.', '_')}": key
        for key, tensor in tensors.items()
        if tensor.ndim == 2
    }
    file, sizes = tmp_path / "style.safetensors", {k: tensors[keys[k]].shape for k in keys}
    base = tmp_path / "base.safetensors"
    save_file(tensors, base)
    changed = {keys[k]: tensors[keys[k]] + x for k, x in foreign_file(file, sizes).items()}
    save_file(tensors | changed, tmp_path / "merged.safetensors")
    merged = stock_of("sd3", tmp_path / "merged.safetensors", tmp_path)
    model = load_sharded(type(merged), base, fp32(), config=tmp_path, lora=file)
    assert_same_output(model, merged, "sd3")


SDXL = {
    "input_blocks_0_0": "conv_in",
    "input_blocks_2_0_in_layers_2": "down_blocks.0.resnets.1.conv1",
    "input_blocks_3_0_op": "down_blocks.0.downsamplers.0.conv",
    "input_blocks_4_0_skip_connection": "down_blocks.1.resnets.0.conv_shortcut",
    "input_blocks_5_1_proj_in": "down_blocks.1.attentions.1.proj_in",
    "middle_block_1_transformer_blocks_0_attn2_to_k": (
        "mid_block.attentions.0.transformer_blocks.0.attn2.to_k"
    ),
    "middle_block_2_emb_layers_1": "mid_block.resnets.1.time_emb_proj",
    "output_blocks_2_1_transformer_blocks_0_ff_net_2": (
        "up_blocks.0.attentions.2.transformer_blocks.0.ff.net.2"
    ),
    "output_blocks_2_2_conv": "up_blocks.0.upsamplers.0.conv",
    "output_blocks_5_0_out_layers_3": "up_blocks.1.resnets.2.conv2",
    "label_emb_0_2": "add_embedding.linear_2",
    "time_embed_0": "time_embedding.linear_1",
    "out_2": "conv_out",
}


def test_kohyas_sdxl_file_as_in_the_stock_pipeline(pools, tmp_path):
    blocks = {
        "block_out_channels": [8, 16],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
        "layers_per_block": 2,
        "use_linear_projection": True,
    }
    stock, again = build_pipeline("sdxl"), build_pipeline("sdxl")
    stock.unet = type(stock.unet).from_config(stock.unet.config, **blocks).eval()
    again.unet = copy.deepcopy(stock.unet)
    layers = {f"lora_unet_{key}": stock.unet.get_submodule(path) for key, path in SDXL.items()}
    for number, encoder in enumerate((stock.text_encoder, stock.text_encoder_2), 1):
        layer = next(part for path, part in encoder.named_modules() if path.endswith("0.mlp.fc1"))
        layers[f"lora_te{number}_text_model_encoder_layers_0_mlp_fc1"] = layer
    tensors, file = {}, tmp_path / "style.safetensors"
    for key, layer in layers.items():
        rows, *rest = layer.weight.shape
        tensors[f"{key}.lora_down.weight"] = torch.randn(2, *rest).half() / 4
        tensors[f"{key}.lora_up.weight"] = torch.randn(rows, 2, *[1] * len(rest[1:])).half() / 4
        tensors[f"{key}.alpha"] = torch.tensor(1.0).half()
    save_file(tensors, file)
    classes = {key: type(getattr(stock, key)) for key in ("unet", "text_encoder", "text_encoder_2")}
    for key in classes:
        getattr(stock, key).save_pretrained(tmp_path / key)

    def run():
        with pytest.warns(UserWarning, match="also has an adapter for"):
            parts = {
                key: load_sharded(cls, tmp_path, fp32(), subfolder=key, lora=file)
                for key, cls in classes.items()
            }
        export_pretrained(parts, tmp_path / "again")

    pools(2).call(run)
    stock.load_lora_weights(file)
    again.load_lora_weights(tmp_path / "again")
    torch.testing.assert_close(latents(again), latents(stock), atol=1e-4, rtol=1e-4)


def test_kohyas_third_encoder_is_the_second_of_flux(tmp_path):
    t5 = tiny_pipelines.build("flux").text_encoder_2
    vars(t5)["loaded_from"] = {"subfolder": "text_encoder_2"}
    layer = "encoder.block.0.layer.0.SelfAttention.q"
    sizes = {f"lora_te3_{layer.replace('.', '_')}": (8, 8), "lora_te1_fc1": (8, 8)}
    foreign_file(tmp_path / "a.safetensors", sizes)
    with pytest.warns(UserWarning, match="also has an adapter for text_encoder,"):
        assert f"{layer}.lora_A.weight" in read_adapter(tmp_path, t5).tensors


@on_one_rank
def test_a_renamed_peft_file_keeps_its_scale_or_warns(tmp_path):
    model, folder = adapted("llama", wrap=True), tmp_path / "peft"
    model.save_pretrained(folder)
    file = (folder / "adapter_model.safetensors").rename(folder / "best.safetensors")
    with pytest.warns(UserWarning, match="peft is used"):
        assert_same_output(load("llama", tmp_path, file), model, "llama")
    (folder / "adapter_config.json").unlink()
    with pytest.warns(UserWarning, match="the scale is 1"):
        load("llama", tmp_path, file)


@on_one_rank
def test_diffusion_pipes_folder_has_pefts_config_and_comfyuis_keys(tmp_path):
    model = adapted("wan", target_modules=["blocks.0.attn1.to_q"], lora_alpha=2)
    folder = tmp_path / "epoch1"
    export_pretrained(model, folder / "adapter_model.safetensors", format="comfyui")
    save_file(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.safetensors")
    assert_same_output(load("wan", tmp_path, folder), model, "wan")
    LoraConfig(r=2, lora_alpha=6, target_modules=["self_attn.q"]).save_pretrained(folder)
    model.blocks[0].attn1.to_q.set_scale("default", 3)
    assert_same_output(load("wan", tmp_path, folder), model, "wan")


@on_one_rank
def test_an_export_keeps_a_changed_strength(tmp_path):
    options = {"target_modules": ["to_q", "to_v"], "use_rslora": True, "lora_bias": True}
    model = load("flux", tmp_path, export_pretrained(adapted("flux", **options), tmp_path / "a"))
    model.set_adapters("default", 0.3)
    Checkpointer(tmp_path / "run", {"model": model}, trainable_only=True).save(1, blocking=True)
    dtrain("export", tmp_path / "run", tmp_path / "command")
    same_files(export_pretrained(model, tmp_path / "live"), tmp_path / "command")
    export_pretrained({"transformer": model}, tmp_path / "joint")
    for folder in ("live", "joint"):
        assert_same_output(load("flux", tmp_path, tmp_path / folder), model, "flux")


@on_one_rank
def test_an_export_keeps_biases_that_were_frozen_after_training(tmp_path):
    for bias in ("all", "lora_only"):
        model = adapted("qwen2", target_modules=["q_proj"], bias=bias).requires_grad_(False)
        back = load("qwen2", tmp_path, export_pretrained(model, tmp_path / bias))
        assert_same_output(back, model, "qwen2")


@on_one_rank
def test_merging_a_checkpoint_that_lacks_a_helpers_biases_says_so(tmp_path):
    helper = export_pretrained(adapted("qwen2", **HELPER), tmp_path / "helper")
    model = load("qwen2", tmp_path, {"helper": helper, "style": LoraConfig(r=2)})
    Checkpointer(tmp_path / "run", {"model": model}, trainable_only=True).save(1, blocking=True)
    with pytest.raises(CheckpointError, match="bias came from an adapter's file"):
        dtrain("export", tmp_path / "run", tmp_path / "out", "--merge")


@on_one_rank
def test_the_text_encoders_part_of_a_kohya_file(tmp_path):
    clip, ids = tiny_pipelines.build("flux").text_encoder, torch.tensor([[0, 5, 1]])
    clip.save_pretrained(tmp_path / "clip")
    key = "lora_te1_text_model_encoder_layers_0_mlp_fc1"
    changes = foreign_file(tmp_path / "a.safetensors", {key: (8, 8), "lora_unet_img_in": (32, 16)})
    with pytest.warns(UserWarning, match="also has an adapter for the denoiser"):
        model = load_sharded(type(clip), tmp_path / "clip", fp32(), lora=tmp_path / "a.safetensors")
    next(p for name, p in clip.named_parameters() if "fc1.weight" in name).data += changes[key]
    torch.testing.assert_close(model(ids)[0], clip(ids)[0])


@on_one_rank
def test_a_saved_dora_on_a_quantized_base(tmp_path):
    folder = export_pretrained(adapted("llama", use_dora=True), tmp_path / "dora")
    model = load("llama", tmp_path, folder, fp32(quantize="int8"))
    rounded = load("llama", tmp_path, None, fp32(quantize="int8"), frozen=True)
    base = tiny.model_class("llama").from_pretrained(export_pretrained(rounded, tmp_path / "base"))
    assert_same_output(model, PeftModel.from_pretrained(base, folder), "llama")


def test_the_fused_layer_of_a_full_width_flux(tmp_path):
    with meta_model.empty_parameters():
        model = tiny.model_class("flux")(num_layers=0, num_single_layers=1)
    key = "lora_unet_single_blocks_0_linear1"
    change = foreign_file(tmp_path / "a.safetensors", {key: (21504, 4)})[key]
    saved = read_adapter(tmp_path, model)
    parts = []
    for layer in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"):
        keys = (f"single_transformer_blocks.0.{layer}.lora_{part}.weight" for part in "AB")
        a, b = (saved.tensors[key].compute(None) for key in keys)
        parts.append(b @ a * saved.settings["lora_alpha"] / saved.settings["r"])
    torch.testing.assert_close(torch.cat(parts), change)


HELPER = {"target_modules": ["q_proj", "v_proj"], "bias": "lora_only", "modules_to_save": ["norm"]}


def test_a_frozen_helper_beside_one_that_trains(pools, tmp_path):
    save_bases(tmp_path, "qwen2")
    export_pretrained(adapted("qwen2", lora_dropout=0.5, **HELPER), tmp_path / "helper")
    new = LoraConfig(r=3, target_modules=["q_proj", "o_proj"], init_lora_weights=False)

    def check():
        model = load("qwen2", tmp_path, {"style": new, "default": tmp_path / "helper"})
        own = trainable(model)
        assert own and all(".style." in key for key in own)
        plain = adapted("qwen2", **HELPER)
        inject_adapter_in_model(new, plain, "style")
        state = whole(model.state_dict())
        plain.load_state_dict({key: state[key] for key in own}, strict=False)
        for module in plain.modules():
            if hasattr(module, "lora_A"):
                module.set_adapter(["style", "default"])
            elif hasattr(module, "modules_to_save"):
                module.set_adapter("default")
        for key, parameter in plain.named_parameters():
            parameter.requires_grad_(key in own)
        assert_same_step(model.train(), plain, tiny.inputs("qwen2", BATCH))

        with pytest.raises(ConfigError, match="adapter="):
            export_pretrained(model, tmp_path / "out")
        for name in ("style", "default"):
            export_pretrained(model, tmp_path / name, adapter=name)
        both = {"a": tmp_path / "default", "b": tmp_path / "style"}
        again = load("qwen2", tmp_path, both)
        assert trainable(again) == {key.replace(".style.", ".b.") for key in own}
        assert_same_output(again, model, "qwen2")
        again.set_adapter("a")  # alone, a helper trains
        assert trainable(again) and all(".a." in key for key in trainable(again))
        again.set_adapter(list(both))
        assert all(".b." in key for key in trainable(again))
        frozen = load("qwen2", tmp_path, both, frozen=True)
        assert not trainable(frozen)
        assert_same_output(frozen, model, "qwen2")

    pools(2).call(check)
    stock = PeftModel.from_pretrained(tiny.build("qwen2"), tmp_path / "default")
    assert_same_output(stock, adapted("qwen2", **HELPER), "qwen2")


@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "cpu_offload": "frozen"}])
@on_one_rank
def test_helpers_stay_frozen_and_exact_in_mixed_precision(tmp_path, options):
    saved = adapted("flux", target_modules=["to_q"])
    new = LoraConfig(r=2, target_modules=["to_q", "to_v"])
    lora = {"one": new, "default": export_pretrained(saved, tmp_path / "helper"), "two": new}
    model = load("flux", tmp_path, lora, FSDPConfig(**options))
    own, state = trainable(model), whole(model.state_dict())
    assert {key.split(".")[-2] for key in own} == {"one", "two"}
    assert all(state[key].any() for key in own if "lora_A" in key)
    assert all(state[key].equal(saved.get_parameter(key)) for key in trainable(saved))
    model.set_adapter(list(lora))
    model.disable_adapters()
    model.enable_adapters()
    assert trainable(model) == own
    model(**tiny.inputs("flux")).sample.sum().backward()
    assert {key for key, p in model.named_parameters() if p.grad is not None} == own


@on_one_rank
def test_an_export_names_its_adapter(tmp_path):
    model, alone = tiny.build("flux"), {}
    for name, alpha in (("idle", 1), ("a", 4), ("b", 8)):
        config = LoraConfig(r=2, lora_alpha=alpha, target_modules=["to_q", f"to_{'kv'[alpha > 4]}"])
        model.add_adapter(config, name)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in key)
    ema = EMA(trained(model), 0.5)
    trained(model)
    for name in ("idle", "a"):
        model.set_adapter(name)
        with ema.applied():
            alone[name] = output(model, "flux")
    model.set_adapter(["a", "b"])
    Checkpointer(tmp_path / "run", {"model": model, "ema": ema}).save(1, blocking=True)
    kinds = {"": {}, "--merge": {"merge": True}, "--format=comfyui": {"format": "comfyui"}}
    for name, expected in alone.items():
        for flag, options in kinds.items():
            live, command = (tmp_path / f"{name}{flag}" / way / "out" for way in "ab")
            export_pretrained(ema, live, adapter=name, **options)
            dtrain("export", tmp_path / "run", command, "--ema", "--adapter", name, *flag.split())
            same_files(live, command)
            merged = flag == "--merge"
            back = type(model).from_pretrained(live) if merged else load("flux", tmp_path, live)
            torch.testing.assert_close(output(back, "flux"), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(ConfigError, match="Choose from: a, b, idle"):
        export_pretrained(model, tmp_path / "out", adapter="c")
    with pytest.raises(ConfigError, match="Drop adapter"):
        export_pretrained(tiny.build("flux"), tmp_path / "out", adapter="a")


def test_an_earlier_checkpoint_knows_its_active_adapters(tmp_path):
    model = adapted("flux", target_modules=["to_q"])
    inject_adapter_in_model(LoraConfig(target_modules=["to_k"]), model, "idle")
    set_adapter(model, "default")

    def earlier(module, path):
        recipe = recipes_in(module, path)[path]
        new = ("inactive", "inactive_layers", "replaced", "layers", "base", "noise_range")
        return {path: {key: value for key, value in recipe.items() if key not in new}}

    with mock.patch("dtrain_nb.checkpoint.checkpointer.recipes_in", earlier):
        Checkpointer(tmp_path / "run", {"model": model}).save(1, blocking=True)
    dtrain("export", tmp_path / "run", tmp_path / "command", "--adapter", "default")
    same_files(export_pretrained(model, tmp_path / "live"), tmp_path / "command")
    with pytest.raises(ConfigError, match="Choose from: default"):
        dtrain("export", tmp_path / "run", tmp_path / "command", "--adapter", "idle")


@on_one_rank
def test_names_on_the_hub(tmp_path):
    model = adapted("flux", target_modules=["to_q"])
    export_pretrained(model, tmp_path / "hub/me/standard")
    for file in ("one/mine", "several/a", "several/v2/b", "several/c"):
        export_pretrained(model, tmp_path / f"hub/me/{file}.safetensors", format="comfyui")

    link = "https://huggingface.co/me/several/blob/main/v2/b.safetensors"

    def download(repo, file, subfolder, revision):
        path = Path(tmp_path, "hub", repo, subfolder or "", file)
        if not path.exists():
            raise EntryNotFoundError(file)
        return path

    def files(repo):
        folder = tmp_path / "hub" / repo
        return [str(path.relative_to(folder)) for path in folder.rglob("*.*")]

    with (
        mock.patch("dtrain_nb.sharding.loading.weights.hf_hub_download", download),
        mock.patch("dtrain_nb.sharding.loading.adapter_files.list_repo_files", files),
    ):
        for name in ("me/standard", "me/one", "me/several/v2", "me/several/a.safetensors", link):
            assert_same_output(load("flux", tmp_path, name), model, "flux")
        with pytest.raises(ConfigError, match=r"a\.safetensors', 'c\.safetensors"):
            load("flux", tmp_path, "me/several")


@on_one_rank
def test_what_does_not_fit_is_named(tmp_path):
    def refused(message, lora, name="flux"):
        with pytest.raises(ConfigError, match=message):
            load(name, tmp_path, lora)

    file, layer = tmp_path / "a.safetensors", "lora_unet_double_blocks_0_img_attn_proj"
    foreign_file(file, {layer: (32, 32)})
    good, down = load_file(file), torch.zeros(2, 32)
    far = layer.replace("_0_", "_7_")
    for message, tensors in {
        f"fit no layer.*{far}": good | {k.replace(layer, far): v.clone() for k, v in good.items()},
        "fit no layer.*dora_scale": good | {f"{layer}.dora_scale": down},
        "Without values.*x_embedder.lora_B": good | {"x_embedder.lora_A.weight": down},
        r"Misshapen.*\[2, 8\]": good | {f"{layer}.lora_down.weight": torch.zeros(2, 8)},
        "has both": good | {"transformer_blocks.0.attn.to_out.0.lora_A.weight": down},
        "no LoRA factors": {f"{layer}.lokr_w1": down},
        "only for text_encoder": {"lora_te1_fc1.lora_down.weight": down},
    }.items():
        save_file(tensors, tmp_path / "bad.safetensors")
        refused(message, tmp_path / "bad.safetensors")
    refused(f"(?s)doesn't fit WanTransformer3DModel.*{layer}", file, "wan")
    refused("no file or folder", tmp_path / "absent")
    refused("must be a peft config", [file])
    refused("can't be called 'v1.5'", {"v1.5": file})

    folder = export_pretrained(adapted("llama"), tmp_path / "peft")
    config = json.loads((folder / "adapter_config.json").read_text())
    for message, change in {
        "Without values.*k_proj": {"target_modules": ["q_proj", "k_proj", "v_proj"]},
        "fit no layer.*v_proj": {"target_modules": ["q_proj"]},
        "init_lora_weights='pissa'": {"init_lora_weights": "pissa"},
    }.items():
        (folder / "adapter_config.json").write_text(json.dumps(config | change))
        refused(message, folder, "llama")
    (folder / "adapter_config.json").unlink()
    refused("needs the adapter_config.json", folder, "llama")
    get_peft_model(tiny.build("llama"), IA3Config()).save_pretrained(folder)
    refused("peft_type='IA3'", folder, "llama")


def test_the_planner_counts_what_trains(tmp_path):
    folder = export_pretrained(adapted("llama", use_dora=True), tmp_path)
    for lora, names in [(folder, {"default"}), ({"old": folder, "new": LoraConfig()}, {"new"})]:
        request = planner.PlanRequest(lambda: tiny.build("llama"), dict, 1, None, fp32(), lora)
        model = planner._build_model(request)
        assert {key.split(".")[-2] for key in trainable(model)} == names
        assert any("magnitude" in key for key, _ in model.named_parameters())
