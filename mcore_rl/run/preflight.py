"""The planner's check, before a run starts on this machine's GPUs."""

from dataclasses import replace
from typing import Any

import torch

from mcore_rl.errors import MEMORY_REMEDY, UserError
from mcore_rl.run.inputs import Inputs
from mcore_rl.utils.logs import log

DOUBT = 1.15
"""An estimate can be off by this much, so a recipe that misses by less only gets a warning."""


def check_memory(inputs: Inputs[Any], gpus: int, new_tokens: int | None = None) -> None:
    """`new_tokens` is given in RL."""
    if not torch.cuda.is_available():
        return
    from mcore_rl.planning.plan import Planner  # it imports Megatron

    recipe, total = inputs.recipe, torch.cuda.get_device_properties(0).total_memory
    rl, longest = new_tokens is not None, inputs.train.longest + (new_tokens or 0)
    batch = longest * recipe.train.batch_size * (recipe.rollout.n if rl else 1)
    train = replace(recipe.train, tokens_per_microbatch=min(recipe.train.tokens_per_microbatch, batch))

    def problems(slack: float) -> str:
        return " ".join(
            Planner(inputs.source.model, gpus, total * slack, rl, longest).plan(replace(recipe, train=train)).problems
        )

    if found := problems(1):
        if problems(DOUBT):
            raise UserError(f"The run would not fit. {found} {MEMORY_REMEDY}")
        log.warning(f"The run may not fit. {found}")
