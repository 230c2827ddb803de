"""The typed recipe and its checks. Nothing here imports torch."""

from mcore_rl.recipe.checks import require
from mcore_rl.recipe.load import dump_recipe, load_recipe
from mcore_rl.recipe.schema import (
    DataConfig,
    ModelConfig,
    ParallelConfig,
    Recipe,
    RewardConfig,
    RolloutConfig,
    TrainConfig,
)

__all__ = [
    "DataConfig",
    "ModelConfig",
    "ParallelConfig",
    "Recipe",
    "RewardConfig",
    "RolloutConfig",
    "TrainConfig",
    "dump_recipe",
    "load_recipe",
    "require",
]
