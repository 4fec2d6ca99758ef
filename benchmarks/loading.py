"""The host memory and time that loading takes on a rank, beside `from_pretrained` and wrapping."""

import re
import tempfile
import threading
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import psutil
import torch
from peft import LoraConfig
from safetensors.torch import save_file

from benchmarks.report import Row, report
from benchmarks.workloads import qwen_image
from dtrain_nb import Pool, export_pretrained, fsdp_wrapper, load_sharded
from tests import quantized_files

MIB = 2**20


def stock(cls, folder):
    return fsdp_wrapper(cls.from_pretrained(folder))


def measure(load, cls, small, folder):
    """The rise in resident memory at its peak, mapped files included, and the seconds."""
    load(cls, small)  # for imports and connections
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.001):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    model = load(cls, folder)
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    del model
    return (max(sizes) - sizes[0]) / MIB, seconds


def on_fresh_ranks(*arguments):
    with Pool(2, "cpu") as pool:
        return [max(column) for column in zip(*pool.call(measure, *arguments), strict=True)]


def z_image_file(folder, heads):
    """A Z-Image as ComfyUI stores it, with fused queries, keys and values, beside its config."""
    from diffusers import ZImageTransformer2DModel

    sizes = {"dim": 128 * heads, "n_heads": heads, "n_kv_heads": heads}
    model = ZImageTransformer2DModel(n_layers=4, n_refiner_layers=1, **sizes)
    model.save_config(folder)
    names = {r"all_(\w+)\.2-1": r"\1", "to_[qkv]": "qkv", r"to_out\.0": "out"}
    names[r"norm_([qk])"] = r"\1_norm"
    parts = defaultdict(list)
    for name, tensor in model.state_dict().items():
        for pattern, original in names.items():
            name = re.sub(pattern, original, name)
        parts[f"model.diffusion_model.{name}"].append(tensor)
    file = Path(folder, "z_image.safetensors")
    save_file({name: torch.cat(tensors) for name, tensors in parts.items()}, file)
    return type(model), file


def single_file_rows(heads=12):
    def ours(cls, file):
        return load_sharded(cls, file, config=file.parent)

    def theirs(cls, file):
        return fsdp_wrapper(cls.from_single_file(str(file), config=str(file.parent)))

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        _, small = z_image_file(first, heads=1)
        cls, file = z_image_file(second, heads)
        what = f"a single file of Z-Image, {file.stat().st_size / MIB:.0f} MiB"
        memory, seconds = on_fresh_ranks(ours, cls, small, file)
        peer_memory, peer_seconds = on_fresh_ranks(theirs, cls, small, file)
    peer = "from_single_file, then wrapping"
    return [
        Row(f"Extra memory on a rank, {what}", memory, peer_memory, peer, "MiB"),
        Row(f"Time to load {what}", seconds, peer_seconds, peer),
    ]


def with_saved_adapter(cls, folder):
    return load_sharded(cls, folder, lora=f"{folder}/lora", dtype=torch.float32)


def stock_with_saved_adapter(cls, folder):
    model = cls.from_pretrained(folder)
    model.load_lora_adapter(f"{folder}/lora", weight_name="pytorch_lora_weights.safetensors")
    return fsdp_wrapper(model)


def saved_adapter_rows(blocks=2, heads=16):
    """Continuing a LoRA of rank 64 on all linear layers. Both sides keep the base in fp32."""
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as folder:
        for model, place in (
            (qwen_image(1, heads=1), small),
            (qwen_image(blocks, heads=heads), folder),
        ):
            model.save_pretrained(place, max_shard_size="400MB")
            model.add_adapter(LoraConfig(r=64, target_modules="all-linear"))
            export_pretrained(model, f"{place}/lora")
        ours = on_fresh_ranks(with_saved_adapter, type(model), small, folder)
        peer = on_fresh_ranks(stock_with_saved_adapter, type(model), small, folder)
    versus = "from_pretrained and load_lora_adapter, then wrapping"
    return [
        Row("Extra memory on a rank, with a saved LoRA", ours[0], peer[0], versus, "MiB"),
        Row("Time to load, with a saved LoRA", ours[1], peer[1], versus),
    ]


