"""`generate` and a diffusion sampling loop on a sharded model, beside the unsharded one."""

from contextlib import nullcontext
from functools import partial

import torch
from diffusers import PixArtTransformer2DModel
from transformers import AutoModelForCausalLM

from benchmarks.report import Row, report
from benchmarks.text_workloads import MODEL
from benchmarks.workloads import median_seconds
from dtrain_nb import FSDPConfig, Pool, fsdp_wrapper, gathered

ROUNDS, STEPS = 3, 20


def both(build):
    return fsdp_wrapper(build(), FSDPConfig(mixed_precision_dtype=None)).eval(), build().eval()


def generating(tokens):
    build = partial(AutoModelForCausalLM.from_pretrained, MODEL, dtype=torch.float32)
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    ids = torch.arange(100, 116)[None]
    calls = [partial(model.generate, ids, **options) for model in both(build)]
    return median_seconds(calls, ROUNDS, warm_up=1)


def denoising():
    sharded, plain = both(lambda: PixArtTransformer2DModel(num_layers=4, sample_size=16))
    inputs = {
        "hidden_states": torch.randn(1, 4, 16, 16),
        "encoder_hidden_states": torch.randn(1, 16, 1152),
        "timestep": torch.tensor([500]),
    }

    def sample(model, context):
        with context(model), torch.no_grad():
            for _ in range(STEPS):
                model(**inputs)

    cases = (sharded, gathered), (plain, nullcontext), (sharded, nullcontext)
    return median_seconds([partial(sample, *case) for case in cases], ROUNDS, warm_up=1)


if __name__ == "__main__":
    with Pool(2, "cpu") as pool:
        rows = [
            Row(f"generate, {n} tokens", *pool.call(generating, n)[0], "unsharded", target=1 / 1.3)
            for n in (32, 128)
        ]
        held, plain, each_call = pool.call(denoising)[0]
    what = f"{STEPS} denoising steps in gathered"
    rows += [Row(what, held, plain, "unsharded"), Row(what, held, each_call, "without gathered")]
    method = (
        "Two CPU ranks in fp32, each of which also runs the unsharded model. SmolLM2-135M on a "
        "prompt of 16 tokens, and 4 of PixArt-XL's blocks on 64 tokens. The all-gather is "
        f"included. Median of {ROUNDS}, in turns."
    )
    report("sampling", rows, method)
