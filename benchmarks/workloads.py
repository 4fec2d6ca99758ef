"""The models, batches and timing that the sharding benchmarks share."""

import statistics
import sys
import time
from functools import partial

import torch

from dtrain_nb import init_distributed, launch
from dtrain_nb.runtime.devices import supports_bf16, synchronize
from dtrain_nb.runtime.tensors import upload

LLAMA_1B = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}


def need_gpu():
    if not torch.cuda.device_count():
        print("Not measured: this benchmark needs a CUDA device.")
        sys.exit(0)


def card_gib():
    return torch.cuda.get_device_properties(0).total_memory / 2**30


def half_precision():
    return torch.bfloat16 if supports_bf16(torch.device("cuda", 0)) else torch.float16


def alone(function, *args, **options):
    """Call it in a new process, where its peak and its patches are its own."""
    return launch(partial(function, *args, **options), num_processes=1)[0]


def qwen_image(blocks=60, heads=24):
    from diffusers import QwenImageTransformer2DModel

    return QwenImageTransformer2DModel(num_layers=blocks, num_attention_heads=heads)


def qwen_image_lora():
    from peft import LoraConfig

    return LoraConfig(r=16, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"])


def qwen_image_batch(n, side=64, text=256):
    """Pictures of `side` × `side` tokens, and captions of different lengths padded to `text`."""
    lengths = torch.linspace(text // 4, text, n)
    return {
        "hidden_states": torch.randn(n, side * side, 64),
        "encoder_hidden_states": torch.randn(n, text, 3584),
        "encoder_hidden_states_mask": torch.arange(text) < lengths[:, None],
        "timestep": torch.rand(n),
        "img_shapes": [[(1, side, side)]] * n,
    }


def enable_checkpointing(model):
    """Turn on a stock model's own checkpointing, under the name that its library has for it."""
    names = "enable_gradient_checkpointing", "activation_checkpointing_enable"
    name = next((name for name in names if hasattr(model, name)), "gradient_checkpointing_enable")
    getattr(model, name)()


def pixart_xl():
    from diffusers import PixArtTransformer2DModel

    return PixArtTransformer2DModel(sample_size=64, caption_channels=4096)


def pixart_batch(n):
    """Pictures of 512 × 512 pixels."""
    return {
        "hidden_states": torch.randn(n, 4, 64, 64),
        "encoder_hidden_states": torch.randn(n, 120, 4096),
        "encoder_attention_mask": torch.ones(n, 120),
        "timestep": torch.randint(1000, (n,)),
        "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
    }


def stepper(model, optimizer, batch):
    """A function that takes one training step on `batch`."""
    device = init_distributed().device
    batch = {key: upload(v, device) if torch.is_tensor(v) else v for key, v in batch.items()}

    def step():
        model(**batch)[0].float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def median_seconds(steps, rounds, warm_up=3):
    """The median time of each function. They take turns, so that drift hits all alike."""
    device, times = init_distributed().device, [[] for _ in steps]
    for _ in range(warm_up + rounds):
        for step, own in zip(steps, times, strict=True):
            synchronize(device)
            start = time.perf_counter()
            step()
            synchronize(device)
            own.append(time.perf_counter() - start)
    return [statistics.median(own[warm_up:]) for own in times]
