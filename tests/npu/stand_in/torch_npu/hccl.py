"""The `hccl` backend: gloo underneath, but for `npu` tensors only and with HCCL's gaps."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from . import npu
from .tensors import NPU, compute_on_host

_COLLECTIVES = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_",
    "allgather_into_tensor_coalesced_",
    "allreduce_",
    "allreduce_coalesced_",
    "alltoall_base_",
    "barrier",
    "broadcast_",
    "recv_",
    "reduce_",
    "reduce_scatter_",
    "reduce_scatter_tensor_coalesced_",
    "scatter_",
    "send",
)
_libraries = []


def _on_the_host(argument):
    """For a process group, one that has the same backend but takes CPU tensors."""
    if not isinstance(argument, torch.ScriptObject) or argument._type().name() != "ProcessGroup":
        return argument
    group = dist.ProcessGroup.unbox(argument)
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    kind = dist.ProcessGroup.BackendType.GLOO
    twin._register_backend(torch.device("cpu"), kind, group._get_backend(NPU))
    return twin.boxed()


def _collective(op, *args, **kwargs):
    npu.calls["collective"] += 1
    return compute_on_host(op, tree_map(_on_the_host, args), kwargs)


def _gather(*args, **kwargs):
    raise NotImplementedError("HCCL has no gather")


def register():
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once")  # that kernels are being replaced
        for name in _COLLECTIVES:
            kernel = functools.partial(_collective, getattr(torch.ops.c10d, name).default)
            library.impl(name, kernel, "PrivateUse1")
        library.impl("gather_", _gather, "PrivateUse1")
