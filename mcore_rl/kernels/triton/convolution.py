"""Convolution, bias, SiLU and unit length in one pass.

A program is one warp. It walks along a run of tokens of G heads with the last K in registers, so each value is read
and written once.
"""
# mypy: disable-error-code="assignment, misc"
# Triton unrolls loops over tuples that grow, which mypy cannot follow.

from typing import Any

import torch
import triton
import triton.language as tl

from mcore_rl.kernels.triton.tiles import dense_heads, reported, sigmoid, silu_and_slope, total_of

FORWARD = (1056, 2, 4, 4)
BACKWARD = (1056, 2, 4, 2)
"""The programs, few enough for an H100 to run all at once; their heads; their loop's stages and unrolling."""
SHORTEST_RUN = 16


@triton.jit
def _start(
    X, W, run, token_stride, head_stride, D: tl.constexpr, K: tl.constexpr, G: tl.constexpr, WIDTH: tl.constexpr
):
    """The taps and the tokens before the run are tuples, by lag. With an axis for heads, Triton would transpose."""
    heads, columns = tl.program_id(1) * G + tl.arange(0, G * WIDTH) // WIDTH, tl.arange(0, G * WIDTH) % WIDTH
    inside, own, first = columns < D, heads * D + columns, tl.program_id(0).to(tl.int64) * run
    X += heads * head_stride + columns
    taps, window = (), ()
    for lag in tl.static_range(K):
        taps += (tl.load(W + own * K + K - 1 - lag, inside, 0.0).to(tl.float32),)
        window += (tl.load(X + (first - 1 - lag) * token_stride, inside & (first > lag), 0.0).to(tl.float32),)
    return X, inside, own, first, taps, window


@triton.jit
def _head_sums(x, G: tl.constexpr, WIDTH: tl.constexpr):
    return tl.sum(x.reshape(G, WIDTH), 1, keep_dims=True).broadcast_to(G, WIDTH).reshape(G * WIDTH)


@triton.jit
def _convolve(x, window, taps, offset, K: tl.constexpr):
    seen, total = (x,), x * taps[0]
    for lag in tl.static_range(1, K):
        seen += (tl.where(offset >= lag, window[lag - 1], 0.0),)
        total += seen[lag] * taps[lag]
    return seen, total


@triton.jit(do_not_specialize=["count", "run"])
def _forward(
    X, W, BIAS, OFFSETS, Y, count, run, token_stride, head_stride, EPS: tl.constexpr, SILU: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr, K: tl.constexpr, G: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
):  # fmt: skip
    X, inside, own, first, taps, window = _start(X, W, run, token_stride, head_stride, D, K, G, WIDTH)
    bias = 0.0 if BIAS is None else tl.load(BIAS + own, inside, 0.0).to(tl.float32)
    for step in tl.range(tl.minimum(run, count - first).to(tl.int32), num_stages=STAGES, loop_unroll_factor=UNROLL):
        token = first + step
        x = tl.load(X + token * token_stride, inside, 0.0).to(tl.float32)
        window, y = _convolve(x, window, taps, tl.load(OFFSETS + token), K)
        if BIAS is not None:
            y += bias
        if SILU:
            y *= sigmoid(y)
        if EPS is not None:
            y *= tl.rsqrt(_head_sums(y * y, G, WIDTH) + EPS)
        tl.store(Y + token * (H * D) + own, y, inside)


