"""Stock diffusers pipelines around the tiny models, with tiny encoders. All of it is seeded."""

from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from unittest import mock

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests import tiny

NAMES = ("qwen_image", "pixart", "flux")
_VISION = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_CHAT = (
    "{% for m in messages %}[{{ m.role }}]"
    "{{ m.content if m.content is string else m.content[0].text[-60:] }}{% endfor %}"
)


def _tokenizer(**options):
    """A token for each byte."""
    tokens = ["<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", model_max_length=40, **options
    )


def _t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=258, **sizes))


def _clip(cls, width, **config):
    sizes = {"hidden_size": width, "intermediate_size": 8, "num_attention_heads": 2}
    ids = {"vocab_size": 258, "bos_token_id": 0, "eos_token_id": 1}
    return cls(transformers.CLIPTextConfig(num_hidden_layers=1, **sizes, **ids, **config))


def _language_model(width, layers):
    """FLUX.2 reads layers as deep as the 30th."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    sizes = {"hidden_size": width, "intermediate_size": 8, "num_hidden_layers": layers}
    config = transformers.Qwen3Config(vocab_size=258, initializer_range=0.2, **sizes, **heads)
    return transformers.Qwen3ForCausalLM(config)


def _vae(levels=2, cls=diffusers.AutoencoderKL, **config):
    return cls(
        down_block_types=["DownEncoderBlock2D"] * levels,
        up_block_types=["UpDecoderBlock2D"] * levels,
        block_out_channels=[4] * levels,
        norm_num_groups=1,
        **config,
    )


_VIDEO_VAE = {
    "base_dim": 4,
    "z_dim": 4,
    "num_res_blocks": 1,
    "latents_mean": [0.5, -0.3, 0.1, 0.9],
    "latents_std": [2.0, 1.5, 0.7, 3.0],
}


class _VisionProcessor(transformers.Qwen2VLProcessor):
    """The stock one without its video processor, which needs torchvision."""

    def __init__(self, image_processor, tokenizer):
        self.image_processor, self.tokenizer = image_processor, tokenizer

    def __call__(self, text, images, **options):
        pixels, pad = self.image_processor(images, return_tensors="pt"), _VISION[1]
        counts = [*(pixels["image_grid_thw"].prod(1) // 4).tolist(), 0]
        parts = zip(text[0].split(pad), counts, strict=True)
        ids = self.tokenizer(["".join(part + pad * n for part, n in parts)], **options)
        return transformers.BatchFeature({**ids, **pixels})


def _qwen_image(cls=diffusers.QwenImagePipeline, **config):
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    text = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    ids = {"vocab_size": 258, "bos_token_id": 1, "eos_token_id": 1}
    tokenizer, editing, vision_ids = _tokenizer(), {}, {}
    if cls is not diffusers.QwenImagePipeline:
        ids["vocab_size"] += tokenizer.add_tokens(list(_VISION), special_tokens=True)
        vision_ids = {"vision_start_token_id": 258, "image_token_id": 259}
        images = transformers.Qwen2VLImageProcessorPil(min_pixels=28**2, max_pixels=84**2)
        editing = {"processor": _VisionProcessor(images, tokenizer)}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config={**sizes, **text, **ids, "rope_parameters": rope},
        vision_config={**sizes, "depth": 1, "num_heads": 2, "out_hidden_size": 16},
        **vision_ids,
    )
    return cls(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192
        ),
        vae=diffusers.AutoencoderKLQwenImage(
            dim_mult=[1, 2], temperal_downsample=[False], **_VIDEO_VAE
        ),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        tokenizer=tokenizer,
        transformer=tiny.build("qwen_image", **config),
        **editing,
    )


@contextmanager
def small_sources(pixels=64 * 64):
    """Qwen's editing pipelines and Kontext scale a source to `pixels`, in place of 1024²."""
    with ExitStack() as patches:
        kontext = import_module("diffusers.pipelines.flux.pipeline_flux_kontext")
        sizes = [
            tuple(round(side * pixels**0.5 / 1024) for side in size)
            for size in kontext.PREFERRED_KONTEXT_RESOLUTIONS
        ]
        patches.enter_context(mock.patch.object(kontext, "PREFERRED_KONTEXT_RESOLUTIONS", sizes))
        for name in ("edit", "edit_plus"):
            module = import_module(f"diffusers.pipelines.qwenimage.pipeline_qwenimage_{name}")

            def smaller(area, ratio, stock=module.calculate_dimensions):
                return stock(area * pixels / 1024**2, ratio)

            patches.enter_context(mock.patch.object(module, "calculate_dimensions", smaller))
        yield


def _pixart(cls=diffusers.PixArtAlphaPipeline, **config):
    return cls(
        scheduler=diffusers.DPMSolverMultistepScheduler(),
        vae=_vae(levels=4),
        text_encoder=_t5(),
        tokenizer=_tokenizer(),
        transformer=tiny.build("pixart", **config),
    )


