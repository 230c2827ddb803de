"""Small reductions over ranks. Each takes and returns a tensor on the host."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from mcore_rl.distributed.world import current_device


def reduced(values: torch.Tensor, *groups: Any, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
    """Reduces over each process group in turn. None is the group of all ranks."""
    if not (groups := tuple(group for group in groups if dist.get_world_size(group) > 1)) or not values.numel():
        return values
    result = values.to(current_device(), copy=True)
    for group in groups:
        dist.all_reduce(result, op, group)
    return result.cpu()


class NamedSums:
    """Sums numbers by name over all ranks, which may each lack some. Once the names are known it is one all-reduce."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def __call__(self, own: Mapping[str, float]) -> dict[str, float]:
        if dist.get_world_size() == 1:
            return dict(own)
        while True:
            new = sorted(own.keys() - set(self._names))
            rows = [[own.get(name, 0), name in own] for name in self._names]
            *totals, (unknown, _) = reduced(torch.tensor([*rows, [len(new), 0]], dtype=torch.float64), None).tolist()
            if not unknown:
                return {name: total for name, (total, given) in zip(self._names, totals, strict=True) if given}
            speaker, told = reduced(torch.tensor([dist.get_rank() if new else 0]), None, op=dist.ReduceOp.MAX), [new]
            dist.broadcast_object_list(told, int(speaker))
            self._names += told[0]
