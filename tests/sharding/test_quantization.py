"""`quantize`: values, stored bytes, what autograd keeps, and refusals."""

from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import GPT2Config, GPT2LMHeadModel

from dtrain_nb import (
    ConfigError,
    FSDPConfig,
    check_parity,
    ddpm_loss,
    flow_matching_loss,
    fsdp_wrapper,
)
from dtrain_nb.models.quantized import linear as quantized
from dtrain_nb.models.quantized.linear import (
    FORMATS,
    dequantize_rows,
    quantize_rows,
    quantized_layers,
)
from dtrain_nb.runtime.tensors import local_part
from dtrain_nb.sharding.quantization import linear_layers
from dtrain_nb.sharding.recompute import checkpointed
from tests import tiny
from tests.sharding.common import (
    BATCH,
    DEVICES,
    Calls,
    allocated,
    assert_same_step,
    fp32,
    loss_of,
    saved_for_backward,
    whole,
    with_lora,
    without_code_generation,
)


def rounded(model, format):
    """The stock `model`, with the values that its weights have once they are quantized."""
    for layer in linear_layers(model, FSDPConfig()).values():
        parts, columns = quantize_rows(layer.weight, format), layer.weight.shape[1]
        layer.weight.data = dequantize_rows(*parts, format, columns, torch.float32)
    return model


@pytest.mark.parametrize(
    "format, bits, off", [("int8", 8, 0.01), ("fp8", 8, 0.03), ("nf4", 4.25, 0.1)]
)
def test_size_and_error(format, bits, off):
    weight = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0))
    weight *= torch.logspace(-6, 3, 64)[:, None]
    assert 8 * sum(part.nbytes for part in quantize_rows(weight, format)) == pytest.approx(
        bits * weight.numel(), rel=0.003
    )
    for rows in (weight, weight[:, :129], 0 * weight):
        back = dequantize_rows(*quantize_rows(rows, format), format, rows.shape[1], torch.float32)
        assert ((back - rows).norm(dim=1) <= off * 1.3 * rows.norm(dim=1)).all()


def test_nf4_is_torchaos_format():
    from torchao.quantization import to_nf4

    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    ours = dequantize_rows(*quantize_rows(weight, "nf4"), "nf4", 256, torch.float32)
    theirs = to_nf4(weight).get_original_weight().float()
    assert (ours - weight).norm() <= 1.01 * (theirs - weight).norm()
    assert (ours - theirs).norm() < 0.3 * (theirs - weight).norm()


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_are_those_of_the_stock_model_with_rounded_weights(pools, device):
    def check():
        for name, format in zip(tiny.NAMES[:5], FORMATS * 2, strict=False):
            model = fsdp_wrapper(with_lora(name), fp32(quantize=format, recompute="full"))
            plain = rounded(with_lora(name), format)
            assert_same_step(model, plain, tiny.inputs(name, BATCH))
            weights = whole({path: m.weight for path, m in quantized_layers(model).items()})
            assert all(torch.equal(w, plain.get_submodule(p).weight) for p, w in weights.items())

    pools(3 if device == "cpu" else 2, device).call(check)  # three divide few sizes


def test_gpt2s_transposed_layers(pools):
    def build():
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2)).eval()
        lora = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
        return inject_adapter_in_model(lora, model)

    def check():
        model = fsdp_wrapper(build(), fp32(quantize="int8"))
        assert len(quantized_layers(model)) == 8
        assert_same_step(model, rounded(build(), "int8"), tiny.inputs("llama", BATCH))

    pools(2).call(check)


@pytest.mark.parametrize("compile", [False, True])
def test_a_rank_holds_its_share_of_the_codes_and_no_wide_weight(pools, compile):
    def check():
        with without_code_generation(graphs := []):
            model = with_lora("llama", num_hidden_layers=1, intermediate_size=80)
            fsdp_wrapper(model, FSDPConfig(quantize="fp8", compile=compile))
        layer = model.model.layers[0].mlp.up_proj
        assert sum(local_part(p).nbytes for p in layer.parameters()) == (80 * 32 + 80 * 2) / 2
        batch = tiny.inputs("llama", seq=7)
        kept = saved_for_backward(lambda: loss_of(model, batch).backward())
        held = {t.dtype for t in kept if t.numel() == 80 * 32}
        assert held == ({torch.uint8} if compile else set())  # uncompiled, the layer has the codes
        assert len(graphs) == compile

    pools(2).call(check)


def quantized_linear(format, size=256, dtype=torch.bfloat16):
    torch.manual_seed(0)
    layer = torch.nn.Linear(size, size).requires_grad_(False)
    quantized.quantize_layer(layer, format, dtype, torch.device("cpu"))
    return layer


