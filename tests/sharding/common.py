"""Steps to compare a sharded model with a plain one, and ways to watch what they run and hold."""

from functools import partial
from statistics import mean
from unittest.mock import patch

import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from dtrain_nb import FSDPConfig, init_distributed
from dtrain_nb.runtime.collectives import gather_objects
from tests import tiny

BATCH = 12  # divides among 1 to 4 ranks
MODES = ("selective", "attention", "full", "offload")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def fp32(*args, **options):
    return FSDPConfig(*args, mixed_precision_dtype=None, **options)


def whole(tensors):
    """Named tensors in full, through one collective. Replicas must agree to the last bit."""
    found = {name: tensor.detach() for name, tensor in tensors.items()}
    if sharded := {name: t for name, t in found.items() if isinstance(t, DTensor)}:
        pieces = gather_objects(
            {name: t.to_local().cpu().float().numpy() for name, t in sharded.items()}
        )
        for name, tensor in sharded.items():
            joined = torch.cat([torch.as_tensor(piece[name]) for piece in pieces]).to(tensor.dtype)
            found[name], *replicas = joined.split(len(tensor))
            assert all(torch.equal(found[name], replica) for replica in replicas)
    return found


def share(batch):
    """This rank's rows, on its device."""
    world = init_distributed()
    rows = slice(world.rank, None, world.size)
    own = {
        key: value[rows] if key not in ("img_ids", "txt_ids", "added_cond_kwargs") else value
        for key, value in batch.items()
    }
    return {key: v.to(world.device) if torch.is_tensor(v) else v for key, v in own.items()}


def loss_of(model, batch):
    output = model(**batch)
    if getattr(output, "loss", None) is not None:
        return output.loss
    return (tiny.output_of(output).float() - 1).square().mean()


def gradients(model):
    return whole({name: p.grad for name, p in model.named_parameters() if p.grad is not None})


def step(model, batch):
    """The loss and the gradients of one backward."""
    model.zero_grad()
    loss = loss_of(model, batch)
    loss.backward()
    return loss.item(), gradients(model)


def error(ours, reference):
    """The relative error over all tensors. The same ones must be there."""
    assert ours.keys() == reference.keys()
    a, b = (
        torch.cat([side[k].double().flatten() for k in reference]) for side in (ours, reference)
    )
    return float((a - b).norm() / b.norm())


def assert_same_step(model, plain, batch):
    loss, ours = step(model, share(batch))
    expected, reference = step(plain, batch)
    assert abs(mean(gather_objects(loss)) - expected) < 1e-5 * expected
    assert error(ours, reference) < 1e-5


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.dropout = dropout

    def forward(self, h):
        q, k, v = self.qkv(self.norm(h)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)
        return h + nn.functional.dropout(self.out(mixed.transpose(1, 2).flatten(2)), self.dropout)


class Homemade(nn.Module):
    """Declares nothing, names its inputs its own way, and asks its parameters for their dtype."""

    def __init__(self, seed=0, depth=2, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.time = nn.Linear(5, 16), nn.Linear(8, 16)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(depth))
        self.head = nn.Linear(16, 3)
        self.register_buffer("speeds", torch.rand(8))

    def forward(self, points, when):
        self.seen = next(self.parameters()).dtype, when.dtype
        h = (
            self.embed(points.to(self.seen[0]))
            + self.time((when[:, None] * self.speeds).sin())[:, None]
        )
        for block in self.blocks:
            h = block(h=h)
        return self.head(h)


def homemade_inputs(batch=BATCH, length=6):
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(batch, length, 5, generator=generator)
    return {"points": points, "when": 999 - torch.arange(batch).float()}


def lora_for(name):
    """An adapter on attention and in the MLP, which starts away from zero."""
    targets = ["q_proj", "down_proj"] if name in tiny.LANGUAGE else ["to_q", "to_v", "net.2"]
    return LoraConfig(r=2, target_modules=targets, init_lora_weights=False)


def with_lora(name, **config):
    torch.manual_seed(0)
    return inject_adapter_in_model(lora_for(name), tiny.build(name, **config))


class Calls(TorchDispatchMode):
    """Records the name and first argument's dtype of each operator that really runs."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func.name(), getattr(args[0], "dtype", None) if args else None))
        return func(*args, **kwargs or {})

    def attention(self):
        return [d for name, d in self.seen if "dot_product" in name and "backward" not in name]


def without_code_generation(graphs):
    """Compile with inductor's tracing and partitioning, but without its slow C++ step."""
    from torch._dynamo import lookup_backend

    def backend(graph, inputs):
        graphs.append(graph)
        return lookup_backend("aot_eager")(graph, inputs)

    return patch.object(torch, "compile", partial(torch.compile, backend=backend))


def allocated(function):
    """The bytes that `function` holds after each allocation, by the CPU allocator's account."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())])


def saved_for_backward(function):
    """The tensors that autograd keeps of a call."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        function()
    return kept
