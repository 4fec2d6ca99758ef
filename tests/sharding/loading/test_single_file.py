"""One safetensors file loads as diffusers' own `from_single_file` loads it."""

import json
import math
import re
import shutil
import warnings
from contextlib import contextmanager
from types import FunctionType
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from dtrain_nb import ConfigError, FSDPConfig, export_pretrained, load_sharded
from dtrain_nb.models.registry import family_of
from dtrain_nb.models.weights import LazyTensor, derive
from dtrain_nb.runtime.tensors import local_part
from dtrain_nb.sharding.loading.loader import open_pretrained
from dtrain_nb.sharding.loading.matching import match_tensors
from dtrain_nb.sharding.loading.meta_model import empty_parameters
from dtrain_nb.sharding.loading.single_file import choose_source, from_single_file
from dtrain_nb.sharding.loading.weights import Source, Weights
from dtrain_nb.training.objectives.noise_schedules import training_scheduler
from tests import tiny
from tests.sharding.common import fp32, whole
from tests.sharding.loading.test_loading import assert_loaded

COMFY = "model.diffusion_model."
OTHER_PARTS = ("vae.decoder.conv_in.weight", "text_encoders.clip_l.logit_scale")

# From diffusers' names to the original ones. Tensors that get the same name are fused.
_EMBEDDERS = {r"linear_1": "in_layer", r"linear_2": "out_layer"}
_FINAL = {r"^proj_out": "final_layer.linear", r"norm_out.linear": "final_layer.adaLN_modulation.1"}
_FLUX = {
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^time_\w+\.timestep_embedder": "time_in",
    r"^time_\w+\.text_embedder": "vector_in",
    r"^time_\w+\.guidance_embedder": "guidance_in",
    r"^single_transformer_": "single_",
    r"^transformer_": "double_",
    r"^(single.*)\.(attn\.to_([qkv]|qkv_mlp_proj)|proj_mlp)\.": r"\1.linear1.",
    r"^(single.*)\.(proj_out|attn\.to_out)": r"\1.linear2",
    r"^(single.*)\.norm\.linear": r"\1.modulation.lin",
    r"^(single.*)\.attn\.norm_": r"\1.norm_",
    r"\.attn\.norm_added_": ".txt_attn.norm_",
    r"\.attn\.norm_": ".img_attn.norm_",
    r"norm_q.weight": "norm.query_norm.scale",
    r"norm_k.weight": "norm.key_norm.scale",
    r"attn.to_[qkv]": "img_attn.qkv",
    r"attn.add_._proj": "txt_attn.qkv",
    r"attn.to_out.0": "img_attn.proj",
    r"attn.to_add_out": "txt_attn.proj",
    r"norm1.linear": "img_mod.lin",
    r"norm1_context.linear": "txt_mod.lin",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"net.0.proj|linear_in": "0",
    r"net.2|linear_out": "2",
    r"(stream_modulation\w*).linear": r"\1.lin",
    **_EMBEDDERS,
    **_FINAL,
}
ORIGINAL = {
    "flux": _FLUX,
    "flux2": _FLUX,
    "qwen_image": {},
    "sd3": {
        r"pos_embed.pos_embed": "pos_embed",
        r"pos_embed.proj": "x_embedder.proj",
        r"time_text_embed.timestep_embedder": "t_embedder",
        r"time_text_embed.text_embedder": "y_embedder",
        r"linear_1": "mlp.0",
        r"linear_2": "mlp.2",
        r"transformer_blocks": "joint_blocks",
        r"(attn2?).to_[qkv]": r"x_block.\1.qkv",
        r"attn.add_._proj": "context_block.attn.qkv",
        r"(attn2?).to_out.0": r"x_block.\1.proj",
        r"attn.to_add_out": "context_block.attn.proj",
        r"norm1.linear": "x_block.adaLN_modulation.1",
        r"norm1_context.linear": "context_block.adaLN_modulation.1",
        r"\.ff\.": ".x_block.mlp.",
        r"\.ff_context\.": ".context_block.mlp.",
        r"net.0.proj": "fc1",
        r"net.2": "fc2",
        **_FINAL,
    },
    "wan": {
        r"condition_embedder.(\w+)_embedder.linear_1": r"\1_embedding.0",
        r"condition_embedder.(\w+)_embedder.linear_2": r"\1_embedding.2",
        r"condition_embedder.time_proj": "time_projection.1",
        r"attn1": "self_attn",
        r"attn2": "cross_attn",
        r"to_([qkvo])(ut.0)?": r"\1",
        r"^scale_shift_table": "head.modulation",
        r"scale_shift_table": "modulation",
        r"proj_out": "head.head",
        r"net.([02])(.proj)?": r"\1",
        r"norm2": "norm3",
    },
    "z_image": {
        r"all_(\w+).2-1": r"\1",
        r"to_[qkv]": "qkv",
        r"to_out.0": "out",
        r"norm_([qk])": r"\1_norm",
    },
}


