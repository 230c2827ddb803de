"""Rotary embedding, a token to a program. The backward pass turns the other way."""

from typing import Any

import torch
import triton
import triton.language as tl

from mcore_rl.kernels.triton.tiles import dense_heads


@triton.jit
def _turn(
    X, COS, SIN, Y, token_stride, head_stride, direction,
    H: tl.constexpr, D: tl.constexpr, R: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token, heads, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
    inside, turning, first = (heads < H) & (columns < D), columns < 2 * R, columns < R
    row = X + token * token_stride + heads * head_stride
    x = tl.load(row + columns, inside).to(tl.float32)
    partner = tl.load(row + tl.where(first, columns + R, columns - R), inside & turning, 0.0).to(tl.float32)
    cos = tl.load(COS + token * R + columns % R, turning, 1.0)
    sin = tl.load(SIN + token * R + columns % R, turning, 0.0) * direction
    tl.store(Y + (token * H + heads) * D + columns, x * cos + partner * tl.where(first, -sin, sin), inside)


def _turned(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, direction: float) -> torch.Tensor:
    x, y = dense_heads(x), torch.empty(x.shape, dtype=x.dtype, device=x.device)
    sizes = *x.shape[1:], cos.shape[1], *map(triton.next_power_of_2, x.shape[1:])
    _turn[(len(x),)](x, cos.contiguous(), sin.contiguous(), y, *x.stride()[:2], direction, *sizes)
    return y


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(gradients[0], cos, sin, -1.0), None, None
