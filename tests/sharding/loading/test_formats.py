"""Published quantized files load with their own library's values, and aren't rounded twice."""

import json
from unittest.mock import patch

import pytest
import torch
import transformers
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from dtrain_nb import (
    Checkpointer,
    ConfigError,
    FSDPConfig,
    export_pretrained,
    load_sharded,
    plan_memory,
)
from dtrain_nb.models.quantized.linear import dequantize_rows, quantize_rows, quantized_layers
from dtrain_nb.models.weights import base_name
from dtrain_nb.sharding.loading import formats
from dtrain_nb.sharding.loading.loader import open_pretrained
from dtrain_nb.sharding.loading.weights import Source, Weights
from tests import quantized_files as files
from tests import tiny
from tests.checkpoint.export.test_merge import trained
from tests.checkpoint.helpers import dtrain
from tests.sharding.common import fp32, whole
from tests.sharding.loading.test_single_file import COMFY, original, saved, stock_of

pytestmark = pytest.mark.filterwarnings("error:The files hold tensors")

LORA = LoraConfig(r=2, target_modules=["q_proj", "to_q"])
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
MXFP8 = {"quant_method": "fp8", "weight_block_size": [1, 16]}
UP = "model.layers.0.mlp.up_proj"


def language_model(kind, **settings):
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | settings))


def llama(**settings):
    return tiny.build("llama", num_hidden_layers=1, **settings)


def qwen3_moe():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    return language_model("qwen3_moe", moe_intermediate_size=32, **sizes)


def gpt_oss():
    sizes = {"intermediate_size": 96, "head_dim": 16, "num_key_value_heads": 2}
    return language_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2, **sizes)


def assert_loads(pools, folder, expected, cls=AutoModelForCausalLM, dtype=None):
    """Three ranks, whose rows start inside blocks, get the `expected` tensors of each subfolder."""

    def load(names):
        # A few rows at a time, as in a large model.
        with patch.object(formats, "_ELEMENTS_AT_ONCE", 300):
            models = [
                load_sharded(cls, folder / name, dtype=dtype, frozen=bool(dtype)) for name in names
            ]
        assert not any(hasattr(model.config, "quantization_config") for model in models)
        return [whole(model.state_dict()) for model in models]

    for name, ours in zip(expected, pools(3).call(load, list(expected))[0], strict=True):
        stock = {key: expected[name][key].to(dtype or torch.float32) for key in ours}
        torch.testing.assert_close(ours, stock, rtol=0, atol=0, msg=lambda m, n=name: f"{n}: {m}")


def opened(folder, cls=AutoModelForCausalLM):
    """The tensors that the files give, in one process."""
    _, weights, found = open_pretrained(cls, Source(str(folder)))
    return {name: lazies[0].compute(weights.read).float() for name, lazies in found.items()}


def by_transformers(folder, config, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=dtype)
    return model.state_dict()


def power_of_two(scale):
    return scale.log2().ceil().exp2()


def exponents_as_bytes(name, tensor):
    if files.in_blocks(name, tensor):
        codes, scale = files.to_fp8(tensor, MXFP8["weight_block_size"], power_of_two)
        return {name: codes, f"{name}_scale_inv": (scale.log2() + 127).byte()}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_finegrained_fp8_as_transformers_dequantizes_it(pools, tmp_path, dtype):
    files.save_finegrained(qwen3_moe(), tmp_path / "experts", [16, 8])
    files.save_finegrained(llama(), tmp_path / "tensor", None)
    as_byte = lambda scale: power_of_two(scale).to(torch.float8_e8m0fnu)  # noqa: E731
    files.save_finegrained(llama(), tmp_path / "ue8m0", [16, 16], rounded=as_byte)
    files.rewrite(llama(), tmp_path / "bytes", exponents_as_bytes, MXFP8)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    expected = {
        path.name: by_transformers(path, config, dtype or torch.float32)
        for path in tmp_path.iterdir()
    }
    assert_loads(pools, tmp_path, expected, dtype=dtype)


