"""Train diffusion transformers and long-context language models from notebook cells"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that the notebook's kernel never has to import torch.
_HOMES = {
    "CheckpointError": "runtime.errors",
    "Checkpointer": "checkpoint.checkpointer",
    "ConfigError": "runtime.errors",
    "DtrainError": "runtime.errors",
    "EMA": "training.ema",
    "FSDPConfig": "sharding.config",
    "Pool": "pool.pool",
    "RankError": "runtime.errors",
    "SequenceParallel": "attention.parallel",
    "Trainer": "training.trainer",
    "causal_lm_loss": "training.objectives",
    "check_parity": "training.parity",
    "contain_invalid_grad": "training.gradients",
    "ddpm_loss": "training.objectives",
    "encode_images": "training.encoding",
    "export_pretrained": "checkpoint.export",
    "flow_matching_loss": "training.objectives",
    "fsdp_wrapper": "sharding.wrapper",
    "global_mean": "training.means",
    "init_distributed": "runtime.world",
    "is_distributed_training": "runtime.world",
    "launch": "pool.pool",
    "load_sharded": "sharding.loading",
    "log": "runtime.metrics",
    "log_to": "runtime.metrics",
    "make_loader": "training.loader",
    "plan_memory": "sharding.planner",
    "sample_rand": "training.noise",
    "sample_randn": "training.noise",
}

__all__ = [
    "EMA",
    "CheckpointError",
    "Checkpointer",
    "ConfigError",
    "DtrainError",
    "FSDPConfig",
    "Pool",
    "RankError",
    "SequenceParallel",
    "Trainer",
    "causal_lm_loss",
    "check_parity",
    "contain_invalid_grad",
    "ddpm_loss",
    "encode_images",
    "export_pretrained",
    "flow_matching_loss",
    "fsdp_wrapper",
    "global_mean",
    "init_distributed",
    "is_distributed_training",
    "launch",
    "load_sharded",
    "log",
    "log_to",
    "make_loader",
    "plan_memory",
    "sample_rand",
    "sample_randn",
]

if TYPE_CHECKING:
    from .attention.parallel import SequenceParallel
    from .checkpoint.checkpointer import Checkpointer
    from .checkpoint.export import export_pretrained
    from .pool.pool import Pool, launch
    from .runtime.errors import CheckpointError, ConfigError, DtrainError, RankError
    from .runtime.metrics import log, log_to
    from .runtime.world import init_distributed, is_distributed_training
    from .sharding.config import FSDPConfig
    from .sharding.loading import load_sharded
    from .sharding.planner import plan_memory
    from .sharding.wrapper import fsdp_wrapper
    from .training.ema import EMA
    from .training.encoding import encode_images
    from .training.gradients import contain_invalid_grad
    from .training.loader import make_loader
    from .training.means import global_mean
    from .training.noise import sample_rand, sample_randn
    from .training.objectives import causal_lm_loss, ddpm_loss, flow_matching_loss
    from .training.parity import check_parity
    from .training.trainer import Trainer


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
