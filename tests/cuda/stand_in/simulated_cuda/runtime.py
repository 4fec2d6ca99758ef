"""`torch.cuda`. Its Python code runs as it is, on these in place of a CUDA build's C++."""

import ctypes
from functools import partial
from types import SimpleNamespace

import torch
import torch.cuda.nccl

import simulated_cuda
from simulated_cuda import native

C = torch._C
has_context = (ctypes.c_bool * 4).in_dll(native, "has_context")
allocated, peak = ((ctypes.c_int64 * 4).in_dll(native, name) for name in ("allocated", "peak"))


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **ids):
        if ids:
            return super().__new__(cls, **ids)
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def set_device(index):
    """Since CUDA 12 this opens a context on the card, which takes about half a gigabyte."""
    C._accelerator_setDeviceIndex(index)
    has_context[index] = True


def exchange_device(index, select=set_device):
    before = C._accelerator_getDeviceIndex()
    if index not in (-1, before):
        select(index)
    return before


def set_stream(**ids):
    exchange_device(ids["device_index"])
    C._accelerator_setStream(torch.Stream(**ids))


def current_stream(index):
    stream = C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def properties(index):
    name, (major, minor), gib, _ = simulated_cuda.card
    sizes = {"total_memory": gib << 30, "multi_processor_count": 40}
    return SimpleNamespace(name=name, major=major, minor=minor, **sizes)


def memory_stats(index):
    figures = {"all": {"current": allocated[index], "peak": peak[index]}}
    return {"allocated_bytes": figures, "reserved_bytes": figures}


def free_and_total(index):
    total = properties(index).total_memory
    return total - allocated[index], total


def refuse_syncs(mode):
    ctypes.c_bool.in_dll(native, "refuse_syncs").value = mode == 2


def resize_storage(storage, size, stock=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return stock(storage, size)
    if size:  # raises what the allocator would, which can't pass through ctypes
        torch.empty(size, dtype=torch.uint8, device=storage.device)
    native.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_int64(size))
    return storage


def clone_storage(storage):
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.clone().untyped_storage()


def without_triton(function=None, stock=torch.compile, **options):
    """`torch.compile`, which traces and partitions as under inductor, but writes no kernels."""
    from torch._functorch import config

    config.graphsafe_rng_functionalization = False  # which needs CUDA's own generators
    return stock(function, **{"backend": "aot_eager", **options})


def install():
    generator = torch.Generator()  # for all cards, since a rank uses one
    ctypes.c_void_p.in_dll(native, "generator").value = generator._cdata
    ctypes.c_int64.in_dll(native, "capacity").value = simulated_cuda.card.gib << 30
    primitives = {
        "getDeviceCount": lambda: native.device_count(),
        "getDevice": C._accelerator_getDeviceIndex,
        "setDevice": set_device,
        "hasPrimaryContext": has_context.__getitem__,
        "getCurrentStream": current_stream,
        "getCurrentRawStream": lambda index: current_stream(index)[0],
        "getDefaultStream": lambda index: (0, *current_stream(index)[1:]),
        "setStream": set_stream,
        "synchronize": lambda: C._accelerator_synchronizeDevice(C._accelerator_getDeviceIndex()),
        "set_sync_debug_mode": refuse_syncs,
        "memoryStats": memory_stats,
        "resetPeakMemoryStats": lambda index: peak.__setitem__(index, allocated[index]),
        "emptyCache": lambda: None,
        "clearCublasWorkspaces": lambda: None,
    }
    vars(C).update({f"_cuda_{name}": function for name, function in primitives.items()})
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        default_generators=(generator,) * 4,
        cudart=lambda: SimpleNamespace(cudaMemGetInfo=free_and_total),
        _initialized=True,
        _get_device_properties=properties,
        _exchange_device=exchange_device,
        _maybe_exchange_device=partial(exchange_device, select=C._accelerator_setDeviceIndex),
    )
    torch.cuda.nccl.version = lambda: (2, 27, 0)
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    torch.backends.cudnn.version = lambda: simulated_cuda.card.cudnn
    torch.UntypedStorage.resize_ = resize_storage
    torch.UntypedStorage.clone = clone_storage
    torch.compile = without_triton
