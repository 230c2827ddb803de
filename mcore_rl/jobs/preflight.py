"""Fitting a run to this machine's GPUs before it starts. Other nodes are taken to be like this one."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from mcore_rl.distributed.devices import ranks_per_gpu
from mcore_rl.errors import MEMORY_REMEDY, UserError
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.jobs.dry_run import DryRun
from mcore_rl.jobs.teachers import teacher_models
from mcore_rl.model.activations import HEADROOM
from mcore_rl.planning.choice import choose, choose_engine, fp8_remedy
from mcore_rl.planning.engine import estimate_engine
from mcore_rl.planning.nodes import Cluster
from mcore_rl.planning.plan import Planner
from mcore_rl.recipe import Recipe
from mcore_rl.run.inputs import Inputs
from mcore_rl.utils.host_memory import total_bytes
from mcore_rl.utils.logs import log

DOUBT = 1.15
"""An estimate can be off by this much, so a recipe that misses by less only gets a warning."""


def local_cluster(gpus: int, samples: bool) -> Cluster | None:
    if not (gpus and torch.cuda.is_available()):
        return None
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or torch.cuda.device_count()
    local *= ranks_per_gpu() if samples else 1
    return Cluster(gpus, torch.cuda.get_device_properties(0).total_memory, local, total_bytes())


def fitted(
    inputs: Inputs[Any],
    cluster: Cluster,
    engine: Callable[[Recipe], EngineSpec | None] = lambda recipe: None,
    stored: dict[str, Any] | None = None,
    learns: bool = True,
    strictly: bool = False,
) -> Recipe:
    """Returns the recipe with the memory keys and the layout that it leaves out, or refuses it.

    `strictly` refuses it also if it fits only without headroom.
    """
    recipe, spec = inputs.recipe, engine(inputs.recipe)
    if not learns:
        recipe = choose_engine(recipe, cluster, engine, HEADROOM)
        if strictly and (spec := engine(recipe)) and estimate_engine(spec, cluster.gpu_bytes).problems(HEADROOM):
            raise UserError("The engine would not fit.")
        return recipe
    longest = inputs.train.longest
    if spec:  # the engine's context may be larger for the sake of validation alone
        longest = min(spec.context, recipe.rollout.longest_episode(recipe.data.max_length)) * (
            1 + recipe.algorithm.pairs
        )
    batch = longest * recipe.train.batch_size * (recipe.rollout.n if spec else 1)
    checks = DryRun(inputs.source, cluster, spec is not None, engine)
    prompt = inputs.train.median_length if spec else 0
    planner = Planner(inputs.source.model, cluster, longest, HEADROOM, teacher_models(recipe), batch, prompt)
    return chosen_or_refused(planner, checks, recipe, stored, strictly)


def chosen_or_refused(
    planner: Planner, checks: DryRun, recipe: Recipe, stored: dict[str, Any] | None = None, strictly: bool = False
) -> Recipe:
    cluster = planner.cluster
    if chosen := choose(planner, checks, recipe, stored):
        return chosen
    if strictly:
        raise UserError("The run would not fit.")
    if chosen := choose(exact := replace(planner, headroom=0), checks, recipe, stored):
        return chosen
    larger = replace(cluster, gpu_bytes=cluster.gpu_bytes * DOUBT, host_bytes=(cluster.host_bytes or 0) * DOUBT or None)
    chosen = choose(replace(exact, cluster=larger), checks, recipe)
    frugal = chosen or recipe.unless_set({"train.recompute": "full", "train.optimizer_on_host": True})
    spec = checks.engine(frugal)
    found = " ".join(
        exact.plan(checks.layout(frugal), estimate_engine(spec, cluster.gpu_bytes) if spec else None).problems
    )
    if not chosen:
        remedy = fp8_remedy(exact, checks, recipe) or ([MEMORY_REMEDY] if "A GPU needs" in found else [])
        raise UserError(" ".join(["The run would not fit.", found, *remedy]))
    log.warning(f"The run may not fit. {found}")
    return chosen