def renamed(key, names):
    for pattern, replacement in names.items():
        key = re.sub(pattern, replacement, key)
    return key


def original_shapes(name, model):
    shapes = {}
    for key, tensor in model.state_dict().items():
        key = renamed(key, ORIGINAL[name])
        shapes[key] = (shapes.get(key, [0])[0] + len(tensor), *tensor.shape[1:])
    return shapes


def original(name, folder, **config):
    """Random tensors in the original layout of a tiny model, whose config goes into `folder`."""
    model, generator = tiny.build(name, **config), torch.Generator().manual_seed(0)
    model.save_config(folder)
    shapes = original_shapes(name, model)
    return {key: torch.randn(shape, generator=generator) / 8 for key, shape in shapes.items()}


def saved(path, tensors, prefix="", also=()):
    tensors = {prefix + key: tensor for key, tensor in tensors.items()}
    save_file(tensors | {key: torch.ones(2) for key in also}, path)
    return path


@contextmanager
def narrow_flux():
    """FLUX.1's converter has the real width as a constant. Give it that of the tiny model."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    entry = SINGLE_FILE_LOADABLE_CLASSES["FluxTransformer2DModel"]
    stock = entry["checkpoint_mapping_fn"]
    constants = tuple(32 if value == 3072 else value for value in stock.__code__.co_consts)
    narrow = FunctionType(stock.__code__.replace(co_consts=constants), stock.__globals__)
    with patch.dict(entry, checkpoint_mapping_fn=narrow):
        yield


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def read_all(cls, file, config=None, **options):
    """The state dict that `load_sharded` would fill in, in this process."""
    source, changes = choose_source(Source(str(file), **options), config)
    model, weights, found = open_pretrained(cls, source, changes)
    return model, {key: values[0].compute(weights.read) for key, values in found.items()}


def assert_same(state, model):
    torch.testing.assert_close(state, dict(model.state_dict()), rtol=0, atol=0)


def stock_of(name, file, config):
    return tiny.model_class(name).from_single_file(str(file), config=str(config))


@pytest.mark.parametrize("size", [1, 3])
def test_every_family_as_stock_and_each_rank_reads_only_its_share(pools, tmp_path, size):
    expected = {}
    for name in ORIGINAL:
        tensors = original(name, tmp_path / name)
        saved(tmp_path / f"{name}.safetensors", tensors, COMFY, OTHER_PARTS)
        with narrow_flux():
            stock = stock_of(name, saved(tmp_path / "bare.safetensors", tensors), tmp_path / name)
        expected[name] = {key: tensor.clone() for key, tensor in stock.state_dict().items()}

    def check():
        sizes, read = [], Weights.read

        def counted(*args):
            sizes.append((rows := read(*args)).nbytes)
            return rows

        for name, state in expected.items():
            sizes.clear()
            cls, file = tiny.model_class(name), tmp_path / f"{name}.safetensors"
            with narrow_flux(), patch.object(Weights, "read", counted), no_warning():
                model = load_sharded(cls, file, fp32(), config=tmp_path, subfolder=name)
            assert sum(sizes) == sum(local_part(t).nbytes for t in model.state_dict().values())
            torch.testing.assert_close(whole(model.state_dict()), state, rtol=0, atol=0)

    pools(size).call(check)


@pytest.mark.parametrize("name", ORIGINAL)
def test_every_layout(tmp_path, name):
    tensors, cls = original(name, tmp_path), tiny.model_class(name)
    with narrow_flux():
        stock = stock_of(name, saved(tmp_path / "bare.safetensors", tensors), tmp_path)
        norms_as_weights = {re.sub(r"\.scale$", ".weight", k): v for k, v in tensors.items()}
        for layout in (tensors, norms_as_weights, stock.state_dict()):
            for prefix in ("", COMFY, "diffusion_model."):
                with no_warning():
                    file = saved(tmp_path / "file.sft", layout, prefix)
                    assert_same(read_all(cls, file, tmp_path)[1], stock)


@pytest.mark.parametrize("name", ORIGINAL)
def test_the_real_sizes_fit_and_a_row_of_a_derived_tensor_needs_one_row(name):
    """As a dequantized tensor is. FLUX.1's converter is the stock one here."""
    with empty_parameters():
        model = tiny.model_class(name)()
    stored = {
        COMFY + key: derive(
            torch.Tensor.float, [LazyTensor(shape, torch.int8, key)], shape, torch.float32, True
        )
        for key, shape in original_shapes(name, model).items()
    }
    asked = []

    def read(key, rows):
        asked.append(rows.stop - rows.start)
        return torch.zeros(asked[-1], *stored[COMFY + key].shape[1:], dtype=torch.int8)

    with no_warning():
        found = match_tensors(model, from_single_file(model, stored), read)
    for (lazy,) in found.values():
        lazy.rows(lazy.shape[0] - 1, lazy.shape[0]).compute(read)
    assert asked == [1] * len(found)


