"""Whether a recipe fits its GPUs in every phase of a run, and its nodes' host memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.distributed.ray.placement import Arrangement
from mcore_rl.inference.layout import SyncMemory, sync_memory
from mcore_rl.model.activations import HEADROOM
from mcore_rl.planning.engine import EngineEstimate
from mcore_rl.planning.memory import GIB, Estimate, add_teacher, estimate_stages
from mcore_rl.planning.nodes import Cluster
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.layout import teacher_recipe
from mcore_rl.weight_sync.sync import SPARE_MEMORY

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
    arrangement: Arrangement
    engine: EngineEstimate | None
    offloads: bool = False
    """Whether the optimizer's state moves to the host between updates."""
    phases: dict[str, Parts] = field(default_factory=dict)
    """The trainer's fullest GPU in a `step`, a `sync` and an `export`."""
    host: Parts = field(default_factory=dict)
    """The fullest node."""
    save_copy: float = 0.0
    """What a node needs besides, for saves to go on in the background. Without it they make the next step wait."""
    recomputed: float = 0.0
    """The largest fraction of a stage's mixers and MLPs, in the longest micro-batch."""
    problems: list[str] = field(default_factory=list)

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
    teachers: Sequence[Architecture] = ()
    batch_tokens: int = 2**62
    """The most tokens in a step, if that is known."""
    prompt: int = 0
    """In RL, the tokens of a typical prompt, if that is known."""

    def plan(self, recipe: Recipe, engine: EngineEstimate | None = None) -> Plan:
        """Takes a recipe that has passed the run's checks, and in RL the estimate of its engines."""
        tokens, rollout = max(min(recipe.train.tokens_per_microbatch, self.batch_tokens), self.longest), recipe.rollout
        beside = (RESERVE if rollout.sleeps else total(engine.gpu)) if engine and rollout.colocate else 0
        stages = estimate_stages(recipe, self.model, tokens, self.cluster.gpu_bytes * (1 - HEADROOM) - RESERVE - beside)
        for path, teacher in zip(recipe.teacher.paths, self.teachers, strict=False):
            add_teacher(stages, teacher_recipe(recipe, path, teacher), teacher, tokens)
        plan = Plan(recipe, self.cluster.arrange(recipe, engine is not None), engine)
        plan.recomputed = max(stage.recomputed for stage in stages)
        sync = SyncMemory(0, 0, 0)
        if engine:
            sync = sync_memory(
                recipe.rollout, recipe.parallel, self.model, 2 if recipe.model.dtype == "bfloat16" else 4
            )
            plan.offloads = self._offloads(recipe, stages)
            plan.problems += engine.problems(self.headroom) or self._engine_problems(engine, sync)
        plan.phases = _phases(plan, stages, sync)
        plan.host, plan.save_copy = _host(plan, stages, sync)
        plan.problems += self._gpu_problems(plan) + self._host_problems(plan)
        return plan

    def _offloads(self, recipe: Recipe, stages: list[Estimate]) -> bool:
        """Foresees whether the run moves the optimizer's state to the host between updates."""
        rollout = recipe.rollout
        if not rollout.colocate or rollout.offload is not None:
            return bool(rollout.colocate and rollout.offload)
        held = max(total(_lasting(stage)) for stage in stages) + RESERVE
        return 1 - held / self.cluster.gpu_bytes < rollout.gpu_memory + SPARE_MEMORY

    def _engine_problems(self, engine: EngineEstimate, sync: SyncMemory) -> list[str]:
        """An engine keeps to its fraction, so on a GPU of its own it needs no headroom."""
        need, have = total(engine.gpu) + sync.engine_gpu, self.cluster.gpu_bytes
        if need <= have:
            return []
        return [
            f"An engine's GPU needs {need / GIB:.1f} GiB during a weight sync, and has {have / GIB:.1f}. "
            "Lower rollout.gpu_memory or rollout.bucket_mib."
        ]

    def _gpu_problems(self, plan: Plan) -> list[str]:
        """Between steps a GPU holds no activations, and its contents are better known, so half the headroom will do."""
        problems, have = [], self.cluster.gpu_bytes
        for name, parts in plan.phases.items():
            headroom = self.headroom if name == "step" else self.headroom / 2
            if (need := total(parts)) > have * (1 - headroom):
                during = {"step": "while training", "sync": "during a weight sync", "export": "during an export"}[name]
                problems.append(f"A GPU needs {need / GIB:.1f} GiB {during}, and has {_usable(have, headroom)}.")
                if name != "step" and plan.recipe.rollout.engine_name in parts:
                    problems[-1] += (
                        f" Lower rollout.gpu_memory{', or set rollout.offload=true' if not plan.offloads else ''}."
                    )
        return problems

    def _host_problems(self, plan: Plan) -> list[str]:
        need, have = total(plan.host), self.cluster.host_bytes
        if have is None or need <= have * (1 - self.headroom):
            return []
        largest = max(plan.host, key=plan.host.__getitem__)
        return [
            f"A node needs {need / GIB:.1f} GiB of host memory, {plan.host[largest] / GIB:.1f} of them for the "
            f"{largest}, and has {_usable(have, self.headroom)}. Use more nodes, or train fewer weights with lora.rank."
        ]


