"""The places of each row's few largest values."""

import torch
import triton
import triton.language as tl


@triton.jit
def _top_k(X, Y, K: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(X + row * C + columns, columns < C, -float("inf"))
    for number in tl.static_range(K):
        best = tl.min(tl.where(x == tl.max(x), columns, C - 1))  # a row of NaNs too gets places inside it
        tl.store(Y + row * K + number, best)
        x = tl.where(columns == best, -float("inf"), x)


def top_k(x: torch.Tensor, count: int) -> torch.Tensor:
    """[T, count] from x [T, C], each of whose rows has that many finite values. Of equal values, the first wins."""
    places = x.new_empty(len(x), count, dtype=torch.long)
    _top_k[(len(x),)](x.contiguous(), places, count, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=1)
    return places
