"""Exports open in the stock libraries, from live ranks and from a checkpoint."""

import json
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, PeftModel, get_peft_model, inject_adapter_in_model
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import DTensor

from dtrain_nb import (
    EMA,
    Checkpointer,
    CheckpointError,
    ConfigError,
    FSDPConfig,
    export_pretrained,
    fsdp_wrapper,
)
from dtrain_nb.cli.main import main
from tests import tiny
from tests.checkpoint.helpers import assert_same, contents, dtrain, flip, job, names_in, train

FP32 = FSDPConfig(mixed_precision_dtype=None, recompute="full")


def output(model, name):
    with torch.no_grad():
        return tiny.output_of(model.eval()(**tiny.inputs(name)))


def same_files(first, second):
    assert names_in(first) == names_in(second)
    assert all(path.read_bytes() == (second / path.name).read_bytes() for path in first.iterdir())


def test_every_family_opens_in_its_library_and_the_command_writes_the_same(pools, tmp_path):
    def run():
        for name in tiny.NAMES:
            model = fsdp_wrapper(tiny.build(name), FP32)
            export_pretrained(model, tmp_path / name / "live", max_shard_size="30KB")
            Checkpointer(tmp_path / name / "run", {"model": model}).save(1, blocking=True)

    pools(2).call(run)
    for name in tiny.NAMES:
        folder, kind = tmp_path / name, tiny.model_class(name)
        assert len(list(folder.glob("live/*-of-*.safetensors"))) > 1
        stock, info = kind.from_pretrained(folder / "live", output_loading_info=True)
        assert not any(info.values()), info
        assert_same(contents(stock), contents(tiny.build(name)))
        config = json.loads((folder / "live/config.json").read_text())
        assert config.get("_class_name", *config.get("architectures", [])) == kind.__name__
        assert dtrain("export", folder / "run", folder / "cli", "--max-shard-size", "30KB") == 0
        same_files(folder / "live", folder / "cli")


def test_no_rank_holds_more_than_a_few_whole_tensors(pools, tmp_path):
    def run():
        model, gather, alive, most = fsdp_wrapper(tiny.build("llama")), DTensor.full_tensor, [], []

        def counted(tensor):
            whole = gather(tensor)
            alive.append(weakref.ref(whole))
            most.append(sum(ref() is not None for ref in alive))
            return whole

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(DTensor, "full_tensor", counted)
            export_pretrained(model, tmp_path)
        return len(most), max(most)

    assert all(count > 20 and most <= 3 for count, most in pools(2).call(run))


def test_a_folder_that_rank_0_cannot_write_raises_on_all_ranks(pools, tmp_path):
    def run():
        with pytest.raises(CheckpointError, match="Can't export to"):
            export_pretrained(job(strategy="FULL_SHARD")["model"], tmp_path / "file")

    (tmp_path / "file").touch()
    pools(2).call(run)


def test_dtype_tied_weights_and_what_stays_in_fp32(tmp_path):
    model = tiny.build("llama", tie_word_embeddings=True)
    export_pretrained(model, tmp_path / "llama", dtype=torch.bfloat16)
    stock = type(model).from_pretrained(tmp_path / "llama")
    assert stock.lm_head.weight is stock.model.embed_tokens.weight
    assert "lm_head.weight" not in load_file(tmp_path / "llama/model.safetensors")
    assert_same(contents(stock), contents(model.bfloat16()))

    export_pretrained(tiny.build("wan"), tmp_path / "wan", dtype=torch.bfloat16)
    saved = load_file(tmp_path / "wan/diffusion_pytorch_model.safetensors")
    assert saved["scale_shift_table"].dtype == torch.float32
    assert saved["proj_out.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(("copied", "in_config"), [(True, True), (True, False), (False, False)])
def test_a_head_that_was_untied_is_exported(tmp_path, copied, in_config):
    model = tiny.build("llama", tie_word_embeddings=True)
    model.config.tie_word_embeddings = in_config
    if copied:
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach() + 1)
    export_pretrained(model, tmp_path)
    assert_same(contents(type(model).from_pretrained(tmp_path)), contents(model))


