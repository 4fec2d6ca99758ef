"""Tiny, seeded stock language models beyond the plain decoders, and batches for them."""

import torch
import transformers as tf

IMAGE, VIDEO, START, END = 63, 62, 61, 60  # token ids
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT = {**_SIZES, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64}
_TEXT |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_VISION = {**_SIZES, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}


def _seeded(cls, **config):
    torch.manual_seed(0)
    return cls(cls.config_class(**config))


def decoder(prefix, **options):
    return _seeded(getattr(tf, f"{prefix}ForCausalLM"), **_TEXT | {"head_dim": 8} | options)


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "vocab_size": 64}
    return _seeded(tf.GPT2LMHeadModel, bos_token_id=1, eos_token_id=1, **sizes)


def t5():
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 2, "num_heads": 2}
    options = {"vocab_size": 64, "decoder_start_token_id": 0, "dropout_rate": 0.0}
    return _seeded(tf.T5ForConditionalGeneration, **sizes, **options)


def llava(text_config=tf.LlamaConfig, **options):
    return _seeded(
        tf.LlavaForConditionalGeneration,
        text_config=text_config(**_TEXT, **options),
        vision_config=tf.CLIPVisionConfig(**_VISION),
        image_token_index=IMAGE,
    )


def gemma3():
    model = _seeded(
        tf.Gemma3ForConditionalGeneration,
        text_config={**_TEXT, "head_dim": 8, "sliding_window": 6},
        vision_config=_VISION,
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
    )
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    return model


def paligemma():
    return _seeded(
        tf.PaliGemmaForConditionalGeneration,
        text_config={**_TEXT, "head_dim": 8},
        vision_config=_VISION,
        projection_dim=32,
        image_token_index=IMAGE,
    )


def qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    return _seeded(
        tf.Qwen2VLForConditionalGeneration,
        text_config={**_TEXT, "rope_parameters": rope},
        vision_config=vision,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )


def picture_batch(name, image, seed=0):
    """One row of 10 tokens, as the model's processor makes it. An image takes 4 of them."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, END, (1, 10), generator=generator)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if image:
        ids[0, 1:7] = torch.tensor([START, *[IMAGE] * 4, END])
        shape = (16, 24) if name == "qwen2_vl" else (1, 3, 8, 8)
        batch["pixel_values"] = torch.randn(shape, generator=generator)
    if image and name == "qwen2_vl":
        batch["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    if kinds := {"gemma3": "token_type_ids", "qwen2_vl": "mm_token_type_ids"}.get(name):
        batch[kinds] = (ids == IMAGE).long()
    return batch
