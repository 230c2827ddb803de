"""This project's Trainer, as a contender."""

from pathlib import Path
from typing import Any

from benchmarks.workload import PACK, RandomSource
from mcore_rl.data.sample import Sample
from mcore_rl.recipe import load_recipe
from mcore_rl.utils.logs import hush_megatron


class Ours:
    def __init__(self, folder: Path, config: dict[str, Any], overrides: list[str]) -> None:
        hush_megatron()
        from mcore_rl.trainer import Trainer

        recipe = load_recipe(None, [f"train.tokens_per_microbatch={PACK}", *overrides])
        self.trainer = Trainer(recipe, RandomSource(folder, config))

    def forward_backward(self, samples: list[Sample]) -> float:
        return self.trainer.forward_backward(samples).loss

    def make_optimizer(self) -> Any:
        return self.trainer.step