def test_classes_without_a_converter_and_a_vae(tmp_path):
    from diffusers import AutoencoderKL

    models = {"pixart": (tiny.build("pixart"), COMFY), "unet": (tiny.build("unet"), "")}
    models["vae"] = AutoencoderKL(), "vae."
    for name, (model, prefix) in models.items():
        model.save_config(tmp_path / name)
        other = COMFY + "x" if name == "vae" else "first_stage_model.x"
        file = saved(tmp_path / f"{name}.safetensors", model.state_dict(), prefix, [other])
        with no_warning():
            assert_same(read_all(type(model), file, tmp_path / name)[1], model)
    with pytest.raises(ConfigError, match="no converter"):
        read_all(tiny.model_class("pixart"), tmp_path / "unet.safetensors", tmp_path / "pixart")


def test_a_converter_that_needs_the_prefix(tmp_path):
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = UNet2DConditionModel(block_out_channels=[32], layers_per_block=1, **blocks)
    model.save_config(tmp_path)
    names = {
        r"^conv_in": "input_blocks.0.0",
        r"down_blocks.0.resnets.0": "input_blocks.1.0",
        r"mid_block.resnets.0": "middle_block.0",
        r"mid_block.attentions.0": "middle_block.1",
        r"mid_block.resnets.1": "middle_block.2",
        r"up_blocks.0.resnets.(\d)": r"output_blocks.\1.0",
    }
    names |= {"conv_norm_out": "out.0", "conv_out": "out.2"}
    names |= {"time_embedding.linear_1": "time_embed.0", "time_embedding.linear_2": "time_embed.2"}
    tensors = {renamed(key, names): tensor for key, tensor in model.state_dict().items()}
    file = saved(tmp_path / "sd.safetensors", tensors, COMFY, ["cond_stage_model.x"])
    with no_warning():
        assert_same(read_all(UNet2DConditionModel, file, tmp_path)[1], model)


def test_no_tensor_is_lost_in_silence(tmp_path):
    for name in ORIGINAL:
        tensors, cls = original(name, tmp_path), tiny.model_class(name)
        odd = {"odd.weight": torch.ones(1)}
        file = saved(tmp_path / "odd.safetensors", tensors | odd, COMFY, ["v_pred"])
        with narrow_flux(), pytest.warns(UserWarning, match=r"Extra \(2\): odd.weight.*v_pred"):
            read_all(cls, file, tmp_path)
        tensors.pop(next(key for key in tensors if re.search(r"\.0\..*weight", key)))
        with narrow_flux(), pytest.raises(ConfigError, match=r"Missing \(\d\)|raised KeyError"):
            read_all(cls, saved(tmp_path / "short.safetensors", tensors), tmp_path)
    # Here from_single_file would convert again, and swap two norms.
    wan = tiny.build("wan")
    wan.save_config(tmp_path)
    file = saved(tmp_path / "own.safetensors", wan.state_dict(), also=["odd"])
    with pytest.warns(UserWarning, match=r"Extra \(1\): odd"):
        assert_same(read_all(type(wan), file, tmp_path)[1], wan)


