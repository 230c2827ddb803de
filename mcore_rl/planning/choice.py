"""The memory keys and the layout that a recipe leaves to us: of those that fit, the likely fastest."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

from mcore_rl.errors import UserError
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.planning.engine import EngineEstimate, estimate_engine
from mcore_rl.planning.nodes import Cluster, nodes_spanned
from mcore_rl.planning.plan import Plan, Planner
from mcore_rl.planning.proposals import Checks, engine_shapes, layout_cost, layouts
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.schema import KEYS

LAYOUT = [key for key in KEYS if key.startswith("parallel.")]
TRAINER = ("train.recompute", "train.tokens_per_microbatch", "train.optimizer_on_host")
ENGINE = ("rollout.gpu_memory", "rollout.max_sequences", "rollout.tp", "rollout.pp")
MICRO_BATCHES = (16384, 8192, 4096)
FRACTIONS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.4, 0.3, 0.2)
ALONE = 0.85
"""The most that an engine takes of a GPU that it has to itself."""
OFFLOAD_COST, HOST_COST = 1.1, 1.5


def choose(planner: Planner, checks: Checks, recipe: Recipe, stored: dict[str, Any] | None = None) -> Recipe | None:
    """Changes no key that the user has set. A `stored` run keeps its values if they still fit."""
    is_free = not any(map(recipe.is_set, LAYOUT))
    if stored:
        kept = [key for key in (*TRAINER, *ENGINE, *(LAYOUT if is_free else ())) if key in stored]
        resumed = recipe.unless_set({key: stored[key] for key in kept if key not in ("parallel.dp", "parallel.sp")})
        with suppress(UserError):
            spec = checks.engine(resumed)
            engine = estimate_engine(spec, planner.cluster.gpu_bytes) if spec else None
            if not planner.plan(checks.layout(resumed), engine).problems:
                return resumed
    best: tuple[float, Recipe] | None = None
    for shaped in _shapes(recipe, planner.cluster):
        before, traffic = best, 1 + 0.1 * math.log2(shaped.rollout.ranks)
        try:
            resolved = sorted(layouts(planner, checks, shaped), key=layout_cost) if is_free else [checks.layout(shaped)]
            options = list(_engines(planner, checks, shaped))
        except UserError:
            if shaped is recipe:
                raise
            continue
        for (values, engine, waiting), layout in product(options, resolved):
            floor = waiting * traffic * layout_cost(layout) * _crossing_cost(planner, layout, engine)
            if (not best or floor < best[0]) and (plan := _cheapest(planner, layout.with_values(values), engine)):
                cost = floor * _savings_cost(planner, plan)
                best = (cost, plan.recipe) if not best or cost < best[0] else best
        if before and best is before:  # larger engines have stopped paying
            break
    sizes = ("parallel.tp", "parallel.pp", "parallel.cp", "parallel.ep") if is_free else ()
    return recipe.with_values({key: best[1].get(key) for key in (*TRAINER, *ENGINE, *sizes)}) if best else None


def fp8_remedy(planner: Planner, checks: Checks, recipe: Recipe) -> list[str]:
    """For a recipe that does not fit. The FP8 base changes the model, so it is only ever suggested."""
    with suppress(UserError):
        if recipe.has_lora and choose(planner, checks, recipe.with_values({"lora.base": "fp8"})):
            return ["It fits with lora.base=fp8, which rounds the frozen layers."]
    return []


def choose_engine(recipe: Recipe, cluster: Cluster, engine_of: Any, headroom: float) -> Recipe:
    """For a job without a trainer."""
    for shaped in _shapes(recipe, cluster):
        for fraction in (recipe.rollout.gpu_memory, ALONE):
            with suppress(UserError):
                values, engine = _sized(
                    shaped.unless_set({"rollout.gpu_memory": fraction}), cluster, engine_of, headroom
                )
                if (
                    engine
                    and not engine.problems(headroom)
                    and (fraction == ALONE or engine.sequences >= engine.max_sequences)
                ):
                    return shaped.with_values(values)
    return recipe


def _shapes(recipe: Recipe, cluster: Cluster) -> Iterator[Recipe]:
    """Yields the recipe and, if its engines' shape is ours to choose, larger ones."""
    yield recipe
    if recipe.rollout.colocate and not any(map(recipe.is_set, ("rollout.tp", "rollout.pp", "rollout.engines"))):
        for tp, pp in engine_shapes(cluster)[1:]:
            yield recipe.with_values({"rollout.tp": tp, "rollout.pp": pp})


