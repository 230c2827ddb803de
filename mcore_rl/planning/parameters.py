"""A model's parameters, counted for each layer and by the way that ranks divide them."""

import math
import re
from collections import Counter
from functools import cache
from typing import Any, Literal, NamedTuple

from mcore_rl.bridges.architecture import Architecture, Block
from mcore_rl.bridges.families import family_of
from mcore_rl.bridges.families.blocks import mtp, value_head
from mcore_rl.bridges.fp8_base import matrices
from mcore_rl.bridges.lora import Lora
from mcore_rl.model.lora_choice import adapters_for
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.schema import LoraConfig


class Kind(NamedTuple):
    place: int | Literal["embedding", "end"]
    """A layer's number, or `end` for all that follows the last layer."""
    split: bool
    """By TP."""
    expert: bool
    trained: bool
    fp8: bool


def trained_parameters(recipe: Recipe, model: Architecture) -> Counter[Kind]:
    """Counts those of the trainer, with the adapters and heads that the recipe adds."""
    lora = recipe.lora
    settings = lora.rank, None if lora.targets is None else tuple(lora.targets), lora.path, lora.base
    return _count(model, settings, bool(recipe.train.mtp_loss), recipe.has_critic)


def served_parameters(model: Architecture, drafts: bool) -> Counter[Kind]:
    """Counts those of an engine, with the MTP head if it drafts. That lies at the `end`."""
    return _count(model, (0, None, None, "bfloat16"), drafts, False)


@cache
def adapter_parameters(model: Architecture, rank: int) -> int:
    """Counts those of an adapter on all that can have one, for which vLLM makes room whatever the targets."""
    rules = family_of(model.model_type).rules(model)
    everything = Lora.new(rules, rank, None, [*Lora.new(rules, rank, None, None).targets, "lm_head"])
    return sum(math.prod(rule.shard_shape(1)) * (rule.experts or 1) for rule in everything.rules)


@cache
def _count(model: Architecture, settings: tuple[Any, ...], drafts: bool, critic: bool) -> Counter[Kind]:
    base, (rank, targets, path, dtype) = family_of(model.model_type).rules(model), settings
    lora = adapters_for(LoraConfig(rank, None, targets, path, dtype), base)
    in_fp8 = {rule.parameter for rule in matrices(base) if lora and lora.base == "fp8"}
    added = (lora.rules if lora else []) + mtp(model) * drafts + value_head(model) * critic
    counts, blocks = Counter[Kind](), model.blocks
    for rules, trained in ((base, not lora), (added, True)):
        for rule in rules:
            kind = Kind(
                _place(rule.parameter, blocks), bool(rule.split), bool(rule.experts), trained, rule.parameter in in_fp8
            )
            counts[kind] += math.prod(rule.shard_shape(1)) * (rule.experts or 1)
    return counts


def _place(name: str, blocks: list[Block]) -> int | Literal["embedding", "end"]:
    if number := re.match(r"decoder\.layers\.(\d+)", name):
        return blocks[int(number[1])].layer
    return "embedding" if name.startswith("embedding") else "end"
