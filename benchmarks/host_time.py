"""The host's time for a LoRA block, which is what a fast GPU would wait for."""

import torch
from diffusers import QwenImageTransformer2DModel
from peft import LoraConfig
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.report import Row, report
from benchmarks.workloads import enable_checkpointing, median_seconds, qwen_image_lora
from dtrain_nb import FSDPConfig, Pool, fsdp_wrapper

BLOCKS, WIDTH, ROUNDS = 30, 16, 15


def qwen_image():
    sizes = {"attention_head_dim": WIDTH, "joint_attention_dim": WIDTH, "axes_dims_rope": (4, 6, 6)}
    model = QwenImageTransformer2DModel(num_layers=BLOCKS, num_attention_heads=1, **sizes)
    model.bfloat16().add_adapter(qwen_image_lora())
    batch = {
        "hidden_states": torch.randn(1, 4, 64).bfloat16(),
        "encoder_hidden_states": torch.randn(1, 2, WIDTH).bfloat16(),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [[(1, 2, 2)]],
    }
    return model, model.transformer_blocks, batch


def llama():
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": WIDTH}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=BLOCKS, num_attention_heads=2, **sizes))
    model.bfloat16().add_adapter(LoraConfig(r=16, target_modules="all-linear"))
    return model, model.model.layers, {"input_ids": torch.arange(6)[None], "use_cache": False}


def passes(model, forward, batch):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def run():
        forward(**batch)[0].float().square().mean().backward()
        for parameter in trained:
            parameter.grad = None

    return run


def ours(build, options):
    model, _, batch = build()
    return passes(
        fsdp_wrapper(model.train(), FSDPConfig(recompute="full", **options)), model, batch
    )


def stock(build, parallelism):
    model, blocks, batch = build()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    enable_checkpointing(model.train())
    if parallelism == "FSDP2":
        for module in (*blocks, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        return passes(model, model, batch)
    forward = model
    if parallelism == "DDP":
        forward = DistributedDataParallel(model, find_unused_parameters=True)
    return passes(model, torch.autocast("cpu", torch.bfloat16)(forward), batch)


def measure(build, parallelism, configs):
    """The seconds of a block in the stock recipe, and then under each of our `configs`."""
    torch.backends.mkldnn.enabled = False  # choosing its kernel takes longer than such a product
    steps = [stock(build, parallelism), *(ours(build, options) for options in configs)]
    return [seconds / BLOCKS for seconds in median_seconds(steps, ROUNDS)]


# Ranks, the peer's parallelism, and our options with their names and targets.
JOBS = [
    (1, None, [("", {}, 1), (", int8", {"quantize": "int8"}, 1 / 1.2)]),
    (1, None, [(", compiled", {"compile": True}, 1 / 0.3)]),
    (2, "FSDP2", [("", {}, 1)]),
    (2, "DDP", [(", NO_SHARD", {"sharding_strategy": "NO_SHARD"}, 1)]),
]

if __name__ == "__main__":
    rows = []
    with Pool(1, "cpu") as one, Pool(2, "cpu") as two:
        for name, build in {"Qwen-Image": qwen_image, "Llama": llama}.items():
            for ranks, parallelism, variants in JOBS:
                configs = [options for _, options, _ in variants]
                peer, *times = (one, two)[ranks - 1].call(measure, build, parallelism, configs)[0]
                recipe = f"stock with {parallelism}" if parallelism else "stock"
                for (label, _, target), time in zip(variants, times, strict=True):
                    what = f"{name} on {ranks} rank(s){label}"
                    rows.append(Row(what, time, peer, recipe, target=target))
    method = (
        f"Forward and backward of {BLOCKS} checkpointed blocks, {WIDTH} wide on 6 tokens, so that "
        "only Python and dispatch count, divided by the blocks. A bf16 base with an fp32 LoRA: on "
        "Qwen-Image's attention, and on all of Llama's layers. Stock is diffusers or transformers "
        f"with peft, uncompiled, under autocast or FSDP2's policy. Median of {ROUNDS}, in turns."
    )
    report("host_time", rows, method)
