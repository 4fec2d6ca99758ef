"""Adapters that are added, chosen and deleted after sharding, against one plain process."""

import gc
import sys
import time
import weakref
from unittest.mock import patch

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model, inject_adapter_in_model
from torch import nn
from torch.distributed.tensor import DTensor

from dtrain_nb import (
    ConfigError,
    FSDPConfig,
    RankError,
    SequenceParallel,
    adapters_off,
    causal_lm_loss,
    export_pretrained,
    fsdp_wrapper,
    gathered,
    init_distributed,
    load_sharded,
)
from dtrain_nb.models.quantized.linear import quantized_layers
from dtrain_nb.sharding import gathering
from dtrain_nb.sharding.wrapping import changes
from tests import tiny
from tests.sharding.common import (
    BATCH,
    DEVICES,
    Homemade,
    assert_same_step,
    error,
    fp32,
    gradients,
    homemade_inputs,
    lora_for,
    loss_of,
    share,
    step,
    whole,
    without_code_generation,
)

pytestmark = pytest.mark.filterwarnings("ignore:Already found a `peft_config`")


def lora(*targets, r=2, **options):
    return LoraConfig(r=r, target_modules=list(targets), init_lora_weights=False, **options)


def add(model, config, name="default", seed=0):
    """Only rank 0 is seeded as the plain model is."""
    torch.manual_seed(seed + (init_distributed().rank if "_boundary" in vars(model) else 0))
    model.add_adapter(config, name)
    return model


def plain_with(base, config, name="default"):
    torch.manual_seed(0)
    return inject_adapter_in_model(config, base, name)


def frozen(name, **config):
    return tiny.build(name, **config).requires_grad_(False)


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def refused(match):
    return pytest.raises(ConfigError, match=match)


OPTIONS = [
    {"recompute": "full"},
    {"sharding_strategy": "NO_SHARD", "tile_tokens": 8},
    {"cpu_offload": "frozen"},
    {"cpu_offload": True, "sharding_strategy": "SHARD_GRAD_OP"},
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ranks", [1, 3])
def test_each_adapter_of_a_sweep_has_the_plain_gradients(pools, ranks, device):
    def check():
        for name, options in zip(["llama", "flux"] * 2, OPTIONS, strict=True):
            model, batch = fsdp_wrapper(frozen(name), fp32(**options)), tiny.inputs(name, BATCH)
            names, base = list(model.state_dict()), loss_of(model, share(batch))
            outside = "lm_head" if name == "llama" else "x_embedder"
            for config in lora_for(name), lora(outside, r=5), lora_for(name):
                assert_same_step(add(model, config), plain_with(frozen(name), config), batch)
                model.delete_adapter("default")
                assert list(model.state_dict()) == names
            assert loss_of(model, share(batch)) == base

    pools(ranks, device).call(check)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"quantize": "nf4", "cpu_offload": "frozen", "recompute": "full"}),
        ("qwen_image", {"quantize": "int8", "cache_modulation": True}),
        ("wan", {}),
    ],
)
def test_a_late_adapter_trains_as_one_that_was_loaded(pools, tmp_path, ranks, name, options):
    tiny.build(name).save_pretrained(tmp_path)

    def trained(model):
        optimizer = torch.optim.AdamW(trainable(model).values(), 1e-2)
        for _ in range(2):
            step(model, share(tiny.inputs(name, 4)))
            optimizer.step()
        return whole(trainable(model))

    def check():
        config = lora_for(name)
        if name == "wan":  # which keeps that layer in fp32
            config = lora("to_q", "time_embedder.linear_1")
        arguments = tiny.model_class(name), tmp_path, FSDPConfig(**options)
        early = load_sharded(*arguments, lora=config)
        start = {key: value.clone() for key, value in early.state_dict().items()}
        expected = trained(early)
        base = load_sharded(*arguments, frozen=True)
        assert not trainable(base)
        assert bool(quantized_layers(base)) == ("quantize" in options)
        assert torch.bfloat16 in {p.dtype for p in base.parameters()}
        trained(add(base, lora("to_k", "k_proj", r=3), "earlier"))
        base.delete_adapter("earlier")
        add(base, config)
        assert list(base.state_dict()) == list(start)
        base.load_state_dict(start)
        assert {p.dtype for p in trainable(base).values()} == {torch.float32}
        assert error(trained(base), expected) == 0

    pools(ranks).call(check)