@triton.jit(do_not_specialize=["count", "run"])
def _backward(
    X, W, BIAS, OFFSETS, DY, DX, DW, DBIAS, dx_stride, count, run, token_stride, head_stride,
    EPS: tl.constexpr, SILU: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr, K: tl.constexpr, G: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
):  # fmt: skip
    X, inside, own, first, taps, window = _start(X, W, run, token_stride, head_stride, D, K, G, WIDTH)
    bias = 0.0 if BIAS is None else tl.load(BIAS + own, inside, 0.0).to(tl.float32)
    zeros = tl.zeros([G * WIDTH], tl.float32)
    grad_window, grad_taps, grad_bias = (zeros,) * K, (zeros,) * K, zeros
    left = tl.minimum(run + K - 1, count - first).to(tl.int32)
    for step in tl.range(tl.minimum(run, left) + K - 1, num_stages=STAGES, loop_unroll_factor=UNROLL):
        token = first + step
        offset = tl.load(OFFSETS + token, step < left, 0)
        x = tl.load(X + token * token_stride, inside & (step < left), 0.0).to(tl.float32)
        grad_y = tl.load(DY + token * (H * D) + own, inside & (step < left), 0.0).to(tl.float32)
        window, total = _convolve(x, window, taps, offset, K)
        if BIAS is not None:
            total += bias
        y, slope = silu_and_slope(total)
        if EPS is not None:
            scale = tl.rsqrt(_head_sums(y * y, G, WIDTH) + EPS)
            grad_y = (grad_y - y * (scale * scale * _head_sums(grad_y * y, G, WIDTH))) * scale
        grad_total = grad_y * slope if SILU else grad_y
        counted = grad_total * (step < run)  # the tokens beyond belong to the next program
        grad_bias += counted
        grad_seen, summed = (grad_total * taps[0],), (grad_taps[0] + counted * x,)
        for lag in tl.static_range(1, K):
            grad_seen += (tl.where(offset >= lag, grad_window[lag - 1] + grad_total * taps[lag], grad_window[lag - 1]),)
            summed += (grad_taps[lag] + counted * window[lag],)
        grad_window, grad_taps = grad_seen, summed
        tl.store(DX + (token - (K - 1)) * dx_stride + own, grad_seen[K - 1], inside & (step >= K - 1))

    places = tl.arange(0, triton.next_power_of_2(K))[None, :]
    grad_filters = tl.zeros([G * WIDTH, places.shape[1]], tl.float32)
    for lag in tl.static_range(K):
        grad_filters = tl.where(places == K - 1 - lag, grad_taps[lag][:, None], grad_filters)
    tl.atomic_add(DW + own[:, None] * K + places, grad_filters, inside[:, None] & (places < K), sem="relaxed")
    if BIAS is not None:
        tl.atomic_add(DBIAS + own, grad_bias, inside, sem="relaxed")


def _launch(kernel: Any, plan: tuple[int, ...], ctx: Any, x: torch.Tensor, *others: Any) -> None:
    (count, heads, size), (programs, together, *loop) = x.shape, plan
    together = 1 if heads % together else together
    run = max(SHORTEST_RUN, triton.cdiv(count, max(1, programs * together // heads)))
    sizes = heads, size, ctx.weights[0].shape[-1], together, triton.next_power_of_2(size), *loop
    weights = (None if weight is None else weight[ctx.first :].contiguous() for weight in ctx.weights)
    kernel[triton.cdiv(count, run), heads // together](
        x, *weights, *others, count, run, *x.stride()[:2], *ctx.settings, *sizes, num_warps=1
    )


class ConvSilu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        offsets: torch.Tensor,
        eps: float | None,
        first: int = 0,
        bias: torch.Tensor | None = None,
        silu: bool = True,
    ) -> torch.Tensor:
        ctx.home, ctx.weights = getattr(x, "gradient_home", None), (weight, bias)
        ctx.first, ctx.settings = first, (eps, silu)
        x, y = dense_heads(x), x.new_empty(x.shape)
        _launch(_forward, FORWARD, ctx, x, offsets, y)
        ctx.save_for_backward(x, offsets)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, offsets), grad_y, (weight, bias) = ctx.saved_tensors, gradients[0].contiguous(), ctx.weights
        grad_x = ctx.home() if ctx.home else torch.empty_like(grad_y)
        total, bias_total = total_of(weight), None if bias is None else total_of(bias)
        totals = (None if one is None else one[ctx.first :] for one in (total, bias_total))
        _launch(_backward, BACKWARD, ctx, x, offsets, grad_y, grad_x, *totals, grad_x.stride(0))
        grad_bias = None if bias_total is None else reported(bias, bias_total)
        return grad_x, reported(weight, total), None, None, None, grad_bias, None
