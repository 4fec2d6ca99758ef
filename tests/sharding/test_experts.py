"""`quantize` on stacked experts, against one plain process that holds the dequantized weights."""

import copy
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from dtrain_nb import (
    Checkpointer,
    CheckpointError,
    ConfigError,
    FSDPConfig,
    adapters_off,
    export_pretrained,
    fsdp_wrapper,
    load_sharded,
)
from dtrain_nb.models.quantized import experts
from dtrain_nb.models.quantized.linear import FORMATS, dequantize_rows, quantize_rows
from dtrain_nb.models.quantized.stored import quantized_weights
from dtrain_nb.sharding.planner.cards import Card
from dtrain_nb.sharding.planner.planner import GIB, Estimator, PlanRequest
from dtrain_nb.sharding.quantization import round_layers
from tests import tiny
from tests.checkpoint.helpers import dtrain
from tests.language_models import decoder
from tests.sharding.common import (
    BATCH,
    DEVICES,
    allocated,
    assert_same_step,
    error,
    fp32,
    loss_of,
    saved_for_backward,
    step,
    whole,
    without_code_generation,
)

CPU = torch.device("cpu")
IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": None, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
MODELS = {
    "Qwen3Moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "Mixtral": {"num_local_experts": 2},  # fewer than three ranks
    "GptOss": {"num_local_experts": 4},  # transposed, and with biases
    "DeepseekV3": {"n_routed_experts": 4, "moe_intermediate_size": 16, **_LATENT},
    "Llama4": {"num_local_experts": 4, "intermediate_size_mlp": 48},  # with a forward of its own
    "Afmoe": {"num_experts": 4, "moe_intermediate_size": 16},  # its router is a linear layer
}
MODELS["DeepseekV3"]["first_k_dense_replace"] = 1


def base(name, implementation=None, **options):
    model = decoder(name, num_experts_per_tok=2, **MODELS[name] | options).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):
            nn.init.normal_(parameter, std=0.2)
    if implementation:
        model.set_experts_implementation(implementation)
    return model


def lora(on_experts=True):
    stacks = STACKS if on_experts else None
    options = {"r": 2, "lora_alpha": 3, "init_lora_weights": False}
    return LoraConfig(target_modules=["q_proj"], target_parameters=stacks, **options)


def adapted(name, implementation=None, on_experts=True, **options):
    return inject_adapter_in_model(lora(on_experts), base(name, implementation, **options))


def rounded(model, format):
    """The stock `model`, with its projections and experts rounded, and its routers as they are."""
    for key, weight in model.named_parameters():
        if "proj" in key and "lora_" not in key and "bias" not in key:
            rows = weight.flatten(0, -2)
            parts = quantize_rows(rows, format)
            values = dequantize_rows(*parts, format, rows.shape[1], torch.float32)
            weight.data = values.reshape(weight.shape).contiguous()
    return model


def quantized(model, format="nf4"):
    round_layers(model, fp32(quantize=format), CPU)
    return model


def one_expert_at_a_time():
    return patch.object(experts, "AT_ONCE", 1)


@pytest.mark.parametrize("name", MODELS)
def test_every_implementation_matches_the_stock_model(name):
    implementations = [None] if name == "Llama4" else IMPLEMENTATIONS
    for implementation, format in zip(implementations, FORMATS, strict=False):
        model = quantized(adapted(name, implementation), format)
        plain = rounded(adapted(name, implementation), format)
        assert any(len(stored.shape) == 3 for stored in quantized_weights(model).values())
        # The short row has fewer pairs of token and expert than Qwen3-MoE has experts.
        for batch, at_once in [(tiny.inputs("llama"), 2**11), (tiny.inputs("llama", 1, seq=3), 1)]:
            with patch.object(experts, "AT_ONCE", at_once):
                (loss, ours), (expected, reference) = step(model, batch), step(plain, batch)
            assert loss == pytest.approx(expected, rel=1e-5)
            assert error(ours, reference) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
def test_sharded_steps_match_the_stock_model(pools, device):
    def check():
        for name, implementation, format, options in [
            ("Mixtral", "grouped_mm", "nf4", {"recompute": "full", "cpu_offload": "frozen"}),
            ("GptOss", "grouped_mm", "int8", {"recompute": "selective"}),
            ("Qwen3Moe", "eager", "fp8", {"recompute": "offload"}),
            ("DeepseekV3", "batched_mm", "nf4", {}),
        ]:
            model = fsdp_wrapper(adapted(name, implementation), fp32(quantize=format, **options))
            plain = rounded(adapted(name, implementation), format)
            assert_same_step(model, plain, tiny.inputs("llama", BATCH))
            ours, stock = (m.model.layers[1].mlp.experts.get_base_layer() for m in (model, plain))
            assert torch.equal(whole({"copy": ours.down_proj})["copy"], stock.down_proj)

    pools(3 if device == "cpu" else 2, device).call(check)


