import subprocess
import sys
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dtrain_nb as dt
from dtrain_nb.models.family import Family
from dtrain_nb.models.registry import adapt_to_device, family_of, pipeline_family
from dtrain_nb.models.wrappers import unwrap
from tests import tiny, tiny_pipelines
from tests.sharding.common import without_code_generation

NPU = type("Device", (), {"type": "npu"})
BLOCKS = {
    "qwen_image": ["QwenImageTransformerBlock"],
    "pixart": ["BasicTransformerBlock"],
    "flux": ["FluxTransformerBlock", "FluxSingleTransformerBlock"],
    "wan": ["WanTransformerBlock"],
    "sd3": ["JointTransformerBlock"],
    "flux2": ["Flux2TransformerBlock", "Flux2SingleTransformerBlock"],
    "z_image": ["ZImageTransformerBlock"],
    "llama": ["LlamaDecoderLayer"],
    "mistral": ["MistralDecoderLayer"],
    "qwen2": ["Qwen2DecoderLayer"],
}


def describe(model):
    family = family_of(model)
    return family.name, [cls.__name__ for cls in family.block_types(model)]


def expected(name):
    return "causal_lm" if name in tiny.LANGUAGE else name, BLOCKS[name]


@pytest.mark.parametrize("name", BLOCKS)
def test_family_is_found_through_subclasses_and_peft(name):
    model = tiny.build(name)
    assert describe(model) == expected(name)
    model.__class__ = type("Mine", (type(model),), {})
    assert describe(model) == expected(name)
    wrapped = get_peft_model(model, LoraConfig(target_modules=r".*\.(to_q|q_proj)"))
    assert describe(wrapped) == expected(name)
    assert unwrap(wrapped) is unwrap(torch.compile(wrapped, backend="eager")) is model


def test_family_is_found_through_fsdp_and_ddp(pools):
    def on_rank():
        from torch.distributed.fsdp import fully_shard

        found = {}
        for name in ("flux", "llama"):
            model = tiny.build(name)
            blocks = family_of(model).block_types(model)
            for module in [*(m for m in model.modules() if isinstance(m, blocks)), model]:
                fully_shard(module)
            assert family_of(model).block_types(model) == blocks
            found[name] = describe(model)
        found["wan"] = describe(nn.parallel.DistributedDataParallel(tiny.build("wan")))
        return found

    for name, found in pools(2).call(on_rank)[0].items():
        assert found == expected(name)


def test_unknown_models_are_served_from_what_they_declare():
    holder = nn.ModuleDict({"video": tiny.build("wan"), "text": tiny.build("llama")})
    assert describe(holder) == ("generic", BLOCKS["wan"] + BLOCKS["llama"])
    assert Family().fp32_names(holder) == set(holder["video"]._keep_in_fp32_modules)
    assert {"time_embedder", "norm2"} <= Family().fp32_names(holder)
    assert describe(nn.Linear(2, 2)) == ("generic", [])


@pytest.mark.parametrize("name", tiny.DIFFUSION + tiny.MORE)
def test_timesteps_and_ids_are_never_cast(name):
    inputs = tiny.inputs(name)
    floats = {k for k, v in inputs.items() if torch.is_tensor(v) and v.is_floating_point()}
    left = floats - set(family_of(tiny.build(name)).cast_inputs)
    assert left == floats & {"timestep", "t", "guidance", "img_ids", "txt_ids"}


