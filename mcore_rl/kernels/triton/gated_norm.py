"""Mamba-2's output norm: the gate comes before it, and each of G groups of C channels has weights of its own."""

from typing import Any

import torch
import triton
import triton.language as tl

from mcore_rl.kernels.triton.tiles import dense_rows, reported, sigmoid, silu_and_slope, total_of

BACKWARD_PROGRAMS = 1056


@triton.jit
def _forward(X, Z, W, Y, z_token, eps, G: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr):
    token, inside = tl.program_id(0).to(tl.int64) // G, tl.arange(0, WIDTH) < C
    columns = tl.program_id(0) % G * C + tl.arange(0, WIDTH)
    gate = tl.load(Z + token * z_token + columns, inside, 0.0).to(tl.float32)
    x = tl.load(X + token * (G * C) + columns, inside, 0.0) * gate * sigmoid(gate)
    y = x * tl.rsqrt(tl.sum(x * x) / C + eps) * tl.load(W + columns, inside)
    tl.store(Y + token * (G * C) + columns, y, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    X, Z, W, DY, DX, DZ, DW, count, dz_token, z_token, eps, G: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr
):
    columns, inside = tl.program_id(0) * C + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < C
    weight, grad_weight = tl.load(W + columns, inside, 0.0).to(tl.float32), tl.zeros([WIDTH], tl.float32)
    for number in tl.range(tl.program_id(1), count, tl.num_programs(1), num_stages=2):
        token = tl.cast(number, tl.int64)
        at = token * (G * C) + columns
        silu, slope = silu_and_slope(tl.load(Z + token * z_token + columns, inside, 0.0).to(tl.float32))
        x, grad_y = tl.load(X + at, inside, 0.0).to(tl.float32), tl.load(DY + at, inside, 0.0).to(tl.float32)
        gated = x * silu
        scale = tl.rsqrt(tl.sum(gated * gated) / C + eps)
        unit, grad_unit = gated * scale, grad_y * weight
        grad_weight += grad_y * unit
        grad_gated = (grad_unit - unit * (tl.sum(grad_unit * unit) / C)) * scale
        tl.store(DX + at, grad_gated * silu, inside)
        tl.store(DZ + token * dz_token + columns, grad_gated * x * slope, inside)
    tl.atomic_add(DW + columns, grad_weight, inside, sem="relaxed")


class GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        ctx.home, ctx.weight = getattr(gate, "gradient_home", None), weight
        (tokens, groups, channels), y = x.shape, x.new_empty(x.shape)
        x, gate, width = x.contiguous(), dense_rows(gate), triton.next_power_of_2(channels)
        ctx.settings, ctx.warps = (gate.stride(0), eps, groups, channels, width), min(16, max(1, width // 256))
        _forward[(tokens * groups,)](x, gate, weight, y, *ctx.settings, num_warps=ctx.warps)
        ctx.save_for_backward(x, gate)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, gate), total = ctx.saved_tensors, total_of(ctx.weight)
        (tokens, groups, _), grad_x = x.shape, torch.empty_like(x)
        grad_gate = ctx.home() if ctx.home else torch.empty_like(x)
        tensors = x, gate, ctx.weight, gradients[0].contiguous(), grad_x, grad_gate, total
        grid = groups, min(tokens, triton.cdiv(BACKWARD_PROGRAMS, groups))
        _backward[grid](*tensors, tokens, grad_gate.stride(0), *ctx.settings, num_warps=ctx.warps)
        return grad_x, grad_gate, reported(ctx.weight, total), None
