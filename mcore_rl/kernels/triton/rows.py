"""The copies of each token for its experts, and the sum of such rows."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _sum(X, ROWS, WEIGHTS, Y, K: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for number in tl.static_range(K):
        row = tl.load(ROWS + token * K + number)
        x = tl.load(X + row * C + columns, columns < C, 0.0)
        total += x if WEIGHTS is None else x * tl.load(WEIGHTS + row)
    tl.store(Y + token * C + columns, total, columns < C)


@triton.jit
def _copy(X, ROWS, Y, K: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + token * C + columns, columns < C)
    for number in tl.static_range(K):
        tl.store(Y + tl.load(ROWS + token * K + number) * C + columns, x, columns < C)


def copy_rows(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """[R, C] from x [T, C], which is read once, and each token's rows [T, top k]."""
    (tokens, count), width = rows.shape, x.shape[1]
    y = x.new_empty(tokens * count, width)
    _copy[tokens, triton.cdiv(width, BLOCK)](x.contiguous(), rows.contiguous(), y, count, width, BLOCK)
    return y


def sum_rows(x: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """[T, C] from x [R, C], each token's rows [T, top k] and each row's weight [R]."""
    (tokens, count), width = rows.shape, x.shape[1]
    y = x.new_empty(tokens, width)
    _sum[tokens, triton.cdiv(width, BLOCK)](x.contiguous(), rows.contiguous(), weights, y, count, width, BLOCK)
    return y
