"""A stand-in for torch_npu: an `npu` device and an `hccl` backend that compute on the CPU.

It loads with torch, as the real one does. It refuses what the real one is known to refuse or to
round in silence. It says nothing about speed, stream order, or which operators CANN lacks.
"""

import torch


def load():
    """The entry point that `import torch` calls."""
    if hasattr(torch, "npu"):
        return
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    from . import npu

    _setup_privateuseone_for_python_backend("npu", backend_module=npu)
    from . import hccl, tensors

    tensors.register()
    hccl.register()


def npu_rms_norm(x, gamma, epsilon=1e-6):
    """What diffusers calls wherever torch_npu is installed, whatever the tensor's device."""
    if x.device.type == "cpu" and not torch._subclasses.fake_tensor.is_fake(x):
        raise NotImplementedError("npu_rms_norm has no kernel for the CPU")
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (x.float() * scale * gamma).to(x.dtype), scale


def __getattr__(name):
    if name not in ("npu_fusion_attention", "npu_fusion_attention_grad"):
        raise AttributeError(name)

    def operator(*args, **kwargs):
        from tests.attention import npu_model

        from .tensors import compute_on_host

        npu.calls[name] += 1
        return compute_on_host(getattr(npu_model, name), args, kwargs)

    from . import npu

    return operator
