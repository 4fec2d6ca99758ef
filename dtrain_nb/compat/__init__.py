"""Helpers that training scripts commonly carry, under the names by which they are known"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names load on first use: some need transformers, which is optional.
_HOMES = {
    "Accelerator": "compat.stand_ins",
    "AutoModelForCausalLM": "compat.stand_ins",
    "CrossEntropyLoss": "compat.stand_ins",
    "Qwen2ForCausalLM_RingAttn": "compat.stand_ins",
    "apply_seq_parallel_monkey_patch": "compat.easy_context",
    "apply_unsloth_offloaded_gradient_checkpoint_monkey_patch": "compat.easy_context",
    "contain_invalid_grad": "training.update",
    "deepspeed_zero_init_disabled_context_manager": "compat.script_helpers",
    "import_from_transformers_modules": "compat.script_helpers",
    "is_distributed_training": "runtime.world",
    "patch_npu_diffusers_get_1d_rotary_pos_embed": "runtime.devices",
    "patch_npu_record_stream": "compat.script_helpers",
    "prepare_dataloader": "compat.easy_context",
    "prepare_seq_parallel_inputs": "compat.easy_context",
    "remove_excess_checkpoints": "compat.script_helpers",
}

__all__ = [
    "Accelerator",
    "AutoModelForCausalLM",
    "CrossEntropyLoss",
    "Qwen2ForCausalLM_RingAttn",
    "apply_seq_parallel_monkey_patch",
    "apply_unsloth_offloaded_gradient_checkpoint_monkey_patch",
    "contain_invalid_grad",
    "deepspeed_zero_init_disabled_context_manager",
    "import_from_transformers_modules",
    "is_distributed_training",
    "patch_npu_diffusers_get_1d_rotary_pos_embed",
    "patch_npu_record_stream",
    "prepare_dataloader",
    "prepare_seq_parallel_inputs",
    "remove_excess_checkpoints",
]

if TYPE_CHECKING:
    from ..runtime.devices import patch_npu_diffusers_get_1d_rotary_pos_embed
    from ..runtime.world import is_distributed_training
    from ..training.update import contain_invalid_grad
    from .easy_context import (
        apply_seq_parallel_monkey_patch,
        apply_unsloth_offloaded_gradient_checkpoint_monkey_patch,
        prepare_dataloader,
        prepare_seq_parallel_inputs,
    )
    from .script_helpers import import_from_transformers_modules
    from .script_helpers import remove_excess_checkpoints
    from .stand_ins import Qwen2ForCausalLM_RingAttn
    from .script_helpers import patch_npu_record_stream
    from .stand_ins import Accelerator, AutoModelForCausalLM, CrossEntropyLoss
    from .script_helpers import deepspeed_zero_init_disabled_context_manager


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"dtrain_nb.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
