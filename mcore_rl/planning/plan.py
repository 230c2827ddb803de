"""Whether a recipe fits its GPUs in every phase of a run, and its nodes' host memory."""

from collections import defaultdict
from dataclasses import dataclass

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.distributed.placement import count_engines
from mcore_rl.planning.engine import EngineEstimate
from mcore_rl.planning.memory import GIB, Estimate, estimate_stages
from mcore_rl.planning.nodes import Cluster
from mcore_rl.planning.transfers import export_bytes, receiver_bytes, sender_bytes
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.layout import world_size
from mcore_rl.weight_sync.sync import SPARE_MEMORY

HEADROOM = 0.1
"""The share of memory that a plan leaves free, for the error of its estimates and for unevenly loaded experts."""
RESERVE = 2 * GIB
"""On a GPU, for a process's CUDA context, NCCL's buffers and the allocator's gaps."""
PROCESS = 4 * GIB
"""On the host, for a rank's or an engine worker's Python, torch and CUDA."""

type Parts = dict[str, float]
"""Bytes, by what they hold."""


@dataclass
class Plan:
    recipe: Recipe
    """With its layout resolved."""
    phases: dict[str, Parts]
    """The trainer's fullest GPU in a `step`, a `push` and an `export`."""
    host: Parts
    """The fullest node."""
    save_copy: float
    """What a node needs besides, for saves to go on in the background. Without it they make the next step wait."""
    engine: EngineEstimate | None
    problems: list[str]

    @property
    def peak(self) -> float:
        return max(map(total, self.phases.values()))


def total(parts: Parts) -> float:
    return sum(parts.values())


@dataclass
class Planner:
    model: Architecture
    cluster: Cluster
    longest: int
    """The most tokens in a sample."""
    headroom: float = HEADROOM

    def plan(self, recipe: Recipe, engine: EngineEstimate | None = None) -> Plan:
        """Takes a recipe that has passed the run's checks, and in RL the estimate of its engines."""
        stages = estimate_stages(recipe, self.model, max(recipe.train.tokens_per_microbatch, self.longest))
        offloads = engine is not None and self._offloads(recipe, stages)
        phases = self._phases(recipe, stages, engine, offloads)
        plan = Plan(recipe, phases, *self._host(recipe, stages, engine, offloads), engine, [])
        if engine:
            plan.problems += self.engine_problems(recipe, engine)
        plan.problems += self._gpu_problems(plan, offloads) + self._host_problems(plan)
        return plan

    def engine_problems(self, recipe: Recipe, engine: EngineEstimate) -> list[str]:
        """Those that no layout of the trainer would mend. vLLM measures what it takes, so that needs no headroom."""
        problems, need = engine.problems(self.headroom), total(engine.gpu) + receiver_bytes(recipe, self.model)
        if not problems and need > (have := self.cluster.gpu_bytes):
            return [
                f"An engine's GPU needs {need / GIB:.1f} GiB during a push, and has {have / GIB:.1f}. "
                "Lower rollout.gpu_memory or rollout.bucket_mib."
            ]
        return problems

    def _offloads(self, recipe: Recipe, stages: list[Estimate]) -> bool:
        """Foresees whether the run moves the optimizer's state to the host between updates."""
        rollout = recipe.rollout
        if not rollout.colocate or rollout.offload is not None:
            return bool(rollout.colocate and rollout.offload)
        held = max(total(_lasting(stage)) for stage in stages) + RESERVE
        return 1 - held / self.cluster.gpu_bytes < rollout.gpu_memory + SPARE_MEMORY

    def _phases(
        self, recipe: Recipe, stages: list[Estimate], engine: EngineEstimate | None, offloads: bool
    ) -> dict[str, Parts]:
        step = dict(max((stage.gpu for stage in stages), key=total))
        idle = max(({"weights": stage.gpu["weights"]} if offloads else _lasting(stage) for stage in stages), key=total)
        pushing = sender_bytes(recipe, self.model)
        if engine and recipe.rollout.colocate:
            step["vLLM"] = RESERVE if recipe.rollout.sleeps else total(engine.gpu)
            idle["vLLM"] = total(engine.gpu)
            pushing += receiver_bytes(recipe, self.model)
        phases = {"step": step} | ({"push": idle | {"buffers": pushing}} if engine else {})
        phases["export"] = idle | {"buffers": export_bytes(recipe, self.model)}
        return {name: parts | {"reserve": RESERVE} for name, parts in phases.items()}

    def _host(
        self, recipe: Recipe, stages: list[Estimate], engine: EngineEstimate | None, offloads: bool
    ) -> tuple[Parts, float]:
        """Returns what the fullest node needs, and the largest copy that a node's ranks make for a save."""
        rollout, ranks = recipe.rollout, world_size(recipe.parallel)
        by_stage = [stage.host | {"processes": PROCESS} for stage in stages]
        for parts, stage in zip(by_stage, stages, strict=True):
            parts["optimizer"] += stage.gpu["optimizer"] * offloads
        nodes: list[Parts] = [defaultdict(float) for _ in self.cluster.nodes]
        copies = [0.0] * len(nodes)
        for rank in range(ranks):
            number, node = rank * len(stages) // ranks, rank // self.cluster.gpus_per_node
            for name, size in by_stage[number].items():
                nodes[node][name] += size
            if not (offloads and stages[number].gpu["optimizer"]):  # a save is written from the offloaded state
                copies[node] += stages[number].saved
        if engine:
            first = 0 if rollout.colocate else ranks
            for gpu in range(first, first + count_engines(rollout, ranks, on_gpu=True) * rollout.ranks):
                nodes[gpu // self.cluster.gpus_per_node]["processes"] += PROCESS
        return {name: size for name, size in max(nodes, key=total).items() if size}, max(copies)

    def _gpu_problems(self, plan: Plan, offloads: bool) -> list[str]:
        problems, have = [], self.cluster.gpu_bytes
        for name, parts in plan.phases.items():
            if (need := total(parts)) > have * (1 - self.headroom):
                during = {"step": "while training", "push": "during a push", "export": "during an export"}[name]
                problems.append(f"A GPU needs {need / GIB:.1f} GiB {during}, and has {self._usable(have)}.")
                if name != "step" and "vLLM" in parts:
                    problems[-1] += f" Lower rollout.gpu_memory{', or set rollout.offload=true' * (not offloads)}."
        return problems

    def _host_problems(self, plan: Plan) -> list[str]:
        need, have = total(plan.host), self.cluster.host_bytes
        if have is None or need <= have * (1 - self.headroom):
            return []
        largest = max(plan.host, key=plan.host.__getitem__)
        return [
            f"A node needs {need / GIB:.1f} GiB of host memory, {plan.host[largest] / GIB:.1f} of them for the "
            f"{largest}, and has {self._usable(have)}. Use more nodes, or train fewer weights with lora.rank."
        ]

    def _usable(self, size: float) -> str:
        usable = f", or {size * (1 - self.headroom) / GIB:.1f} with {self.headroom:.0%} headroom"
        return f"{size / GIB:.1f}{usable * bool(self.headroom)}"


def _lasting(stage: Estimate) -> Parts:
    """What a rank holds between steps."""
    return {name: stage.gpu[name] for name in ("weights", "gradients", "optimizer")}
