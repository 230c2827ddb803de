"""The experts' GEMMs, and the moves of tokens to them and back. R rows are T tokens times top k."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from mcore_rl.kernels.choice import hopper, tuned
from mcore_rl.patches.weight_gradients import already_added


class Routes(NamedTuple):
    """The rows, in the order of their experts."""

    order: torch.Tensor
    """[R]: each row's place among the flattened choices."""
    tokens: torch.Tensor
    """[R]: each row's token."""
    rows: torch.Tensor
    """[T, top k]: each token's rows."""
    bounds: torch.Tensor
    """[E + 1]: each expert's first row, and R."""

    @classmethod
    def of(cls, chosen: torch.Tensor, experts: int) -> "Routes":
        """`chosen` is [T, top k]."""
        ordered, order = chosen.flatten().to(torch.int16).sort(stable=True)
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        bounds = torch.searchsorted(ordered, torch.arange(experts + 1, out=ordered.new_empty(0)), out_int32=True)
        return cls(order, order.int() // chosen.shape[1], rows.view_as(chosen), bounds)


def top_k(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Each token's `count` best experts."""
    if scores.is_cuda:
        from mcore_rl.kernels.triton import top_k as kernel

        return kernel.top_k(scores, count)
    return scores.topk(count).indices


def grouped_linear(
    x: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor, transposed: bool = False
) -> torch.Tensor:
    """Applies each expert's weight to its `counts[e]` consecutive rows of x [R, in].

    `weight` is [E, out, in] or, if `transposed`, [E, in, out].
    """
    if tuned(x) and len(x):
        return _Grouped.apply(x, weight, _bounds(counts, x.device), transposed, None)[0]
    return grouped_reference(x, weight.mT if transposed else weight, counts)


def adapted(
    base: Callable[[torch.Tensor], torch.Tensor],
    x: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    counts: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """`base(x)` plus each expert's adapter. Its GEMMs make the sums of both passes, which would cost as much again."""
    if not (tuned(x) and len(x)):
        return base(x) + grouped_reference(scale * grouped_reference(x, a, counts), b, counts)
    low, x = _Grouped.apply(x, a, bounds := _bounds(counts, x.device), False, None)
    return _Grouped.apply(scale * low, b, bounds, False, base(x))[0]


def _bounds(counts: torch.Tensor, device: torch.device) -> torch.Tensor:
    return F.pad(counts.to(device, non_blocking=True).cumsum(0, dtype=torch.int32), (1, 0))


def grouped_reference(x: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    return torch.cat([F.linear(rows, one) for rows, one in zip(x.split(counts.tolist()), weight, strict=True)])


class _Grouped(torch.autograd.Function):
    """The product plus `added`, and x for its other users. Autograd's own gradient of the weight would be copied."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bounds: torch.Tensor, transposed: bool, added: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, bounds)
        ctx.weight, ctx.transposed = weight, transposed
        return _by_expert(x, weight if transposed else weight.mT, bounds, added), x

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, bounds), weight, grad_y = ctx.saved_tensors, ctx.weight, gradients[0].contiguous()
        grad_x = _by_expert(grad_y, weight.mT if ctx.transposed else weight, bounds, gradients[1])
        right, left = (grad_y, x) if ctx.transposed else (x, grad_y)
        grad_weight = _weight_gradient(weight, left, right, bounds) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, None, None, grad_y if ctx.needs_input_grad[4] else None


def _weight_gradient(weight: Any, left: torch.Tensor, right: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor | None:
    if not (hopper(left) and hasattr(weight, "main_grad")):
        return F.grouped_mm(left.T, right, offs=bounds[1:])
    from mcore_rl.kernels.hopper.gemms import add_expert_gradients

    add_expert_gradients(right, left, weight.main_grad, bounds)
    return already_added(weight)


def _by_expert(x: torch.Tensor, weights: torch.Tensor, bounds: torch.Tensor, added: Any) -> torch.Tensor:
    if hopper(x):
        from mcore_rl.kernels.hopper.gemms import expert_gemms

        return expert_gemms(x, weights, bounds, C=None if added is None else added.contiguous())
    y = F.grouped_mm(x, weights, offs=bounds[1:])
    return y if added is None else y.add_(added)


def precise_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """[T, out] in fp32, as a router with a bias needs: its choices hang on small differences."""
    return _Precise.apply(x, weight) if tuned(x) else F.linear(x.float(), weight.float())


class _Precise(torch.autograd.Function):
    """Products of bf16 values are exact in fp32, so tensor cores give what converting the factors would."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight = ctx.saved_tensors
        grad_y = gradients[0].to(x.dtype)
        return grad_y @ weight, grad_y.T @ x


class Spread(torch.autograd.Function):
    """[R, C] from [T, C]. `tokens` [R] has each row's token, and `rows` [T, top k] each token's rows."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tokens, rows)
        if tuned(x):
            from mcore_rl.kernels.triton.rows import copy_rows

            return copy_rows(x, rows)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return Collect.apply(gradients[0], *ctx.saved_tensors), None, None


class Collect(torch.autograd.Function):
    """The sum of each token's rows. It and `Spread` are each other's gradient, so neither needs atomic adds."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tokens, rows)
        if tuned(x):
            from mcore_rl.kernels.triton.rows import sum_rows

            return sum_rows(x, rows)
        return F.embedding_bag(rows, x, mode="sum")

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return Spread.apply(gradients[0], *ctx.saved_tensors), None, None
