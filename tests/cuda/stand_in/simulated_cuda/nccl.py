"""The `nccl` backend: gloo underneath, but for `cuda` tensors only, on the current stream."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map

from .kernels import before_kernel


class Backend(dist.ProcessGroupGloo):
    class Options:
        pass

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, getattr(options, "_timeout", options))


def on_the_host(argument):
    """For a process group, one that has the same backend but takes CPU tensors."""
    if not isinstance(argument, torch.ScriptObject) or argument._type().name() != "ProcessGroup":
        return argument
    group = dist.ProcessGroup.unbox(argument)
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    kind = dist.ProcessGroup.BackendType.GLOO
    twin._register_backend(torch.device("cpu"), kind, group._get_backend(torch.device("cuda")))
    return twin.boxed()


def collective(*args):
    for tensor in filter(torch.is_tensor, tree_leaves(args)):
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
    return tree_map(on_the_host, args)


def install():
    distributed_c10d._NCCL_AVAILABLE, distributed_c10d.ProcessGroupNCCL = True, Backend
    distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # DDP's timer is in CUDA builds only
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and name != "c10d::monitored_barrier_":
            before_kernel(name, collective)