def test_finding_a_family_imports_no_model_library():
    code = (
        "import sys, torch; from dtrain_nb.models.registry import family_of;"
        "family_of(torch.nn.Linear(1, 1));"
        "print({'diffusers', 'transformers', 'peft'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen |= {x.dtype for x in tree_leaves((args, result)) if torch.is_tensor(x)}
        return result


def output_and_gradients(model, inputs):
    model.zero_grad()
    output = tiny.output_of(model(**inputs))
    output.square().mean().backward()
    return output, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("name", tiny.DIFFUSION)
def test_npu_rotary_has_stock_values_without_float64_or_complex(name, monkeypatch):
    from diffusers.utils import torch_utils

    model, inputs = tiny.build(name), tiny.inputs(name, height=3, width=6)
    stock = output_and_gradients(model, inputs)  # also fills diffusers' cache of complex tables

    # Have diffusers treat the CPU as it treats an NPU.
    without_float64 = torch_utils._DTYPE_UNSUPPORTED_DEVICES
    assert "npu" in without_float64[torch.float64]
    monkeypatch.setitem(without_float64, torch.float64, {"cpu"})
    for _ in range(2):
        adapt_to_device(nn.Sequential(model), NPU)
    with Dtypes() as dtypes:
        adapted = output_and_gradients(model, inputs)

    assert not dtypes.seen & {torch.float64, torch.complex64, torch.complex128}
    torch.testing.assert_close(adapted, stock, rtol=1e-5, atol=1e-6)


def test_real_rotary_serves_the_layered_model_and_spares_others():
    inputs = tiny.inputs("qwen_image")
    model, other = (tiny.build("qwen_image", use_layer3d_rope=True) for _ in range(2))
    for device in ("cpu", "cuda"):
        adapt_to_device(other, torch.device(device))
    family_of(model).use_real_rotary(model)
    assert other.pos_embed.pos_freqs.is_complex()
    assert not model.pos_embed.pos_freqs.is_complex()
    torch.testing.assert_close(model(**inputs).sample, other(**inputs).sample)


def test_an_npu_gets_qwens_mask_for_each_query_and_no_head(pools):
    def run():
        model, inputs = tiny.build("qwen_image").requires_grad_(False), tiny.inputs("qwen_image")
        stock = model(**inputs).sample
        adapt_to_device(model, NPU)
        with torch.profiler.profile(record_shapes=True) as trace:
            torch.testing.assert_close(model(**inputs).sample, stock)
        torch.testing.assert_close(dt.SequenceParallel().apply(model)(**inputs).sample, stock)
        calls = (e for e in trace.events() if e.name == "aten::scaled_dot_product_attention")
        return [call.input_shapes[3] for call in calls]

    assert pools(2).call(run)[0] == [[2, 1, 5 + 16, 5 + 16]] * 2


def test_sd3_and_z_image_split_their_controlnet_residuals(pools):
    @torch.no_grad()
    def run():
        torch.manual_seed(0)
        residuals = {
            "sd3": {"block_controlnet_hidden_states": [torch.randn(2, 16, 32)]},
            "z_image": {"controlnet_block_samples": {0: torch.randn(2, 64, 32)}},
        }
        for name, extra in residuals.items():
            model, inputs = tiny.build(name), tiny.inputs(name) | extra
            stock = model(**inputs).sample
            dt.SequenceParallel("dist_flash_attn").apply(model)
            torch.testing.assert_close(model(**inputs).sample, stock)
        inputs["x"][0] = torch.randn(4, 1, 16, 16)
        with pytest.raises(dt.ConfigError, match="all of one size"):
            model(**inputs)

    pools(2).call(run)


def test_sd3_encodes_without_t5_as_its_pipeline_does(tmp_path):
    pipeline = tiny_pipelines.build("sd3")
    pipeline.text_encoder_3 = pipeline.tokenizer_3 = None
    Image.new("RGB", (16, 16)).save(tmp_path / "a.png")
    options = {"resolution": 16, "default_caption": "Black."}
    (sample,) = dt.encode_images(pipeline, tmp_path, tmp_path / ".cache", **options)
    stock = pipeline.encode_prompt("Black.", None, None)[0]
    torch.testing.assert_close(sample["prompt_embeds"], stock[0])


@pytest.mark.parametrize(("name", "tokens"), [("flux", 256), ("flux_dev", 512)])
def test_schnell_is_told_from_dev_without_its_transformer(name, tokens):
    pipeline = tiny_pipelines.build(name)
    pipeline.transformer = None
    assert pipeline_family(pipeline).caption_options(pipeline) == {"max_sequence_length": tokens}


def test_batch_tokens_are_those_that_the_blocks_get():
    for name in ("qwen_image", "flux", "flux2", "sd3", "pixart", "wan"):
        model, batch, seen = tiny.build(name), tiny.batch(name, 3), []
        family = family_of(model)
        if "source_latents_0" in family.condition_keys:
            batch["source_latents_0"] = batch["latents"][..., :4]
        block = next(m for m in model.modules() if isinstance(m, family.block_types(model)))
        block.register_forward_hook(lambda _, __, out, seen=seen: seen.extend(tree_leaves(out)))
        getattr(dt, family.objective)(model, batch)
        assert family.batch_tokens(model, batch) == sum(x.shape[:2].numel() for x in seen), name


def test_a_stream_is_gathered_between_compiled_blocks(pools):
    """Z-Image's refiners end in an all-gather, and its rows differ in length."""

    def run():
        config = dt.FSDPConfig(mixed_precision_dtype=None, compile=True)
        job = partial(tiny.build, "z_image"), tiny.batch("z_image", text=33), dt.flow_matching_loss
        with without_code_generation([]):
            return dt.check_parity(*job, config, sequence_parallel=dt.SequenceParallel())

    report = pools(2).call(run)[0]
    assert report, report
