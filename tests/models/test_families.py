import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dtrain_nb.models.family import Family, unwrap
from dtrain_nb.models.registry import adapt_to_device, family_of
from tests import tiny

BLOCKS = {
    "qwen_image": ["QwenImageTransformerBlock"],
    "pixart": ["BasicTransformerBlock"],
    "flux": ["FluxTransformerBlock", "FluxSingleTransformerBlock"],
    "wan": ["WanTransformerBlock"],
    "llama": ["LlamaDecoderLayer"],
    "mistral": ["MistralDecoderLayer"],
    "qwen2": ["Qwen2DecoderLayer"],
}


def describe(model):
    family = family_of(model)
    return family.name, [cls.__name__ for cls in family.block_types(model)]


def expected(name):
    return name if name in tiny.DIFFUSION else "causal_lm", BLOCKS[name]


@pytest.mark.parametrize("name", tiny.NAMES)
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


@pytest.mark.parametrize("name", tiny.DIFFUSION)
def test_timesteps_and_ids_are_never_cast(name):
    inputs = tiny.inputs(name)
    floats = {k for k, v in inputs.items() if torch.is_tensor(v) and v.is_floating_point()}
    left = floats - set(family_of(tiny.build(name)).cast_inputs)
    assert left == ({"timestep", "img_ids", "txt_ids"} if name == "flux" else {"timestep"})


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
    npu = type("Device", (), {"type": "npu"})
    for _ in range(2):
        adapt_to_device(nn.Sequential(model), npu)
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
