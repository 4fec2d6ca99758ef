"""`contain_invalid_grad` beside testing 1,000 gradients one by one."""

import time
from statistics import median

import torch

from benchmarks.report import Row, report
from dtrain_nb import contain_invalid_grad
from dtrain_nb.runtime.devices import synchronize

TENSORS = 1000


def one_by_one(optimizer):
    grads = (p.grad for group in optimizer.param_groups for p in group["params"])
    return any(grad.isnan().any() or grad.isinf().any() for grad in grads)


def measure(kind, size, target=None):
    device = torch.device(kind)
    parameters = [torch.nn.Parameter(torch.empty(size, device=device)) for _ in range(TENSORS)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.SGD(parameters)

    times = {contain_invalid_grad: [], one_by_one: []}
    for _ in range(21):
        for check, seconds in times.items():
            synchronize(device)
            start = time.perf_counter()
            assert not check(optimizer)
            seconds.append(time.perf_counter() - start)
    ours, peer = (1000 * median(seconds) for seconds in times.values())
    row = Row(f"Check {TENSORS:,} gradients", ours, peer, "tensor by tensor", "ms", target)
    method = (
        f"Finite fp32 gradients of {size:,} elements each, in one process with "
        f"{torch.get_num_threads()} CPU threads. Median of 21 alternating runs."
    )
    return [row], method


if __name__ == "__main__":
    report("gradient_check", *measure("cpu", 2**14))
