"""A decode step's linear layer together with its adapters, in little more than the time of reading the weight.

One kernel takes each row through its adapter's A. The other, the layer's GEMM, adds B's share before it stores. On
Hopper it starts while the first still runs, and waits for that only at its end.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from mcore_rl.kernels.triton.tiles import can_overlap

MOST_ROWS, MOST_RANK = 64, 64
COLUMNS = tl.constexpr(64)
MOST_SPLITS = tl.constexpr(8)
TILING = {"DEPTH": 128, "num_stages": 3}
PROGRAMS = 132
"""The inputs are split until a GEMM has about so many programs."""


@triton.jit
def _partial_product(X, weights, real, rows, K, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """Returns [outputs, rows] for this program's split of the inputs. `weights` point at the outputs' rows."""
    length = tl.cdiv(tl.cdiv(K, DEPTH), tl.num_programs(1)) * DEPTH
    first, row = tl.program_id(1) * length, tl.arange(0, ROWS)
    total = tl.zeros((weights.shape[0], ROWS), tl.float32)
    for start in range(first, min(first + length, K), DEPTH):
        inner = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)
        x = tl.load(X + row[None, :] * K + inner[:, None], (row < rows)[None, :] & (inner < K)[:, None], 0.0)
        at, inside = weights[:, None] + inner[None, :], real[:, None] & (inner < K)[None, :]
        total = tl.dot(tl.load(at, inside, 0.0, eviction_policy="evict_first"), x, total)
    return total


@triton.jit
def _store_sum(total, out, inside, PARTS, ARRIVED):
    """The last of a tile's splits to finish adds them, in a fixed order. It leaves its counter at zero."""
    tile, splits = tl.program_id(0), tl.num_programs(1)
    if splits == 1:
        tl.store(out, total, inside)
    else:
        places = tl.arange(0, total.shape[0])[:, None] + tl.arange(0, total.shape[1]) * total.shape[0]
        parts = PARTS + tile * splits * total.numel + places
        tl.store(parts + tl.program_id(1) * total.numel, total, inside)
        tl.debug_barrier()
        if tl.atomic_add(ARRIVED + tile, 1) == splits - 1:
            total = tl.zeros(total.shape, tl.float32)
            for split in tl.static_range(MOST_SPLITS):
                total += tl.load(parts + split * total.numel, inside & (split < splits), 0.0, cache_modifier=".cg")
            tl.store(out, total, inside)
            tl.store(ARRIVED + tile, 0)


@triton.jit(do_not_specialize=["rows", "slots"])
def _narrow(
    X, AS, SLOTS, LOW, PARTS, ARRIVED, rows, slots, K,
    RANK: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
    section, slot = tl.program_id(0) // slots, tl.program_id(0) % slots
    row, rank = tl.arange(0, ROWS), tl.arange(0, PADDED)
    own = tl.load(SLOTS + row, row < rows, -1) == slot
    if tl.max(own.to(tl.int32)):
        A = AS[0]
        for other in tl.static_range(1, len(AS)):
            A = tl.where(section == other, AS[other], A)
        total = _partial_product(X, tl.multiple_of(A, 16) + (slot * RANK + rank) * K, rank < RANK, rows, K, ROWS, DEPTH)
        _store_sum(total, LOW + (section * ROWS + row)[None, :] * PADDED + rank[:, None], own[None, :], PARTS, ARRIVED)


@triton.jit(do_not_specialize=["rows", "slots"])
def _multiply(
    X, W, BS, SIZES, SLOTS, LOW, OUT, PARTS, ARRIVED, rows, slots, N, K,
    RANK: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    section, B, size, offset, tile = 0, BS[0], SIZES[0], 0, tl.program_id(0)
    for other in tl.static_range(1, len(BS)):
        if tile >= tl.cdiv(size, COLUMNS):
            tile, offset = tile - tl.cdiv(size, COLUMNS), offset + size
            section, B, size = other, BS[other], SIZES[other]
    row, rank, column = tl.arange(0, ROWS), tl.arange(0, PADDED), tile * COLUMNS + tl.arange(0, COLUMNS)
    real, chosen = column < size, tl.load(SLOTS + row, row < rows, -1)
    first, last = tl.min(tl.where(chosen < 0, slots, chosen)), min(tl.max(chosen), slots - 1)
    factors, inside = tl.multiple_of(B, 16) + column[:, None] * RANK + rank[None, :], real[:, None] & (rank < RANK)
    adapts = tl.program_id(1) == 0
    b = tl.load(factors + first * size * RANK, inside & (first <= last) & adapts, 0.0)  # ahead, to hide its latency
    total = _partial_product(X, W + (offset + column).to(tl.int64) * K, real, rows, K, ROWS, DEPTH)
    if adapts:
        if OVERLAPS:
            tl.extra.cuda.gdc_wait()
        low = tl.load(LOW + (section * ROWS + row)[None, :] * PADDED + rank[:, None], cache_modifier=".cg")
        total += tl.where((chosen == first)[None, :], tl.dot(b, low), 0.0)
        for slot in tl.range(first + 1, last + 1, num_stages=3):
            change = tl.dot(tl.load(factors + slot * size * RANK, inside, 0.0), low)
            total += tl.where((chosen == slot)[None, :], change, 0.0)
    out = OUT + row[None, :] * N + (offset + column)[:, None]
    _store_sum(total, out, real[:, None] & (row < rows)[None, :], PARTS, ARRIVED)


class AdaptedLinear:
    """A layer whose outputs are consecutive sections, such as query, key and value. Each has factors of its own."""

    def __init__(self, a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> None:
        """Each of `a` is [slots, rank, inputs], and each of `b` [slots, its outputs, rank]."""
        self._slots, self._rank, self._inputs = a[0].shape
        self._sections, sizes, device = len(a), [one.shape[1] for one in b], a[0].device
        spare = max(0, 4 - len(a))  # so that all layers share one compiled kernel
        self._a, self._b, self._sizes = ((*own, *[own[-1]] * spare) for own in (a, b, sizes))
        self._tiles = sum(triton.cdiv(size, COLUMNS.value) for size in sizes)
        self._arrived = [torch.zeros(n, dtype=torch.int32, device=device) for n in (len(a) * self._slots, self._tiles)]
        self._overlaps = can_overlap(device)

    def __call__(self, x: torch.Tensor, weight: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """`slots` has each row's adapter, or -1 for none."""
        rows, padded = (max(16, triton.next_power_of_2(size)) for size in (len(x), self._rank))
        most_splits = min(MOST_SPLITS.value, triton.cdiv(self._inputs, 2 * TILING["DEPTH"]))
        narrow = self._sections * self._slots, most_splits
        wide = self._tiles, max(1, min(most_splits, PROGRAMS // self._tiles))
        # All are made first: the kernels overlap, so one's memory may not be reused for the other.
        low, out = x.new_empty(self._sections, rows, padded), x.new_empty(len(x), len(weight))
        low_parts = x.new_empty(*narrow, rows, padded, dtype=torch.float32)
        parts = x.new_empty(*wide, rows, COLUMNS.value, dtype=torch.float32)
        counts = len(x), self._slots
        options = {"RANK": self._rank, "PADDED": padded, "ROWS": rows, "OVERLAPS": self._overlaps} | TILING
        _narrow[narrow](x, self._a, slots, low, low_parts, self._arrived[0], *counts, self._inputs, **options)
        tensors = x, weight, self._b, self._sizes, slots, low, out, parts, self._arrived[1]
        _multiply[wide](*tensors, *counts, *weight.shape, **options, launch_pdl=self._overlaps)
        return out
