"""Small decisions that all ranks share, in messages whose size does not depend on the number of ranks."""

from typing import Any

import torch
import torch.distributed as dist

from mcore_rl.distributed.world import current_device


def from_rank[T](value: T, rank: int = 0) -> T:
    """Returns the value that `rank` gives."""
    if _alone():
        return value
    box: list[Any] = [value if dist.get_rank() == rank else None]
    dist.broadcast_object_list(box, rank)
    return box[0]


def summed(numbers: list[int]) -> list[int]:
    return _reduced(numbers, dist.ReduceOp.SUM)


def raise_together(error: Exception | None) -> None:
    """Raises, on every rank, the error of the first rank that has one."""
    if not _alone():
        (first,) = _reduced([dist.get_rank() if error else dist.get_world_size()], dist.ReduceOp.MIN)
        error = from_rank(error, first) if first < dist.get_world_size() else None
    if error:
        error.on_every_rank = True  # type: ignore[attr-defined]
        raise error


def _reduced(numbers: list[int], operation: Any) -> list[int]:
    if _alone():
        return numbers
    dist.all_reduce(tensor := torch.tensor(numbers, dtype=torch.int64, device=current_device()), operation)
    return tensor.tolist()


def _alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1