def test_partial_blocks_rows_and_tensors_as_transformers_multiplies_them(pools, tmp_path):
    from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight

    # Two blocks of 20 cover 32 rows, as two of 16 would.
    files.save_finegrained(llama(), tmp_path / "partial", [20, 28])
    fbgemm, modelopt = {"quant_method": "fbgemm_fp8"}, {"quant_method": "modelopt"}
    beside = {"input_scale": torch.tensor(3.0), "input_scale_ub": torch.ones(1)}
    files.save_fp8(llama(), tmp_path / "fbgemm", fbgemm, (1, None), "weight_scale", beside)
    modelopt["quant_algo"], beside["k_scale"] = "FP8", torch.tensor(2.0)
    files.save_fp8(llama(), tmp_path / "modelopt", modelopt, (None, None), "weight_scale", beside)

    def stacked(name, tensor):
        if tensor.ndim == 3:
            codes, scales = zip(*(files.to_fp8(one, (20, 28)) for one in tensor), strict=True)
            return {name: torch.stack(codes), f"{name}_scale_inv": torch.stack(scales)}

    config = {"quant_method": "fp8", "weight_block_size": [20, 28]}
    files.rewrite(gpt_oss(), tmp_path / "stacked", stacked, config)
    expected = {}
    for path in tmp_path.iterdir():
        tensors = expected[path.name] = load_file(path / "model.safetensors")
        block = [20, 28] if path.name in ("partial", "stacked") else None
        for name in [name for name in tensors if name.endswith(("weight_scale", "_scale_inv"))]:
            weight = name.partition("_scale")[0]
            tensors[weight] = _dequantize_fp8_weight(
                tensors[weight], tensors[name], block, torch.float32
            )
    assert_loads(pools, tmp_path, expected)


def test_compressed_tensors_as_its_library_decompresses_it(pools, tmp_path):
    blocks = {"tensor": [None, None], "channel": [1, None], "block": [16, 16]}
    expected = {}
    for strategy, block in blocks.items():
        files.save_compressed(llama(), tmp_path / strategy, strategy, block)
        config = transformers.CompressedTensorsConfig(dequantize=True)
        expected[strategy] = by_transformers(tmp_path / strategy, config, torch.bfloat16)
    assert_loads(pools, tmp_path, expected, dtype=torch.bfloat16)
    name = f"{UP}.weight"  # in fp32 too, the library rounds to the dtype of the scales
    assert opened(tmp_path / "block")[name].equal(expected["block"][name].float())


def test_mxfp4_as_transformers_dequantizes_it(pools, tmp_path):
    files.save_mxfp4(gpt_oss(), tmp_path / "oss")
    config = transformers.Mxfp4Config(dequantize=True)
    expected = {"oss": by_transformers(tmp_path / "oss", config, torch.float32)}
    assert_loads(pools, tmp_path, expected)


def by_bitsandbytes(cls, folder, dtype):
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    model = cls.from_pretrained(folder, torch_dtype=dtype, device_map="cpu")
    tensors = model.state_dict()
    for path, layer in model.named_modules():
        if type(layer).__module__.startswith("bitsandbytes"):
            weight = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
            was_conv1d = getattr(layer, "source_cls", type).__name__ == "Conv1D"
            tensors[f"{path}.weight"] = weight.T if was_conv1d else weight
    return tensors


def test_bitsandbytes_as_it_dequantizes(pools, tmp_path):
    double = NF4 | {"bnb_4bit_use_double_quant": True}
    cases = {
        # More than one block of scales, and rows that start inside a byte.
        "double": (llama(intermediate_size=1101).bfloat16(), double),
        "fp4": (llama().half(), {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}),
        "storage": (llama().bfloat16(), double | {"bnb_4bit_quant_storage": torch.bfloat16}),
        "int8": (llama().half(), {"load_in_8bit": True}),
        "gpt2": (language_model("gpt2"), NF4),
        "gpt2-int8": (language_model("gpt2").half(), {"load_in_8bit": True}),
    }
    expected = {}
    for name, (model, options) in cases.items():
        files.save_bitsandbytes(model, tmp_path / name, **options)
        expected[name] = by_bitsandbytes(type(model), tmp_path / name, model.dtype)
    assert_loads(pools, tmp_path, expected)

    flux = tiny.model_class("flux")
    # diffusers asks for a GPU, though bitsandbytes needs none.
    quantizer = "diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer"
    with patch(f"{quantizer}.validate_environment"):
        files.save_bitsandbytes(tiny.build("flux").bfloat16(), tmp_path / "flux", **double)
        expected = {"flux": by_bitsandbytes(flux, tmp_path / "flux", torch.bfloat16)}
    assert_loads(pools, tmp_path, expected, flux)


