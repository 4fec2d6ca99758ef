"""A merged export gives the adapted model's outputs in its stock class."""

import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model, inject_adapter_in_model
from safetensors.torch import load_file

from dtrain_nb import (
    EMA,
    Checkpointer,
    CheckpointError,
    ConfigError,
    export_pretrained,
    load_sharded,
)
from tests import architectures, tiny
from tests.checkpoint.export.test_export import output, same_files
from tests.checkpoint.helpers import dtrain, on_one_rank
from tests.sharding.common import fp32


def trained(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                own = parameter.to_local() if hasattr(parameter, "to_local") else parameter
                own += torch.randn_like(own) * 0.1
    return model


def export_both_ways(model, folder):
    export_pretrained(model, folder / "live", merge=True)
    Checkpointer(folder / "run", {"model": model}, trainable_only=True).save(1, blocking=True)


def stock_of(cls, folder):
    """The merged model, once the command has written the same files."""
    assert dtrain("export", folder / "run", folder / "command", "--merge") == 0
    same_files(folder / "live", folder / "command")
    stock, info = cls.from_pretrained(folder / "live", output_loading_info=True)
    assert not any(info.values()), info
    return stock


def assert_same_outputs(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


LORAS = [
    ("llama", {"target_modules": "all-linear", "use_rslora": True}),
    ("llama", {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "use_dora": True}),
    ("qwen2", {"lora_bias": True, "bias": "all", "modules_to_save": ["norm"]}),
    ("flux", {"target_modules": ["to_q", "to_v"], "rank_pattern": {"to_v": 4}}),
    ("wan", {"target_modules": ["to_q", "patch_embedding"], "use_dora": True}),
    ("pixart", {"target_modules": ["to_q", "pos_embed.proj"], "alpha_pattern": {"to_q": 1}}),
]


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize(("name", "options"), LORAS)
def test_each_kind_of_lora(tmp_path, name, options, wrap):
    part = "transformer" if name in tiny.DIFFUSION else ""
    tiny.build(name).save_pretrained(tmp_path / "base" / part)
    cls, config = tiny.model_class(name), LoraConfig(r=2, lora_alpha=6, **options)
    base = cls.from_pretrained(tmp_path / "base", subfolder=part)
    model = trained(get_peft_model(base, config) if wrap else inject_adapter_in_model(config, base))
    export_both_ways(model, tmp_path)
    assert not torch.allclose(output(model, name), output(tiny.build(name), name), atol=1e-2)
    assert_same_outputs(output(stock_of(cls, tmp_path), name), output(model, name))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("gemma3", {"target_modules": ["q_proj"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ("gpt_neox", {"target_modules": ["query_key_value"]}),
    ],
)
def test_a_sharded_model_merges_into_the_published_layout(pools, tmp_path, kind, options):
    base, auto = architectures.published_model(kind)
    base.save_pretrained(tmp_path / "base")
    ids = torch.arange(2, 18)[None]

    def run():
        lora = LoraConfig(r=2, **options)
        model = trained(load_sharded(auto, tmp_path / "base", fp32(), lora=lora))
        export_both_ways(model, tmp_path)
        export_pretrained(model, tmp_path / "adapter")
        return model(ids).logits.detach()

    expected = pools(2).call(run)[0]
    assert not torch.allclose(expected, base(ids).logits, atol=1e-3)
    assert_same_outputs(stock_of(auto, tmp_path)(ids).logits, expected)
    ours, published = (load_file(tmp_path / f / "model.safetensors") for f in ("live", "base"))
    assert sorted(ours) == sorted(published)
    base = auto.from_pretrained(tmp_path / "base")
    base.load_adapter(str(tmp_path / "adapter"))
    assert_same_outputs(base.eval()(ids).logits, expected)


@pytest.mark.parametrize("target", ["q_proj", "embed_tokens", "lm_head"])
@on_one_rank
def test_an_adapter_on_a_tied_weight_unties_it(tmp_path, target):
    tiny.build("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    cls, lora = tiny.model_class("llama"), LoraConfig(r=2, target_modules=[target])
    model = trained(load_sharded(cls, tmp_path / "base", fp32(), lora=lora))
    export_both_ways(model, tmp_path)
    stock = stock_of(cls, tmp_path)
    assert stock.config.tie_word_embeddings == (target == "q_proj")
    assert_same_outputs(output(stock, "llama"), output(model, "llama"))


def test_two_active_adapters_an_inactive_one_and_the_ema(tmp_path):
    model = tiny.build("flux")
    for name in ("a", "b", "unused"):
        model.add_adapter(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False), name)
    model.set_adapters(["a", "b"], [0.5, 2.0])
    ema = EMA(model, 0.5)
    trained(model)
    ema.update()
    stock = type(model).from_pretrained(export_pretrained(ema, tmp_path, merge=True))
    with ema.applied():
        assert_same_outputs(output(stock, "flux"), output(model, "flux"))


@on_one_rank
def test_the_command_needs_the_base_that_was_trained_on(tmp_path):
    for seed in (0, 1):
        tiny.build("llama", seed).save_pretrained(tmp_path / f"base-{seed}")
    model = load_sharded(tiny.model_class("llama"), tmp_path / "base-0", lora=LoraConfig(r=2))
    export_both_ways(trained(model), tmp_path)
    assert json.loads((tmp_path / "live/config.json").read_text())["dtype"] == "bfloat16"
    shutil.move(tmp_path / "base-0", tmp_path / "moved")
    words = ("export", tmp_path / "run", tmp_path / "out", "--merge")
    with pytest.raises(ConfigError, match="with --base"):
        dtrain(*words)
    with pytest.raises(CheckpointError, match="different base model"):
        dtrain(*words, "--base", tmp_path / "base-1")
    assert not list(tmp_path.glob("out/*"))
    dtrain(*words, "--base", tmp_path / "moved")
    same_files(tmp_path / "live", tmp_path / "out")


def test_what_cannot_be_merged(tmp_path):
    tokens = LoraConfig(trainable_token_indices=[1])
    for config, message in [(None, "no adapter"), (IA3Config(), "not IA3"), (tokens, "tokens")]:
        model = get_peft_model(tiny.build("llama"), config) if config else tiny.build("llama")
        with pytest.raises(ConfigError, match=message):
            export_pretrained(model, tmp_path / "out", merge=True)
    assert not (tmp_path / "out").exists()
