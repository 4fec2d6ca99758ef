"""`torch.npu`, with names that the real module has. Every process calls its own card npu:0."""

import os
import traceback
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import torch

calls = Counter()  # how often the tests' points of interest were reached
generator = torch.Generator()
selected = None
busy = False  # while true, no event has happened yet
waits = []  # each time that the host would have waited for the device: why, and where
queued = finished = 0  # how many operators were launched, and how many of them were waited for


def wait(reason):
    global finished
    callers = (f for f in traceback.extract_stack() if "/torch" not in f.filename)
    waits.append(f"{reason} in {[*callers][-1].name}")
    finished = queued


def device_count():
    visible = [int(i) for i in os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0,1,2,3").split(",")]
    return len(visible) if visible == sorted(set(visible)) else 0


def set_device(device):
    global selected
    selected = device if isinstance(device, int) else torch.device(device).index


def current_device():
    return 0


def is_available():
    return device_count() > 0


def is_initialized():
    return selected is not None


def _is_in_bad_fork():
    return False


def is_bf16_supported():
    return True


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def get_device_name(device=None):
    return "stand-in"


def get_device_properties(device=None):
    return SimpleNamespace(name="stand-in", total_memory=64 * 2**30)


def memory_allocated(device=None):
    return 2**30


memory_reserved = memory_allocated


def mem_get_info(device=None):
    return 63 * 2**30, 64 * 2**30


def max_memory_allocated(device=None):
    return 2 * 2**30


def empty_cache():
    pass


def synchronize(device=None):
    calls["synchronize"] += 1
    wait("a sync")


def manual_seed(seed):
    generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device="npu"):
    return generator.get_state()


def set_rng_state(state, device="npu"):
    generator.set_state(state)


def device(device):
    return nullcontext()


def stream(stream):
    return nullcontext()


def current_stream(device=None):
    return Stream()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.record()

    def record(self, stream=None):
        self.after = queued

    def wait(self, stream=None):
        pass

    def query(self):
        return not busy

    def synchronize(self):
        calls["synchronize"] += busy
        if self.after > finished:
            wait("an event")


class Stream:
    def __init__(self, device=None, priority=0):
        pass

    def record_event(self, event=None):
        return event or Event()

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        synchronize()
