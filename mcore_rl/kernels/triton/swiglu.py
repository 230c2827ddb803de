"""SwiGLU, a row to a program."""

from typing import Any

import torch
import triton
import triton.language as tl

from mcore_rl.kernels.triton.fp8 import Rows, row_blocks, store_row
from mcore_rl.kernels.triton.tiles import sigmoid, silu_and_slope


@triton.jit
def _forward(X, S, Y, C: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    for first in range(0, C, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        gate = tl.load(X + row * 2 * C + columns, columns < C).to(tl.float32)
        y = gate * sigmoid(gate) * tl.load(X + row * 2 * C + C + columns, columns < C).to(tl.float32)
        if S is not None:
            y *= tl.load(S + row).to(tl.float32)
        tl.store(Y + row * C + columns, y, columns < C)


@triton.jit
def _backward(X, S, DY, DX, DS, C: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    grad_scale = tl.zeros([BLOCK], tl.float32)
    for first in range(0, C, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside, at = columns < C, row * 2 * C + columns
        silu, slope = silu_and_slope(tl.load(X + at, inside, 0.0).to(tl.float32))
        up = tl.load(X + at + C, inside, 0.0).to(tl.float32)
        grad_y = tl.load(DY + row * C + columns, inside, 0.0).to(tl.float32)
        if S is not None:
            grad_scale += grad_y * silu * up
            grad_y *= tl.load(S + row).to(tl.float32)
        tl.store(DX + at, grad_y * up * slope, inside)
        tl.store(DX + at + C, grad_y * silu, inside)
    if S is not None:
        tl.store(DS + row, tl.sum(grad_scale))


@triton.jit
def _quantised(X, DY, Q, S, C: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    parts, places, insides = (), (), ()  # type: (tuple, tuple, tuple)
    for first in tl.static_range(0, C, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside, at = columns < C, row * 2 * C + columns
        silu, slope = silu_and_slope(tl.load(X + at, inside, 0.0).to(tl.float32))
        up = tl.load(X + at + C, inside, 0.0).to(tl.float32)
        if DY is None:
            parts += (silu * up,)
            places += (columns,)
            insides += (columns < PADDED,)
        else:
            grad_y = tl.load(DY + row * C + columns, inside, 0.0).to(tl.float32)
            parts += (grad_y * up * slope, grad_y * silu)
            places += (columns, columns + C)
            insides += (inside, inside)
    store_row(Q + row * PADDED, S + row, parts, places, insides)


def quantised(x: torch.Tensor) -> Rows:
    """[T, C] in FP8, from x [T, 2C]."""
    return _into_rows(x, None, 1)


def quantised_gradient(x: torch.Tensor, grad_y: torch.Tensor) -> Rows:
    """[T, 2C] in FP8. C is a multiple of 8."""
    return _into_rows(x, grad_y, 2)


def _into_rows(x: torch.Tensor, grad_y: torch.Tensor | None, halves: int) -> Rows:
    width = x.shape[1] // 2
    rows = Rows.empty(len(x), halves * width, x.device)
    _quantised[(len(x),)](x, grad_y, *rows, width, rows.values.shape[1], **row_blocks(width, halves))
    return rows


def _launch(kernel: Any, x: torch.Tensor, *tensors: torch.Tensor | None) -> None:
    width = x.shape[-1] // 2
    block = min(2048, triton.next_power_of_2(width))
    kernel[(x.numel() // x.shape[-1],)](x, *tensors, width, block, num_warps=max(1, block // 256))


class Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
        x, scale = x.contiguous(), None if scale is None else scale.contiguous()
        y = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
        _launch(_forward, x, scale, y)
        ctx.save_for_backward(x, scale)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        x, scale = ctx.saved_tensors
        grad_x, grad_scale = torch.empty_like(x), None if scale is None else torch.empty_like(scale)
        _launch(_backward, x, scale, gradients[0].contiguous(), grad_x, grad_scale)
        return grad_x, grad_scale
