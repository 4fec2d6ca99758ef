"""The chunked loss by itself."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dtrain_nb.models.chunked_loss import summed_loss


class AsOnCuda(TorchDispatchMode):
    """CUDA casts both factors to their common dtype. A CPU spares one that has no dimensions."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mul.out:
            args = [factor.to(torch.result_type(*args)) for factor in args]
        return func(*args, **kwargs or {})


def test_a_loss_scale_beyond_fp16_gives_gradients_that_fit():
    torch.manual_seed(0)
    head, hidden = nn.Linear(64, 8).half().requires_grad_(False), torch.randn(1, 3, 64).half()
    loss = summed_loss(head, hidden.requires_grad_(), torch.tensor([[1, 2, 3]]), 8)
    (plain,) = torch.autograd.grad(loss, hidden, retain_graph=True)
    with AsOnCuda():
        (scaled,) = torch.autograd.grad(loss * 2**16, hidden)
    assert torch.equal(scaled.float(), plain.float() * 2**16)


@pytest.mark.gpu
def test_a_card_sums_a_half_precision_heads_gradient_in_fp32():
    def gradient(device, dtype):
        torch.manual_seed(0)
        head, hidden = nn.Linear(16, 32, bias=False).half(), torch.randn(1, 512, 16).half()
        targets = torch.randint(32, (1, 512)).to(device)
        summed_loss(head.to(device, dtype), hidden.to(device, dtype), targets, 32).backward()
        return head.weight.grad.float().cpu()

    exact = gradient("cpu", torch.float32)
    assert (gradient("cuda", torch.half) - exact).norm() < 5e-4 * exact.norm()