def as_bytes(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def test_comfyui_old_and_new(pools, tmp_path):
    model, expected = tiny.build("wan"), tiny.build("wan").state_dict()
    layers = {}
    for name, tensor in model.state_dict().items():
        if files.in_blocks(name, tensor):
            codes, scale = files.to_fp8(tensor, (None, None))
            layers[name.removesuffix(".weight")] = codes, scale.squeeze()
            expected[name] = codes.float() * scale

    def save(folder, suffix, beside, marker=None, metadata=None):
        def change(name, tensor):
            layer = name.removesuffix(".weight")
            if layer in layers:
                parts = dict(zip(("weight", suffix), layers[layer], strict=True)) | beside
                return {f"{layer}.{key}": part.clone() for key, part in parts.items()}
            if name == "proj_out.weight":  # left alone, with a scale of 1
                return {name: tensor.clone(), f"{layer}.{suffix}": torch.ones(1), **(marker or {})}

        files.rewrite(model, tmp_path / folder, change, metadata=metadata)

    format, scale = {"format": "float8_e4m3fn"}, torch.tensor(2.0)
    save(
        "old", "scale_weight", {"scale_input": scale}, {"scaled_fp8": torch.empty(0).to(files.FP8)}
    )
    save("new", "weight_scale", {"input_scale": scale, "comfy_quant": as_bytes(format)})
    header = {"_quantization_metadata": json.dumps({"layers": dict.fromkeys(layers, format)})}
    save("header", "weight_scale", {}, metadata=header)
    assert_loads(pools, tmp_path, dict.fromkeys(["old", "new", "header"], expected), type(model))


def test_a_rank_reads_only_its_codes(pools, tmp_path):
    files.save_finegrained(llama(), tmp_path / "fp8", [16, 16])
    files.save_bitsandbytes(llama(), tmp_path / "nf4", **NF4)
    files.save_mxfp4(gpt_oss(), tmp_path / "mxfp4")
    codes = {"fp8": f"{UP}.weight", "nf4": f"{UP}.weight"}
    codes["mxfp4"] = "model.layers.0.mlp.experts.down_proj_blocks"

    def share(folder):
        sizes, read = [], Weights.read

        def counted(self, name, rows):
            if name == codes[folder]:
                sizes.append((rows.stop - rows.start) / self.stored[name].shape[0])
            return read(self, name, rows)

        with patch.object(Weights, "read", counted):
            load_sharded(AutoModelForCausalLM, tmp_path / folder)
        return sum(sizes)

    assert pools(2).call(lambda: [share(folder) for folder in codes]) == [[0.5] * 3] * 2


def stored(source, format, cls=AutoModelForCausalLM, **options):
    """The codes of each quantized layer and its values, with a bf16 base."""
    model = load_sharded(cls, source, FSDPConfig(quantize=format), frozen=True, **options)
    layers = {base_name(f"{path}.weight"): m for path, m in quantized_layers(model).items()}
    codes = whole({name: layer.weight_codes for name, layer in layers.items()})
    return codes, whole({name: layer.dequantize(torch.float32) for name, layer in layers.items()})


def test_matching_storage_keeps_the_published_codes(pools, tmp_path):
    model, in_bf16 = llama(hidden_size=64, intermediate_size=128), torch.Tensor.bfloat16
    files.save_finegrained(model, tmp_path / "tensor", None, rounded=in_bf16)
    files.save_finegrained(model, tmp_path / "rows", [1, 128], rounded=in_bf16)
    files.save_finegrained(model, tmp_path / "wide-scale", None)
    files.save_bitsandbytes(model, tmp_path / "nf4", **NF4, bnb_4bit_use_double_quant=True)
    files.save_bitsandbytes(model.half(), tmp_path / "int8", load_in_8bit=True)
    # The largest relative error: none, a scale's rounding to bf16, and that of NF4's levels too.
    bounds = {"tensor": 0, "rows": 0, "wide-scale": 2**-8, "int8": 2**-8, "nf4": 2**-7}
    for name, bound in bounds.items():
        format = name if name in ("int8", "nf4") else "fp8"
        codes, values = pools(3).call(stored, tmp_path / name, format)[0]
        alone = pools(1).call(stored, tmp_path / name, format)[0]
        torch.testing.assert_close((codes, values), alone, rtol=0, atol=0)
        published, on_disk = (
            opened(tmp_path / name),
            load_file(tmp_path / name / "model.safetensors"),
        )
        assert len(values) == 7
        for key in values:
            torch.testing.assert_close(values[key], published[key], rtol=bound, atol=0)
            if format != "fp8":  # whose exponents may have moved
                assert codes[key].flatten().equal(on_disk[key].view(torch.uint8).flatten())


@pytest.mark.parametrize("scaled", [True, False])
def test_a_comfyui_single_file_with_fused_qkv(pools, tmp_path, scaled):
    plain, quantized = original("z_image", tmp_path), {}
    for name, tensor in plain.items():
        if files.in_blocks(name, tensor):
            codes, scale = tensor.to(files.FP8), 1
            if scaled:
                codes, scale = files.to_fp8(tensor, (None, None), torch.Tensor.bfloat16)
                quantized[name.removesuffix("weight") + "scale_weight"] = scale.float().squeeze()
                quantized["scaled_fp8"] = torch.zeros(2).to(files.FP8)
            quantized[name], plain[name] = codes, codes.float() * scale
    assert any("qkv" in name for name in quantized)
    file, cls = saved(tmp_path / "fp8.sft", plain | quantized, COMFY), tiny.model_class("z_image")
    stock = stock_of("z_image", saved(tmp_path / "plain.safetensors", plain), tmp_path).state_dict()

    def load():
        model = load_sharded(cls, file, config=tmp_path)
        return whole(model.state_dict()), stored(file, "fp8", cls, config=tmp_path)[1]

    ours, in_fp8 = pools(3).call(load)[0]
    torch.testing.assert_close(ours, dict(stock), rtol=0, atol=0)
    in_fp8 = {name: values for name, values in in_fp8.items() if files.in_blocks(name, values)}
    assert "layers.0.attention.to_k.weight" in in_fp8
    torch.testing.assert_close(in_fp8, {name: stock[name] for name in in_fp8}, rtol=0, atol=0)


def test_blocks_along_a_row_are_rounded_again_unless_their_scales_are_powers_of_two():
    weight = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)) * 1e-3
    weight[:, 128:256] *= 3

    def error(rounded):
        codes, scale = files.to_fp8(weight, (64, 128), rounded)
        codes[:, :128], scale[:, 0] = 0, 1  # as transformers stores a block of zeros
        each = scale.repeat_interleave(128, 1).expand(64, 512)
        rows = codes.float() * each
        ours = dequantize_rows(*quantize_rows(rows, "fp8", each), "fp8", 512, torch.float32)
        return (ours - rows).norm() / rows.norm()

    assert error(power_of_two) < 1e-5  # only codes that become subnormal lose bits
    assert 1e-3 < error(lambda scale: scale) < 2**-4  # half the step between two codes


