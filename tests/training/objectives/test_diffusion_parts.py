"""`predict`, losses for each sample, and pairs. The conformance test has the stock pipelines."""

import warnings

import pytest
import torch
from peft import LoraConfig
from torch.testing import assert_close

import dtrain_nb as dt
from dtrain_nb.data.loader import to_device
from dtrain_nb.models.registry import family_of
from dtrain_nb.training.objectives.diffusion import pair_errors
from tests import tiny


@pytest.mark.parametrize(
    ("name", "level", "options", "message"),
    [
        ("wan", 500, {}, "Divide steps by 1000"),
        ("wan", float("nan"), {}, "from 0 to 1"),
        ("wan", torch.rand(3), {}, "one for each of the 2 samples"),
        ("pixart", 0.5, {}, "step numbers"),
        ("unet", 5, {"unconditional": True}, "takes no captions"),
    ],
)
def test_predict_refuses_what_the_model_would_misread(name, level, options, message):
    batch = tiny.batch(name)
    with pytest.raises(dt.ConfigError, match=message):
        dt.predict(tiny.build(name), batch["latents"], level, batch, **options)


@pytest.mark.parametrize("name", ["qwen_image", "flux"])
def test_predict_warns_only_of_a_level_that_is_rounded(name):
    model, batch = tiny.build(name), tiny.batch(name)
    snap = family_of(model).snap
    levels = snap(torch.linspace(0, 1, 100_001))
    assert torch.equal(snap(levels), levels)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*rounds noise_level")
        dt.predict(model, batch["latents"], 0.701, batch)
        dt.predict(model.bfloat16(), batch["latents"], snap(torch.tensor([0.7, 0.3])), batch)
    with pytest.warns(UserWarning, match="rounds noise_level"):
        dt.predict(model, batch["latents"], 0.701, batch)


def test_predict_on_a_quantized_split_model_with_an_adapter(pools):
    def run():
        batch, results = tiny.batch("qwen_image"), []
        for split in False, True:
            model = tiny.build("qwen_image")
            torch.manual_seed(0)
            model.add_adapter(LoraConfig(target_modules=["to_q"], init_lora_weights=False))
            config = dt.FSDPConfig(mixed_precision_dtype=None, quantize="int8")
            model = dt.fsdp_wrapper(model, config)
            if split:
                dt.SequenceParallel("ulysses_attn").apply(model)
            with torch.no_grad():
                results.append(dt.predict(model, batch["latents"], [0.7, 0.2], batch))
        return results

    assert_close(*pools(2).call(run)[0])


@pytest.mark.parametrize(
    ("name", "loss_fn", "options"),
    [
        ("qwen_image", dt.flow_matching_loss, {"caption_dropout": 0.5}),
        ("wan", dt.flow_matching_loss, {"timesteps": "uniform"}),
        ("pixart", dt.ddpm_loss, {"variance_weight": 1}),
    ],
)
@torch.no_grad()
def test_a_pairs_errors_are_the_unweighted_losses_of_its_halves(name, loss_fn, options):
    model, chosen = tiny.build(name), tiny.batch(name, 3)
    like, weights = chosen["latents"], torch.tensor([0.5, 2, 3])
    chosen |= {"latents_std": torch.rand_like(like), "loss_mask": torch.rand(3, 8, 8)}
    worse = {"latents": torch.randn_like(like), "latents_std": torch.rand_like(like)}
    pairs = chosen | {f"rejected_{key}": x for key, x in worse.items()} | {"loss_weight": weights}
    halves = [loss_fn(model, x, reduction="none", **options) for x in (chosen, chosen | worse)]
    assert_close(pair_errors(model, pairs, **options), torch.stack(halves))

    weighted = chosen | {"loss_weight": weights}
    assert_close(loss_fn(model, weighted, reduction="none", **options), halves[0] * weights)
    assert_close(loss_fn(model, weighted, **options), (halves[0] * weights).mean())
    with pytest.raises(dt.ConfigError, match="rejected="):
        pair_errors(model, chosen)
    # A meta tensor has no values, so any read of one raises.
    assert pair_errors(model.to("meta"), to_device(pairs, torch.device("meta")), **options).is_meta
