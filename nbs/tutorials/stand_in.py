"""Stand-ins for the own-pictures tutorial: some drawings, and a Qwen-Image that suits a CPU."""

from pathlib import Path

import diffusers
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers

SCENES = {
    "a green meadow": ("deepskyblue", "forestgreen"),
    "a red sunset": ("orangered", "indigo"),
    "a desert at night": ("midnightblue", "khaki"),
}


def paint_pictures(folder: Path) -> Path:
    """Fill `folder` with square and wide landscapes, each with its caption in a .txt."""
    folder.mkdir(parents=True)
    for i, (caption, (sky, ground)) in enumerate(8 * list(SCENES.items())):
        width, height = (64, 64) if i < 18 else (96, 48)
        picture = Image.new("RGB", (width, height), sky)
        horizon = height * (0.4 + i / 120)
        ImageDraw.Draw(picture).rectangle((0, horizon, width, height), ground)
        picture.save(folder / f"{i:02}.png")
        (folder / f"{i:02}.txt").write_text(caption)
    return folder


def _text_parts():
    words = ["<pad>", "<unknown>", *dict.fromkeys(" ".join(SCENES).split())]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            **sizes,
            "vocab_size": len(words),
            "bos_token_id": 0,
            "eos_token_id": 0,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]},
        },
        vision_config={**sizes, "depth": 1, "num_heads": 2, "out_hidden_size": 16},
    )
    return {
        "tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>"),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
    }


def _vae():
    """A VAE that has learned to carry each pixel's colour; a random one would decode to mush."""
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=8, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[False]
    )
    # With no attention and only the centre of each kernel, single pixels are enough to learn from.
    for name, weight in vae.named_parameters():
        if name.endswith("weight"):
            keep = torch.zeros_like(weight)
            keep[..., weight.shape[-1] // 2, weight.shape[-1] // 2] = "attentions" not in name
            weight.data = keep * torch.randn_like(weight) / weight.shape[1] ** 0.5
            weight.register_hook(keep.mul)
    optimizer = torch.optim.Adam(vae.parameters(), lr=1e-2, fused=True)
    for step in range(160):
        optimizer.param_groups[0]["lr"] = 2e-2 * (1 - step / 160)
        pixels = (torch.rand(32, 3, 1, 1, 1) * 2 - 1).expand(-1, -1, 1, 2, 2)
        posterior = vae.encode(pixels).latent_dist
        # The decoder itself: `decode` clamps its output, which stops the gradient.
        loss = (vae.decoder(vae.post_quant_conv(posterior.mean)) - pixels).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    vae.quant_conv.bias.data[4:] = -20  # the log-variance, which was not trained
    mean, std = posterior.mean.mean((0, 2, 3, 4)), posterior.mean.std((0, 2, 3, 4))
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=std.tolist())
    return vae


def tiny_qwen_image(folder: Path) -> str:
    """Save a stock pipeline to `folder`. Its transformer and text encoder are random."""
    torch.manual_seed(0)
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        num_attention_heads=4,
        attention_head_dim=16,
        joint_attention_dim=16,
        axes_dims_rope=(4, 6, 6),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipeline = diffusers.QwenImagePipeline(
        scheduler=scheduler, vae=_vae(), transformer=transformer, **_text_parts()
    )
    pipeline.save_pretrained(folder)
    return str(folder)
