"""`config=` and `variant=` give the model that from_pretrained would, or are refused."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig

from dtrain_nb import ConfigError, FSDPConfig, export_pretrained, load_sharded
from tests import architectures, tiny
from tests.checkpoint.export.test_merge import export_both_ways, stock_of
from tests.checkpoint.helpers import on_one_rank
from tests.sharding.common import fp32, whole

LLAMA, WAN = tiny.model_class("llama"), tiny.model_class("wan")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@torch.no_grad()
def logits(model):
    return model(tiny.inputs("llama")["input_ids"]).logits


@pytest.mark.parametrize(
    ("config", "rotary"),
    [
        ({"rope_theta": 50.0}, {"rope_type": "default", "rope_theta": 50.0}),
        ({"rope_parameters": {"rope_theta": 50.0}}, {"rope_type": "default", "rope_theta": 50.0}),
        ({"rope_theta": 50.0, "rope_scaling": YARN}, YARN | {"rope_theta": 50.0}),
    ],
)
def test_the_rotary_settings_reach_the_model_and_its_export(pools, tmp_path, config, rotary):
    tiny.build("llama").save_pretrained(tmp_path / "base")

    def run():
        model = load_sharded(LLAMA, tmp_path / "base", fp32(), config=config)
        export_pretrained(model, tmp_path / "out")
        return logits(model)

    expected = logits(tiny.build("llama", rope_parameters=rotary))
    assert not torch.allclose(expected, logits(tiny.build("llama")), atol=1e-2)
    torch.testing.assert_close(pools(2).call(run)[0], expected)
    torch.testing.assert_close(logits(LLAMA.from_pretrained(tmp_path / "out")), expected)


@on_one_rank
def test_a_setting_that_would_do_nothing_is_refused(tmp_path):
    gemma, auto = architectures.published_model("gemma3")
    gemma.save_pretrained(tmp_path / "gemma")
    for name in ("llama", "wan"):
        tiny.build(name).save_pretrained(tmp_path / name)
    for cls, folder, config, message in [
        (LLAMA, "llama", {"rope_teta": 1e6}, "no setting 'rope_teta'.*'rope_theta'"),
        (LLAMA, "llama", {"rope_scaling": {"facter": 2}}, "no setting 'facter'.*'factor'"),
        (LLAMA, "llama", {"hidden_size": "wide"}, "transformers refuses"),
        (LLAMA, "llama", {"vocab_size": 8}, r"embed_tokens.weight is \[64, 32\], not \[8, 32\]"),
        (LLAMA, "llama", FSDPConfig(), "goes in fsdp_config"),
        (WAN, "wan", {"rope_max_len": 64}, "'rope_max_seq_len'"),
        (auto, "gemma", {"vocab_size": 99}, "{'text_config': {'vocab_size'"),
        (auto, "gemma", {"text_config": {"rope_theta": 1e7}}, "'full_attention'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load_sharded(cls, tmp_path / folder, config=config)


@on_one_rank
def test_nested_and_diffusers_settings(tmp_path):
    gemma, auto = architectures.published_model("gemma3")
    gemma.save_pretrained(tmp_path / "gemma")
    tiny.build("wan").save_pretrained(tmp_path / "wan")
    text = {"vocab_size": 70, "rope_parameters": {"full_attention": {"rope_theta": 7.0}}}
    model = load_sharded(auto, tmp_path / "gemma", config={"text_config": text})
    rotary, before = (m.config.text_config.rope_parameters for m in (model, gemma))
    assert rotary["full_attention"]["rope_theta"] == 7 and len(model.lm_head.weight) == 70
    assert rotary["sliding_attention"] == before["sliding_attention"]
    wan = load_sharded(WAN, tmp_path / "wan", config={"rope_max_seq_len": 64})
    assert len(wan.rope.freqs_cos) == wan.config.rope_max_seq_len == 64


@pytest.mark.parametrize("tied", [False, True])
def test_a_larger_vocabulary_keeps_the_stored_rows(pools, tmp_path, tied):
    plain = tiny.build("llama", tie_word_embeddings=tied)
    plain.save_pretrained(tmp_path / "base")

    def run():  # of three ranks, the second has stored and new rows, and the third only new ones
        options = {"config": {"vocab_size": 130}, "lora": LoraConfig(modules_to_save=["lm_head"])}
        model = load_sharded(LLAMA, tmp_path / "base", fp32(), **options)
        export_both_ways(model, tmp_path)
        return logits(model)

    ours, grown = pools(3).call(run)[2], stock_of(LLAMA, tmp_path)
    torch.testing.assert_close(ours[..., :64], logits(plain))
    for layer in (LLAMA.get_input_embeddings, LLAMA.get_output_embeddings):
        stored, rows = layer(plain).weight, layer(grown).weight
        assert rows[:64].equal(stored)
        torch.testing.assert_close(rows[64:], stored.mean(0).expand(66, -1))


@pytest.mark.parametrize("name", ["llama", "pixart"])
@pytest.mark.parametrize("size", ["20KB", "1GB"])
@on_one_rank
def test_variant_picks_its_files(tmp_path, name, size):
    half, cls = tiny.build(name, seed=1).half(), tiny.model_class(name)
    half.save_pretrained(tmp_path, variant="fp16", max_shard_size=size)
    with pytest.raises(ConfigError, match='variant="fp16"'):
        load_sharded(cls, tmp_path)
    tiny.build(name).save_pretrained(tmp_path / "full", max_shard_size=size)
    shutil.copytree(tmp_path / "full", tmp_path, dirs_exist_ok=True)  # saving there would delete
    for variant, plain in (("fp16", half.float()), (None, tiny.build(name))):
        loaded = whole(load_sharded(cls, tmp_path, variant=variant).state_dict())
        torch.testing.assert_close(loaded, plain.state_dict(), rtol=0, atol=0)
    with pytest.raises(ConfigError, match=r"has no weights.*\.bf16\."):
        load_sharded(cls, tmp_path, variant="bf16")


@on_one_rank
def test_a_config_as_an_editor_saves_it(tmp_path):
    for name in ("llama", "wan"):
        tiny.build(name).save_pretrained(tmp_path / name, max_shard_size="20KB")
        for path in (tmp_path / name).glob("*.json"):
            text = json.dumps(json.loads(path.read_text()), indent="\t")
            path.write_text(text, encoding="utf-8-sig", newline="\r\n")
        loaded = whole(load_sharded(tiny.model_class(name), tmp_path / name).state_dict())
        torch.testing.assert_close(loaded, tiny.build(name).state_dict(), rtol=0, atol=0)
