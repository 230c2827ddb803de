"""Latent attention's queries and keys, a token to a program. With many heads they are its largest tensors."""

from typing import Any

import torch
import triton
import triton.language as tl

HEADS = tl.constexpr(16)
"""Those that a program takes at a time."""


@triton.jit
def _cells(X, first, H: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr):
    """The addresses of WIDTH channels of some heads of this token in a tensor [T, H, D], and their mask."""
    heads, columns = first + tl.arange(0, HEADS)[:, None], tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    return X + (tl.program_id(0).to(tl.int64) * H + heads) * D + columns, (heads < H) & (columns < WIDTH)


@triton.jit
def _copy(FROM, TO, first, H: tl.constexpr, FROM_D: tl.constexpr, TO_D: tl.constexpr, WIDTH: tl.constexpr):
    source, inside = _cells(FROM, first, H, FROM_D, WIDTH)
    target, _ = _cells(TO, first, H, TO_D, WIDTH)
    tl.store(target, tl.load(source, inside), inside)


@triton.jit
def _turn(X, COS, SIN, direction, INTERLEAVED: tl.constexpr, H: tl.constexpr, D: tl.constexpr, R: tl.constexpr):
    pairs = tl.arange(0, triton.next_power_of_2(R))[None, :]
    angles = tl.program_id(0).to(tl.int64) * R + pairs
    cos, sin = tl.load(COS + angles, pairs < R), tl.load(SIN + angles, pairs < R) * direction
    for first in range(0, H, HEADS):
        places, inside = _cells(X + (D - 2 * R), first, H, D, 2 * R if INTERLEAVED else R)
        if INTERLEAVED:
            one, other = tl.load(places, inside).reshape(HEADS, cos.shape[1], 2).split()
            tl.store(places, tl.interleave(one * cos - other * sin, other * cos + one * sin), inside)
        else:
            one, other = tl.load(places, inside), tl.load(places + R, inside)
            tl.store(places, one * cos - other * sin, inside)
            tl.store(places + R, other * cos + one * sin, inside)


@triton.jit
def _join(X, SHARED, KEY, H: tl.constexpr, D: tl.constexpr, OWN: tl.constexpr, S: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(S))[None, :]
    shared = tl.load(SHARED + tl.program_id(0).to(tl.int64) * S + columns, columns < S)
    for first in range(0, H, HEADS):
        _copy(X, KEY, first, H, D, OWN + S, OWN)
        places, inside = _cells(KEY + OWN, first, H, OWN + S, S)
        tl.store(places, shared, inside)


@triton.jit
def _part(DKEY, DVALUE, DX, DSHARED, H: tl.constexpr, D: tl.constexpr, OWN: tl.constexpr, S: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(S))
    total = tl.zeros([HEADS, columns.shape[0]], tl.float32)
    for first in range(0, H, HEADS):
        _copy(DKEY, DX, first, H, OWN + S, D, OWN)
        _copy(DVALUE, DX + OWN, first, H, D - OWN, D, D - OWN)
        places, inside = _cells(DKEY + OWN, first, H, OWN + S, S)
        total += tl.load(places, inside, 0.0)
    tl.store(DSHARED + tl.program_id(0).to(tl.int64) * S + columns, tl.sum(total, 0), columns < S)


class RotateTail(torch.autograd.Function):
    """In place, both ways: no projection keeps its output, and attention's gradients go nowhere else."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
        ctx.tables, ctx.settings = (cos.contiguous(), sin.contiguous()), (interleaved, *x.shape[1:], cos.shape[1])
        _turn[(len(x),)](x := x.contiguous(), *ctx.tables, 1.0, *ctx.settings)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_x = gradients[0].contiguous()
        _turn[(len(grad_x),)](grad_x, *ctx.tables, -1.0, *ctx.settings)
        return grad_x, None, None, None


class KeysAndValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, shared: torch.Tensor, own: int) -> tuple[torch.Tensor, torch.Tensor]:
        (tokens, heads, size), width = x.shape, shared.shape[2]
        ctx.sizes, key = (heads, size, own, width), x.new_empty(tokens, heads, own + width)
        _join[(tokens,)](x.contiguous(), shared.contiguous(), key, *ctx.sizes)
        return key, x[..., own:]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (heads, size, _, width), (grad_key, grad_value) = ctx.sizes, (one.contiguous() for one in gradients)
        tokens = len(grad_key)
        grad_x, grad_shared = grad_key.new_empty(tokens, heads, size), grad_key.new_empty(tokens, 1, width)
        _part[(tokens,)](grad_key, grad_value, grad_x, grad_shared, *ctx.sizes)
        return grad_x, grad_shared, None
