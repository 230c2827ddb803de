"""Convolution, SiLU and unit length in one pass. A program has a run of tokens of one head."""

from typing import Any

import torch
import triton
import triton.language as tl

from mcore_rl.kernels.triton.tiles import dense_heads, silu_and_slope

ROWS = 16
RUNS = 8
"""Of ROWS tokens, over which a backward program sums the filter's gradient."""


@triton.jit
def _lagged(X, tokens, offsets, columns, inside, stride, lag):
    return tl.load(X + (tokens - lag) * stride + columns, inside & (offsets >= lag), 0.0).to(tl.float32)


@triton.jit
def _convolved(X, W, tokens, offsets, columns, inside, stride, D: tl.constexpr, K: tl.constexpr):
    """W is [K, channels], already at this head."""
    total = tl.zeros([tokens.shape[0], columns.shape[1]], tl.float32)
    for lag in tl.static_range(K):
        tap = tl.load(W + (K - 1 - lag) * tl.num_programs(1) * D + columns, columns < D, 0.0)
        total += _lagged(X, tokens, offsets, columns, inside, stride, lag) * tap
    return total


@triton.jit(do_not_specialize=["count"])
def _forward(
    X, W, OFFSETS, Y, count, token_stride, head_stride,
    EPS: tl.constexpr, D: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    head, columns = tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    inside, offsets = (tokens < count) & (columns < D), tl.load(OFFSETS + tokens, tokens < count, 0)
    y = _convolved(X + head * head_stride, W + head * D, tokens, offsets, columns, inside, token_stride, D, K)
    y *= tl.sigmoid(y)
    if EPS is not None:
        y *= tl.rsqrt(tl.sum(y * y, 1) + EPS)[:, None]
    tl.store(Y + (tokens * tl.num_programs(1) + head) * D + columns, y, inside)


@triton.jit(do_not_specialize=["count"])
def _through_activation(
    X, W, OFFSETS, DY, DC, count, token_stride, head_stride,
    EPS: tl.constexpr, D: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    head, columns = tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    inside, offsets = (tokens < count) & (columns < D), tl.load(OFFSETS + tokens, tokens < count, 0)
    total = _convolved(X + head * head_stride, W + head * D, tokens, offsets, columns, inside, token_stride, D, K)
    y, slope = silu_and_slope(total)
    dense = (tokens * tl.num_programs(1) + head) * D + columns
    by_y = tl.load(DY + dense, inside, 0.0).to(tl.float32)
    if EPS is not None:
        scale = tl.rsqrt(tl.sum(y * y, 1) + EPS)[:, None]
        by_y = (by_y - y * scale * scale * tl.sum(by_y * y, 1)[:, None]) * scale
    tl.store(DC + dense, by_y * slope, inside)


@triton.jit(do_not_specialize=["count"])
def _through_filter(
    X, W, OFFSETS, DC, DX, DW, count, token_stride, head_stride,
    D: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    head, columns, channels = tl.program_id(1), tl.arange(0, WIDTH)[None, :], tl.num_programs(1) * D
    by_taps = (tl.zeros([ROWS, WIDTH], tl.float32),) * K
    for run in range(RUNS):
        tokens = ((tl.program_id(0).to(tl.int64) * RUNS + run) * ROWS + tl.arange(0, ROWS))[:, None]
        inside, dense = (tokens < count) & (columns < D), tokens * channels + head * D + columns
        x = tl.load(X + tokens * token_stride + head * head_stride + columns, inside, 0.0).to(tl.float32)
        by_x, summed = tl.zeros([ROWS, WIDTH], tl.float32), ()
        for lag in tl.static_range(K):
            reads_this = tl.load(OFFSETS + tokens + lag, tokens + lag < count, -1) >= lag
            later = tl.load(DC + dense + lag * channels, reads_this & (columns < D), 0.0).to(tl.float32)
            by_x += later * tl.load(W + (K - 1 - lag) * channels + head * D + columns, columns < D, 0.0)
            summed += (by_taps[lag] + later * x,)
        by_taps = summed
        tl.store(DX + dense, by_x, inside)
    for lag in tl.static_range(K):
        at = DW + (tl.program_id(0) * K + K - 1 - lag) * channels + head * D + columns
        tl.store(at, tl.sum(by_taps[lag], 0)[None, :], columns < D)


class ConvSilu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, eps: float | None
    ) -> torch.Tensor:
        x, y = dense_heads(x), torch.empty(x.shape, dtype=x.dtype, device=x.device)
        taps = weight.T.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
        count, heads, size = x.shape
        ctx.places, ctx.sizes = (count, *x.stride()[:2]), (size, len(taps), ROWS, triton.next_power_of_2(size))
        ctx.eps = eps
        _forward[triton.cdiv(count, ROWS), heads](x, taps, offsets, y, *ctx.places, eps, *ctx.sizes)
        ctx.save_for_backward(x, taps, offsets)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None]:
        x, taps, offsets = ctx.saved_tensors
        (count, heads, _), by_y = x.shape, gradients[0].contiguous()
        by_sum, by_x = torch.empty_like(by_y), torch.empty_like(by_y)
        grid = triton.cdiv(count, ROWS), heads
        _through_activation[grid](x, taps, offsets, by_y, by_sum, *ctx.places, ctx.eps, *ctx.sizes)
        parts = torch.empty(triton.cdiv(count, ROWS * RUNS), *taps.shape, device=x.device)
        _through_filter[len(parts), heads](x, taps, offsets, by_sum, by_x, parts, *ctx.places, *ctx.sizes, RUNS)
        return by_x, parts.sum(0).T, None, None
