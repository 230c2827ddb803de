"""The memory of a trainer's rank, on its GPU and on the host. docs/performance.md sets it beside measurements."""

import math
from collections import defaultdict
from dataclasses import dataclass

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.model.activations import Activations, stage_layers
from mcore_rl.planning.parameters import trained_parameters
from mcore_rl.recipe import Recipe

GIB = 2**30
EXPORT_BLOCKS = 2**28
FP8_BYTES = 1 + 4 / 128
"""Of a weight, with its part of a row's scales."""


@dataclass
class Estimate:
    """In bytes, at the peak of a step."""

    gpu: dict[str, float]
    host: dict[str, float]
    saved: float
    """The rank's shard of a checkpoint."""
    exporting: float
    """What an export takes of its GPU. A save takes nothing there."""
    recomputed: float = 0.0
    """The fraction of its mixers and MLPs."""
    in_fp8: float = 0.0
    """The part of its weights that is offloaded with the optimizer."""

    @property
    def peak(self) -> float:
        return sum(self.gpu.values())


def estimate_stages(recipe: Recipe, model: Architecture, tokens: int, room: float = 0.0) -> list[Estimate]:
    """Estimates a rank of each pipeline stage, for micro-batches of `tokens`. The layout has to be resolved.

    `room` is the bytes of a GPU that `train.recompute: auto` may fill.
    """
    return [_stage(recipe, model, stage, tokens, room) for stage in range(recipe.parallel.pp)]


def add_teacher(stages: list[Estimate], recipe: Recipe, model: Architecture, tokens: int) -> None:
    """Its weights wait on the host. On the GPU they take turns with the student's activations and other teachers."""
    for number, stage in enumerate(stages):
        activations, held = Activations(recipe, model, number), _weights(recipe, model, number, trains=False)
        weights = (held.whole + held.sharded) * activations.width
        stage.host["teacher"] = stage.host.get("teacher", 0) + weights
        own = weights + held.gathered + activations.peak_bytes(tokens, activations.named("offload"))
        passing = sum(size for name, size in stage.gpu.items() if name not in ("weights", "gradients", "optimizer"))
        if (excess := own - passing) > 0:
            stage.gpu["teacher"] = stage.gpu.get("teacher", 0) + excess


def _stage(recipe: Recipe, model: Architecture, stage: int, tokens: int, room: float) -> Estimate:
    activations, on_host = Activations(recipe, model, stage), recipe.train.optimizer_on_host
    held, width = _weights(recipe, model, stage), activations.width
    gpu = {"weights": held.whole * width + held.rows + held.in_fp8 * FP8_BYTES, "gradients": held.gradients}
    state = held.updated * 8 + held.masters * 4 * (width == 2)
    gpu |= {"optimizer": 0 if on_host else state} | ({"gathered": held.gathered} if held.gathered else {})
    gpu |= {"dequantised": held.dequantised} if held.in_fp8 else {}
    host = {"optimizer": state * on_host}

    recomputed = activations.named(recipe.train.recompute)
    if recipe.train.recompute == "auto":
        recomputed = activations.fewest(tokens, room - sum(gpu.values()))
    gpu["activations"] = activations.peak_bytes(tokens, recomputed)
    if recomputed.offloads:  # torch rounds each pinned tensor up to a power of two
        each = activations.stream * tokens / recipe.parallel.cp * width
        inputs = len(activations.kinds) - len(recomputed.remade)
        host["activations"] = inputs * activations.in_flight * 2 ** math.ceil(math.log2(each))

    # These do not coincide with the activations' peak, so only their excess over it counts.
    others = {"start-up": 4 * held.masters * (on_host and width == 2)}  # Megatron makes the master weights on the GPU
    if held.rows:  # the model is built whole, and then sharded
        others["start-up"] = max(others["start-up"], held.unsharded * width + gpu["activations"] - sum(gpu.values()))
    adapted = bool(recipe.lora.rank or recipe.lora.path)  # then the base is the reference, until a reset
    if recipe.has_reference and (recipe.algorithm.reference_reset_every or not adapted):
        host["reference"] = (held.whole + held.sharded) * width
        others["reference"] = gpu["weights"] + activations.working_bytes(tokens, bool(recomputed.blocks))
    if others[name := max(others, key=others.__getitem__)] > gpu["activations"]:
        gpu[name] = others[name] - gpu["activations"]
    counts = trained_parameters(recipe, model)
    adapters = sum(count for kind, count in counts.items() if kind.trained) if adapted else 0  # gathered whole, in fp32
    fraction = len(recomputed.blocks) / len(activations.kinds)
    return Estimate(gpu, host, 12 * held.updated, EXPORT_BLOCKS + 4 * adapters, fraction, held.in_fp8 * FP8_BYTES)


@dataclass
class _Held:
    """A rank's parameters, counted by what it keeps of them."""

    unsharded: float = 0.0
    """All that it would hold without FSDP."""
    whole: float = 0.0
    sharded: float = 0.0
    in_fp8: float = 0.0
    updated: float = 0.0
    masters: float = 0.0
    """Those of `updated` that are not FSDP's, whose rows are their own master weights."""
    rows: float = 0.0
    """The bytes of FSDP's rows. The next three are in bytes as well."""
    gradients: float = 0.0
    gathered: float = 0.0
    dequantised: float = 0.0


def _weights(recipe: Recipe, model: Architecture, stage: int, trains: bool = True) -> _Held:
    parallel, width, drafts = recipe.parallel, 2 if recipe.model.dtype == "bfloat16" else 4, recipe.train.mtp_loss > 0
    last, replicas = stage == parallel.pp - 1, (parallel.dp or 1) * parallel.cp
    expert_ranks, embeds = parallel.ep * parallel.etp, stage == 0 or (last and (model.tied_head or drafts))
    places = {*stage_layers(parallel, stage), *(["embedding"] if embeds else []), *(["end"] if last else [])}
    held, units, layers = _Held(), defaultdict[object, float](float), defaultdict[object, float](float)
    for (place, split, expert, learns, fp8), size in trained_parameters(recipe, model).items():
        if place not in places:
            continue
        trained = learns and trains
        own = size / (expert_ranks if expert else parallel.tp if split else 1)
        sharded = own / (replicas * parallel.tp / expert_ranks if expert else replicas)
        held.unsharded, held.updated = held.unsharded + own, held.updated + sharded * trained
        has_second_use = place == "embedding" and (model.tied_head or (drafts and parallel.pp > 1))
        if fp8:
            held.in_fp8 += own
            layers[place] += own * width
        elif parallel.fsdp and split and sharded < own and not has_second_use:
            held.sharded, held.rows = held.sharded + sharded, held.rows + sharded * (4 if trained else width)
            held.gradients += 4 * sharded * trained
            # A gathered weight and its gradient each have a copy. The head does not hold both copies at once.
            units[place] += own * (2 * width + (8 if isinstance(place, int) else 4) * trained)
        else:
            held.whole, held.masters = held.whole + own, held.masters + sharded * trained
            held.gradients += 4 * own * trained
    held.gathered, held.dequantised = max(units.values(), default=0), max(layers.values(), default=0)
    return held