def test_where_the_config_comes_from(tmp_path):
    cls, tensors = tiny.model_class("qwen_image"), original("qwen_image", tmp_path / "transformer")
    file = saved(tmp_path / "edit.safetensors", tensors)
    with pytest.raises(ConfigError, match=r"no config\.json.*config="):
        read_all(cls, file)
    with no_warning():
        model, _ = read_all(cls, file, {"zero_cond_t": True}, subfolder="transformer")
        read_all(cls, saved(tmp_path / "transformer/diffusion_pytorch_model.safetensors", tensors))
    assert model.config.zero_cond_t
    shutil.copy(tmp_path / "transformer/config.json", tmp_path)
    with pytest.warns(UserWarning, match=r"Using the config\.json"):
        read_all(cls, file)

    saved(file, tensors | {"__index_timestep_zero__": torch.empty(0)}, COMFY)
    with pytest.raises(ConfigError, match="zero_cond_t"):
        read_all(cls, file, tmp_path)
    with no_warning():
        read_all(cls, file, {"zero_cond_t": True}, subfolder="transformer")

    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"_class_name": "WanModel"}))
    with pytest.raises(ConfigError, match=r"not a config of Qwen.*'WanModel'"):
        read_all(cls, file, tmp_path)


def test_the_scheduler_and_wans_expert_follow_the_config(tmp_path):
    for part in ("2.2/transformer", "2.2/transformer_2", "2.1/transformer"):
        tensors = original("wan", tmp_path / part)
    (tmp_path / "2.2/model_index.json").write_text('{"boundary_ratio": 0.875}')
    (tmp_path / "2.1/scheduler").mkdir()
    (tmp_path / "2.1/scheduler/scheduler_config.json").write_text('{"flow_shift": 7.0}')
    for name, config, part, expected in [
        ("wan2.2_t2v_high_noise_14B", "2.2", "transformer", (0.875, 1)),
        ("Wan2_2-T2V-A14B-LOW", "2.2", "transformer_2", (0, 0.875)),
        ("mine", "2.2", "transformer_2", (0, 0.875)),
        ("wan2.2_t2v_low_noise_14B", "2.2", "transformer", None),
        ("wan2.2_t2v_low_noise_14B", "2.1", "transformer", None),
        ("mine", "2.1", "transformer", (0, 1)),
    ]:
        file = saved(tmp_path / f"{name}.safetensors", tensors)
        model, _ = read_all(tiny.model_class("wan"), file, tmp_path / config, subfolder=part)
        assert family_of(model).noise_range(model, {}, None) == expected
    assert training_scheduler(family_of(model), model, {}, None) == {"flow_shift": 7.0}


def test_bad_input_is_named_on_all_ranks(pools, tmp_path):
    tensors = original("flux", tmp_path)
    saved(tmp_path / "flux.safetensors", tensors)
    saved(tmp_path / "lora.safetensors", {"img_in.lora_A.weight": torch.ones(2)}, COMFY)
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "flux.safetensors").read_bytes()[:-9])
    for name in ("flux.gguf", "flux.ckpt"):
        (tmp_path / name).touch()
    cases = [
        ("flux.safetensors", {}, "converter raised RuntimeError"),  # it knows only the real width
        ("lora.safetensors", {}, "lora="),
        ("cut.safetensors", {}, "Can't read the weights"),
        ("flux.gguf", {}, "GGUF"),
        ("flux.ckpt", {}, "from_single_file and save_pretrained"),
        ("gone.safetensors", {}, "There is no file"),
        ("flux.safetensors", {"variant": "fp16"}, "Drop it"),
        ("flux.safetensors", {"config": None, "revision": "v2"}, "revision"),
        ("flux.safetensors", {"config": tmp_path / "gone"}, "not a folder"),
        ("", {}, "only for a single"),
    ]

    def check():
        flux = tiny.model_class("flux")
        for name, options, message in cases:
            with pytest.raises(ConfigError, match=message):
                load_sharded(flux, tmp_path / name, **{"config": tmp_path} | options)

    pools(3).call(check)
    with pytest.raises(ConfigError, match="download the model"):
        choose_source(Source("s3://bucket/flux.safetensors"), None)


