"""Which node and GPUs each trainer rank and each engine gets."""

import os
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from mcore_rl.distributed.cluster import is_loopback
from mcore_rl.errors import UserError
from mcore_rl.recipe.schema import RolloutConfig
from mcore_rl.utils.processes import exit_with

NODE = "MCORE_RL_NODE"
RESERVATION_SECONDS = 300


@dataclass
class Slot:
    """A placement slot: the node and GPUs on which one actor runs."""

    group: Any
    bundle: int
    node: str
    host: str
    environment: dict[str, str]

    def start(self, actor: Any, *arguments: Any, **options: Any) -> Any:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        strategy = PlacementGroupSchedulingStrategy(self.group, self.bundle)
        options |= {"num_cpus": 0, "scheduling_strategy": strategy, "runtime_env": {"env_vars": self.environment}}
        started = ray.remote(actor).options(**options).remote(*arguments)
        # An actor would wait a minute for a raylet that has died.
        started.__ray_call__.remote(lambda _: exit_with(os.getppid()))
        return started


def trainer_gpus(config: RolloutConfig, gpus: int) -> int | None:
    """How many of all GPUs are the trainer's. None on CPU."""
    if not gpus or config.colocate:
        return gpus or None
    if (taken := (config.engines or 1) * config.tp) >= gpus:
        raise UserError(
            f"With rollout.colocate=false the engines take {taken} of {gpus} GPUs, which leaves none to train on. "
            "Lower rollout.engines or rollout.tp, or set rollout.colocate=true."
        )
    return gpus - taken


def count_engines(config: RolloutConfig, ranks: int, on_gpu: bool) -> int:
    if not (on_gpu and config.colocate):
        return config.engines or 1
    if (engines := config.engines or max(1, ranks // config.tp)) * config.tp > ranks:
        raise UserError(f"{engines} engines of rollout.tp={config.tp} do not fit on the trainer's {ranks} GPUs.")
    return engines


def without_trainer(config: RolloutConfig, gpus: int) -> RolloutConfig:
    """Returns the settings for engines that have all GPUs to themselves."""
    engines = config.engines or max(1, gpus // config.tp)
    if gpus and engines * config.tp > gpus:
        raise UserError(f"{engines} engines of rollout.tp={config.tp} do not fit on {gpus} GPUs.")
    return replace(config, colocate=False, engines=engines)


def place(config: RolloutConfig, ranks: int, on_gpu: bool) -> tuple[list[Slot], list[Slot]]:
    """Returns slots for the trainer's ranks and for the engines, reserved until the connection to Ray ends."""
    import ray

    engines, width = count_engines(config, ranks, on_gpu), config.tp if on_gpu else 1
    size = ranks + (0 if config.colocate else engines * width)
    bundle = {"GPU": 1} if on_gpu else {"CPU": 0.01}
    group = ray.util.placement_group([bundle] * size, strategy="PACK" if on_gpu else "SPREAD")
    if not group.wait(RESERVATION_SECONDS):
        raise UserError(f"The Ray cluster did not have {size} free {'GPUs' if on_gpu else 'places'} in time.")
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    devices = _devices(group, size) if on_gpu else [""] * size
    # Neighbouring ranks share a node, as TP needs.
    bundles = sorted(range(size), key=lambda index: (nodes[index], len(devices[index]), devices[index]))
    one_machine = len({hosts[node] for node in nodes.values() if not is_loopback(hosts[node])}) <= 1

    def slot(own: list[int]) -> Slot:
        node = nodes[own[0]]
        host = "127.0.0.1" if one_machine else hosts[node]
        environment = {
            NODE: node,
            "CUDA_VISIBLE_DEVICES": ",".join(devices[index] for index in own),
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(_threads(ranks, engines * config.tp, on_gpu))),
        }
        if one_machine:
            environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        return Slot(group, own[0], node, host, environment)

    by_node = defaultdict(list)
    for index in bundles if config.colocate else bundles[ranks:]:
        by_node[nodes[index]].append(index)
    sets = [own[at : at + width] for own in by_node.values() for at in range(0, len(own) - width + 1, width)]
    if on_gpu and len(sets) < engines:
        raise UserError(f"An engine's {width} GPUs (rollout.tp) must share a node, but only {len(sets)} such sets do.")
    return [slot([index]) for index in bundles[:ranks]], [slot(sets[index % len(sets)]) for index in range(engines)]


def _threads(ranks: int, engine_ranks: int, on_gpu: bool) -> int:
    return 1 if on_gpu else max(1, len(os.sched_getaffinity(0)) // (ranks + engine_ranks))


def _devices(group: Any, size: int) -> list[str]:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    probe = ray.remote(num_cpus=0, num_gpus=1)(lambda: str(ray.get_gpu_ids()[0]))
    strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(size)]
    return ray.get([probe.options(scheduling_strategy=strategy).remote() for strategy in strategies])
