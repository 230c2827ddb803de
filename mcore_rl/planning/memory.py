"""The memory of the fullest rank, on its GPU and on the host. docs/planning.md sets it beside measurements."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.bridges.families import family_of
from mcore_rl.bridges.families.blocks import mtp, value_head
from mcore_rl.model.additions import choose_lora
from mcore_rl.model.mixers import MIXERS
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.schema import LoraConfig

GIB = 2**30
RESERVE = 2 * GIB
"""For CUDA's context, NCCL's buffers and the allocator's gaps."""
HEAD_LOGITS = 1 << 30
SMALLEST_CACHE = 2 * GIB


@dataclass
class Estimate:
    """In bytes."""

    gpu: dict[str, float]
    host: dict[str, float]

    @property
    def peak(self) -> float:
        return sum(self.gpu.values())


def estimate(recipe: Recipe, model: Architecture, tokens: int) -> Estimate:
    """For micro-batches of `tokens`. The layout has to be resolved."""
    stages = (_stage(recipe, model, stage, tokens) for stage in range(recipe.parallel.pp))
    return max(stages, key=lambda one: one.peak)


def engine_need(recipe: Recipe, model: Architecture) -> float:
    """The least that vLLM needs on each of its GPUs."""
    served = _list_parameters(model, (0, None, None), bool(recipe.rollout.draft_tokens), False)
    return 2 * sum(one.size for one in served) / recipe.rollout.tp + SMALLEST_CACHE


def _stage(recipe: Recipe, model: Architecture, stage: int, tokens: int) -> Estimate:
    parallel, width = recipe.parallel, 2 if recipe.model.dtype == "bfloat16" else 4
    chunk_of = [chunk for chunk, count in enumerate(parallel.layers_per_stage or ()) for _ in range(count)]
    layers = [layer for layer, chunk in enumerate(chunk_of) if chunk % parallel.pp == stage]
    last, replicas = stage == parallel.pp - 1, (parallel.dp or 1) * parallel.cp
    expert_ranks = parallel.ep * parallel.etp

    held = learning = updated = 0.0
    embeds = stage == 0 or (last and (model.tied_head or recipe.train.mtp_loss > 0))
    for name, size, split, expert, trained in _parameters(recipe, model):
        if number := re.match(r"decoder\.layers\.(\d+)", name):
            here = int(number[1]) // 2 in layers
        else:
            here = embeds if name.startswith("embedding") else last
        if here:
            own = size / (expert_ranks if expert else parallel.tp if split else 1)
            held += own
            learning += own * trained
            updated += own * trained / (replicas * parallel.tp / expert_ranks if expert else replicas)
    state = updated * (12 if width == 2 else 8)

    on_host, recompute = recipe.train.optimizer_on_host, recipe.train.recompute
    mixers = [model.mixers[layer] for layer in layers] + ["attention"] * (last and recipe.train.mtp_loss > 0)
    kept, working, inputs = _activations(recipe, model, mixers, tokens / parallel.cp, last)
    # A pipeline's early stages hold the activations of several micro-batches.
    in_flight = parallel.pp - stage if parallel.vpp == 1 else parallel.pp + (parallel.pp - 1 - 2 * stage) / parallel.vpp
    logits = min(HEAD_LOGITS / parallel.tp, tokens / parallel.cp * model.vocab_size / parallel.tp) if last else 0
    activations = (kept * in_flight + max(working, logits)) * width
    gpu = {"weights": held * width, "gradients": learning * 4, "optimizer": 0 if on_host else state}
    host = {"optimizer": state * on_host, "activations": inputs * in_flight * width * (recompute == "offload")}
    gpu["activations"] = activations
    if on_host and width == 2 and 4 * updated > activations:  # Megatron makes the master weights on the GPU
        gpu["start-up"] = 4 * updated - activations
    return Estimate(gpu, host)


def _activations(
    recipe: Recipe, model: Architecture, layers: Sequence[str], tokens: float, last: bool
) -> tuple[float, float, float]:
    """Values kept for the backward pass, values that it adds at its peak, and the layers' inputs alone."""
    parallel, recompute = recipe.parallel, recipe.train.recompute
    stream = model.hidden_size / (parallel.tp if parallel.sp else 1)
    mlp = 3 * model.mlp_width / parallel.tp
    if moe := model.moe:
        routed = moe.top_k * (model.hidden_size * parallel.etp + 3 * model.mlp_width) + 2 * moe.experts
        mlp = (routed + 3 * moe.shared_width + model.hidden_size) / parallel.tp

    adapted = bool(recipe.lora.rank or recipe.lora.path)  # an adapter keeps its normalised input
    mlp += stream * (adapted and not moe)
    mixing = [MIXERS[layer].activations(model) / parallel.tp + stream * adapted for layer in layers]
    inputs, largest = 2 * len(layers) * stream, stream + max(*mixing, mlp)
    if recompute == "none":
        kept, working = inputs + sum(mixing) + len(layers) * (mlp + stream * bool(moe)), largest
    elif recompute == "selective":
        kept, working = inputs + sum(mixing), 2 * largest
    else:
        kept, working = inputs * (recompute == "full"), 2 * largest
    heads = last * (6 * (recipe.train.mtp_loss > 0) + 2 * recipe.has_critic)
    return (kept + (4 + heads) * stream) * tokens, working * tokens, inputs * tokens


class _Parameter(NamedTuple):
    name: str
    size: int
    split: bool
    """By TP."""
    expert: bool
    trained: bool


def _parameters(recipe: Recipe, model: Architecture) -> list[_Parameter]:
    lora = recipe.lora
    settings = lora.rank, None if lora.targets is None else tuple(lora.targets), lora.path
    return _list_parameters(model, settings, bool(recipe.train.mtp_loss), recipe.has_critic)


@cache
def _list_parameters(model: Architecture, settings: tuple[Any, ...], drafts: bool, critic: bool) -> list[_Parameter]:
    base, (rank, targets, path) = family_of(model.model_type).rules(model), settings
    lora = choose_lora(LoraConfig(rank, None, targets, path), base)
    added = (lora.rules if lora else []) + mtp(model) * drafts + value_head(model) * critic
    return [
        _Parameter(r.parameter, math.prod(r.shard_shape(1)) * (r.experts or 1), bool(r.split), bool(r.experts), trained)
        for rules, trained in ((base, not lora), (added, True))
        for r in rules
    ]