def test_a_merged_model_is_refused_the_folder_of_its_adapter(tmp_path):
    model = with_lora("llama", "wrap")
    export_pretrained(model, tmp_path)
    with pytest.raises(ConfigError, match="holds an adapter"):
        export_pretrained(model.merge_and_unload(), tmp_path)
    assert names_in(tmp_path) == ["adapter_config.json", "adapter_model.safetensors"]


def test_an_adapter_is_refused_the_folder_of_its_merged_model(tmp_path):
    model = with_lora("llama", "wrap")
    export_pretrained(model, tmp_path, merge=True)
    with pytest.raises(ConfigError, match="holds a merged model"):
        export_pretrained(model, tmp_path)
    assert "adapter_config.json" not in names_in(tmp_path)


def test_exporting_again_leaves_no_old_shard_and_keeps_other_files(tmp_path):
    (tmp_path / "README.md").touch()
    export_pretrained(tiny.build("flux"), tmp_path, max_shard_size="20KB")
    export_pretrained(tiny.build("flux", seed=1), tmp_path)
    assert names_in(tmp_path) == ["README.md", "config.json", "diffusion_pytorch_model.safetensors"]


def with_lora(name, how, **options):
    model = tiny.build(name)
    targets = ["q_proj", "v_proj"] if name in tiny.LANGUAGE else ["to_q", "to_v"]
    config = LoraConfig(r=2, lora_alpha=6, target_modules=targets, **options)
    torch.manual_seed(0)
    if how == "wrap":
        model = get_peft_model(model, config)
    else:
        inject_adapter_in_model(config, model, adapter_name="mine")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.3 * parameter.requires_grad
    return model


def load_lora(name, how, folder):
    base = tiny.build(name)
    if how == "wrap" or not (folder / "pytorch_lora_weights.safetensors").exists():
        return PeftModel.from_pretrained(base, folder)
    base.load_lora_adapter(folder, weight_name="pytorch_lora_weights.safetensors")
    return base


LORAS = [
    ("flux", "inject", {}),
    ("qwen_image", "inject", {"use_dora": True}),
    ("wan", "inject", {"rank_pattern": {"to_v": 4}}),
    ("pixart", "inject", {}),
    ("llama", "inject", {}),
    ("qwen2", "wrap", {"use_dora": True, "modules_to_save": ["lm_head"], "bias": "all"}),
]


@pytest.mark.parametrize(("name", "how", "options"), LORAS)
def test_a_lora_file_gives_the_same_outputs_in_the_stock_loaders(tmp_path, name, how, options):
    model = with_lora(name, how, **options)
    export_pretrained(model, tmp_path / "live")
    expected = output(model, name)
    assert not torch.allclose(expected, output(tiny.build(name), name), atol=1e-3)
    torch.testing.assert_close(output(load_lora(name, how, tmp_path / "live"), name), expected)
    Checkpointer(tmp_path / "run", {"model": model}, trainable_only=True).save(1, blocking=True)
    dtrain("export", tmp_path / "run", tmp_path / "cli")
    same_files(tmp_path / "live", tmp_path / "cli")