def test_a_compiled_model_follows_its_adapters(pools):
    def check():
        graphs, batch = [], tiny.inputs("llama", BATCH)
        with without_code_generation(graphs):
            model = fsdp_wrapper(frozen("llama"), fp32(compile=True, recompute="full"))
            for config in lora("q_proj"), lora("q_proj", "up_proj", r=3, lora_alpha=1):
                graphs.clear()
                assert_same_step(add(model, config), plain_with(frozen("llama"), config), batch)
                assert len(graphs) <= 2
                with adapters_off(model), torch.no_grad():
                    base = loss_of(model, batch)
                torch.testing.assert_close(base, loss_of(frozen("llama"), batch))
                gone = [weakref.ref(p) for p in trainable(model).values()]
                graphs.clear()
                model.delete_adapter("default")
                assert not any(reference() is not None for reference in gone)

    pools(2).call(check)


def tensor_bytes():
    time.sleep(0.5)  # for gloo's threads to let go of the last collectives' tensors
    gc.collect()
    tensors = (o for o in gc.get_objects() if type(o) in (torch.Tensor, nn.Parameter))
    plain = (t for t in tensors if t.layout == torch.strided and t.device.type == "cpu")
    return sum({id(t.untyped_storage()): t.untyped_storage().nbytes() for t in plain}.values())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sweep_leaves_no_memory_behind(pools, ranks):
    def trial(model, r):
        add(model, lora("q_proj", "lm_head", r=r, modules_to_save=["model.norm"]))
        optimizer = torch.optim.AdamW(trainable(model).values())
        step(model, share(tiny.inputs("llama", 4)))
        optimizer.step()
        with gathered(model):
            model(**tiny.inputs("llama"))
        gone = [weakref.ref(m) for name, m in model.named_modules() if "lora" in name]
        model.delete_adapter("default")
        assert not any(reference() is not None for reference in gone)

    def check():
        model = fsdp_wrapper(frozen("llama"), FSDPConfig(recompute="full", quantize="int8"))
        trial(model, 1)
        before = tensor_bytes()
        for r in 64, 128:
            trial(model, r)
        assert tensor_bytes() <= before

    pools(ranks).call(check)


@pytest.mark.parametrize("limit", [10**6, 10], ids=["small", "large"])
@pytest.mark.parametrize("name", ["llama", "flux"])
def test_two_adapters_train_in_turn(pools, name, limit):
    def in_turn(model, own_rows):
        batch, optimizers = own_rows(tiny.inputs(name, BATCH)), {}
        first, second = ("q_proj", "v_proj") if name == "llama" else ("to_q", "to_v")
        configs = {
            "one": lora(first, modules_to_save=["lm_head" if name == "llama" else "x_embedder"]),
            "two": lora(first, second, r=3),
        }
        for adapter in "one", "two", "one", "two":
            if adapter not in optimizers:  # so the second is added while the first trains
                if "_boundary" in vars(model):
                    add(model, configs[adapter], adapter)
                else:
                    plain_with(model, configs[adapter], adapter)
            set_adapter(model, adapter)
            optimizer = torch.optim.SGD(trainable(model).values(), 0.1, momentum=0.9)
            step(model, batch)
            optimizers.setdefault(adapter, optimizer).step()
        return whole(dict(model.named_parameters()))

    def set_adapter(model, adapter):
        if "_boundary" in vars(model):
            model.set_adapter(adapter)
        else:
            import peft.functional

            peft.functional.set_adapter(model, adapter)

    def check():
        with patch.object(gathering, "SMALL_ADAPTERS", limit):
            model = fsdp_wrapper(frozen(name), fp32(recompute="full", cpu_offload="frozen"))
            assert error(in_turn(model, share), in_turn(frozen(name), dict)) < 1e-6

    pools(2).call(check)


