import pytest
import torch
from torch.distributed.fsdp import BackwardPrefetch, CPUOffload, ShardingStrategy

from dtrain_nb import ConfigError, FSDPConfig
from dtrain_nb.runtime.world import World
from dtrain_nb.sharding import precision
from dtrain_nb.sharding.config import fsdp_mesh

CPU = torch.device("cpu")


@pytest.mark.parametrize("strategy", ShardingStrategy)
def test_strategies_come_as_enums_or_in_any_case(strategy):
    forms = (strategy, strategy.name, strategy.name.lower(), strategy.name.title())
    assert {FSDPConfig(form).sharding_strategy for form in forms} == {strategy.name}


def test_other_objects_of_the_old_fsdp_keep_their_meaning():
    config = FSDPConfig("FULL_SHARD", BackwardPrefetch.BACKWARD_POST, CPUOffload(False))
    assert (config.backward_prefetch, config.cpu_offload) == ("BACKWARD_POST", False)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"sharding_strategy": "FULL"}, "FULL_SHARD"),
        ({"sharding_strategy": BackwardPrefetch.BACKWARD_PRE}, "unknown"),
        ({"backward_prefetch": "PRE"}, "BACKWARD_PRE"),
        ({"recompute": True}, "selective"),
        ({"cpu_offload": "false"}, "True or False"),
        ({"num_shard": 0}, "at least 1"),
        ({"num_replicate": 2.0}, "whole number"),
        ({"mixed_precision_dtype": "bf16"}, "torch.bfloat16"),
        ({"block_types": [torch.nn.ReLU()]}, r"type\(module\)"),
    ],
)
def test_bad_options_say_what_is_allowed(options, message):
    with pytest.raises(ConfigError, match=message):
        FSDPConfig(**options)


@pytest.mark.parametrize(
    "strategy, counts, expected",
    [
        ("HYBRID_SHARD", {}, (3, 4)),
        ("_HYBRID_SHARD_ZERO2", {"num_replicate": 2}, (2, 6)),
        ("FULL_SHARD", {"num_shard": 12}, (1, 12)),
        (
            "HYBRID_SHARD",
            {"num_replicate": 2, "num_shard": 4},
            "num_replicate=2 and num_shard=4.*12",
        ),
        ("HYBRID_SHARD", {"num_replicate": 24}, "num_replicate=24.*12"),
        ("HYBRID_SHARD", {"num_shard": 24}, "num_shard=24.*12"),
        ("FULL_SHARD", {"num_replicate": 2}, "12 ranks.*HYBRID_SHARD"),
    ],
)
def test_counts_on_three_machines_of_four(strategy, counts, expected):
    config, world = FSDPConfig(strategy, **counts), World(0, 12, CPU, local_size=4)
    if isinstance(expected, tuple):
        mesh = fsdp_mesh(config, world)
        assert (mesh.replicas, mesh.shards) == expected
    else:
        with pytest.raises(ConfigError, match=expected):
            fsdp_mesh(config, world)


def test_a_card_without_bf16_is_pointed_to_fp16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    layer, card = torch.nn.Linear(1, 1), torch.device("cuda")
    with pytest.raises(ConfigError, match=r"torch\.float16"):
        precision.compute_dtype(layer, FSDPConfig(), card)
    half = FSDPConfig(mixed_precision_dtype=torch.float16)
    assert precision.compute_dtype(layer, half, card) == torch.float16
