"""The squared ReLU, a row to a program."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def _either_way(X, S, DY, OUT, DS, C: tl.constexpr, BLOCK: tl.constexpr):
    """Writes the activation or, given its gradient DY, that of x."""
    row, grad_scale = tl.program_id(0).to(tl.int64), tl.zeros([BLOCK], tl.float32)
    for first in range(0, C, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside, at = columns < C, row * C + columns
        x = tl.maximum(tl.load(X + at, inside, 0.0).to(tl.float32), 0.0, tl.PropagateNan.ALL)
        if DY is None:
            out = x * x
        else:
            out = x * tl.load(DY + at, inside, 0.0)
            grad_scale += out * x
            out *= 2
        if S is not None:
            out *= tl.load(S + row).to(tl.float32)
        tl.store(OUT + at, out, inside)
    if DS is not None:
        tl.store(DS + row, tl.sum(grad_scale))


def _launch(
    x: torch.Tensor, scale: torch.Tensor | None, grad_y: torch.Tensor | None, grad_scale: torch.Tensor | None
) -> torch.Tensor:
    width, out = x.shape[-1], torch.empty_like(x)
    block = min(2048, triton.next_power_of_2(width))
    _either_way[(x.numel() // width,)](x, scale, grad_y, out, grad_scale, width, block, num_warps=max(1, block // 256))
    return out


class SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
        x, scale = x.contiguous(), None if scale is None else scale.contiguous()
        ctx.save_for_backward(x, scale)
        return _launch(x, scale, None, None)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        x, scale = ctx.saved_tensors
        grad_scale = None if scale is None else torch.empty_like(scale)
        return _launch(x, scale, gradients[0].contiguous(), grad_scale), grad_scale
