"""The planner's predicted peaks on one card: Qwen-Image, Qwen3-30B-A3B, and Llama 8B at 256k."""

import torch
from peft import LoraConfig
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM

from benchmarks.report import Row, report
from benchmarks.workloads import qwen_image, qwen_image_batch, qwen_image_lora
from dtrain_nb import FSDPConfig, init_distributed
from dtrain_nb.sharding.planner.cards import Card
from dtrain_nb.sharding.planner.planner import GIB, USABLE, Estimator, PlanRequest


def llama_8b():
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    return LlamaForCausalLM(LlamaConfig(max_position_embeddings=2**18, **sizes))


def qwen3_30b_a3b():
    config = Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    )
    return Qwen3MoeForCausalLM(config)


def short_rows(n):
    return {"input_ids": torch.zeros(n, 4096, dtype=torch.long)}


def one_long_row(n):
    return {"input_ids": torch.zeros(n, 2**18, dtype=torch.long)}


def peaks(build_model, build_batch, lora, configs):
    estimator = Estimator(
        PlanRequest(build_model, build_batch, 1, Card(80 * GIB), FSDPConfig(), lora)
    )
    return [sum(estimator.setting(config).peak(1).values()) / GIB for config in configs]


if __name__ == "__main__":
    init_distributed("cpu")
    options = {}, {"quantize": "int8"}, {"quantize": "nf4"}, {"cpu_offload": "frozen"}
    configs = [FSDPConfig(recompute="full", cache_modulation=True, **each) for each in options]
    job = qwen_image, qwen_image_batch, qwen_image_lora()
    plain, bf16, int8, nf4, streamed = peaks(*job, [FSDPConfig(recompute="full"), *configs])
    configs = [FSDPConfig(recompute="offload", tile_tokens=size) for size in (None, 2**15)]
    lora = LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    whole, tiled = peaks(llama_8b, one_long_row, lora, configs)
    configs = [FSDPConfig(recompute="full", quantize=format) for format in (None, "nf4")]
    experts_bf16, experts_nf4 = peaks(qwen3_30b_a3b, short_rows, lora, configs)
    rows = [
        Row("Qwen-Image in bf16", bf16, plain, "no cache_modulation", "GiB"),
        Row("The same", bf16, 28.5, "the target", "GiB", 1),
        Row("Qwen-Image with int8 weights", int8, 15.5, "the target", "GiB", 1),
        Row("Qwen-Image with nf4 weights", nf4, 10, "the target", "GiB", 1),
        Row("Qwen-Image, streamed", streamed, 10, "the target", "GiB", 1),
        Row("Qwen3-30B-A3B in nf4", experts_nf4, USABLE * 24, "90% of a 24 GB card", "GiB", 1),
        Row("The same", experts_nf4, experts_bf16, "bf16", "GiB"),
        Row("Llama 8B with tiles", tiled, USABLE * 80, "90% of an 80 GB card", "GiB", 1),
        Row("The same", tiled, whole, "no tiles", "GiB"),
    ]
    method = (
        "Predictions from a simulated step, not measurements. LoRA of rank 16 on the attention "
        "projections, with AdamW. Qwen-Image: one image of 1024 px, recompute='full', "
        "cache_modulation=True. Llama: one row of 262,144 tokens, recompute='offload', tiles "
        "of 32,768. Qwen3-30B-A3B: one row of 4,096 tokens, recompute='full'."
    )
    report("planned_memory", rows, method)