def _engines(
    planner: Planner, checks: Checks, recipe: Recipe
) -> Iterator[tuple[dict[str, Any], EngineEstimate | None, float]]:
    """Yields the engines that would start, each with the cost of a cache that holds only some of a step's episodes."""
    rollout = recipe.rollout
    for fraction in [rollout.gpu_memory] if recipe.is_set("rollout.gpu_memory") else FRACTIONS:
        sized = recipe.with_values({"rollout.gpu_memory": fraction})
        values, engine = _sized(sized, planner.cluster, checks.engine, planner.headroom)
        if not engine:
            yield {}, None, 1.0
            return
        engines = rollout.engines or (max(1, planner.cluster.gpus // rollout.ranks) if rollout.colocate else 1)
        wanted = min(rollout.max_sequences, math.ceil(recipe.train.batch_size * rollout.n / engines))
        if not engine.problems(planner.headroom):
            yield values, engine, math.sqrt(max(1, wanted / max(1, min(engine.sequences, engine.max_sequences))))


def _sized(
    recipe: Recipe, cluster: Cluster, engine_of: Any, headroom: float
) -> tuple[dict[str, Any], EngineEstimate | None]:
    """Lowers the engine's concurrency to its blocks of cache, as vLLM's CUDA graphs need."""
    spec: EngineSpec | None = engine_of(recipe)
    if not spec:
        return {}, None
    engine = estimate_engine(spec, cluster.gpu_bytes)
    most = max(1, int(engine.blocks * (1 - headroom)))
    if engine.captures_states and most < recipe.rollout.max_sequences and not recipe.is_set("rollout.max_sequences"):
        recipe = recipe.with_values({"rollout.max_sequences": most // 16 * 16 or most})
        engine = estimate_engine(engine_of(recipe), cluster.gpu_bytes)
    return {key: recipe.get(key) for key in ENGINE}, engine


def _cheapest(planner: Planner, recipe: Recipe, engine: EngineEstimate | None) -> Plan | None:
    def options(key: str, *values: Any) -> tuple[Any, ...]:
        return (recipe.get(key),) if recipe.is_set(key) else values

    recomputing = ("auto",) if recipe.model.backend == "native" else ("selective", "full", "offload")
    sizes, modes = options(TRAINER[1], *_sizes(planner, recipe)), options(TRAINER[0], "none", *recomputing)
    places = options(TRAINER[2], False, True)

    def plan(*values: Any) -> Plan | None:
        made = planner.plan(recipe.with_values(dict(zip(TRAINER, values, strict=True))), engine)
        return None if made.problems or made.peak > planner.cluster.gpu_bytes * (1 - planner.headroom) else made

    for on_host in places:
        if (first := plan(modes[0], sizes[0], on_host)) and not first.recomputed:
            return first
        if plan(modes[-1], sizes[-1], on_host):
            plans = (plan(mode, size, on_host) for mode, size in product(modes, sizes))
            return min(filter(None, plans), key=partial(_savings_cost, planner))
    return None


def _sizes(planner: Planner, recipe: Recipe) -> list[int]:
    """Returns the micro-batches to try, the largest first. Behind a long prompt, some hold more of its group."""
    rollout = recipe.rollout
    for_groups = (planner.prompt + rollout.n * rollout.max_new_tokens // parts for parts in (1, 2, 4))
    larger = {math.ceil(size / 1024) * 1024 for size in for_groups if size > MICRO_BATCHES[0]}
    is_worthwhile = _repetition(planner, recipe, MICRO_BATCHES[0]) > 1.2
    return sorted({*MICRO_BATCHES, *(larger if is_worthwhile else ())}, reverse=True)


def _repetition(planner: Planner, recipe: Recipe, size: int) -> float:
    """Returns a group's tokens over their least number, as each of its micro-batches computes the prompt again."""
    if recipe.train.share_prefixes is False or recipe.data.layout == "padded":
        return 1.0
    prompt, count, response = planner.prompt, recipe.rollout.n, recipe.rollout.max_new_tokens / 2
    copies = math.ceil(count / max(1, (size - prompt) // response))
    return (copies * prompt + count * response) / (prompt + count * response)


def _savings_cost(planner: Planner, plan: Plan) -> float:
    """Like the other costs here, it is a rule of thumb. CP makes a rank's GEMMs as small as a smaller batch does."""
    train = plan.recipe.train
    state = HOST_COST if train.optimizer_on_host else OFFLOAD_COST if plan.offloads and not plan.recipe.has_lora else 1
    own = max(train.tokens_per_microbatch, planner.longest) / plan.recipe.parallel.cp
    halvings = max(0, math.log2(MICRO_BATCHES[0] / own))
    # Each micro-batch reads all experts. With adapters it has more kernels and less work, and waits for the host.
    smallness = 0.06 if planner.model.moe or plan.recipe.has_lora else 0.02
    again = 0.45 if plan.recipe.has_lora else 0.3  # without the weights' gradients, the forward pass is half the work
    repeated = _repetition(planner, plan.recipe, train.tokens_per_microbatch)
    return (1 + smallness * halvings**2) * (1 + again * plan.recomputed) * state * repeated


def _crossing_cost(planner: Planner, layout: Recipe, engine: EngineEstimate | None) -> float:
    spans = nodes_spanned(layout, planner.cluster.arrange(layout, engine is not None))
    return math.prod(cost for name, cost in (("TP", 3.0), ("EP", 1.5), ("CP", 1.2)) if spans[name] > 1)
