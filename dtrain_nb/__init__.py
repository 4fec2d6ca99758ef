"""Train diffusion transformers and long-context language models from notebook cells"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that the notebook's kernel never has to import torch.
_HOMES = {
    "CheckpointError": "runtime.errors",
    "Checkpointer": "checkpoint.checkpointer",
    "ConfigError": "runtime.errors",
    "DiffusionFamily": "models.diffusion",
    "DtrainError": "runtime.errors",
    "EMA": "training.ema",
    "FSDPConfig": "sharding.config",
    "Pool": "pool.pool",
    "RankError": "runtime.errors",
    "SequenceParallel": "attention.parallel",
    "Trainer": "training.trainer",
    "adapters_off": "models.adapters",
    "between_steps": "training.steering",
    "causal_lm_loss": "training.objectives.language",
    "check_parity": "training.parity",
    "contain_invalid_grad": "training.update",
    "ddpm_loss": "training.objectives.diffusion",
    "decode_latents": "data.visual.decoding",
    "distillation_loss": "training.objectives.distillation",
    "dpo_loss": "training.objectives.preferences",
    "encode_images": "data.visual.encoding",
    "encode_text": "data.text.encoding",
    "encode_videos": "data.visual.encoding",
    "export_pretrained": "checkpoint.export.pretrained",
    "flow_matching_loss": "training.objectives.diffusion",
    "fsdp_wrapper": "sharding.wrapping.wrapper",
    "gathered": "sharding.gathering",
    "global_mean": "training.accumulation",
    "grpo_loss": "training.objectives.rewards",
    "init_distributed": "runtime.world",
    "is_distributed_training": "runtime.world",
    "launch": "pool.pool",
    "load_runs": "notebook.saved_runs",
    "load_sharded": "sharding.loading.loader",
    "log": "metrics.logger",
    "log_samples": "training.samples",
    "log_to": "metrics.logger",
    "make_loader": "data.loader",
    "make_rollouts": "training.rollouts.loader",
    "plan_memory": "sharding.planner.planner",
    "predict": "training.objectives.diffusion",
    "sample_rand": "data.sampler",
    "sample_randn": "data.sampler",
    "token_logprobs": "training.objectives.logprobs",
}

__all__ = [
    "EMA",
    "CheckpointError",
    "Checkpointer",
    "ConfigError",
    "DiffusionFamily",
    "DtrainError",
    "FSDPConfig",
    "Pool",
    "RankError",
    "SequenceParallel",
    "Trainer",
    "adapters_off",
    "between_steps",
    "causal_lm_loss",
    "check_parity",
    "contain_invalid_grad",
    "ddpm_loss",
    "decode_latents",
    "distillation_loss",
    "dpo_loss",
    "encode_images",
    "encode_text",
    "encode_videos",
    "export_pretrained",
    "flow_matching_loss",
    "fsdp_wrapper",
    "gathered",
    "global_mean",
    "grpo_loss",
    "init_distributed",
    "is_distributed_training",
    "launch",
    "load_runs",
    "load_sharded",
    "log",
    "log_samples",
    "log_to",
    "make_loader",
    "make_rollouts",
    "plan_memory",
    "predict",
    "sample_rand",
    "sample_randn",
    "token_logprobs",
]

if TYPE_CHECKING:
    from .attention.parallel import SequenceParallel
    from .checkpoint.checkpointer import Checkpointer
    from .checkpoint.export.pretrained import export_pretrained
    from .data.loader import make_loader
    from .data.sampler import sample_rand, sample_randn
    from .data.text.encoding import encode_text
    from .data.visual.decoding import decode_latents
    from .data.visual.encoding import encode_images, encode_videos
    from .metrics.logger import log, log_to
    from .models.adapters import adapters_off
    from .models.diffusion import DiffusionFamily
    from .notebook.saved_runs import load_runs
    from .pool.pool import Pool, launch
    from .runtime.errors import CheckpointError, ConfigError, DtrainError, RankError
    from .runtime.world import init_distributed, is_distributed_training
    from .sharding.config import FSDPConfig
    from .sharding.gathering import gathered
    from .sharding.loading.loader import load_sharded
    from .sharding.planner.planner import plan_memory
    from .sharding.wrapping.wrapper import fsdp_wrapper
    from .training.accumulation import global_mean
    from .training.ema import EMA
    from .training.objectives.diffusion import ddpm_loss, flow_matching_loss, predict
    from .training.objectives.distillation import distillation_loss
    from .training.objectives.language import causal_lm_loss
    from .training.objectives.logprobs import token_logprobs
    from .training.objectives.preferences import dpo_loss
    from .training.objectives.rewards import grpo_loss
    from .training.parity import check_parity
    from .training.rollouts.loader import make_rollouts
    from .training.samples import log_samples
    from .training.steering import between_steps
    from .training.trainer import Trainer
    from .training.update import contain_invalid_grad


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext dtrain_nb` calls."""
    from .notebook.magics import load

    load(shell)
