"""Whether a recipe fits its GPUs, and which layouts would."""

from dataclasses import dataclass, replace
from itertools import product

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.distributed.placement import count_engines, trainer_gpus
from mcore_rl.errors import UserError
from mcore_rl.planning.memory import GIB, RESERVE, Estimate, engine_need, estimate
from mcore_rl.recipe import ParallelConfig, Recipe
from mcore_rl.recipe.layout import check_fp8, resolve_layout

NODE = 8
"""TP and CP stay within so many GPUs."""
_RECOMPUTE_COST = {"none": 1.0, "selective": 1.12, "full": 1.3, "offload": 1.45}


@dataclass
class Plan:
    recipe: Recipe
    """With its layout resolved."""
    memory: Estimate
    problems: list[str]


@dataclass
class Planner:
    model: Architecture
    gpus: int
    gpu_bytes: float
    rl: bool
    longest: int
    """The most tokens in a sample."""

    def plan(self, recipe: Recipe) -> Plan:
        """Raises UserError for a layout that cannot be."""
        rollout = recipe.rollout
        devices = trainer_gpus(rollout, self.gpus) if self.rl else self.gpus
        recipe = replace(recipe, parallel=resolve_layout(recipe.parallel, self.model, devices))
        if recipe.model.fp8:
            check_fp8(recipe.parallel.tp, self.model)
        if (recipe.train.mtp_loss or rollout.draft_tokens) and not self.model.mtp_layers:
            raise UserError("The model has no MTP head. Set train.mtp_loss and rollout.draft_tokens to 0.")
        memory, problems = estimate(recipe, self.model, max(recipe.train.tokens_per_microbatch, self.longest)), []
        if self.rl:
            count_engines(rollout, devices or 1, on_gpu=True)
            problems += self._add_engine(recipe, memory)
        if (need := memory.peak + RESERVE) > self.gpu_bytes:
            problems.append(f"A GPU needs {need / GIB:.1f} GiB while training, and has {self.gpu_bytes / GIB:.1f}.")
        return Plan(recipe, memory, problems)

    def proposals(self, recipe: Recipe, count: int = 5) -> list[Plan]:
        """Layouts that fit, those likely to be fastest first; for each, the cheapest settings that make it fit."""
        plans, sizes = [], [2**power for power in range(self.gpus.bit_length())]
        stages = [n for n in range(1, len(self.model.mixers) + 1) if self.gpus % n == 0]
        for tp, cp, pp, ep in product(sizes, sizes, stages, sizes if self.model.moe else [1]):
            if tp * cp > NODE:
                continue
            for on_host, recompute in product((False, True), _RECOMPUTE_COST):
                train = replace(recipe.train, recompute=recompute, optimizer_on_host=on_host)
                try:
                    plan = self.plan(replace(recipe, parallel=ParallelConfig(tp, pp, cp, ep), train=train))
                except UserError:
                    break
                if not plan.problems:
                    plans.append(plan)
                    break
        return sorted(plans, key=lambda plan: _cost(plan.recipe))[:count]

    def _add_engine(self, recipe: Recipe, memory: Estimate) -> list[str]:
        rollout, problems = recipe.rollout, []
        share, need = rollout.gpu_memory * self.gpu_bytes, engine_need(recipe, self.model)
        if share < need:
            problems.append(f"vLLM needs {need / GIB:.1f} GiB a GPU. Raise rollout.tp or rollout.gpu_memory.")
        if not rollout.colocate:
            return problems
        memory.gpu["weight buckets"] = rollout.bucket_mib * 2**20
        if not rollout.sleeps:
            memory.gpu["vLLM"] = share
            return problems
        memory.gpu["vLLM, asleep"] = RESERVE
        room = self.gpu_bytes - share - 2 * RESERVE - memory.gpu["weights"]
        crowded = memory.gpu["gradients"] + memory.gpu["optimizer"] > room
        if crowded if rollout.offload is None else rollout.offload:
            memory.host["optimizer"] += memory.gpu["optimizer"]
        if room < 0 or (crowded and rollout.offload is False):
            problems.append("vLLM, awake, does not fit beside the trainer. Lower rollout.gpu_memory.")
        return problems


def _cost(recipe: Recipe) -> float:
    """A rule of thumb for the time of a step, never measured on several GPUs."""
    parallel = recipe.parallel
    traffic = 0.08 * (parallel.tp.bit_length() - 1) + 0.05 * (parallel.cp.bit_length() - 1)
    traffic += 0.03 * (parallel.ep.bit_length() - 1) + 0.15 * (parallel.ep > NODE) + 0.06 * (parallel.pp - 1)
    return (1 + traffic) * _RECOMPUTE_COST[recipe.train.recompute] * (1.5 if recipe.train.optimizer_on_host else 1)


def overrides(recipe: Recipe) -> str:
    sizes = [f"parallel.{name}={getattr(recipe.parallel, name)}" for name in ("tp", "pp", "cp", "ep", "dp")]
    on_host = ["train.optimizer_on_host=true"] * recipe.train.optimizer_on_host
    return " ".join([*sizes, f"train.recompute={recipe.train.recompute}", *on_host])
