"""Adapters for the few tokens of a decode step, which may each have another one.

A layer's outputs come in parts, each with its As [slots, 1, rank, in] and its Bs [slots, 1, out, rank].
`slots` [T] names each token's adapter, or is -1. A program serves one slot's tokens within a tile.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

SHARES, INPUTS, OUTPUTS = 8, 256, 256
"""So many programs share a sum over the inputs. Beside the layer's GEMM, each of their loads waits for microseconds."""


@triton.jit
def _own(SLOTS, count, ROWS: tl.constexpr):
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    return rows[:, None], (tl.load(SLOTS + rows, rows < count, -1) == tl.program_id(2))[:, None]


@triton.jit(do_not_specialize=["count"])
def _narrow(
    X, AS, SLOTS, LOW, count, stride,
    K: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, SHARES: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    rows, own = _own(SLOTS, count, ROWS)
    if tl.max(own) == 0:
        return
    ranks, share = tl.arange(0, RANK)[None, :], tl.program_id(0) % SHARES
    for part in tl.static_range(len(AS)):
        if tl.program_id(0) // SHARES == part:
            total = tl.zeros((ROWS, RANK), tl.float32)
            for start in range(share * INPUTS, K, SHARES * INPUTS):
                inputs = start + tl.arange(0, INPUTS)
                x = tl.load(X + rows * stride + inputs[None, :], own & (inputs < K)[None, :], 0.0)
                a = tl.load(
                    AS[part] + (tl.program_id(2) * RANK + ranks) * K + inputs[:, None], (inputs < K)[:, None], 0.0
                )
                total = tl.dot(x, a, total)
            tl.store(LOW + (tl.program_id(0) * count + rows) * RANK + ranks, total, own)


@triton.jit(do_not_specialize=["count"])
def _widen(
    LOW, BS, SLOTS, Y, count, stride,
    WIDTHS: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, SHARES: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    rows, own = _own(SLOTS, count, ROWS)
    if tl.max(own) == 0:
        return
    ranks, first = tl.arange(0, RANK), tl.program_id(0) * OUTPUTS
    for part in tl.static_range(len(BS)):
        if first >= 0 and first < WIDTHS[part]:
            outputs = (first + tl.arange(0, OUTPUTS))[None, :]
            exists, places = outputs < WIDTHS[part], Y + rows * stride + outputs
            b = tl.load(BS[part] + (tl.program_id(2) * WIDTHS[part] + outputs) * RANK + ranks[:, None], exists, 0.0)
            y, low = tl.load(places, own & exists), tl.zeros((ROWS, RANK), tl.float32)
            for share in tl.static_range(SHARES):
                low += tl.load(LOW + ((part * SHARES + share) * count + rows) * RANK + ranks[None, :], own, 0.0)
            tl.store(places, tl.dot(low.to(b.dtype), b) + y, own & exists)
        first -= (WIDTHS[part] + OUTPUTS - 1) // OUTPUTS * OUTPUTS
        Y += WIDTHS[part]


def room_for(x: torch.Tensor, a: Sequence[torch.Tensor]) -> torch.Tensor:
    return x.new_empty(len(a), SHARES, len(x), a[0].shape[2], dtype=torch.float32)


def narrow(x: torch.Tensor, a: Sequence[torch.Tensor], slots: torch.Tensor, low: torch.Tensor) -> None:
    """Writes x times A into `low`, which is from `room_for`."""
    (count, inputs), rows = x.shape, _rows(x)
    grid = len(a) * SHARES, triton.cdiv(count, rows), len(a[0])
    _narrow[grid](x, tuple(a), slots, low, count, x.stride(0), inputs, low.shape[3], rows, SHARES, INPUTS, num_stages=1)


def widen(low: torch.Tensor, b: Sequence[torch.Tensor], slots: torch.Tensor, y: torch.Tensor) -> None:
    """Adds `low` times B to y."""
    widths, rows = tuple(one.shape[2] for one in b), _rows(y)
    grid = sum(triton.cdiv(width, OUTPUTS) for width in widths), triton.cdiv(len(y), rows), len(b[0])
    _widen[grid](low, tuple(b), slots, y, len(y), y.stride(0), widths, low.shape[3], rows, SHARES, OUTPUTS)


def _rows(x: torch.Tensor) -> int:
    return 16 if len(x) <= 16 else 32
