"""Stock models that run in milliseconds, with inputs for them. All of it is seeded."""

import sys

import torch

SIMULATED = "simulated_cuda" in sys.modules  # the cards are those of tests/cuda/stand_in
DIFFUSION = ("qwen_image", "pixart", "flux", "wan")
LANGUAGE = ("llama", "mistral", "qwen2")
NAMES = DIFFUSION + LANGUAGE
# The conformance test covers these too. The tests of other parts make do with the first four.
MORE = ("sd3", "flux2", "z_image", "unet")
VOCAB = 64

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
_DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # at the stock 0.02 attention is nearly uniform and hides mistakes
}
_JOINT = {**_HEADS, "in_channels": 16, "joint_attention_dim": 16, "axes_dims_rope": (4, 6, 6)}
_MODELS = {
    "qwen_image": ("QwenImageTransformer2DModel", {**_JOINT, "patch_size": 2, "out_channels": 4}),
    "pixart": (
        "PixArtTransformer2DModel",
        {**_HEADS, "sample_size": 8, "cross_attention_dim": 32, "caption_channels": 16},
    ),
    "flux": (
        "FluxTransformer2DModel",
        {**_JOINT, "num_layers": 1, "num_single_layers": 1, "pooled_projection_dim": 8},
    ),
    "wan": (
        "WanTransformer3DModel",
        {
            **_HEADS,
            "attention_head_dim": 12,
            "in_channels": 4,
            "out_channels": 4,
            "text_dim": 16,
            "freq_dim": 32,
            "ffn_dim": 32,
            "rope_max_seq_len": 32,
        },
    ),
    "sd3": (
        "SD3Transformer2DModel",
        {
            **_HEADS,
            "in_channels": 4,
            "out_channels": 4,
            "joint_attention_dim": 16,
            "caption_projection_dim": 32,
            "pooled_projection_dim": 8,
            "pos_embed_max_size": 32,
        },
    ),
    "flux2": (
        "Flux2Transformer2DModel",
        {
            **_JOINT,
            "num_layers": 1,
            "num_single_layers": 1,
            "joint_attention_dim": 24,
            "axes_dims_rope": (4, 4, 4, 4),
            "timestep_guidance_channels": 32,
        },
    ),
    "z_image": (
        "ZImageTransformer2DModel",
        {
            "in_channels": 4,
            "dim": 32,
            "n_layers": 2,
            "n_refiner_layers": 2,
            "n_heads": 2,
            "n_kv_heads": 2,
            "cap_feat_dim": 16,
            "axes_dims": [4, 6, 6],
        },
    ),
    "unet": (
        "UNet2DModel",
        {
            "sample_size": 8,
            "block_out_channels": [8, 16],
            "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
            "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
            "layers_per_block": 1,
            "norm_num_groups": 2,
        },
    ),
    "llama": ("LlamaForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", {**_DECODER, "sliding_window": None}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
}


def model_class(name):
    return getattr(
        __import__("transformers" if name in LANGUAGE else "diffusers"), _MODELS[name][0]
    )


def build(name, seed=0, **config):
    """The same fp32 model on every call and rank. `config` overrides its settings."""
    cls, config = model_class(name), {**_MODELS[name][1], **config}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return cls(cls.config_class(**config)) if name in LANGUAGE else cls(**config)


def inputs(name, batch=2, *, seed=0, height=4, width=4, frames=2, text=5, seq=16, padded=None):
    """Keyword arguments for the forward of `build(name)`.

    A picture has `height` × `width` tokens (× `frames` for Wan) and a caption `text` tokens. A
    language model gets rows of `seq` tokens, with labels. With `padded`, row i ends in i tokens of
    padding; that is the default for the captions of Qwen-Image and PixArt, and off for rows.
    """
    generator = torch.Generator().manual_seed(seed)

    def randn(*shape):
        return torch.randn(batch, *shape, generator=generator)

    def mask(length):
        padding = torch.arange(batch)[:, None] % length * (padded is not False)
        return (torch.arange(length) < length - padding).long()

    if name in LANGUAGE:
        ids = torch.randint(VOCAB, (batch, seq), generator=generator)
        if not padded:
            return {"input_ids": ids, "labels": ids.clone()}
        labels = ids.masked_fill(mask(seq) == 0, -100)
        return {"input_ids": ids, "attention_mask": mask(seq), "labels": labels}

    time, caption = torch.rand(batch, generator=generator), randn(text, 16)
    if name == "unet":
        return {"sample": randn(3, 2 * height, 2 * width), "timestep": (time * 1000).long()}
    if name == "z_image":
        return {
            "x": list(randn(4, 1, 2 * height, 2 * width)),
            "t": time,
            "cap_feats": list(caption),
        }
    if name == "qwen_image":
        own = {
            "hidden_states": randn(height * width, 16),
            "encoder_hidden_states_mask": mask(text),
            "img_shapes": [[(1, height, width)]] * batch,
        }
    elif name == "flux":
        grid = torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width))
        own = {
            "hidden_states": randn(height * width, 16),
            "pooled_projections": randn(8),
            "img_ids": grid.float(),
            "txt_ids": torch.zeros(text, 3),
        }
    elif name == "flux2":
        caption, sides = randn(text, 24), map(torch.arange, (1, height, width, 1))
        own = {
            "hidden_states": randn(height * width, 16),
            "guidance": torch.ones(batch),
            "img_ids": torch.cartesian_prod(*sides),
            "txt_ids": torch.cartesian_prod(*map(torch.arange, (1, 1, 1, text))),
        }
    elif name == "sd3":
        time = time * 1000
        own = {"hidden_states": randn(4, 2 * height, 2 * width), "pooled_projections": randn(8)}
    elif name == "pixart":
        time = (time * 1000).floor()
        own = {
            "hidden_states": randn(4, 2 * height, 2 * width),
            "encoder_attention_mask": mask(text),
            "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
        }
    else:
        time = time * 1000
        own = {"hidden_states": randn(4, frames, 2 * height, 2 * width)}
    return {**own, "encoder_hidden_states": caption, "timestep": time}


