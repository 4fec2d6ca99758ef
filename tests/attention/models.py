"""Compare a split, sharded stock model with the same model in one process."""

import pytest
import torch
import torch.distributed as dist

from dtrain_nb import ConfigError, FSDPConfig, fsdp_wrapper


def shard(model, strategy="FULL_SHARD", **options):
    return fsdp_wrapper(model, FSDPConfig(strategy, **{"mixed_precision_dtype": None, **options}))


def gradients(model):
    """All gradients as one vector, with zeros where there is none."""
    grads = [
        torch.zeros(p.shape) if p.grad is None else getattr(p.grad, "full_tensor", p.grad.detach)()
        for p in model.parameters()
        if p.requires_grad
    ]
    return torch.cat([grad.flatten().cpu() for grad in grads])


def relative(got, wanted):
    return float(((got - wanted).norm() / wanted.norm()).detach())


def mean_over_ranks(loss):
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def step_error(model, loss, plain, plain_loss):
    """After backward on both: the larger relative error, of the mean loss or of the gradients."""
    loss.backward()
    plain_loss.backward()
    pairs = (mean_over_ranks(loss), plain_loss), (gradients(model), gradients(plain))
    return float(torch.tensor([relative(*pair) for pair in pairs]).max())


def group_rows(sp, inputs):
    """This group's rows of a global batch."""

    def rows(name, value):
        if name.endswith(("img_ids", "txt_ids")) or not isinstance(value, torch.Tensor | list):
            return value
        size = len(value) // sp.data_size
        return value[sp.data_rank * size : (sp.data_rank + 1) * size]

    return {name: rows(name, value) for name, value in inputs.items()}


def refused(message):
    return pytest.raises(ConfigError, match=message)