def test_models_without_peft_methods_and_peft_models(pools):
    def check():
        model, config = fsdp_wrapper(Homemade(), fp32()), lora("qkv", "head")
        step(model, share(homemade_inputs()))
        assert_same_step(add(model, config), plain_with(Homemade(), config), homemade_inputs())

        def only_blocks():
            torch.manual_seed(0)
            return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))

        config, batch = lora("0.0", "1.0"), {"input": torch.arange(48.0).view(12, 4) / 50}
        model = fsdp_wrapper(plain_with(only_blocks(), lora("0.0"), "first"), fp32())
        model.delete_adapter("first")
        assert_same_step(add(model, config), plain_with(only_blocks(), config), batch)

        batch = tiny.inputs("llama", BATCH)
        config = IA3Config(
            target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]
        )
        model = add(fsdp_wrapper(frozen("llama"), fp32()), config)
        assert_same_step(model, plain_with(frozen("llama"), config), batch)

        models = [get_peft_model(frozen("llama"), lora("q_proj")) for _ in range(2)]
        fsdp_wrapper(models[0], fp32())
        for model in models:
            torch.manual_seed(0)
            model.add_adapter("new", lora("v_proj"))
            model.set_adapter("new")
            model.delete_adapter("default")
        assert_same_step(*models, batch)

    pools(2).call(check)


def test_the_stock_loaders_put_a_file_into_a_sharded_model(pools, tmp_path):
    trained = {name: add(tiny.build(name), lora_for(name)) for name in ("llama", "flux")}
    trained["llama"].save_pretrained(tmp_path / "llama")
    trained["flux"].save_lora_adapter(tmp_path / "flux")
    losses = {name: loss_of(m, tiny.inputs(name)).item() for name, m in trained.items()}

    def check():
        llama, flux = (fsdp_wrapper(frozen(name), fp32()) for name in losses)
        llama.load_adapter(str(tmp_path / "llama"))
        flux.load_lora_adapter(tmp_path / "flux", prefix=None, use_safetensors=True)
        for model, (name, loss) in zip((llama, flux), losses.items(), strict=True):
            assert all(isinstance(p, DTensor) for p in model.parameters())
            assert loss_of(model, tiny.inputs(name)).item() == pytest.approx(loss, rel=1e-5)
        flux.unload_lora()
        assert list(flux.state_dict()) == list(frozen("flux").state_dict())

    pools(2).call(check)


@pytest.mark.parametrize("mode", ["none", "full"])
def test_adapters_off_gives_the_base_between_a_forward_and_its_backward(pools, mode):
    def with_reference(model, batch):
        loss = loss_of(model, batch)
        with adapters_off(model):
            base = loss_of(model, batch)
        (loss + base).backward()
        return base.detach(), whole({k: p.grad for k, p in trainable(model).items()})

    def check():
        batch, config = tiny.inputs("llama", BATCH), lora("q_proj", modules_to_save=["lm_head"])
        model = add(fsdp_wrapper(frozen("llama"), fp32(recompute=mode)), config)
        model.lm_head.modules_to_save.default.weight.data.mul_(2)
        plain = plain_with(frozen("llama"), config)
        plain.lm_head.modules_to_save.default.weight.data.mul_(2)
        base, gradients = with_reference(model, share(batch))
        torch.testing.assert_close(base, loss_of(frozen("llama"), share(batch)))
        assert error(gradients, step(plain, batch)[1]) < 1e-5

    pools(2).call(check)


