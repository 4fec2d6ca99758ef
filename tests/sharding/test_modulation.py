"""`cache_modulation`: the same loss and gradients, with those layers on the host."""

from functools import partial

import pytest
import torch
from diffusers import QwenImageTransformer2DModel
from peft import LoraConfig, get_peft_model

import dtrain_nb as dt
from dtrain_nb.models import modulation
from dtrain_nb.models.quantized.linear import quantized_layers
from tests import tiny, tiny_pipelines
from tests.sharding.common import (
    BATCH,
    DEVICES,
    assert_same_step,
    error,
    fp32,
    loss_of,
    share,
    step,
    without_code_generation,
)

LORA = LoraConfig(r=2, target_modules=["to_q", "to_v", "net.2"], init_lora_weights=False)
cached = partial(fp32, cache_modulation=True)


def adapted(seed=0, **config):
    model = tiny.build("qwen_image", seed, **config)
    torch.manual_seed(0)
    model.add_adapter(LORA)
    return model


def inputs(seed=0):
    """Half of the timesteps are bf16 numbers, as in training."""
    batch = tiny.inputs("qwen_image", BATCH, seed=seed)
    batch["timestep"][:6] = batch["timestep"][:6].bfloat16()
    return batch


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_are_the_plain_ones(pools, device):
    def check():
        options = {}, {"recompute": "offload", "cpu_offload": "frozen"}, {"cpu_offload": True}
        for each in (*options, {"sharding_strategy": "NO_SHARD", "recompute": "selective"}):
            model = dt.fsdp_wrapper(adapted(), cached(**each))
            for seed in 0, 1, 0:
                assert_same_step(model, adapted(), inputs(seed))
        model.to(dt.init_distributed().device)
        for name, parameter in model.named_parameters():
            assert parameter.device.type == ("cpu" if "_mod." in name else device)

    pools(2, device).call(check)


def test_source_images_peft_models_and_the_models_own_checkpointing(pools):
    def editing():
        torch.manual_seed(0)
        model = tiny.build("qwen_image", zero_cond_t=True)
        model.enable_gradient_checkpointing()
        return get_peft_model(model, LORA)

    def check():
        batch = inputs() | {"img_shapes": [[(1, 2, 4), (1, 2, 4)]] * BATCH}
        model = dt.fsdp_wrapper(editing(), cached())
        for _ in range(2):
            assert_same_step(model, editing(), batch)

    pools(2).call(check)


def test_compiled_blocks_share_one_graph(pools):
    def check():
        with without_code_generation(graphs := []):
            model = dt.fsdp_wrapper(adapted(num_layers=3), cached(compile=True, recompute="full"))
        for seed in range(3):
            ours, plain = (step(m, inputs(seed))[1] for m in (model, adapted(num_layers=3)))
            assert error({name: ours[name] for name in plain}, plain) < 1e-5
        return len(graphs)

    assert pools(1).call(check) == [2]  # the first block's input needs no gradient


def test_in_bf16_it_rounds_no_more_and_few_levels_serve_a_run(pools):
    def check():
        exact = step(adapted(), inputs())[1]
        plain, model = (
            dt.fsdp_wrapper(adapted(), dt.FSDPConfig(cache_modulation=on)) for on in (False, True)
        )
        assert error(step(model, inputs())[1], step(plain, inputs())[1]) < error(
            step(plain, inputs())[1], exact
        )
        cache, computed = model._boundary.modulation, []
        cache.outputs.clear()
        cache._compute = lambda x, stock=cache._compute: computed.append(len(x)) or stock(x)
        for start in range(0, 400, 8):
            dt.flow_matching_loss(
                model, tiny.batch("qwen_image", 8) | {"sample_seed": torch.arange(8) + start}
            )
        return computed

    computed = pools(1).call(check)[0]
    assert set(computed) == {128} and len(computed) <= 6


def test_levels_that_are_no_bf16_numbers_take_bounded_memory(pools):
    def check():
        model = dt.fsdp_wrapper(adapted(), cached())
        with pytest.MonkeyPatch.context() as patch, torch.no_grad():
            patch.setattr(modulation, "MOST_LONE_LEVELS", 4)
            for seed in range(5):
                model(**tiny.inputs("qwen_image", 2, seed=seed))
        return len(model._boundary.modulation.outputs)

    assert pools(1).call(check)[0] == 4 + 2