@pytest.mark.parametrize(
    "implementation, recompute", [("grouped_mm", "full"), ("batched_mm", "none")]
)
def test_a_compiled_block_is_one_graph_with_the_same_gradients(pools, implementation, recompute):
    def build(compile):  # in bf16, the only dtype in which torch's grouped product is compiled
        model = base("Qwen3Moe", implementation, num_hidden_layers=1, moe_intermediate_size=24)
        adapter = lora()
        adapter.target_modules = set()  # a linear layer's adapter rounds otherwise when compiled
        inject_adapter_in_model(adapter, model).enable_input_require_grads()
        return fsdp_wrapper(model, FSDPConfig(quantize="nf4", compile=compile, recompute=recompute))

    def check():
        with without_code_generation(graphs := []):
            model = build(compile=True)
        batch, ours = tiny.inputs("llama"), []
        # On a CPU with torch 2.10, transformers would read addresses, which can't be compiled.
        with patch("transformers.integrations.moe.is_torch_less_or_equal", lambda *_, **__: False):
            kept = saved_for_backward(lambda: ours.append(step(model, batch)))
        torch.testing.assert_close(ours[0], step(build(compile=False), batch))
        assert len(graphs) == 1
        stacks = {t.shape[1:] for t in kept if t.is_floating_point() and len(t.shape) == 3}
        assert stacks.isdisjoint({(32, 24), (24, 32), (48, 32), (32, 48)})

    pools(1).call(check)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_memory_holds_a_few_experts_and_none_waits_for_backward(implementation):
    sizes = {"num_experts": 32, "hidden_size": 128, "moe_intermediate_size": 256}
    model = quantized(adapted("Qwen3Moe", implementation, num_hidden_layers=1, **sizes), "int8")
    layer, expert = model.model.layers[0].mlp, 4 * 512 * 128  # bytes of one gate_up_proj
    x, outputs = torch.randn(1, 16, 128, requires_grad=True), []
    with one_expert_at_a_time():
        held = allocated(lambda: outputs.append(layer(x)))
        assert held[-1] < 6 * expert and held.max() < 8 * expert  # of 32
        assert allocated(outputs[0].sum().backward).max() < 8 * expert


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_generated_token_dequantizes_only_its_own_experts(implementation):
    model = quantized(adapted("Qwen3Moe", implementation))
    plain, prompt = rounded(adapted("Qwen3Moe", implementation), "nf4"), torch.tensor([[5]])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    with patch.object(experts, "_unpack", wraps=experts._unpack) as unpack:
        assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))
    tokens, layers, stacks, chosen = 4, 2, 2, 2
    unpacked = sum(len(call.args[0]) for call in unpack.call_args_list)
    assert unpacked == tokens * layers * stacks * chosen


def test_the_planner_predicts_a_real_step(pools):
    sizes = {"num_experts": 32, "hidden_size": 128, "moe_intermediate_size": 256}
    config = FSDPConfig(quantize="nf4", mixed_precision_dtype=torch.float16, recompute="full")

    def build():
        return base("Qwen3Moe", **sizes).model

    def batch(size):
        return {"inputs_embeds": torch.randn(size, 32, 128, dtype=torch.float16)}

    def check():
        with patch.object(experts, "AT_ONCE", 2**20):  # half of the larger stack
            request = PlanRequest(build, batch, 1, Card(GIB), config, lora())
            planned = Estimator(request).setting(config).peak(4)
            model = fsdp_wrapper(inject_adapter_in_model(lora(), build().half()), config)
            weights = sum(p.to_local().nbytes for p in model.parameters())
            working = allocated(lambda: model(**batch(4))[0].float().square().mean().backward())
        return sum(planned.values()) - planned["optimizer"], weights + working.max()

    planned, measured = pools(1).call(check)[0]
    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("format", ["nf4", None])