def quantized_rows(width=2048, layers=4):
    """Each format that transformers can dequantize on a CPU, into a frozen bf16 model."""
    import transformers
    from transformers import AutoConfig, AutoModelForCausalLM

    def build(kind, width):
        sizes = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": 1024}
        sizes |= {"num_attention_heads": width // 64, "num_key_value_heads": width // 64}
        if kind == "gpt_oss":
            sizes |= {"intermediate_size": width // 2, "num_local_experts": 8}
        else:
            sizes["intermediate_size"] = 4 * width
        config = AutoConfig.for_model(kind, **sizes)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def ours(cls, folder):
        return load_sharded(cls, folder, frozen=True)

    def theirs(config_class, cls, folder):
        options = {"quantization_config": config_class(dequantize=True)} if config_class else {}
        model = cls.from_pretrained(folder, dtype=torch.bfloat16, device_map="cpu", **options)
        if config_class is None:  # bitsandbytes has no such option
            model.dequantize(torch.bfloat16)
        return fsdp_wrapper(model.requires_grad_(False))

    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    cases = {
        "FP8 by block": (
            partial(quantized_files.save_finegrained, block=[128, 128]),
            transformers.FineGrainedFP8Config,
        ),
        "compressed-tensors FP8 by row": (
            partial(quantized_files.save_compressed, strategy="channel", block=[1, None]),
            transformers.CompressedTensorsConfig,
        ),
        "MXFP4": (quantized_files.save_mxfp4, transformers.Mxfp4Config),
        "bitsandbytes NF4": (partial(quantized_files.save_bitsandbytes, **nf4), None),
        "bitsandbytes int8": (partial(quantized_files.save_bitsandbytes, load_in_8bit=True), None),
    }
    rows, peer = [], "from_pretrained, dequantizing, then wrapping"
    for name, (save, config_class) in cases.items():
        kind = "gpt_oss" if name == "MXFP4" else "llama"
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as folder:
            save(build(kind, 128), Path(small))
            model = build(kind, width)
            save(model, Path(folder))
            what = f"{name}, {2 * model.num_parameters() / MIB:.0f} MiB in bf16"
            arguments = AutoModelForCausalLM, small, folder
            memory, seconds = on_fresh_ranks(ours, *arguments)
            peer_memory, peer_seconds = on_fresh_ranks(partial(theirs, config_class), *arguments)
        rows.append(Row(f"Extra memory on a rank, {what}", memory, peer_memory, peer, "MiB"))
        rows.append(Row(f"Time to load {what}", seconds, peer_seconds, peer))
    return rows


if __name__ == "__main__":
    model, rows = qwen_image(blocks=2, heads=16), []
    sizes = [parameter.nbytes / MIB for parameter in model.parameters()]
    bound = sum(sizes) / 2 + max(sizes)
    for kind in ("safetensors", ".bin"):
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as folder:
            qwen_image(1, heads=1).save_pretrained(small)
            model.save_pretrained(folder, safe_serialization=kind != ".bin", max_shard_size="400MB")
            memory, seconds = on_fresh_ranks(load_sharded, type(model), small, folder)
            what = f"Extra memory on a rank, {kind}"
            rows.append(Row(what, memory, bound, "its share plus the largest tensor", "MiB", 1))
            if kind == "safetensors":
                peer = on_fresh_ranks(stock, type(model), small, folder)
                rows.append(Row(what, memory, peer[0], "from_pretrained, then wrapping", "MiB"))
                rows.append(Row("Time to load", seconds, peer[1], "from_pretrained, then wrapping"))
    rows += single_file_rows()
    rows += saved_adapter_rows()
    rows += quantized_rows()
    method = (
        f"A Qwen-Image of {sum(sizes):.0f} MiB in fp32, from files in the page cache, on two fresh "
        "CPU ranks. Peak resident memory of the larger rank, sampled each millisecond."
    )
    report("loading", rows, method)
