"""All of a layer's experts with SwiGLU. The GEMMs fetch each row's token themselves, so no token is copied."""

from functools import partial
from typing import Any

import torch
from quack.gemm_interface import gemm_tuned

from mcore_rl.kernels.grouped_gemm import Routes
from mcore_rl.kernels.hopper import gemms
from mcore_rl.kernels.triton.rows import sum_rows
from mcore_rl.patches.weight_gradients import already_added


class FusedExperts(torch.autograd.Function):
    """[T, C] from x [T, C], each row's weight [R], `up` [E, 2 * width, C] and `down` [E, C, width].

    As in the dense MLP, each gate lies beside its value in `wide`. Nothing else is kept for each row.
    """

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weights: torch.Tensor, up: torch.Tensor, down: torch.Tensor, routes: Routes
    ) -> torch.Tensor:
        x = x.contiguous()
        wide, active = gemms.activated(x, up.mT, concat_layout=("B",), **_fetching(routes))
        ctx.save_for_backward(x, weights, wide)
        ctx.others = up, down, routes
        return sum_rows(gemms.expert_gemms(active, down.mT, routes.bounds), routes.rows, weights)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weights, wide), (up, down, routes), grad_y = ctx.saved_tensors, ctx.others, gradients[0].contiguous()
        grad_wide, weighted, grad_weights = gemms.through_activation(
            grad_y, down, wide, colvec_scale=weights, colvec_reduce=True, **_fetching(routes)
        )
        if up.requires_grad:
            # These GEMMs wait for memory. DDP unsets the flag as it zeroes the buffer, which then need not be read.
            has_sum = getattr(up, "grad_added_to_main_grad", True)
            add = partial(gemm_tuned.fn, cu_seqlens_k=routes.bounds, A_idx=routes.tokens, add_to_output=has_sum)
            add(grad_y.T, weighted, down.main_grad, config=gemms.FETCHING)
            add(x.T, grad_wide, up.main_grad.mT, config=gemms.FETCHING, concat_layout=("out",))
        grad_rows = gemms.expert_gemms(grad_wide, up, routes.bounds, concat_layout=("B",))
        return sum_rows(grad_rows, routes.rows), grad_weights, already_added(up), already_added(down), None


class AdaptedExperts(torch.autograd.Function):
    """One frozen projection with its adapters: the first, from tokens to rows, or the last, from rows to tokens.

    B's product is the addend of the weight's GEMM, which has time to read it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        scale: float,
        routes: Routes,
        is_first: bool,
    ) -> torch.Tensor:
        x, ctx.others = x.contiguous(), (weight, a, b, scale, routes, is_first)
        y, low = _adapted(x, weight.mT, a.mT, b.mT, scale, routes, is_first)
        ctx.save_for_backward(x, low)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, low), (weight, a, b, scale, routes, is_first) = ctx.saved_tensors, ctx.others
        grad_y = gradients[0].contiguous()
        grad_x, grad_low = _adapted(grad_y, weight, b, a, scale, routes, not is_first)
        add = partial(gemm_tuned.fn, cu_seqlens_k=routes.bounds, add_to_output=True, config=gemms.NARROW)
        add(x.T, grad_low, a.main_grad.mT, A_idx=routes.tokens if is_first else None)
        add(grad_y.T, low, b.main_grad, A_idx=None if is_first else routes.tokens)
        return grad_x, None, already_added(a), already_added(b), None, None, None


def _adapted(
    x: torch.Tensor,
    weight: torch.Tensor,
    narrowing: torch.Tensor,
    widening: torch.Tensor,
    scale: float,
    routes: Routes,
    from_tokens: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns x @ (weight + scale * narrowing @ widening), and the scaled narrow product on the way."""
    product = partial(gemms.expert_gemms, x, bounds=routes.bounds, tokens=routes.tokens if from_tokens else None)
    low = product(narrowing, tile=gemms.NARROW).mul_(scale)
    rows = product(weight, C=gemms.expert_gemms(low, widening, routes.bounds))
    return rows if from_tokens else sum_rows(rows, routes.rows), low


def _fetching(routes: Routes) -> dict[str, Any]:
    return {"activation": "swiglu", "cu_seqlens_m": routes.bounds, "A_idx": routes.tokens, "config": gemms.FETCHING}