def samples(name, count=8, *, seed=0, height=4, width=4, frames=2, text=5, seq=16):
    """A dataset, as a list of dicts, for the loss that trains `build(name)`.

    Captions are padded and masked where the model takes a mask, and rows differ in their numbers
    of labelled tokens.
    """
    generator = torch.Generator().manual_seed(seed)

    def randn(*shape):
        return torch.randn(shape, generator=generator)

    if name in LANGUAGE:
        rows = inputs(name, count, seed=seed, seq=seq, padded=True)
        return [{key: value[i] for key, value in rows.items()} for i in range(count)]
    if name == "unet":
        return [{"latents": randn(3, 2 * height, 2 * width)} for _ in range(count)]
    shapes = {"prompt_embeds": (text, 24 if name == "flux2" else 16)}
    if name in ("flux", "sd3"):
        shapes["pooled_prompt_embeds"] = (8,)
    empty = {f"empty_{key}": randn(*shape) for key, shape in shapes.items()}
    shapes["latents"] = (4, *[frames] * (name == "wan"), 2 * height, 2 * width)
    made = [{**empty, **{k: randn(*shape) for k, shape in shapes.items()}} for _ in range(count)]
    if name in ("qwen_image", "pixart", "z_image"):
        for i, sample in enumerate(made):
            sample["prompt_mask"] = torch.arange(text) < text - i % text
    return made


def batch(name, size=2, **options):
    """`samples` as one batch, with the seeds that a loader would add."""
    made = torch.utils.data.default_collate(samples(name, size, **options))
    return {**made, "sample_seed": torch.arange(size)}


def output_of(result):
    """The main tensor of a forward's result: a diffusion model's sample, or the logits."""
    if isinstance(result, torch.Tensor):
        return result
    if isinstance(result, tuple):
        return result[0]
    return result.sample if hasattr(result, "sample") else result.logits


def enable_checkpointing(model):
    """Turn on transformers' own checkpointing, under the name that this release has for it."""
    (
        getattr(model, "activation_checkpointing_enable", None)
        or model.gradient_checkpointing_enable
    )()
