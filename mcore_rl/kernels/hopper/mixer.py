"""The projections around a mixer. They carry the residual, so that neither pass has an addition of its own for it."""

from typing import Any

import torch
from quack.gemm_config import GemmConfig
from quack.gemm_interface import gemm_tuned

from mcore_rl.kernels.triton import norm
from mcore_rl.patches.weight_gradients import add_weight_gradient, already_added

OUT = GemmConfig(128, 192, is_dynamic_persistent=False)


class Enter(torch.autograd.Function):
    """The projection of the normalised x, and x itself for `Leave`."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, scale: torch.Tensor, weight: torch.Tensor, eps: float, centred: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        normed = norm.forward(x, scale, None, eps, centred)
        ctx.save_for_backward(x, scale, normed)
        ctx.weight, ctx.settings = weight, (eps, centred)
        return normed @ weight.T, x

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, scale, normed), (eps, centred), (by_projected, by_residual) = ctx.saved_tensors, ctx.settings, gradients
        add_weight_gradient(normed.flatten(0, -2), by_projected.flatten(0, -2), ctx.weight.main_grad)
        by_normed = (by_projected.flatten(0, -2) @ ctx.weight).view(x.shape)
        by_x, by_scale, _ = norm.backward(x, scale, None, eps, centred, by_normed, added=by_residual.contiguous())
        return by_x, by_scale, already_added(ctx.weight), None, None


class Leave(torch.autograd.Function):
    """The residual plus the projection of `mixed` [T, C]."""

    @staticmethod
    def forward(ctx: Any, mixed: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        mixed, y = mixed.contiguous(), residual.new_empty(residual.shape)
        gemm_tuned.fn(mixed, weight.T, y.flatten(0, -2), residual.contiguous().flatten(0, -2), config=OUT)
        ctx.save_for_backward(mixed)
        ctx.weight = weight
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        by_y = gradients[0].flatten(0, -2)
        add_weight_gradient(ctx.saved_tensors[0], by_y, ctx.weight.main_grad)
        return by_y @ ctx.weight, already_added(ctx.weight), gradients[0]
