"""The memory of a trainer's rank, on its GPU and on the host. docs/planning.md sets it beside measurements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.model.mixers import MIXERS
from mcore_rl.planning.parameters import trained_parameters
from mcore_rl.recipe import Recipe

GIB = 2**30
HEAD_LOGITS = 1 << 30
EXPORT_BLOCKS = 2**28


@dataclass
class Estimate:
    """In bytes, at the peak of a step."""

    gpu: dict[str, float]
    host: dict[str, float]
    saved: float
    """The rank's share of a checkpoint."""
    exporting: float
    """What an export takes of its GPU. A save takes nothing there."""

    @property
    def peak(self) -> float:
        return sum(self.gpu.values())


def estimate_stages(recipe: Recipe, model: Architecture, tokens: int) -> list[Estimate]:
    """Estimates a rank of each pipeline stage, for micro-batches of `tokens`. The layout has to be resolved."""
    return [_stage(recipe, model, stage, tokens) for stage in range(recipe.parallel.pp)]


def add_teacher(stages: list[Estimate], recipe: Recipe, model: Architecture, tokens: int) -> None:
    """Its weights wait on the host. On the GPU they take turns with the student's activations and other teachers."""
    keeps_nothing = replace(recipe, train=replace(recipe.train, recompute="offload"))
    for stage, own in zip(stages, estimate_stages(keeps_nothing, model, tokens), strict=True):
        stage.host["teacher"] = stage.host.get("teacher", 0) + own.gpu["weights"]
        passing = sum(size for name, size in stage.gpu.items() if name not in ("weights", "gradients", "optimizer"))
        if (excess := own.gpu["weights"] + own.gpu["activations"] - passing) > 0:
            stage.gpu["teacher"] = stage.gpu.get("teacher", 0) + excess


def _stage(recipe: Recipe, model: Architecture, stage: int, tokens: int) -> Estimate:
    parallel, width = recipe.parallel, 2 if recipe.model.dtype == "bfloat16" else 4
    chunk_of = [chunk for chunk, count in enumerate(parallel.layers_per_stage or ()) for _ in range(count)]
    layers = [layer for layer, chunk in enumerate(chunk_of) if chunk % parallel.pp == stage]
    last, replicas = stage == parallel.pp - 1, (parallel.dp or 1) * parallel.cp
    expert_ranks = parallel.ep * parallel.etp

    held = learning = updated = 0.0
    embeds = stage == 0 or (last and (model.tied_head or recipe.train.mtp_loss > 0))
    places = {*layers, *["embedding"] * embeds, *["end"] * last}
    counts = trained_parameters(recipe, model)
    for (place, split, expert, trained), size in counts.items():
        if place in places:
            own = size / (expert_ranks if expert else parallel.tp if split else 1)
            held += own
            learning += own * trained
            updated += own * trained / (replicas * parallel.tp / expert_ranks if expert else replicas)
    state = updated * (12 if width == 2 else 8)

    on_host, recompute = recipe.train.optimizer_on_host, recipe.train.recompute
    blocks = [kind for layer, kind in model.blocks if layer in places]
    blocks += [model.mtp_mixer, model.layers[-1].feed_forward] * (last and recipe.train.mtp_loss > 0)
    kept, working, inputs = _activations(recipe, model, blocks, tokens / parallel.cp, last)
    # A pipeline's early stages hold the activations of several micro-batches.
    in_flight = parallel.pp - stage if parallel.vpp == 1 else parallel.pp + (parallel.pp - 1 - 2 * stage) / parallel.vpp
    logits = min(HEAD_LOGITS / parallel.tp, tokens / parallel.cp * model.vocab_size / parallel.tp) if last else 0
    activations = (kept * in_flight + max(working, logits)) * width
    gpu = {"weights": held * width, "gradients": learning * 4, "optimizer": 0 if on_host else state}
    host = {"optimizer": state * on_host}
    if recompute == "offload":  # torch rounds each pinned tensor up to a power of two
        host["activations"] = len(blocks) * in_flight * 2 ** math.ceil(math.log2(inputs * width / len(blocks)))

    # These do not coincide with the activations' peak, so only their excess over it counts.
    others = {"start-up": 4 * updated * (on_host and width == 2)}  # Megatron makes the master weights on the GPU
    adapted = bool(recipe.lora.rank or recipe.lora.path)  # then the base is the reference, until a reset
    if recipe.has_reference and (recipe.algorithm.reference_reset_every or not adapted):
        host["reference"] = held * width
        others["reference"] = (held + max(working, logits)) * width
    gpu["activations"] = activations
    if others[name := max(others, key=others.__getitem__)] > activations:
        gpu[name] = others[name] - activations
    adapters = sum(count for kind, count in counts.items() if kind.trained) if adapted else 0  # gathered whole, in fp32
    return Estimate(gpu, host, 12 * updated, EXPORT_BLOCKS + 4 * adapters)


def _activations(
    recipe: Recipe, model: Architecture, blocks: Sequence[str], tokens: float, last: bool
) -> tuple[float, float, float]:
    """Values kept for the backward pass, values that it adds at its peak, and the layers' inputs alone."""
    parallel, recompute = recipe.parallel, recipe.train.recompute
    stream = model.hidden_size / (parallel.tp if parallel.sp else 1)
    adapted = bool(recipe.lora.rank or recipe.lora.path)  # an adapter keeps its normalised input
    sizes = {"dense": model.mlp_matrices * model.dense_channels / parallel.tp + stream * adapted}
    if moe := model.moe:
        rows = moe.top_k * (moe.latent or model.hidden_size) * parallel.etp
        inner = model.mlp_matrices * (moe.top_k * model.mlp_width + moe.shared_width)
        sizes["moe"] = (rows + inner + 2 * moe.experts + model.hidden_size) / parallel.tp
    mlps = [sizes[kind] for kind in blocks if kind in sizes]
    mixing = [MIXERS[kind].activations(model) / parallel.tp + stream * adapted for kind in blocks if kind in MIXERS]
    inputs, largest = len(blocks) * stream, stream + max(mixing + mlps)
    if recompute == "none":
        kept, working = inputs + sum(mixing) + sum(mlps) + blocks.count("moe") * stream, largest
    elif recompute == "selective":
        kept, working = inputs + sum(mixing), 2 * largest
    else:
        kept, working = inputs * (recompute == "full"), 2 * largest
    heads = last * (6 * (recipe.train.mtp_loss > 0) + 2 * recipe.has_critic)
    return (kept + (4 + heads) * stream) * tokens, working * tokens, inputs * tokens