@pytest.mark.parametrize("format", [None, "fp8"])
def test_a_run_on_such_a_base_exports_plain_weights(pools, tmp_path, format):
    files.save_finegrained(llama(), tmp_path / "base", None)

    def run():
        config = fp32(quantize=format)
        model = trained(load_sharded(AutoModelForCausalLM, tmp_path / "base", config, lora=LORA))
        Checkpointer(tmp_path / "run", {"model": model}, trainable_only=True).save(1, blocking=True)
        export_pretrained(model, tmp_path / "live", merge=True)
        with torch.no_grad():
            return model(torch.arange(8)[None]).logits

    logits = pools(2).call(run)[0]
    dtrain("export", tmp_path / "run", tmp_path / "merged", "--merge")
    for folder in ("live", "merged"):
        assert "quantization" not in (tmp_path / folder / "config.json").read_text()
        stock = AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        torch.testing.assert_close(stock(torch.arange(8)[None]).logits, logits)


@pytest.mark.parametrize("kind", ["mxfp4", "fp8"])
def test_experts_in_our_fp8_keep_their_published_values(pools, tmp_path, kind):
    if kind == "mxfp4":
        files.save_mxfp4(gpt_oss(), tmp_path / "base")
    else:
        files.save_finegrained(qwen3_moe(), tmp_path / "base", None, rounded=torch.Tensor.bfloat16)

    def run():
        config = fp32(quantize="fp8")
        model = load_sharded(AutoModelForCausalLM, tmp_path / "base", config, lora=LORA)
        Checkpointer(tmp_path / "run", {"model": model}, trainable_only=True).save(1, blocking=True)
        export_pretrained(model, tmp_path / "live", merge=True)
        return list(model.state_dict())

    assert any(name.endswith("experts.gate_up_proj_codes") for name in pools(3).call(run)[0])
    dtrain("export", tmp_path / "run", tmp_path / "merged", "--merge")
    experts = {name: t for name, t in opened(tmp_path / "base").items() if t.ndim == 3}
    assert len(experts) == 2
    for folder in ("live", "merged"):
        exported = opened(tmp_path / folder)
        assert all(exported[name].equal(tensor) for name, tensor in experts.items())


