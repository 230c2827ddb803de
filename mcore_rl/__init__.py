"""SFT and GRPO for hybrid-attention models, on Megatron-Core, vLLM and Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mcore_rl.data.sample import Sample
    from mcore_rl.inference.sampler import Sampler
    from mcore_rl.recipe import load_recipe
    from mcore_rl.trainer.trainer import Trainer

__version__ = "0.1.0"
__all__ = ["Sample", "Sampler", "Trainer", "load_recipe"]
_HOMES = {
    "Sample": "data.sample",
    "Sampler": "inference.sampler",
    "Trainer": "trainer.trainer",
    "load_recipe": "recipe",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, as torch and Megatron take seconds that `mcore-rl --help` should not."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