def test_a_sharded_lora_loads_in_a_pipeline_and_in_transformers(pools, tmp_path):
    from diffusers import FluxPipeline

    def run():
        for name in ("flux", "llama"):
            export_pretrained(fsdp_wrapper(with_lora(name, "inject"), FP32), tmp_path / name)

    pools(2).call(run)
    absent = "scheduler vae text_encoder tokenizer text_encoder_2 tokenizer_2"
    pipeline = FluxPipeline(transformer=tiny.build("flux"), **dict.fromkeys(absent.split()))
    pipeline.load_lora_weights(tmp_path / "flux")
    llama = tiny.build("llama")
    llama.load_adapter(str(tmp_path / "llama"))
    for name, model in [("flux", pipeline.transformer), ("llama", llama)]:
        torch.testing.assert_close(output(model, name), output(with_lora(name, "inject"), name))


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_a_lora_file_carries_the_rows_of_a_resized_vocabulary(tmp_path, capsys, options):
    def resized(seed):
        base = tiny.model_class("llama").from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        base.resize_token_embeddings(base.config.vocab_size + 3, mean_resizing=False)
        return base

    tiny.build("llama").save_pretrained(tmp_path / "base")
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    model = get_peft_model(resized(0), config)
    export_pretrained(model, tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(resized(1), tmp_path / "adapter")
    ids = torch.arange(model.config.vocab_size)[None, -8:]
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)

    Checkpointer(tmp_path / "run", {"model": model}, trainable_only=True).save(1, blocking=True)
    assert main(["checkpoint", "export", str(tmp_path / "run"), str(tmp_path / "cli")]) == 1
    assert "vocabulary was resized" in capsys.readouterr().err


def test_a_lora_file_that_would_drop_trained_weights_is_refused(tmp_path):
    model = with_lora("flux", "inject")
    model.proj_out.weight.requires_grad_(True)
    with pytest.raises(ConfigError, match=r"no place for proj_out\.weight"):
        export_pretrained(model, tmp_path)


def test_the_ema_is_exported_with_its_tied_and_frozen_weights(tmp_path):
    model = tiny.build("llama", tie_word_embeddings=True)
    model.model.norm.requires_grad_(False)
    ema = EMA(model, 0.5)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1
    ema.update()
    with ema.applied():
        expected = contents(model)
    export_pretrained(ema, tmp_path / "live")
    assert_same(contents(type(model).from_pretrained(tmp_path / "live")), expected)
    Checkpointer(tmp_path / "run", {"model": model, "ema": ema}).save(1, blocking=True)
    dtrain("export", tmp_path / "run", tmp_path / "cli", "--ema")
    same_files(tmp_path / "live", tmp_path / "cli")


def test_each_of_several_modules_and_its_ema(tmp_path):
    both = nn.ModuleDict({"video": tiny.build("wan"), "text": tiny.build("llama")})
    modules = {"both": both, "bridge": nn.Linear(2, 2)}
    emas = {f"ema_{name}": EMA(module) for name, module in modules.items()}
    for ema in emas.values():
        for average in ema.state_dict().values():
            average.fill_(7)
    run, out = tmp_path / "run", tmp_path / "out"
    Checkpointer(run, modules | emas).save(1, blocking=True)
    with pytest.raises(ConfigError, match=r"--module: both, bridge, both\.video, both\.text"):
        dtrain("export", run, out)
    dtrain("export", run / "step-00000001", out / "text", "--module", "both.text")
    assert_same(contents(type(both.text).from_pretrained(out / "text")), contents(both.text))
    for module in ("both.video", "bridge"):
        dtrain("export", run, out / module, "--module", module, "--ema", "--dtype", "fp16")
        weights = load_file(next((out / module).glob("*.safetensors")))
        assert all((weight == 7).all() for weight in weights.values())
    assert weights["bias"].dtype == torch.float16