def test_a_plan_from_the_published_config(tmp_path):
    files.save_finegrained(llama(), tmp_path, [16, 16])
    config = AutoConfig.from_pretrained(tmp_path)
    plan = plan_memory(
        lambda: AutoModelForCausalLM.from_config(config),
        lambda count: {"input_ids": torch.zeros(count, 8, dtype=torch.long)},
        world_size=1,
        memory="24GB",
        lora=LORA,
        fsdp_config=FSDPConfig(quantize="fp8"),
    )
    assert plan.config.quantize == "fp8"


def test_other_formats_are_refused_by_name(tmp_path):
    configs = {
        "'awq'": {"quant_method": "awq"},
        "'torchao'": {"quant_method": "torchao"},
        "modelopt NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        "compressed-tensors int4": files.compressed_config(type="int", num_bits=4),
        "compressed-tensors float4": files.compressed_config(num_bits=4, strategy="tensor_group"),
        "rotated": files.compressed_config(strategy="tensor") | {"transform_config": {"u": {}}},
    }
    for message, config in configs.items():
        settings = {"model_type": "llama", "text_config": {"quantization_config": config}}
        (tmp_path / "config.json").write_text(json.dumps(settings))
        with pytest.raises(ConfigError, match=f"{message}.*can't be read"):
            opened(tmp_path)


def test_no_scale_is_ignored(tmp_path):
    model, one = llama(), torch.ones(())
    codes, fp8 = torch.ones(48, 32).to(files.FP8), {"quant_method": "fp8"}
    scaled = {"weight": codes, "weight_scale": one}
    nvfp4 = {"_quantization_metadata": json.dumps({"layers": {UP: {"format": "nvfp4"}}})}
    cases = [
        ("weight_scale_2 beside", scaled | {"weight_scale_2": one}),
        ("weight_zero_point beside", scaled | {"weight_zero_point": one}),
        ("qscale_weight beside", {"weight": codes, "qscale_weight": one}),
        ("float32, beside.*weight_scale", {"weight": codes.float(), "weight_scale": 2 * one}),
        ("no scale of a known name", {"weight": codes}, fp8),
        (r"\[3, 2\].*blocks, None", scaled | {"weight_scale": torch.ones(3, 2)}),
        (r"\[3, 2\].*blocks, \(128, 128\)", scaled | {"weight_scale": torch.ones(3, 2)}, fp8),
        ("ComfyUI's 'mxfp8'", scaled | {"comfy_quant": as_bytes({"format": "mxfp8"})}),
        ("ComfyUI's 'nvfp4'", scaled, None, nvfp4),
        ("ConvRot", scaled | {"comfy_quant": as_bytes({"format": "float8_e4m3fn", "convrot": 1})}),
        ("comfy_quant is damaged", scaled | {"comfy_quant": torch.zeros(3).byte()}),
        ("tiled", {"weight": codes.char(), "SCB": torch.ones(48), "weight_format": one.byte()}),
    ]
    for number, (message, parts, *options) in enumerate(cases):
        layer = {f"{UP}.{key}": part.clone() for key, part in parts.items()}
        changes = {f"{UP}.weight": layer}
        files.rewrite(model, tmp_path / str(number), lambda n, _, c=changes: c.get(n), *options)
        with pytest.raises(ConfigError, match=message):
            opened(tmp_path / str(number))


def test_llama_4_with_a_layer_for_each_expert_is_refused_by_name(tmp_path):
    def split(name, stack):
        if name.endswith("experts.down_proj"):
            tensors = {}
            for index, matrix in enumerate(stack):
                key = name.replace("down_proj", f"{index}.down_proj.weight")
                tensors[key], tensors[f"{key}_scale"] = files.to_fp8(
                    matrix.T.contiguous(), (1, None)
                )
            return tensors

    sizes = {"intermediate_size": 32, "intermediate_size_mlp": 32, "num_key_value_heads": 2}
    model = language_model("llama4_text", num_local_experts=2, **sizes)
    files.rewrite(model, tmp_path, split, files.compressed_config(strategy="channel"))
    with pytest.raises(ConfigError, match=r"Llama 4's experts.*Load the original"):
        opened(tmp_path)


def test_a_missing_bitsandbytes_is_named(tmp_path):
    layer = {f"{UP}.weight": torch.ones(48, 32).char(), f"{UP}.SCB": torch.ones(48)}
    files.rewrite(llama(), tmp_path, lambda name, _: name in layer and layer)
    hidden = patch.dict("sys.modules", {"bitsandbytes": None})
    with hidden, pytest.raises(ConfigError, match="pip install bitsandbytes"):
        opened(tmp_path)
