"""A few rows times a large weight, as in a decode step, where the time is that of reading the weight.

Between two products the memory is idle, so each one ends by asking for the start of the next weight in the L2 cache.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from mcore_rl.kernels.triton.tiles import sigmoid

PIECE = tl.constexpr(4096)
"""The bytes of one request to the cache."""


class Tiling(NamedTuple):
    columns: int
    depth: int
    stages: int
    splits: int = 1
    warps: int = 4


@triton.jit
def _ask_for(AHEAD, pieces, THREADS: tl.constexpr):
    program, programs = (
        tl.program_id(0) + tl.num_programs(0) * tl.program_id(1),
        tl.num_programs(0) * tl.num_programs(1),
    )
    piece = program + programs * tl.arange(0, THREADS)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], 4096; mov.b32 $0, 0; }",
        "=r,l,r",
        [AHEAD.to(tl.int64) + piece.to(tl.int64) * PIECE, (piece < pieces).to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit(do_not_specialize=["rows", "pieces"])
def _product(
    X, W, Y, PARTS, ARRIVED, AHEAD, rows, pieces, N, K,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, GATED: tl.constexpr,
    THREADS: tl.constexpr,
):  # fmt: skip
    tile, split = tl.program_id(0), tl.program_id(1)
    row, column = tl.arange(0, ROWS), tile * COLUMNS + tl.arange(0, COLUMNS)
    steps = K // DEPTH // SPLITS
    inner = split * steps * DEPTH + tl.arange(0, DEPTH)
    weights, inputs = W + column[:, None] * K + inner[None], X + row[None] * K + inner[:, None]
    total, value = tl.zeros((COLUMNS, ROWS), tl.float32), tl.zeros((COLUMNS, ROWS), tl.float32)
    if THREADS:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    for step in range(steps):
        x = tl.load(inputs + step * DEPTH, row[None] < rows, 0.0)
        total = tl.dot(tl.load(weights + step * DEPTH, eviction_policy="evict_first"), x, total)
        if GATED:
            value = tl.dot(tl.load(weights + N * K + step * DEPTH, eviction_policy="evict_first"), x, value)
    if THREADS:
        _ask_for(AHEAD, pieces, THREADS)
    at, inside = row[None] * N + column[:, None], row[None] < rows
    if GATED:
        total *= sigmoid(total) * value
    if SPLITS == 1:
        tl.store(Y + at, total, inside)
    else:  # the last of a tile's programs adds the parts, in a fixed order
        tl.store(PARTS + split * rows * N + at, total, inside)
        tl.debug_barrier()
        if tl.atomic_add(ARRIVED + tile, 1) == SPLITS - 1:
            total = tl.zeros((COLUMNS, ROWS), tl.float32)
            for part in tl.static_range(SPLITS):
                total += tl.load(PARTS + part * rows * N + at, inside, 0.0, cache_modifier=".cg")
            tl.store(Y + at, total, inside)
            tl.store(ARRIVED + tile, 0)


def product(
    x: torch.Tensor,
    weight: torch.Tensor,
    tiling: Tiling,
    arrived: torch.Tensor,
    ahead: torch.Tensor,
    gated: bool = False,
) -> torch.Tensor:
    """x @ weight.T, or with `gated` the SwiGLU of that. `arrived` is a zero for each tile, and `ahead` is read next."""
    rows, width = len(x), len(weight) // (1 + gated)
    y, parts = x.new_empty(rows, width), x.new_empty(tiling.splits, rows, width, dtype=torch.float32)
    sizes = max(16, triton.next_power_of_2(rows)), tiling.columns, tiling.depth, tiling.splits
    _product[width // tiling.columns, tiling.splits](
        *(x, weight, y, parts, arrived, ahead, rows, ahead.nbytes // PIECE.value, width, x.shape[1], *sizes, gated),
        32 * tiling.warps * x.is_cuda,
        num_stages=tiling.stages,
        num_warps=tiling.warps,
        launch_pdl=True,
    )
    return y
