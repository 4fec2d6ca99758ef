"""Sequence parallelism inside compiled blocks."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.utils import counters

from dtrain_nb import SequenceParallel
from tests import tiny
from tests.attention.models import shard, step_error
from tests.attention.test_diffusion import ODD, loss_of
from tests.attention.test_language import rows, stock_loss


def compiled_step(name, algo):
    sp, plain = SequenceParallel(algo), tiny.build(name)
    counters.clear()
    # Tracing is what can go wrong here; generating code would only take longer.
    with patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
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
