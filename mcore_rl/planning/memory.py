"""The memory of the fullest rank, on its GPU and on the host. docs/planning.md sets it beside measurements."""

import math
import re
from dataclasses import dataclass
from functools import cache

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.bridges.families import family_of
from mcore_rl.recipe import Recipe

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
    return 2 * sum(size for _, size, _, _ in _parameters(model)) / recipe.rollout.tp + SMALLEST_CACHE


def _stage(recipe: Recipe, model: Architecture, stage: int, tokens: int) -> Estimate:
    parallel, width = recipe.parallel, 2 if recipe.model.dtype == "bfloat16" else 4
    chunk_of = [chunk for chunk, count in enumerate(parallel.layers_per_stage or ()) for _ in range(count)]
    layers = [layer for layer, chunk in enumerate(chunk_of) if chunk % parallel.pp == stage]
    last, replicas = stage == parallel.pp - 1, (parallel.dp or 1) * parallel.cp
    expert_ranks = parallel.ep * parallel.etp

    held = updated = 0.0
    for name, size, split, expert in _parameters(model):
        if number := re.match(r"decoder\.layers\.(\d+)", name):
            here = int(number[1]) // 2 in layers
        else:
            here = stage == 0 or (last and model.tied_head) if name.startswith("embedding") else last
        if here:
            own = size / (expert_ranks if expert else parallel.tp if split else 1)
            held += own
            updated += own / (replicas * parallel.tp / expert_ranks if expert else replicas)
    state = updated * (12 if width == 2 else 8)

    on_host, recompute = recipe.train.optimizer_on_host, recipe.train.recompute
    kept, working, inputs = _activations(recipe, model, layers, tokens / parallel.cp)
    # A pipeline's early stages hold the activations of several micro-batches.
    in_flight = parallel.pp - stage if parallel.vpp == 1 else parallel.pp + (parallel.pp - 1 - 2 * stage) / parallel.vpp
    logits = min(HEAD_LOGITS / parallel.tp, tokens / parallel.cp * model.vocab_size / parallel.tp) if last else 0
    activations = (kept * in_flight + max(working, logits)) * width
    gpu = {"weights": held * width, "gradients": held * 4, "optimizer": 0 if on_host else state}
    host = {"optimizer": state * on_host, "activations": inputs * in_flight * width * (recompute == "offload")}
    return Estimate(gpu | {"activations": activations}, host)


def _activations(recipe: Recipe, model: Architecture, layers: list[int], tokens: float) -> tuple[float, float, float]:
    """Values kept for the backward pass, values that it adds at its peak, and the layers' inputs alone."""
    parallel, attention, recompute = recipe.parallel, model.attention, recipe.train.recompute
    stream = model.hidden_size / (parallel.tp if parallel.sp else 1)
    queries, keys = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    mixers = {"attention": ((7 if attention.gated else 3) * queries + 4 * keys) / parallel.tp}
    if gdn := model.gdn:
        mixers["gdn"] = (4 * gdn.key_channels + 5.5 * gdn.value_channels) / parallel.tp
    mlp = 3 * model.mlp_width / parallel.tp
    if moe := model.moe:
        routed = moe.top_k * (model.hidden_size * parallel.etp + 3 * model.mlp_width) + 2 * moe.experts
        mlp = (routed + 3 * moe.shared_width + model.hidden_size) / parallel.tp

    mixing = [mixers["gdn" if model.mixers[layer] == "gdn" else "attention"] for layer in layers]
    inputs, largest = 2 * len(layers) * stream, stream + max(*mixing, mlp)
    if recompute == "none":
        kept, working = inputs + sum(mixing) + len(layers) * (mlp + stream * bool(moe)), largest
    elif recompute == "selective":
        kept, working = inputs + sum(mixing), 2 * largest
    else:
        kept, working = inputs * (recompute == "full"), 2 * largest
    return (kept + 4 * stream) * tokens, working * tokens, inputs * tokens


@cache
def _parameters(model: Architecture) -> list[tuple[str, int, bool, bool]]:
    """For each: its name, its size, whether TP splits it, and whether it stacks experts."""
    return [
        (rule.parameter, math.prod(rule.shard_shape(1)) * (rule.experts or 1), bool(rule.split), bool(rule.experts))
        for rule in family_of(model.model_type).rules(model)
    ]
