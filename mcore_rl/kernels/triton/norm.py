"""RMS normalisation. A row is one token's vector, or one head of it."""

from typing import Any

import torch
import triton
import triton.language as tl

from mcore_rl.kernels.triton.tiles import dense_heads, silu_and_slope

PROGRAMS = 528
"""In the backward pass, each of which sums its own part of the weight's gradient. An H100 has 132 SMs."""


@triton.jit
def _rows(pointer, rows, columns, inside, H, token_stride, head_stride):
    starts = rows // H * token_stride + rows % H * head_stride
    return tl.load(pointer + starts[:, None] + columns, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _forward(
    X, W, G, Y, count, x_token, x_head, g_token, g_head, eps,
    H: tl.constexpr, D: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    inside = (rows[:, None] < count) & (columns < D)
    x = _rows(X, rows, columns, inside, H, x_token, x_head)
    y = x * tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None] * (tl.load(W + columns, columns < D).to(tl.float32) + OFFSET)
    if G is not None:
        gate = _rows(G, rows, columns, inside, H, g_token, g_head)
        y *= gate * tl.sigmoid(gate)
    tl.store(Y + rows[:, None] * D + columns, y, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    X, W, G, DY, ADDED, DX, DW, DG, dg_token, count, x_token, x_head, g_token, g_head, eps,
    H: tl.constexpr, D: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, WIDTH)[None, :]
    weight = tl.load(W + columns, columns < D, 0.0).to(tl.float32) + OFFSET
    by_weight = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        inside, dense = (rows[:, None] < count) & (columns < D), rows[:, None] * D + columns
        x = _rows(X, rows, columns, inside, H, x_token, x_head)
        by_y = tl.load(DY + dense, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
        unit = x * scale
        if G is not None:
            silu, slope = silu_and_slope(_rows(G, rows, columns, inside, H, g_token, g_head))
            tl.store(
                DG + (rows // H * dg_token + rows % H * D)[:, None] + columns, by_y * unit * weight * slope, inside
            )
            by_y *= silu
        by_weight += by_y * unit
        by_unit = by_y * weight
        by_x = (by_unit - unit * (tl.sum(by_unit * unit, 1) / D)[:, None]) * scale
        if ADDED is not None:
            by_x += tl.load(ADDED + dense, inside, 0.0).to(tl.float32)
        tl.store(DX + dense, by_x, inside)
    tl.store(DW + tl.program_id(0) * D + columns, tl.sum(by_weight, 0)[None, :], columns < D)


def _heads(x: torch.Tensor) -> torch.Tensor:
    return dense_heads(x.reshape(-1, *x.shape[-2:]) if x.ndim > 2 else x[:, None])


def _settings(x: torch.Tensor, gate: torch.Tensor | None, eps: float, zero_centred: bool) -> tuple[Any, ...]:
    tokens, heads, size = x.shape
    width, strides = triton.next_power_of_2(size), (x if gate is None else gate).stride()
    return (
        tokens * heads,
        *x.stride()[:2],
        *strides[:2],
        eps,
        heads,
        size,
        int(zero_centred),
        max(1, 2048 // width),
        width,
    )


def forward(
    x: torch.Tensor, weight: torch.Tensor, gate: torch.Tensor | None, eps: float, zero_centred: bool
) -> torch.Tensor:
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    x, gate = _heads(x), None if gate is None else _heads(gate)
    settings = count, *_, rows, width = _settings(x, gate, eps, zero_centred)
    _forward[(triton.cdiv(count, rows),)](x, weight, gate, y, *settings, num_warps=4 if width <= 2048 else 8)
    return y


def backward(
    x: torch.Tensor,
    weight: torch.Tensor,
    gate: torch.Tensor | None,
    eps: float,
    zero_centred: bool,
    by_y: torch.Tensor,
    added: torch.Tensor | None = None,
    by_gate: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The gradients by x, plus `added`, by the weight, and by the gate, which goes to `by_gate` if that is given."""
    programs = 4 * PROGRAMS if gate is None else PROGRAMS
    by_x, parts = torch.empty_like(by_y), torch.empty(programs, len(weight), device=x.device)
    by_gate = torch.empty_like(by_y) if by_gate is None and gate is not None else by_gate
    x, gate = _heads(x), None if gate is None else _heads(gate)
    outputs = by_x, parts, by_gate, 0 if by_gate is None else _heads(by_gate).stride(0)
    settings = _settings(x, gate, eps, zero_centred)
    _backward[(programs,)](
        x, weight, gate, by_y, added, *outputs, *settings, num_warps=4 if settings[-1] <= 2048 else 8
    )
    return by_x, parts.sum(0).to(weight.dtype), by_gate


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, gate: torch.Tensor | None, eps: float, zero_centred: bool
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight, gate)
        ctx.settings, ctx.home = (eps, zero_centred), getattr(gate, "gradient_home", None)
        return forward(x, weight, gate, eps, zero_centred)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight, gate), (eps, zero_centred), by_y = ctx.saved_tensors, ctx.settings, gradients[0].contiguous()
        return *backward(x, weight, gate, eps, zero_centred, by_y, by_gate=ctx.home and ctx.home()), None, None
