"""Which node each rollout worker runs on, and which engines it calls."""

from collections.abc import Sequence
from dataclasses import replace

from mcore_rl.distributed.placement import Slot

KEPT = ("OMP_NUM_THREADS", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES")
"""Of a slot's environment. Users' code sees all of its node's GPUs."""


def place_workers(count: int | None, engines: Sequence[Slot], trainer: Sequence[Slot]) -> list[Slot]:
    """Spreads the workers evenly over the run's nodes, in the engines' order. By default each node has one."""
    nodes: dict[str, Slot] = {}
    for slot in [*(part for engine in engines for part in (engine, *engine.followers)), *trainer]:
        nodes.setdefault(slot.node, slot)
    slots, count = list(nodes.values()), count or len(nodes)
    chosen = [slots[worker * len(slots) // count] for worker in range(count)]
    return [
        replace(slot, environment={name: value for name, value in slot.environment.items() if name in KEPT})
        for slot in chosen
    ]


def engines_of(worker: int, workers: int, engines: int) -> dict[int, int]:
    """Returns a worker's engines, each with its weight in that worker's load. All engines then have the same load.

    Workers and engines each divide one line into equal stretches, and a weight is the overlap of two of those.
    """
    start, stop = worker * engines, (worker + 1) * engines
    touched = range(start // workers, -(-stop // workers))
    return {engine: min(stop, (engine + 1) * workers) - max(start, engine * workers) for engine in touched}