def _usable(size: float, headroom: float) -> str:
    usable = f", or {size * (1 - headroom) / GIB:.1f} with {headroom:.0%} headroom"
    return f"{size / GIB:.1f}{usable if headroom else ''}"


def _phases(plan: Plan, stages: list[Estimate], sync: SyncMemory) -> dict[str, Parts]:
    """A weight sync wakes the engines, so exports too are written beside an awake one."""
    rollout, syncing = plan.recipe.rollout, sync.trainer_gpu
    step = dict(max((stage.gpu for stage in stages), key=total))
    left = ({"weights": one.gpu["weights"] - one.in_fp8} if plan.offloads else _lasting(one) for one in stages)
    idle = max(left, key=total)
    if plan.engine and rollout.colocate:
        step[rollout.engine_name] = RESERVE if rollout.sleeps else total(plan.engine.gpu)
        idle[rollout.engine_name] = total(plan.engine.gpu)
        syncing += sync.engine_gpu
    phases = {"step": step} | ({"sync": idle | {"buffers": syncing}} if plan.engine else {})
    phases["export"] = idle | {"buffers": stages[0].exporting}
    return {name: parts | {"reserve": RESERVE} for name, parts in phases.items()}


def _host(plan: Plan, stages: list[Estimate], sync: SyncMemory) -> tuple[Parts, float]:
    """Returns what the fullest node needs, and the largest copy that a node's ranks make for a save."""
    nodes: dict[int, Parts] = defaultdict(lambda: defaultdict(float))
    copies: dict[int, float] = defaultdict(float)
    for rank, gpu in enumerate(trainer := plan.arrangement.trainer):
        stage = stages[rank * len(stages) // len(trainer)]
        offloaded = stage.gpu["optimizer"] * plan.offloads
        own = *stage.host.items(), ("optimizer", offloaded), ("buffers", sync.trainer_host), ("processes", PROCESS)
        for name, size in (*own, ("FP8 base", stage.in_fp8 * plan.offloads)):
            nodes[gpu.node][name] += size
        copies[gpu.node] += 0 if offloaded else stage.saved  # a save is written from the offloaded state
    for part in (part for engine in plan.arrangement.engines for part in engine):
        nodes[part[0].node]["processes"] += PROCESS * len(part)
        nodes[part[0].node]["sleeping engines"] += plan.engine.asleep_on_host * len(part) if plan.engine else 0
    return {name: size for name, size in max(nodes.values(), key=total).items() if size}, max(copies.values())


def _lasting(stage: Estimate) -> Parts:
    """What a rank holds between steps."""
    return {name: stage.gpu[name] for name in ("weights", "gradients", "optimizer")}