def test_what_the_command_refuses(tmp_path):
    state, run, out = job(), tmp_path / "run", tmp_path / "out"
    state["model"].head.requires_grad_(False)
    Checkpointer(run, state, trainable_only=True).save(1, blocking=True)
    Checkpointer(run, state).save(2, blocking=True)
    for words, message in [
        (("export", run, out, "--step", 1), "only the trainable parameters"),
        (("export", run, out, "--step", 3), "has no step 3"),
        (("export", run, out, "--ema"), "no EMA called 'ema'"),
        (("export", run, out, "--ema", "scheduler"), "holds no averages"),
        (("export", run, out, "--max-shard-size", "big"), "like '5GB'"),
        (("export", run, run, "--format", "dcp"), "exists already"),
        (("ls", tmp_path / "nowhere"), "is not a folder"),
        (("verify", tmp_path), "has no checkpoints"),
    ]:
        with pytest.raises((CheckpointError, ConfigError), match=message):
            dtrain(*words)
    flip(run / "step-00000002/rank-00000.safetensors")
    with pytest.raises(CheckpointError, match="fails its checksum"):
        dtrain("export", run / "step-00000002", out)
    assert not out.exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_dcp_form_loads_in_stock_torch(tmp_path):
    old, new = job(), job(seed=1)
    old["model"].unused.sum().backward()  # stock torch expects state for every parameter
    Checkpointer(tmp_path / "run", train(old, 2)).save(2, blocking=True)
    dtrain("export", tmp_path / "run", tmp_path / "dcp", "--format", "dcp")
    loaded = get_state_dict(new["model"], new["optimizer"])
    dcp.load({"model": loaded[0], "optimizer": loaded[1]}, checkpoint_id=tmp_path / "dcp")
    assert_same(loaded, get_state_dict(old["model"], old["optimizer"]))


def test_ls_shows_each_step(tmp_path, capsys):
    ckpt = Checkpointer(tmp_path, job())
    for step in (100, 200):
        ckpt.save(step, metric=step / 1000, blocking=True)
    assert dtrain("ls", tmp_path) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], row[5], row[6]) for row in rows] == [
        ("100", "0.1", "model,"),
        ("200", "0.2", "model,"),
    ]


def test_the_parser_needs_no_torch():
    code = "import sys, dtrain_nb.cli.checkpoint; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def assert_refused(model, folder, cause):
    with pytest.raises(ConfigError, match=cause):
        export_pretrained(model, folder / "out")
    Checkpointer(folder / "run", {"model": model}).save(1, blocking=True)
    with pytest.raises(ConfigError, match=cause):
        dtrain("export", folder / "run", folder / "out")
    assert not (folder / "out").exists()


def test_an_adapter_in_a_submodule_is_refused(tmp_path):
    model = tiny.build("llama")
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["q_proj"]), model.model.layers[0])
    assert_refused(model, tmp_path, r"layers\.0\.self_attn\.q_proj has an adapter")


def test_fused_projections_are_refused(tmp_path):
    model = tiny.build("flux")
    model.fuse_qkv_projections()
    assert_refused(model, tmp_path, "fused projections")


def test_an_added_parametrization_is_refused_until_it_is_removed(tmp_path):
    model = tiny.build("pixart")
    nn.utils.parametrizations.weight_norm(model.proj_out)
    assert_refused(model, tmp_path, r"parametrization of proj_out\.weight")
    nn.utils.parametrize.remove_parametrizations(model.proj_out, "weight")
    stock = type(model).from_pretrained(export_pretrained(model, tmp_path / "out"))
    assert torch.equal(stock.proj_out.weight, model.proj_out.weight)


def test_a_stock_model_with_its_own_weight_norm_is_exported(tmp_path):
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    sizes = {"hidden_size": 16, "intermediate_size": 8, "conv_dim": [4] * 7}
    model = Wav2Vec2Model(Wav2Vec2Config(num_hidden_layers=1, num_attention_heads=1, **sizes))
    assert nn.utils.parametrize.is_parametrized(model.encoder.pos_conv_embed.conv)
    random_state = torch.get_rng_state()
    export_pretrained(model, tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_same(contents(Wav2Vec2Model.from_pretrained(tmp_path)), contents(model))
    nn.utils.parametrizations.weight_norm(model.feature_projection.projection)
    with pytest.raises(ConfigError, match=r"of feature_projection\.projection\.weight\. "):
        export_pretrained(model, tmp_path)
