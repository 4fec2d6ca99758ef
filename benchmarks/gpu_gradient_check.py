"""`contain_invalid_grad` beside testing 1,000 gradients one by one, on a GPU."""

from benchmarks.gradient_check import measure
from benchmarks.report import report
from benchmarks.workloads import need_gpu

if __name__ == "__main__":
    need_gpu()
    report("gpu_gradient_check", *measure("cuda", 2**18, target=20), "cuda")