def test_adapters_can_be_added_late_and_switched(pools, format):
    def check():
        model = fsdp_wrapper(base("GptOss").requires_grad_(False), fp32(quantize=format))
        plain = rounded(base("GptOss"), format) if format else base("GptOss")
        batch, without = tiny.inputs("llama", BATCH), copy.deepcopy(plain)
        names = set(model.state_dict())
        for adapter in ("first", "second"):
            for each in (model, plain):
                torch.manual_seed(len(adapter))
                each.add_adapter(lora(), adapter)
            assert_same_step(model, plain, batch)
        with adapters_off(model):
            torch.testing.assert_close(loss_of(model, batch), loss_of(without, batch))
        model.delete_adapter(["first", "second"])
        assert set(model.state_dict()) == names
        torch.testing.assert_close(loss_of(model, batch), loss_of(without, batch))

    pools(2).call(check)


def test_what_stays_exact_and_what_is_refused():
    model = adapted("Afmoe", on_experts=False)
    model.model.layers[1].mlp.experts.down_proj.requires_grad_()
    names = {key.partition("1.mlp.")[2] for key in quantized_weights(quantized(model))}
    assert "experts.gate_up_proj" in names
    assert names.isdisjoint({"experts.down_proj", "router.gate.weight"})

    class Custom(type(base("Mixtral").model.layers[0].mlp.experts)):
        def forward(self, x, *_):
            return torch.einsum("ti,eoi->to", x, self.gate_up_proj)

    model = base("Mixtral").requires_grad_(False)
    model.model.layers[0].mlp.experts.__class__ = Custom
    with pytest.raises(ConfigError, match=r"calls einsum.*quantize_experts=False"):
        loss_of(quantized(model), tiny.inputs("llama"))


@pytest.mark.parametrize("name, format", [("Mixtral", "nf4"), ("GptOss", "int8")])
def test_loading_resuming_and_exporting(pools, tmp_path, name, format):
    base(name).save_pretrained(tmp_path / "base")
    cls, batch = type(base(name)), tiny.inputs("llama")

    def load():
        return load_sharded(cls, tmp_path / "base", fp32(quantize=format), lora=lora())

    def logits(model):
        with torch.no_grad():
            return model(**batch).logits

    def run():
        model = load()
        Checkpointer(tmp_path / "run", {"model": model}, trainable_only=True).save(1, blocking=True)
        Checkpointer(tmp_path / "whole", {"model": model}).save(1, blocking=True)
        export_pretrained(model, tmp_path / "live", merge=True)
        export_pretrained(model, tmp_path / "adapter")
        frozen = load_sharded(cls, tmp_path / "base", fp32(quantize=format), frozen=True)
        export_pretrained(frozen, tmp_path / "frozen")
        return logits(model), whole(model.state_dict())

    def resumed(folder):
        model = load()
        Checkpointer(tmp_path / folder, {"model": model}).resume(1)
        return logits(model)

    expected, state = pools(3).call(run)[0]
    for key, value in quantized(adapted(name), format).state_dict().items():
        assert "lora_" in key or torch.equal(state[key], value)
    plain = rounded(base(name), format)
    exported = cls.from_pretrained(tmp_path / "frozen").state_dict()
    torch.testing.assert_close(exported, plain.state_dict(), rtol=0, atol=0)

    results = [pools(2).call(resumed, "whole")[0], pools(1).call(resumed, "run")[0]]
    dtrain("export", tmp_path / "run", tmp_path / "later", "--merge")
    results += [logits(cls.from_pretrained(tmp_path / folder)) for folder in ("live", "later")]
    plain.load_adapter(str(tmp_path / "adapter"))
    for result in (*results, logits(plain)):
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


def test_the_loader_quantizes_one_expert_at_a_time(pools, tmp_path):
    base("Qwen3Moe").save_pretrained(tmp_path)

    def run():
        from dtrain_nb.sharding.loading import loader

        with patch.object(loader, "quantize_rows", wraps=quantize_rows) as calls:
            load_sharded(type(base("Qwen3Moe")), tmp_path, fp32(quantize="int8"), frozen=True)
        return max(call.args[0].numel() for call in calls.call_args_list)

    assert pools(2).call(run) == [32 * 32] * 2


def test_a_run_with_exact_experts_resumes_as_the_error_advises(pools, tmp_path):
    def checkpointer(folder, **options):
        model = fsdp_wrapper(adapted("Afmoe", on_experts=False), fp32(quantize="int8", **options))
        return Checkpointer(tmp_path / folder, {"model": model}, trainable_only=folder != "whole")

    def run():
        for folder in ("adapter", "whole"):
            checkpointer(folder, quantize_experts=False).save(1, blocking=True)
            with pytest.raises(CheckpointError, match=r"other rounding.*quantize_experts=False"):
                checkpointer(folder).resume()
            checkpointer(folder, quantize_experts=False).resume(1)

    pools(1).call(run)