def test_adapters_off_keeps_a_helper_frozen_and_refuses_what_it_cannot_turn_off():
    model = add(add(frozen("llama"), lora("q_proj"), "helper"), lora("q_proj"), "mine")
    model.set_adapter(["helper", "mine"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("mine" in name)
    before = list(trainable(model))
    with pytest.raises(ZeroDivisionError), adapters_off(model):
        assert list(trainable(model)) == before
        raise ZeroDivisionError
    assert list(trainable(model)) == before
    assert not model.model.layers[0].self_attn.q_proj.disable_adapters
    with refused("frozen=True"), adapters_off(frozen("llama")):
        pass
    with refused("bias='all'"), adapters_off(add(frozen("flux"), lora("to_q", bias="all"))):
        pass
    prompt = PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, modules_to_save=["lm_head"]
    )
    with refused("Prompt tuning"), adapters_off(get_peft_model(frozen("llama"), prompt)):
        pass


def test_an_adapter_that_has_changed_the_base_does_not_pass_for_gone(pools):
    def check():
        config = LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa")
        model = fsdp_wrapper(add(frozen("llama"), config), fp32())
        with refused("init_lora_weights='pissa'"), adapters_off(model):
            pass
        with pytest.warns(UserWarning, match="load the model again"):
            model.delete_adapter("default")

    pools(2).call(check)


def test_tied_embeddings_stay_tied_or_are_refused(pools, tmp_path):
    def base():
        return frozen("llama", tie_word_embeddings=True)

    def tied_lora():
        return lora("embed_tokens", "lm_head", ensure_weight_tying=True)

    base().save_pretrained(tmp_path)

    def check():
        model, batch = fsdp_wrapper(base(), fp32()), tiny.inputs("llama", BATCH)
        with refused("ensure_weight_tying"):
            model.add_adapter(tied_lora())
        with refused("ensure_weight_tying"):
            fsdp_wrapper(add(base(), tied_lora()))
        with refused("ensure_weight_tying"):
            load_sharded(tiny.model_class("llama"), tmp_path, lora=tied_lora())

        config = lora("q_proj", modules_to_save=["embed_tokens"], ensure_weight_tying=True)
        causal_lm_loss(add(model, config), share(batch))[0].backward()
        assert error(gradients(model), step(plain_with(base(), config), batch)[1]) < 1e-5

    pools(2).call(check)


def test_a_file_that_writes_into_the_base_is_loaded_or_refused(pools, tmp_path):
    def base():
        return frozen("llama", attention_bias=True)

    config = lora("q_proj", bias="all", modules_to_save=["lm_head"])
    trained, batch = get_peft_model(base(), config), tiny.inputs("llama")
    for parameter in trainable(trained).values():
        parameter.data.add_(0.1)
    trained.save_pretrained(tmp_path)
    expected = loss_of(trained, batch).item()

    def check():
        model = fsdp_wrapper(base(), fp32(cpu_offload="frozen"))
        before = loss_of(model, batch)
        with refused("kept on the host"):
            model.load_adapter(str(tmp_path))
        assert loss_of(model, batch) == before

        model = fsdp_wrapper(get_peft_model(base(), lora("q_proj")), fp32())
        with refused("low_cpu_mem_usage=True"):
            model.load_adapter(tmp_path, "new")
        model.load_adapter(tmp_path, "new", low_cpu_mem_usage=True)
        model.set_adapter("new")
        assert loss_of(model, batch).item() == pytest.approx(expected, rel=1e-5)

    pools(2).call(check)


def test_a_quantized_flux_loads_an_export_at_its_strength(pools, tmp_path):
    def check():
        model, batch = fsdp_wrapper(frozen("flux"), fp32(quantize="int8")), tiny.inputs("flux")
        expected = loss_of(add(model, lora("to_q", lora_alpha=16)), batch).item()
        export_pretrained(model, tmp_path)
        model.delete_adapter("default")
        model.load_lora_adapter(tmp_path / "pytorch_lora_weights.safetensors", use_safetensors=True)
        assert loss_of(model, batch).item() == pytest.approx(expected, rel=1e-5)

    pools(2).call(check)


def test_a_stock_model_inside_keeps_its_mode_and_its_adapters(pools):
    def check():
        model = fsdp_wrapper(nn.Sequential(frozen("llama").eval()), fp32())
        model[0].add_adapter(lora("q_proj", lora_dropout=0.5))
        assert model.training and not any(module.training for module in model[0].modules())
        with refused("a model inside"):
            model.set_adapter("default")

    pools(2).call(check)


def test_a_mistake_leaves_the_model_as_it_was(pools):
    def check():
        config = fp32(cache_modulation=True, quantize="int8")
        model, batch = fsdp_wrapper(frozen("qwen_image"), config), tiny.inputs("qwen_image")
        before = list(model.named_modules()), loss_of(model, batch)
        mistakes = {
            "not found": lora("nothing"),
            "not supported": lora("to_q", "norm_k"),
            "from the model's weights": lora("to_q", use_dora=True),
            "is initialized from": LoraConfig(target_modules=["to_q"], init_lora_weights="pissa"),
            "cache_modulation": LoraConfig(target_modules="all-linear"),
            "aren't quantized": lora("to_q", modules_to_save=["to_k"]),
            "differ": lora("to_q", r=1 + init_distributed().rank),
        }
        for message, mistake in mistakes.items():
            with pytest.raises(ValueError, match=message):
                model.add_adapter(mistake)
            assert (list(model.named_modules()), loss_of(model, batch)) == before
        with refused("inside gathered"), gathered(model):
            model.add_adapter(lora("to_q"))
        for method in model.set_adapter, model.delete_adapter:
            with refused("no adapter 'mine'"):
                method("mine")

        optimizer = torch.optim.AdamW(add(model, lora("to_q")).parameters())
        model.delete_adapter("default")
        step(add(model, lora("to_q")), batch)
        with refused("adapter was deleted"):
            optimizer.step()

    pools(2).call(check)


def test_no_rank_keeps_an_adapter_that_another_had_no_memory_for(pools):
    def add_and_fail():
        model = sys.modules["__main__"].kept_base = fsdp_wrapper(frozen("llama"), fp32())
        failure = MemoryError if init_distributed().rank else changes.adjust_groups
        with patch.object(changes, "adjust_groups", side_effect=failure):
            model.add_adapter(lora("q_proj"))

    def add_again():
        model = vars(sys.modules["__main__"]).pop("kept_base")
        plain = plain_with(frozen("llama"), lora("q_proj"))
        assert_same_step(add(model, lora("q_proj")), plain, tiny.inputs("llama", BATCH))

    with pytest.raises(RankError, match="MemoryError"):
        pools(2).call(add_and_fail)
    pools(2).call(add_again)


def test_the_advice_for_an_unsharded_addition_can_be_followed(pools):
    def with_head(model):
        torch.manual_seed(0)
        model.lm_head = nn.Sequential(model.lm_head, nn.Linear(*[model.vocab_size] * 2))
        return model

    def check():
        batch, config = tiny.inputs("llama", BATCH), lora("q_proj")
        for change in with_head, lambda model: plain_with(model, config):
            model = change(fsdp_wrapper(frozen("llama"), fp32(recompute="full")))
            with refused(r"call fsdp_wrapper\(model\) again"):
                model(**batch)
            assert_same_step(fsdp_wrapper(model), change(frozen("llama")), batch)

        torch.manual_seed(0)
        model = get_peft_model(fsdp_wrapper(frozen("llama"), fp32()), config)
        with refused(r"fsdp_wrapper\(model.get_base_model\(\)\)"):
            fsdp_wrapper(model)
        model = fsdp_wrapper(model.get_base_model())
        assert_same_step(model, plain_with(frozen("llama"), config), batch)

    pools(2).call(check)


def test_a_split_model_on_a_hybrid_mesh_follows_its_adapters(pools):
    def check():
        config = fp32("HYBRID_SHARD", num_replicate=2, recompute="full")
        model, batch = fsdp_wrapper(frozen("flux"), config), tiny.inputs("flux")
        SequenceParallel("ulysses_attn", degree=2).apply(model)
        for targets in ["proj_out", "x_embedder"], ["to_q"]:  # the first hold the split's hooks
            _, gradients = step(add(model, lora(*targets)), batch)
            _, expected = step(plain_with(frozen("flux"), lora(*targets)), batch)
            assert error(gradients, expected) < 1e-5
            model.delete_adapter("default")

    pools(4).call(check)
