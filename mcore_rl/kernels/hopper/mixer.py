"""The projections around a mixer. They carry the residual, so that neither pass has an addition of its own for it."""

from typing import Any

import torch

from mcore_rl.kernels.hopper.products import FORWARD, GRAD_INPUT, add_weight_gradient, product
from mcore_rl.kernels.triton import norm
from mcore_rl.patches.weight_gradients import already_added


class Enter(torch.autograd.Function):
    """The projection of the normalised x, and x itself for `Leave`."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, scale: torch.Tensor, weight: torch.Tensor, eps: float, centred: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        normed = norm.forward(x, scale, None, eps, centred)
        ctx.save_for_backward(x, normed)
        ctx.scale, ctx.weight, ctx.settings = scale, weight, (eps, centred)
        return product(normed, weight.T, FORWARD), x

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, normed), (eps, centred), (grad_projected, grad_residual) = ctx.saved_tensors, ctx.settings, gradients
        add_weight_gradient(normed, grad_projected, ctx.weight.main_grad)
        grad_normed = product(grad_projected, ctx.weight, GRAD_INPUT)
        grad_x, grad_scale, _ = norm.backward(
            x, ctx.scale, None, eps, centred, grad_normed, added=grad_residual.contiguous()
        )
        return grad_x, grad_scale, already_added(ctx.weight), None, None


class Leave(torch.autograd.Function):
    """The residual [T, 1, hidden] plus the projection of `mixed` [T, C]."""

    @staticmethod
    def forward(ctx: Any, mixed: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(mixed)
        ctx.weight = weight
        return product(mixed.unsqueeze(1), weight.T, FORWARD, residual)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (mixed,), (grad_y,) = ctx.saved_tensors, gradients
        add_weight_gradient(mixed, grad_y, ctx.weight.main_grad)
        return product(grad_y.squeeze(1), ctx.weight, GRAD_INPUT), already_added(ctx.weight), grad_y
