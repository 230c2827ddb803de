"""Convolution, SiLU and unit length in one pass. A program has a run of tokens of one head."""
# mypy: disable-error-code="assignment, misc"
# Triton unrolls loops over tuples that grow, which mypy cannot follow.

from typing import Any

import torch
import triton
import triton.language as tl

from mcore_rl.kernels.triton.tiles import dense_heads, silu_and_slope

ROWS = 16
RUN = 64
"""The tokens of a forward, and of a backward program."""
STAGES = 6


@triton.jit(do_not_specialize=["count"])
def _forward(
    X, W, OFFSETS, Y, count, token_stride, head_stride,
    EPS: tl.constexpr, D: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    head, columns = tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    inside, offsets = (tokens < count) & (columns < D), tl.load(OFFSETS + tokens, tokens < count, 0)
    y = tl.zeros([ROWS, WIDTH], tl.float32)
    for lag in tl.static_range(K):
        x = tl.load(X + (tokens - lag) * token_stride + head * head_stride + columns, inside & (tokens >= lag), 0.0)
        tap = tl.load(W + ((K - 1 - lag) * tl.num_programs(1) + head) * D + columns, columns < D, 0.0)
        y += tl.where(offsets >= lag, x, 0.0).to(tl.float32) * tap
    y *= tl.sigmoid(y)
    if EPS is not None:
        y *= tl.rsqrt(tl.sum(y * y, 1) + EPS)[:, None]
    tl.store(Y + (tokens * tl.num_programs(1) + head) * D + columns, y, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    X, W, OFFSETS, DY, DX, DW, count, token_stride, head_stride, dx_stride,
    EPS: tl.constexpr, D: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One warp walks along its tokens with the last K in registers, so each value is read and written once."""
    columns, channels = tl.arange(0, WIDTH), tl.num_programs(1) * D
    inside, own, first = columns < D, tl.program_id(1) * D + columns, tl.program_id(0).to(tl.int64) * RUN
    X += tl.program_id(1) * head_stride + columns
    zeros = tl.zeros([WIDTH], tl.float32)
    taps, window, by_window, by_taps = (), (), (zeros,) * K, (zeros,) * K  # all by lag
    for lag in tl.static_range(K):
        taps += (tl.load(W + (K - 1 - lag) * channels + own, inside, 0.0),)
        window += (tl.load(X + (first - 1 - lag) * token_stride, inside & (first > lag), 0.0).to(tl.float32),)
    for step in tl.range(RUN + K - 1, num_stages=STAGES):
        token = first + step
        offset = tl.load(OFFSETS + token, token < count, 0)
        x = tl.load(X + token * token_stride, inside & (token < count), 0.0).to(tl.float32)
        by_y = tl.load(DY + token * channels + own, inside & (token < count), 0.0).to(tl.float32)
        seen, total = (x,), x * taps[0]
        for lag in tl.static_range(1, K):
            seen += (tl.where(offset >= lag, window[lag - 1], 0.0),)
            total += seen[lag] * taps[lag]
        y, slope = silu_and_slope(total)
        if EPS is not None:
            scale = tl.rsqrt(tl.sum(y * y) + EPS)
            by_y = (by_y - y * (scale * scale * tl.sum(by_y * y))) * scale
        by_total = by_y * slope
        counted = by_total * (step < RUN)  # the tokens beyond belong to the next program
        by_seen, summed = (by_total * taps[0],), (by_taps[0] + counted * x,)
        for lag in tl.static_range(1, K):
            by_seen += (by_window[lag - 1] + tl.where(offset >= lag, by_total, 0.0) * taps[lag],)
            summed += (by_taps[lag] + counted * seen[lag],)
        window, by_window, by_taps = seen, by_seen, summed
        done = token - (K - 1)
        tl.store(DX + done * dx_stride + own, by_seen[K - 1], inside & (done >= first) & (done < count))
    for lag in tl.static_range(K):
        tl.store(DW + (tl.program_id(0) * K + K - 1 - lag) * channels + own, by_taps[lag], inside)


class ConvSilu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, eps: float | None
    ) -> torch.Tensor:
        ctx.home = getattr(x, "gradient_home", None)
        x, y = dense_heads(x), torch.empty(x.shape, dtype=x.dtype, device=x.device)
        taps = weight.T.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
        count, heads, size = x.shape
        ctx.places, ctx.sizes = (count, *x.stride()[:2]), (size, len(taps), ROWS, triton.next_power_of_2(size))
        ctx.eps = eps
        _forward[triton.cdiv(count, ROWS), heads](x, taps, offsets, y, *ctx.places, eps, *ctx.sizes, num_warps=2)
        ctx.save_for_backward(x, taps, offsets)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None]:
        x, taps, offsets = ctx.saved_tensors
        (count, heads, size), by_y = x.shape, gradients[0].contiguous()
        by_x = ctx.home() if ctx.home else torch.empty_like(by_y)
        parts = torch.empty(triton.cdiv(count, RUN), *taps.shape, device=x.device)
        sizes = by_x.stride(0), ctx.eps, size, len(taps), triton.next_power_of_2(size), RUN, STAGES
        _backward[len(parts), heads](x, taps, offsets, by_y, by_x, parts, *ctx.places, *sizes, num_warps=1)
        return by_x, parts.sum(0).T, None, None
