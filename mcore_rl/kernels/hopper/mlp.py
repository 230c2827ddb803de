"""A whole dense MLP block. The activation, its gradient and the residual addition run inside the products."""

from functools import partial
from typing import Any

import torch
from quack.gemm_interface import gemm_act_tuned, gemm_dact_tuned, gemm_dgated_tuned, gemm_gated_tuned, gemm_tuned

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
    """With SwiGLU if `up` has two rows for each column of `down`, and otherwise with the squared ReLU.

    In `wide` each gate lies beside its value, whereas the weight has all gates first: that is `concat_layout`.
    """

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, scale: torch.Tensor, up: torch.Tensor, down: torch.Tensor, eps: float, centred: bool
    ) -> torch.Tensor:
        x = x.contiguous()
        normed = norm.forward(x, scale, None, eps, centred).flatten(0, -2)
        wide, active = x.new_empty(len(normed), len(up)), x.new_empty(len(normed), down.shape[1])
        if wide.shape == active.shape:
            gemm_act_tuned.fn(normed, up.T, wide, active, activation="relu_sq", config=FORWARD)
        else:
            gemm_gated_tuned.fn(normed, up.T, wide, active, config=FORWARD, concat_layout=("B",))
        ctx.save_for_backward(x, normed, wide)
        ctx.weights, ctx.settings = (scale, up, down), (eps, centred)
        return product(active, down.T, FORWARD, x).view(x.shape)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, normed, wide), (scale, up, down), (eps, centred) = ctx.saved_tensors, ctx.weights, ctx.settings
        grad_y = gradients[0].contiguous().view_as(normed)
        grad_wide, grad_normed = torch.empty_like(wide), torch.empty_like(x)
        active = x.new_empty(len(wide), down.shape[1])
        gated = wide.shape != active.shape
        through = gemm_dgated_tuned.fn if gated else partial(gemm_dact_tuned.fn, activation="relu_sq")
        through(grad_y, down, wide, grad_wide, active, dynamic_scheduler=False, config=GRAD_GATED)
        add_weight_gradient(active, grad_y, down.main_grad)
        rows, columns = (("B",), ("out",)) if gated else (None, None)
        gemm_tuned.fn(grad_wide, up, grad_normed.view_as(normed), config=GRAD_MLP_INPUT, concat_layout=rows)
        gemm_tuned.fn(
            grad_wide.T, normed, up.main_grad, add_to_output=True, config=GRAD_MLP_WEIGHT, concat_layout=columns
        )
        grad_x, grad_scale, _ = norm.backward(x, scale, None, eps, centred, grad_normed, added=grad_y)
        return grad_x, grad_scale, already_added(up), already_added(down), None, None
