"""A whole dense MLP block. SwiGLU, its gradient and the residual addition run inside the products."""

from typing import Any

import torch
from quack.gemm_config import GemmConfig
from quack.gemm_interface import gemm_dgated_tuned, gemm_gated_tuned, gemm_tuned

from mcore_rl.kernels.triton import norm
from mcore_rl.patches.weight_gradients import add_weight_gradient, already_added

# Fixed tiles: QuACK's own search would run again for each number of tokens.
UP = GemmConfig(128, 192, is_dynamic_persistent=False)
DOWN = GemmConfig(128, 192, is_dynamic_persistent=False)
BY_GATES = GemmConfig(128, 192, is_dynamic_persistent=False)
BY_INPUT = GemmConfig(128, 256, pingpong=False, is_dynamic_persistent=False)
BY_UP = GemmConfig(128, 256, pingpong=False, is_dynamic_persistent=False)


class FusedMlp(torch.autograd.Function):
    """In `pairs` each gate lies beside its value, whereas the weight has all gates first: that is `concat_layout`."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, scale: torch.Tensor, up: torch.Tensor, down: torch.Tensor, eps: float, centred: bool
    ) -> torch.Tensor:
        x, y = x.contiguous(), x.new_empty(x.shape)
        normed = norm.forward(x, scale, None, eps, centred).flatten(0, -2)
        pairs, gated = x.new_empty(len(normed), len(up)), x.new_empty(len(normed), len(up) // 2)
        gemm_gated_tuned.fn(normed, up.T, pairs, gated, config=UP, concat_layout=("B",))
        gemm_tuned.fn(gated, down.T, y.view_as(normed), x.view_as(normed), config=DOWN)
        ctx.save_for_backward(x, scale, normed, pairs)
        ctx.weights, ctx.settings = (up, down), (eps, centred)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, scale, normed, pairs), (up, down), (eps, centred) = ctx.saved_tensors, ctx.weights, ctx.settings
        by_y = gradients[0].contiguous().view_as(normed)
        by_pairs, by_normed = torch.empty_like(pairs), torch.empty_like(x)
        gated = x.new_empty(len(pairs), len(up) // 2)
        gemm_dgated_tuned.fn(by_y, down, pairs, by_pairs, gated, dynamic_scheduler=False, config=BY_GATES)
        add_weight_gradient(gated, by_y, down.main_grad)
        gemm_tuned.fn(by_pairs, up, by_normed.view_as(normed), config=BY_INPUT, concat_layout=("B",))
        gemm_tuned.fn(by_pairs.T, normed, up.main_grad, add_to_output=True, config=BY_UP, concat_layout=("out",))
        by_x, by_scale, _ = norm.backward(x, scale, None, eps, centred, by_normed, added=by_y)
        return by_x, by_scale, already_added(up), already_added(down), None, None
