"""Defect: FlashQLA reads a pack's lengths back from the GPU, and remembers only the last four packs.

The host then waits for all queued work in every micro-batch, and in every layer once a pack has several levels.
Its two tables are made here instead, from lengths that the host already has.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def apply(bounds: Any, on_host: np.ndarray) -> None:
    """Call it with FlashQLA imported, before `bounds` is passed as `cu_seqlens`."""
    _replace_tables()
    if not hasattr(bounds, "on_host"):
        bounds.on_host, bounds.tables = on_host, {}


def chunk_indices(bounds: Any, size: int) -> torch.Tensor:
    """[chunks, 2]: each chunk's segment, and its number in that."""
    counts = -(-np.diff(bounds.on_host) // size)
    segments = np.arange(len(counts)).repeat(counts)
    return _beside(bounds, np.stack([segments, np.arange(len(segments)) - (counts.cumsum() - counts)[segments]], 1))


def chunk_offsets(bounds: Any, size: int) -> tuple[torch.Tensor, int]:
    offsets = np.cumsum([0, *-(-np.diff(bounds.on_host) // size)])
    return _beside(bounds, offsets), int(offsets[-1])


def _beside(bounds: torch.Tensor, table: np.ndarray) -> torch.Tensor:
    values = torch.from_numpy(table).to(bounds.dtype)
    return values.pin_memory().to(bounds.device, non_blocking=True) if bounds.is_cuda else values


@functools.cache
def _replace_tables() -> None:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("flash_qla.ops.")]
    for make in (chunk_indices, chunk_offsets):
        for module in modules:
            if stock := vars(module).get(name := f"prepare_{make.__name__}"):
                setattr(module, name, functools.partial(_table, make, stock))


def _table(make: Callable[..., Any], stock: Callable[..., Any], bounds: Any, size: int) -> Any:
    if not hasattr(bounds, "on_host"):
        return stock(bounds, size)
    if (make, size) not in bounds.tables:
        bounds.tables[make, size] = make(bounds, size)
    return bounds.tables[make, size]
