"""x times the sigmoid of a gate that lies in a wider projection, a row to a program."""

from typing import Any

import torch
import triton
import triton.language as tl

from mcore_rl.kernels.triton.tiles import dense_rows, sigmoid


@triton.jit
def _forward(X, G, Y, g_row, C: tl.constexpr, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    opening = sigmoid(tl.load(G + row * g_row + columns, columns < C).to(tl.float32))
    tl.store(Y + row * C + columns, tl.load(X + row * C + columns, columns < C) * opening, columns < C)


@triton.jit
def _backward(X, G, DY, DX, DG, g_row, dg_row, C: tl.constexpr, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    inside, at = columns < C, row * C + columns
    opening = sigmoid(tl.load(G + row * g_row + columns, inside).to(tl.float32))
    grad_x = tl.load(DY + at, inside) * opening
    tl.store(DX + at, grad_x, inside)
    tl.store(DG + row * dg_row + columns, grad_x * tl.load(X + at, inside) * (1 - opening), inside)


class SigmoidGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        ctx.home, ctx.sizes = getattr(gate, "gradient_home", None), (x[0].numel(), triton.next_power_of_2(x[0].numel()))
        x, gate, y = x.contiguous(), dense_rows(gate), x.new_empty(x.shape)
        _forward[(len(x),)](x, gate, y, gate.stride(0), *ctx.sizes)
        ctx.save_for_backward(x, gate)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, gate = ctx.saved_tensors
        grad_x, grad_gate = torch.empty_like(x), ctx.home() if ctx.home else torch.empty_like(x)
        strides = gate.stride(0), grad_gate.stride(0)
        _backward[(len(x),)](x, gate, gradients[0].contiguous(), grad_x, grad_gate, *strides, *ctx.sizes)
        return grad_x, grad_gate
