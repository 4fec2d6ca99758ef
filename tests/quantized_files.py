"""Models saved in the published quantized formats, for tests and benchmarks."""

import json
import tempfile

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn


def rewrite(model, folder, change, quantization=None, metadata=None):
    """Save `model`, with the tensors `change(name, tensor)` for each one, unless that is None."""
    model.save_pretrained(folder)
    (path,) = folder.glob("*.safetensors")
    tensors = {}
    for name, tensor in load_file(path).items():
        tensors |= change(name, tensor) or {name: tensor.clone()}
    save_file(tensors, path, {"format": "pt", **(metadata or {})})
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = quantization
        (folder / "config.json").write_text(json.dumps(config))


def in_blocks(name, tensor):
    """Whether publishers would quantize this tensor."""
    inside = "layers." in name or "blocks." in name
    return inside and tensor.ndim == 2 and name.endswith(".weight") and ".gate." not in name


def to_fp8(weight, block, rounded=lambda scale: scale):
    """Codes, and a scale for each `block`, in which None stands for a whole dimension."""
    rows, columns = weight.shape
    high, wide = block[0] or rows, block[1] or columns
    largest = F.max_pool2d(weight.float().abs()[None], (high, wide), ceil_mode=True)[0]
    scale = rounded(largest / 448)
    each = scale.float().repeat_interleave(high, 0).repeat_interleave(wide, 1)[:rows, :columns]
    return (weight / each).clamp(-448, 448).to(FP8), scale


def save_fp8(model, folder, quantization, block, suffix, beside=None, **options):
    """Scales are `suffix` in each layer, next to the tensors `beside`."""

    def change(name, tensor):
        if in_blocks(name, tensor):
            codes, scale = to_fp8(tensor, block, **options)
            parts = {"weight": codes, suffix: scale.squeeze() if scale.numel() == 1 else scale}
            layer = name.removesuffix("weight")
            return {layer + key: part.clone() for key, part in (parts | (beside or {})).items()}

    rewrite(model, folder, change, quantization)


def save_finegrained(model, folder, block, **options):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    save_fp8(model, folder, config, block or (None, None), "weight_scale_inv", **options)


def compressed_config(**weights):
    weights = {"type": "float", "num_bits": 8, "symmetric": True} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def save_compressed(model, folder, strategy, block):
    config = compressed_config(strategy=strategy, block_structure=block if all(block) else None)
    save_fp8(model, folder, config, block, "weight_scale", rounded=torch.Tensor.bfloat16)


def save_mxfp4(model, folder):
    """gpt-oss with random codes for its experts."""
    generator = torch.Generator().manual_seed(0)

    def change(name, tensor):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensor.shape
            shape, options = (experts, outputs, inputs // 32), {"generator": generator}
            return {
                f"{name}_blocks": torch.randint(256, (*shape, 16), **options).byte(),
                f"{name}_scales": torch.randint(118, 124, shape, **options).byte(),
            }

    rewrite(model, folder, change, {"quant_method": "mxfp4"})


def save_bitsandbytes(model, folder, **options):
    """As the model's own library quantizes and saves it."""
    library = __import__(type(model).__module__.partition(".")[0])
    # On a CPU, bitsandbytes would compile its quantizer.
    with tempfile.TemporaryDirectory() as plain, torch.compiler.set_stance("force_eager"):
        model.save_pretrained(plain)
        config = library.BitsAndBytesConfig(**options)
        type(model).from_pretrained(
            plain, quantization_config=config, torch_dtype=model.dtype, device_map="cpu"
        ).save_pretrained(folder)