def test_a_file_larger_than_memory_with_narrow_and_unaligned_tensors(tmp_path):
    tensors = original("flux2", tmp_path)
    tensors = {k: v.to(torch.float8_e4m3fn if v.ndim == 2 else v.dtype) for k, v in tensors.items()}
    file = saved(tmp_path / "small.safetensors", tensors, COMFY)
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    size, hole = len(data) - start, 2**40  # it takes no room on the disk
    vae = {"vae.x": {"dtype": "U8", "shape": [hole], "data_offsets": [size, size + hole]}}
    header = json.dumps(json.loads(data[8:start]) | vae).encode()
    header = header.ljust(8 * math.ceil(len(header) / 8) + 1)
    large = tmp_path / "large.safetensors"
    try:
        with large.open("wb") as out:
            out.write(len(header).to_bytes(8, "little") + header + data[start:])
            out.truncate(out.tell() + hole)
        _, state = read_all(tiny.model_class("flux2"), large, tmp_path)
    finally:
        large.unlink()
    stock = stock_of("flux2", saved(file, {k: v.float() for k, v in tensors.items()}), tmp_path)
    assert_same({key: tensor.float() for key, tensor in state.items()}, stock)


def test_a_link_to_the_hub():
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M"
    link = f"https://huggingface.co/{name}/resolve/main/model.safetensors?download=true"
    with no_warning():
        _, state = read_all(AutoModelForCausalLM, link)
    assert_same(state, AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", ["z_image", "llama"])
def test_checkpoints_and_exports(pools, tmp_path, name):
    from peft import LoraConfig

    from tests.checkpoint.export.test_export import same_files
    from tests.checkpoint.export.test_merge import export_both_ways, trained
    from tests.checkpoint.helpers import dtrain

    cls, file = tiny.model_class(name), tmp_path / "base/tuned.safetensors"
    if name == "llama":
        plain = tiny.build(name)
        plain.config.save_pretrained(file.parent / "config")
        saved(file, plain.state_dict())
    else:
        saved(file, original(name, file.parent / "config"), COMFY, OTHER_PARTS)

    def train():
        config, lora = file.parent / "config", LoraConfig(r=2, target_modules=["to_k", "k_proj"])
        options = {"config": config}
        if name == "llama":
            assert_loaded(load_sharded(cls, file, config=config), tiny.build(name))
            options = {"config": {"vocab_size": 70}, "subfolder": "config"}
        model = trained(load_sharded(cls, file, FSDPConfig(quantize="int8"), lora=lora, **options))
        export_both_ways(model, tmp_path)
        export_pretrained(model, tmp_path / "adapter")

    pools(3).call(train)
    if name == "llama":
        adapter = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
        assert adapter["base_model_name_or_path"] == str(file)
    shutil.rmtree(file.parent / "config")
    dtrain("export", tmp_path / "run", tmp_path / "command", "--merge")
    same_files(tmp_path / "live", tmp_path / "command")
    assert not any(cls.from_pretrained(tmp_path / "live", output_loading_info=True)[1].values())

    moved = file.rename(tmp_path / "command/moved.safetensors")
    words = ("export", tmp_path / "run", tmp_path / "out", "--merge")
    with pytest.raises(ConfigError, match=r"with --base.*There is no file"):
        dtrain(*words)
    dtrain(*words, "--base", moved)
    same_files(tmp_path / "live", tmp_path / "out")
    with pytest.raises(ConfigError, match="holds the base model"):
        dtrain("export", tmp_path / "run", moved.parent, "--merge", "--base", moved)
