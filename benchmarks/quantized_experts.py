"""A LoRA step and generation with quantized experts, beside the same model unquantized."""

import torch
from peft import LoraConfig
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from benchmarks.report import Row, report
from benchmarks.workloads import median_seconds, stepper
from dtrain_nb import FSDPConfig, fsdp_wrapper, init_distributed

FORMATS = ("int8", "nf4")


def build(format, width):
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=width,
        moe_intermediate_size=width * 3 // 8,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_experts=64,
        num_experts_per_tok=4,
    )
    model = Qwen3MoeForCausalLM(config).bfloat16()
    model.add_adapter(LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
    return fsdp_wrapper(model, FSDPConfig(recompute="full", quantize=format))


def generator(model, prompt):
    return lambda: model.generate(prompt, min_new_tokens=16, max_new_tokens=16, do_sample=False)


def mebibytes(model):
    return sum(parameter.to_local().nbytes for parameter in model.parameters()) / 2**20


def measure(width=512, tokens=1024, rounds=5):
    device = init_distributed().device
    models = [build(format, width) for format in (None, *FORMATS)]
    ids = torch.randint(256, (1, tokens))
    steps = [stepper(m, torch.optim.AdamW(m.parameters()), {"input_ids": ids}) for m in models]
    generators = [generator(model, ids[:, :8].to(device)) for model in models]
    rows = []
    for what, unit, (plain, *figures) in [
        ("A step", "s", median_seconds(steps, rounds, warm_up=1)),
        ("Generating 16 tokens", "s", median_seconds(generators, rounds, warm_up=1)),
        ("Weights", "MiB", map(mebibytes, models)),
    ]:
        for format, figure in zip(FORMATS, figures, strict=True):
            rows.append(Row(f"{what} in {format}", figure, plain, "unquantized", unit))
    return rows


if __name__ == "__main__":
    method = (
        "Two Qwen3-MoE layers of width 512 in bf16, with 4 of 64 experts for each token. LoRA of "
        "rank 16 on attention, recompute='full', one row of 1,024 tokens. Median of 5, in turns."
    )
    report("quantized_experts", measure(), method, init_distributed().device.type)
