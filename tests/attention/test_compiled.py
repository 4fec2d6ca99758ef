"""Sequence parallelism inside compiled blocks."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.utils import counters

from dtrain_nb import SequenceParallel, causal_lm_loss
from tests import tiny
from tests.attention.models import shard, step_error
from tests.attention.test_diffusion import ODD, loss_of
from tests.attention.test_language import rows, stock_loss
from tests.sharding.common import without_code_generation


def compiled_step(name, algo):
    sp, plain = SequenceParallel(algo), tiny.build(name)
    counters.clear()
    # Tracing is what can go wrong here; generating code would only take longer.
    with without_code_generation([]):
        model = sp.apply(shard(tiny.build(name), compile=True, recompute="attention"))
    ours, stock, graphs = 0, 0, []
    for padding in ("left", "right"):
        if name == "llama":
            batch = rows(padding)
            ours, stock = ours + model(**sp.shard(batch)).loss, stock + stock_loss(plain, batch)
        else:
            batch = tiny.inputs(name, padded=padding == "right", **ODD)
            ours, stock = ours + loss_of(model, batch), stock + loss_of(plain, batch)
        graphs.append(counters["stats"]["unique_graphs"])
    return step_error(model, ours, plain, stock), graphs, list(counters["graph_break"])


@pytest.mark.parametrize(
    ("name", "algo"), [("llama", "ulysses_attn"), ("qwen_image", "zigzag_ring_attn")]
)
def test_blocks_compile_whole_and_stay_exact(pools, name, algo):
    for error, graphs, breaks in pools(2).call(compiled_step, name, algo):
        assert error < 1e-5 and not breaks
        assert graphs[0] == graphs[1] > 0, "another mask must need no new graph"


def compiled_packed_step():
    plain, ours, stock, graphs = tiny.build("llama"), 0, 0, []
    counters.clear()
    with without_code_generation([]):
        model = shard(tiny.build("llama"), compile=True, recompute="full")
    for length in (5, 9):
        batch = rows() | {"position_ids": torch.arange(23).repeat(2, 1) % length}
        ours, stock = ours + causal_lm_loss(model, batch)[0], stock + stock_loss(plain, batch)
        graphs.append(counters["stats"]["unique_graphs"])
    return step_error(model, ours, plain, stock), graphs, list(counters["graph_break"])


def test_packed_rows_compile_whole_without_sequence_parallelism(pools):
    ((error, graphs, breaks),) = pools(1).call(compiled_packed_step)
    assert error < 1e-5 and not breaks
    assert graphs[0] == graphs[1] > 0, "other documents must need no new graph"


@pytest.mark.parametrize("algo", [None, "zigzag_ring_attn"])
def test_a_compiled_language_model_evaluates_between_steps(pools, algo):
    def run():
        plain, batch = tiny.build("llama", num_hidden_layers=1), rows()
        with patch.object(torch, "compile", partial(torch.compile, backend="eager")):
            model = shard(tiny.build("llama", num_hidden_layers=1), compile=True)
        if algo:
            SequenceParallel(algo).apply(model)
        with torch.no_grad():
            evaluated = causal_lm_loss(model, batch)[0]
        trained = causal_lm_loss(model, batch)[0]
        assert not evaluated.requires_grad and torch.allclose(evaluated, trained)
        return step_error(model, trained, plain, stock_loss(plain, batch))

    assert pools(1).call(run)[0] < 1e-5