def _flux(cls=diffusers.FluxPipeline, **config):
    dev = config.get("guidance_embeds", False)
    return cls(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=dev),
        vae=_vae(scaling_factor=0.36, shift_factor=0.12),
        text_encoder=_clip(transformers.CLIPTextModel, 8),
        tokenizer=_tokenizer(),
        text_encoder_2=_t5(),
        tokenizer_2=_tokenizer(),
        transformer=tiny.build("flux", **config),
    )


def _flux2(cls=diffusers.Flux2Pipeline, **config):
    vae = _vae(cls=diffusers.AutoencoderKLFlux2, latent_channels=4)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 2)
    return cls(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=vae,
        text_encoder=_language_model(8, layers=31),
        tokenizer=_tokenizer(chat_template=_CHAT),
        transformer=tiny.build("flux2", **config),
    )


def _sd3(**config):
    clip = partial(_clip, transformers.CLIPTextModelWithProjection, 4, projection_dim=4)
    return diffusers.StableDiffusion3Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=_vae(scaling_factor=1.53, shift_factor=0.06),
        text_encoder=clip(),
        text_encoder_2=clip(),
        text_encoder_3=_t5(),
        **{f"tokenizer{suffix}": _tokenizer() for suffix in ("", "_2", "_3")},
        transformer=tiny.build("sd3", **config),
    )


def _z_image(**config):
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=_vae(scaling_factor=0.36, shift_factor=0.12),
        text_encoder=_language_model(16, layers=2),
        tokenizer=_tokenizer(chat_template=_CHAT),
        transformer=tiny.build("z_image", **config),
    )


def _wan(cls=diffusers.WanPipeline, boundary_ratio=None, expand_timesteps=False, **config):
    vae, shift, more = _VIDEO_VAE, 3.0, {}
    if expand_timesteps:  # the 5B model, whose VAE takes patches and makes 48 channels
        statistics = {key: vae[key] * 12 for key in ("latents_mean", "latents_std")}
        patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "is_residual": True}
        vae = {**vae, **statistics, **patches, "z_dim": 48, "scale_factor_spatial": 16}
        config, shift = {"in_channels": 48, "out_channels": 48, **config}, 5.0
    if boundary_ratio:
        more["transformer_2"] = tiny.build("wan", seed=1, **config)
    if "image_dim" in config:
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        clip = transformers.CLIPVisionConfig(
            num_hidden_layers=2, image_size=16, patch_size=8, **sizes
        )
        more["image_encoder"] = transformers.CLIPVisionModel(clip)
        more["image_processor"] = transformers.CLIPImageProcessorPil(size=16, crop_size=16)
    return cls(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=shift),
        vae=diffusers.AutoencoderKLWan(dim_mult=[1, 1, 1, 1], **vae),
        text_encoder=_t5(),
        tokenizer=_tokenizer(),
        transformer=tiny.build("wan", **config),
        boundary_ratio=boundary_ratio,
        expand_timesteps=expand_timesteps,
        **more,
    )


def _unet(**config):
    return diffusers.DDPMPipeline(tiny.build("unet", **config), diffusers.DDPMScheduler())


_wan_i2v = partial(_wan, diffusers.WanImageToVideoPipeline)
# The conformance test runs on each of these.
MAKERS = {
    "qwen_image": _qwen_image,
    "qwen_edit": partial(_qwen_image, diffusers.QwenImageEditPipeline),
    "qwen_edit_plus": partial(_qwen_image, diffusers.QwenImageEditPlusPipeline, zero_cond_t=True),
    "pixart": _pixart,
    "pixart_sigma": partial(_pixart, diffusers.PixArtSigmaPipeline),
    "flux": _flux,  # schnell
    "flux_dev": partial(_flux, guidance_embeds=True),
    "flux_kontext": partial(_flux, diffusers.FluxKontextPipeline, guidance_embeds=True),
    "flux2": _flux2,
    "flux2_klein": partial(_flux2, diffusers.Flux2KleinPipeline, guidance_embeds=False),
    "sd3": _sd3,
    "sd35": partial(_sd3, dual_attention_layers=(0,), qk_norm="rms_norm"),
    "z_image": _z_image,
    "wan": _wan,
    "wan_i2v": partial(_wan_i2v, in_channels=12, image_dim=8, added_kv_proj_dim=24),
    "wan22": partial(_wan, boundary_ratio=0.875),
    "wan22_i2v": partial(_wan_i2v, boundary_ratio=0.9, in_channels=12),
    "wan_5b": partial(_wan, expand_timesteps=True),
    "wan_5b_i2v": partial(_wan_i2v, expand_timesteps=True),
    "unet": _unet,
}


def build(name, seed=0, **config):
    """The pipeline of one of the `MAKERS`. `config` goes to its transformer."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        pipeline = MAKERS[name](**config)
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