def test_new_weights_count(pools, tmp_path):
    def check():
        model, plain = dt.fsdp_wrapper(adapted(), cached()), adapted()
        assert_same_step(model, plain, inputs())
        for each in model, plain:
            each.transformer_blocks[1].img_mod[1].weight.data.mul_(2)
        assert_same_step(model, plain, inputs())
        for each in model, plain:
            with torch.no_grad():
                each.time_text_embed.timestep_embedder.linear_2.weight.mul_(2)
        assert_same_step(model, plain, inputs())
        # Only the embedder differs, and the checkpoint was written without the option.
        plain.time_text_embed.timestep_embedder.linear_1.bias.data.add_(1)
        dt.Checkpointer(tmp_path, {"model": plain}).save(1, blocking=True)
        dt.Checkpointer(tmp_path, {"model": model}).resume()
        assert_same_step(model, plain, inputs())

    pools(2).call(check)


@pytest.mark.parametrize("device", DEVICES)
def test_loading_resuming_sampling_and_exporting(pools, tmp_path, device):
    tiny_pipelines.build("qwen_image").transformer.save_pretrained(tmp_path / "base")

    def run(folder, steps, **options):
        torch.manual_seed(0)
        cls, config = QwenImageTransformer2DModel, fp32(**options)
        model = dt.load_sharded(cls, tmp_path / "base", config, lora=LORA)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        data = dt.make_loader(tiny.samples("qwen_image"), 4)
        saving = {"checkpoint_dir": tmp_path / folder, "trainable_only": True}
        trainer = dt.Trainer(model, optimizer, dt.flow_matching_loss, data, **saving)
        losses = trainer.fit(steps)["loss"]
        sizes = {"height": 32, "width": 32, "num_inference_steps": 2}
        sampler = dt.log_samples(tiny_pipelines.build("qwen_image"), ["red"], every=1, **sizes)
        pixels = torch.tensor(list(sampler.sample(trainer)["red"].tobytes()))
        dt.export_pretrained(model, tmp_path / f"{folder}.merged", merge=True)
        return losses, pixels, cls.from_pretrained(tmp_path / f"{folder}.merged").state_dict()

    pool = pools(2, device)
    pool.call(run, "cached", 1)
    pool.call(run, "cached", 2, cache_modulation=True)
    losses, pixels, merged = pool.call(run, "cached", 3, cache_modulation=True)[0]
    expected = pool.call(run, "plain", 3)[0]
    assert losses == pytest.approx(expected[0], rel=1e-5)
    assert (pixels - expected[1]).abs().max() <= 1
    torch.testing.assert_close(merged, expected[2])


def test_the_layers_are_neither_quantized_nor_streamed(pools):
    def check():
        config = cached(quantize="int8", cpu_offload="frozen")
        model = dt.fsdp_wrapper(adapted(), config)
        assert not any("_mod." in path for path in quantized_layers(model))
        assert model._boundary.streamer.shards.isdisjoint(model._boundary.modulation.weights)
        return dt.check_parity(adapted, tiny.batch("qwen_image", 4), dt.flow_matching_loss, config)

    assert pools(2).call(check)[0]


def test_what_would_be_wrong_is_refused(pools):
    def check():
        everywhere = tiny.build("qwen_image")
        everywhere.add_adapter(LoraConfig(r=2, target_modules="all-linear"))
        for model in tiny.build("qwen_image"), everywhere:
            with pytest.raises(dt.ConfigError, match="frozen, with no adapter"):
                dt.fsdp_wrapper(model, cached())
        for model in tiny.build("flux"), adapted(use_additional_t_cond=True):
            with pytest.raises(dt.ConfigError, match="no layers that read only the timestep"):
                dt.fsdp_wrapper(model.requires_grad_(False), cached())

        model, batch = dt.fsdp_wrapper(adapted(), cached()), share(inputs())
        embedder = model.time_text_embed
        with pytest.raises(dt.ConfigError, match="no gradient reaches the timestep"):
            loss_of(model, batch | {"timestep": batch["timestep"].clone().requires_grad_()})
        hooks = {
            embedder.register_forward_hook: lambda _, args, output: output * 2,
            embedder.register_forward_pre_hook: lambda _, args: (args[0] / 2, *args[1:]),
        }
        for register, hook in hooks.items():
            assert_same_step(model, adapted(), inputs())
            with register(hook), pytest.raises(dt.ConfigError, match="something has changed"):
                loss_of(model, batch)

    pools(1).call(check)
