"""A quantized base is read in slices, and its adapter saves, resumes and exports."""

import json

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from dtrain_nb import (
    Checkpointer,
    CheckpointError,
    ConfigError,
    FSDPConfig,
    export_pretrained,
    fsdp_wrapper,
    load_sharded,
)
from dtrain_nb.models.quantized.linear import quantized_layers
from tests import architectures, tiny
from tests.checkpoint.export.test_export import output
from tests.checkpoint.export.test_merge import assert_same_outputs, stock_of, trained
from tests.checkpoint.helpers import dtrain, on_one_rank
from tests.sharding.common import fp32, whole

LORA = LoraConfig(r=2, target_modules=["q_proj", "to_q", "c_attn"])
LLAMA = tiny.model_class("llama")


def stored_bytes(model):
    return {k: v for k, v in whole(model.state_dict()).items() if v.dtype == torch.uint8}


@pytest.mark.parametrize("format", ["int8", "fp8", "nf4"])
def test_slices_get_the_codes_of_the_whole_model(pools, tmp_path, format):
    tiny.build("wan").save_pretrained(tmp_path / "wan")
    architectures.published_model("gpt2")[0].save_pretrained(tmp_path / "gpt2")
    classes = {"wan": tiny.model_class("wan"), "gpt2": architectures.published_model("gpt2")[1]}
    config = FSDPConfig(quantize=format)

    def run():
        models = (
            load_sharded(c, tmp_path / name, config, lora=LORA) for name, c in classes.items()
        )
        return list(map(stored_bytes, models))

    def wrapped(name):
        plain = classes[name].from_pretrained(tmp_path / name, torch_dtype=torch.bfloat16)
        plain.add_adapter(LORA)
        return stored_bytes(fsdp_wrapper(plain, config))

    for name, ours in zip(classes, pools(3).call(run)[2], strict=True):
        assert len(ours) > 8
        torch.testing.assert_close(ours, pools(1).call(wrapped, name)[0], rtol=0, atol=0)


@pytest.mark.parametrize(("name", "format"), [("llama", "nf4"), ("flux", "int8"), ("wan", "fp8")])
def test_an_adapter_resumes_on_other_ranks_and_exports(pools, tmp_path, name, format):
    tiny.build(name).save_pretrained(tmp_path / "base")
    cls = tiny.model_class(name)

    def load():
        return load_sharded(
            cls,
            tmp_path / "base",
            fp32(quantize=format, cpu_offload=name == "flux" and "frozen"),
            lora=LORA,
        )

    def run():
        model = trained(load())
        Checkpointer(tmp_path / "run", {"model": model}, trainable_only=True).save(1, blocking=True)
        Checkpointer(tmp_path / "whole", {"model": model}).save(1, blocking=True)
        export_pretrained(model, tmp_path / "live", merge=True)
        export_pretrained(model, tmp_path / "adapter")
        return output(model, name)

    def resumed(folder):
        model = load()
        assert quantized_layers(model)
        Checkpointer(tmp_path / folder, {"model": model}).resume(1)
        return output(model, name)

    expected = pools(2).call(run)[0]
    for folder in ("run", "whole"):
        torch.testing.assert_close(pools(1).call(resumed, folder)[0], expected)
    assert_same_outputs(output(stock_of(cls, tmp_path), name), expected)
    dtrain("export", tmp_path / "whole", tmp_path / "from-whole", "--merge")
    assert_same_outputs(output(cls.from_pretrained(tmp_path / "from-whole"), name), expected)
    (file,) = tmp_path.glob("adapter/*.safetensors")
    assert all(".lora_" in key for key in load_file(file))


def test_other_rounding_is_told_from_another_model(pools, tmp_path):
    for seed in (0, 1):
        tiny.build("llama", seed).save_pretrained(tmp_path / f"base-{seed}")
    tuned = tiny.build("llama")  # another model, though only in weights that are quantized
    tuned.model.layers = tiny.build("llama", 1).model.layers
    tuned.save_pretrained(tmp_path / "base-2")

    def checkpointer(folder, base=0, quantize="int8", dtype=None):
        config = FSDPConfig(quantize=quantize)
        model = load_sharded(LLAMA, tmp_path / f"base-{base}", config, lora=LORA, dtype=dtype)
        return Checkpointer(tmp_path / folder, {"model": model}, trainable_only=folder != "whole")

    def run():
        for folder in ("int8", "whole"):
            checkpointer(folder).save(1, blocking=True)
        checkpointer("plain", quantize=None).save(1, blocking=True)
        for folder, options, message in [
            ("int8", {"quantize": "fp8"}, "other rounding.*was int8, and is fp8.*quantize='int8'"),
            ("int8", {"quantize": None}, "other rounding.*is bfloat16.*quantize='int8'"),
            ("int8", {"dtype": torch.float32}, "other rounding.*dtype=torch.bfloat16"),
            ("plain", {"quantize": "nf4"}, "other rounding.*quantize=None"),
            ("whole", {"quantize": "fp8"}, "other rounding.*quantize='int8'"),
            ("int8", {"base": 1}, "different base model"),
            ("int8", {"base": 2, "quantize": "nf4"}, "different base model"),
            (
                "plain",
                {"base": 1, "quantize": None, "dtype": torch.float32},
                "different base model",
            ),
        ]:
            with pytest.raises(CheckpointError, match=message):
                checkpointer(folder, **options).resume()

    pools(2).call(run)


@on_one_rank
def test_files_in_other_quantized_formats_are_refused(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path)
    path, name = tmp_path / "model.safetensors", "model.layers.0.mlp.up_proj.weight"
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    for dtype, scale in ((torch.int8, "scale"), (torch.float8_e4m3fn, "scale_2")):
        save_file(tensors | {name: tensors[name].to(dtype), f"{name}_{scale}": torch.ones(1)}, path)
        with pytest.raises(ConfigError, match=f"quantized in a form.*{name}"):
            load_sharded(LLAMA, tmp_path, FSDPConfig(quantize="int8"), lora=LORA)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="quantized with 'gptq'"):
        load_sharded(LLAMA, tmp_path)
