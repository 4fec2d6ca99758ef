"""`tile_tokens`: the same gradients, in less memory."""

import pytest
import torch
from torch import nn

from dtrain_nb import FSDPConfig, RankError, fsdp_wrapper
from dtrain_nb.sharding.tiling import Tiled, find_mlps
from tests import tiny
from tests.sharding.common import (
    BATCH,
    DEVICES,
    Homemade,
    allocated,
    assert_same_step,
    error,
    fp32,
    loss_of,
    step,
    with_lora,
    without_code_generation,
)


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(8, 256), nn.GELU(), nn.Dropout(dropout), nn.Linear(256, 8)
        )

    def forward(self, x):
        return x + self.mlp(x)


def stack(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Block(dropout), Block(dropout))


def rows(tokens):
    return {"input": torch.randn(1, tokens, 8, generator=torch.Generator().manual_seed(0))}


@pytest.mark.parametrize("device", DEVICES)
def test_stock_models_get_the_plain_gradients(pools, device):
    def check():
        modes = ("none", "selective", "attention", "full", "offload")
        for name, mode in zip(tiny.NAMES, modes, strict=False):
            model = fsdp_wrapper(tiny.build(name), fp32(tile_tokens=50, recompute=mode))
            assert sum(isinstance(module, Tiled) for module in model.modules()) >= 2
            assert_same_step(model, tiny.build(name), tiny.inputs(name, BATCH))

    pools(2, device).call(check)


@pytest.mark.parametrize("compile", [False, True])
def test_the_peak_is_that_of_a_tile(pools, compile):
    def peak(**options):
        model = fsdp_wrapper(stack(), FSDPConfig(recompute="full", **options))
        gradients = step(model, rows(4096))[1]
        return allocated(lambda: step(model, rows(4096))).max(), gradients

    def check():
        with without_code_generation(graphs := []):
            (tiled, ours), (plain, expected) = peak(tile_tokens=512, compile=compile), peak()
        assert tiled < plain / 3 and error(ours, expected) < 0.01 and len(graphs) == compile

    pools(1).call(check)


def test_many_tiles_round_no_more_than_one(pools):
    def check():
        exact, batch = step(stack(), rows(600))[1], rows(600)
        configs = FSDPConfig(tile_tokens=2), FSDPConfig()
        return [error(step(fsdp_wrapper(stack(), config), batch)[1], exact) for config in configs]

    tiled, plain = pools(1).call(check)[0]
    assert tiled < 1.5 * plain


def test_backward_sees_the_forwards_dropout_and_adapter(pools):
    def check():
        model = fsdp_wrapper(stack(0.5), fp32(tile_tokens=4))
        x = rows(10)["input"].requires_grad_()
        direction, seeded = torch.randn_like(x), lambda x: (torch.manual_seed(1), model(x).sum())[1]
        slope = (seeded(x + 0.01 * direction) - seeded(x - 0.01 * direction)) / 0.02
        loss = seeded(x)
        model.eval()
        loss.backward()
        assert (x.grad * direction).sum().item() == pytest.approx(slope.item(), rel=2e-3)

        found = []
        for model in (fsdp_wrapper(with_lora("llama"), fp32(tile_tokens=9)), with_lora("llama")):
            loss = loss_of(model, tiny.inputs("llama"))
            model.model.layers[0].mlp.down_proj.scale_layer(3)
            loss.backward()
            found.append(model.model.layers[0].self_attn.q_proj.lora_A.default.weight.grad)
        torch.testing.assert_close(found[0].full_tensor(), found[1])

    pools(1).call(check)


def test_what_mixes_or_routes_tokens_is_not_tiled(pools):
    class CentredMLP(nn.Sequential):
        def forward(self, x):
            return super().forward(x - x.mean(1, keepdim=True))

    block = Block()
    block.ffn = CentredMLP(nn.Linear(8, 8), nn.Linear(8, 8))
    block.routed_mlp = nn.Sequential()
    block.routed_mlp.router, block.routed_mlp.expert = nn.Linear(8, 8), nn.Linear(8, 8)
    assert find_mlps([block]) == [block.mlp]
    with pytest.raises(RankError, match="found no MLP"):
        pools(1).call(lambda: fsdp_wrapper(Homemade(), FSDPConfig(tile_tokens=4)))