@pytest.mark.parametrize("format", FORMATS)
def test_a_dequantized_weight_is_gone_after_the_forward(format):
    layer, x, outputs = quantized_linear(format), torch.ones(3, 1, 256, requires_grad=True), []
    held = allocated(lambda: outputs.append(layer(x.transpose(0, 1))))
    assert held[-1] < 256**2 / 8 and held.max() >= 2 * 256**2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_int8_is_dequantized_by_one_kernel(dtype):
    layer = quantized_linear("int8", dtype=dtype)
    with Calls() as calls:
        weight = layer.weight
    free = "view", "empty", "detach", "select", "unsqueeze", "slice"
    kernels = [name for name, _ in calls.seen if not any(word in name for word in free)]
    assert kernels[-1].startswith("aten::mul") and len(kernels) == 1 + (dtype == torch.float16)
    assert torch.equal(weight, layer.dequantize(torch.float32).to(dtype))


def test_the_fused_kernel_gives_the_same_bits_and_serves_every_size(monkeypatch):
    def results(layer):
        x = torch.ones(2, layer.in_features, requires_grad=True)
        output = checkpointed("selective", layer, x)
        return output, torch.autograd.grad(output.sum(), x)

    layers = [quantized_linear("nf4", size) for size in (128, 256, 384)]
    layers.append(quantized_linear("fp8", dtype=torch.float16))
    expected, counters = list(map(results, layers)), torch._dynamo.utils.counters["stats"]
    before = counters["unique_graphs"]
    monkeypatch.setattr(quantized, "is_nvidia", lambda _: True)
    monkeypatch.setattr(quantized, "FUSED_FROM", 1)
    torch.testing.assert_close(list(map(results, layers)), expected, rtol=0, atol=0)
    assert counters["unique_graphs"] - before <= 4  # each format, in and out of a dispatch mode

    monkeypatch.setattr(quantized._fusion(), "function", Mock(side_effect=RuntimeError("no gcc")))
    with pytest.warns(UserWarning, match="unfused.*no gcc"):
        torch.testing.assert_close(results(layers[0]), expected[0], rtol=0, atol=0)


@pytest.mark.gpu(real="Triton")
@pytest.mark.filterwarnings("error:Dequantization")
@pytest.mark.parametrize("format", FORMATS)
def test_a_card_dequantizes_to_the_bits_of_the_cpu(format):
    layer = quantized_linear(format, 3072, torch.float16)
    expected = layer.weight
    eye = torch.eye(3072, device="cuda")
    assert torch.equal(
        layer.cuda()(eye).cpu(), (expected.T.float() + layer.bias.cpu().half()).half()
    )


def test_compiled_code_reads_fp8_exactly():
    codes = torch.tensor([c for c in range(256) if c % 128 != 127], dtype=torch.uint8)[None]
    arguments = codes, torch.ones(1, 1).bfloat16().view(torch.uint8), "fp8", 254, torch.bfloat16
    compiled = torch.compile(dequantize_rows, backend="eager", fullgraph=True)
    assert torch.equal(compiled(*arguments), codes.view(torch.float8_e4m3fn).bfloat16())


def test_check_parity_takes_the_options(pools):
    def check(**options):
        def loss(model, batch):
            return model(batch["input_ids"], labels=batch["labels"]).loss

        batch = tiny.inputs("llama", 4)
        return check_parity(lambda: with_lora("llama"), batch, loss, fp32(**options))

    exact = pools(2).call(lambda: check(quantize="nf4", cpu_offload="frozen", tile_tokens=5))[0]
    assert exact and exact.tolerance == 1e-4
    assert pools(2).call(lambda: check(quantize="int8", fp8_matmul=True))[0]


def test_refusals_change_nothing(pools):
    def check():
        model = with_lora("llama")
        model.model.layers[1].mlp.up_proj.requires_grad_()
        with pytest.raises(ConfigError, match=r"layers\.1\.mlp\.up_proj\.weight trains"):
            fsdp_wrapper(model, FSDPConfig(quantize="int8"))
        assert not quantized_layers(model)
        with pytest.raises(ConfigError, match="quantize works block by block"):
            fsdp_wrapper(torch.nn.Linear(2, 2), FSDPConfig(quantize="int8"))
        experts = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in "ab"))
        experts[0].fused = torch.nn.Parameter(torch.ones(8, 2, 2))
        with pytest.warns(UserWarning, match="such as 0.fused"):
            fsdp_wrapper(experts.requires_grad_(False), FSDPConfig(quantize="int8"))

    pools(1).call(check)
    for option, value in {"quantize": "int4", "tile_tokens": 0, "cpu_offload": "all"}.items():
        with pytest.raises(ConfigError, match=option):
            FSDPConfig(**{option: value})


@pytest.mark.parametrize("name", tiny.MORE)
def test_the_other_families_match_the_stock_model_with_rounded_weights(pools, name):
    def step(model):
        loss = (ddpm_loss if name == "unet" else flow_matching_loss)(model, tiny.batch(name, 2))
        loss.backward()
        return loss.detach(), {n: p.grad for n, p in model.named_parameters() if p.requires_grad}

    def check():
        model = fsdp_wrapper(with_lora(name), fp32(quantize="int8"))
        (loss, grads), expected = step(model), step(rounded(with_lora(name), "int8"))
        assert quantized_layers(model)
        torch.testing.assert_close((loss, whole(grads)), expected)

    pools(2).call(check)
