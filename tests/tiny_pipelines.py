"""Stock diffusers pipelines around the tiny models, with tiny encoders. All of it is seeded."""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests import tiny

NAMES = ("qwen_image", "pixart", "flux")


def _tokenizer():
    """A token for each byte."""
    tokens = ["<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", model_max_length=40
    )


def _t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=258, **sizes))


def _vae(levels=2, **config):
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * levels,
        up_block_types=["UpDecoderBlock2D"] * levels,
        block_out_channels=[4] * levels,
        norm_num_groups=1,
        **config,
    )


def _qwen_image(**config):
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    text = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    ids = {"vocab_size": 258, "bos_token_id": 1, "eos_token_id": 1}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config={**sizes, **text, **ids, "rope_parameters": rope},
        vision_config={**sizes, "depth": 1, "num_heads": 2, "out_hidden_size": 16},
    )
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192
        ),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=4,
            z_dim=4,
            dim_mult=[1, 2],
            num_res_blocks=1,
            temperal_downsample=[False],
            latents_mean=[0.5, -0.3, 0.1, 0.9],
            latents_std=[2.0, 1.5, 0.7, 3.0],
        ),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        tokenizer=_tokenizer(),
        transformer=tiny.build("qwen_image", **config),
    )


def _pixart(**config):
    return diffusers.PixArtAlphaPipeline(
        scheduler=diffusers.DPMSolverMultistepScheduler(),
        vae=_vae(levels=4),
        text_encoder=_t5(),
        tokenizer=_tokenizer(),
        transformer=tiny.build("pixart", **config),
    )


def _flux(**config):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(
        vocab_size=258, num_hidden_layers=1, bos_token_id=0, eos_token_id=1, **sizes
    )
    dev = config.get("guidance_embeds", False)
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=dev),
        vae=_vae(scaling_factor=0.36, shift_factor=0.12),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=_tokenizer(),
        text_encoder_2=_t5(),
        tokenizer_2=_tokenizer(),
        transformer=tiny.build("flux", **config),
    )


def _wan(**config):
    return diffusers.WanPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=None,
        text_encoder=None,
        tokenizer=None,
        transformer=tiny.build("wan", **config),
    )


def build(name, seed=0, **config):
    """The pipeline of a family; Wan's has no encoders. `config` goes to the transformer."""
    makers = {"qwen_image": _qwen_image, "pixart": _pixart, "flux": _flux, "wan": _wan}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        pipeline = makers[name](**config)
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
