"""A whole dense MLP block. SwiGLU, its gradient and the residual addition run inside the products."""

from typing import Any

import torch
from quack.gemm_interface import gemm_dgated_tuned, gemm_gated_tuned, gemm_tuned

from mcore_rl.kernels.hopper.products import (
    FORWARD,
    GRAD_GATED,
    GRAD_MLP_INPUT,
    GRAD_MLP_WEIGHT,
    add_weight_gradient,
    product,
)
from mcore_rl.kernels.triton import norm
from mcore_rl.patches.weight_gradients import already_added


class FusedMlp(torch.autograd.Function):
    """In `pairs` each gate lies beside its value, whereas the weight has all gates first: that is `concat_layout`."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, scale: torch.Tensor, up: torch.Tensor, down: torch.Tensor, eps: float, centred: bool
    ) -> torch.Tensor:
        x = x.contiguous()
        normed = norm.forward(x, scale, None, eps, centred).flatten(0, -2)
        pairs, gated = x.new_empty(len(normed), len(up)), x.new_empty(len(normed), len(up) // 2)
        gemm_gated_tuned.fn(normed, up.T, pairs, gated, config=FORWARD, concat_layout=("B",))
        ctx.save_for_backward(x, normed, pairs)
        ctx.weights, ctx.settings = (scale, up, down), (eps, centred)
        return product(gated, down.T, FORWARD, x).view(x.shape)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, normed, pairs), (scale, up, down), (eps, centred) = ctx.saved_tensors, ctx.weights, ctx.settings
        grad_y = gradients[0].contiguous().view_as(normed)
        grad_pairs, grad_normed = torch.empty_like(pairs), torch.empty_like(x)
        gated = x.new_empty(len(pairs), len(up) // 2)
        gemm_dgated_tuned.fn(grad_y, down, pairs, grad_pairs, gated, dynamic_scheduler=False, config=GRAD_GATED)
        add_weight_gradient(gated, grad_y, down.main_grad)
        gemm_tuned.fn(grad_pairs, up, grad_normed.view_as(normed), config=GRAD_MLP_INPUT, concat_layout=("B",))
        gemm_tuned.fn(
            grad_pairs.T, normed, up.main_grad, add_to_output=True, config=GRAD_MLP_WEIGHT, concat_layout=("out",)
        )
        grad_x, grad_scale, _ = norm.backward(x, scale, None, eps, centred, grad_normed, added=grad_y)
        return grad_x, grad_scale, already_added(up), already_added(down), None, None
