"""A linear layer as the fused blocks use it: its products in bf16 or FP8, its adapter, and TP's sums and gathers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mcore_rl.kernels.hopper.products import FORWARD, GRAD_INPUT, add_weight_gradient, product
from mcore_rl.kernels.hopper.scaled import multiply
from mcore_rl.kernels.triton import fp8, norm
from mcore_rl.patches.weight_gradients import already_added

Gradients = tuple[torch.Tensor | None, ...]
Operand = Any
"""A matrix [T, C] in the form that a layer multiplies: a bf16 tensor, or `fp8.Rows`."""


class Setting(NamedTuple):
    tp: Any = None
    """The group, if it has several ranks."""
    splits_tokens: bool = False
    fp8: bool = False
    needs_output: bool = True
    """A block that runs again, for its backward pass, leaves out its last product."""

    def linear(self, weight: torch.Tensor, *adapter: torch.Tensor | None) -> "Linear":
        return (Fp8Linear if self.fp8 else Linear)(self, weight, *adapter)

    def gathering(self, x: Operand) -> Callable[[], Operand]:
        """Begins to gather all ranks' tokens. The result waits for them."""
        if not self.splits_tokens:
            return lambda: x
        if isinstance(x, fp8.Rows):
            values, scales = self.gathering(x.values.view(torch.uint8)), self.gathering(x.scales)
            return lambda: fp8.Rows(values().view(x.values.dtype), scales())
        whole = x.new_empty(len(x) * self.tp.size(), *x.shape[1:])
        return _after(dist.all_gather_into_tensor(whole, x, self.tp, async_op=True), whole)

    def summing(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Begins to add up all ranks' values for this rank's tokens. The result waits for them."""
        if self.tp is None:
            return lambda: x
        if not self.splits_tokens:
            return _after(dist.all_reduce(x, group=self.tp, async_op=True), x)
        own = x.new_empty(len(x) // self.tp.size(), x.shape[1])
        return _after(dist.reduce_scatter_tensor(own, x, group=self.tp, async_op=True), own)


PLAIN = Setting()


def _after(work: Any, result: torch.Tensor) -> Callable[[], torch.Tensor]:
    def wait() -> torch.Tensor:
        work.wait()
        return result

    return wait


class Linear:
    """An adapter's b @ a is added to the weight before each product, as it is for the sampler."""

    def __init__(self, setting: Setting, weight: Any, a: Any = None, b: Any = None) -> None:
        self.setting, self.weight, self.a, self.b = setting, weight, a, b

    def operand(self, x: torch.Tensor) -> Operand:
        return x.contiguous().view(-1, x.shape[-1])

    def normalised(self, x: torch.Tensor, scale: torch.Tensor, eps: float, centred: bool) -> Operand:
        return self.operand(norm.forward(x, scale, None, eps, centred))

    def matrix(self) -> torch.Tensor:
        return self.weight if self.a is None else product(self.b, self.a, FORWARD, self.weight)

    def forward(self, x: Operand, added: torch.Tensor | None = None) -> torch.Tensor:
        return product(x, self.matrix().T, FORWARD, added)

    def input_gradient(self, grad_y: Operand) -> torch.Tensor:
        return product(grad_y, self.matrix(), GRAD_INPUT)

    def add_weight_gradient(self, x: Operand, grad_y: Operand) -> None:
        add_weight_gradient(x, grad_y, self.weight.main_grad)

    def adapter_gradients(self, x: torch.Tensor, grad_y: torch.Tensor, b: torch.Tensor) -> Gradients:
        return (grad_y @ b).T @ x, grad_y.T @ (x @ self.a.T)

    def own_gradients(self, x: Operand, grad_y: Operand) -> Gradients:
        """What autograd gets for the weight, a and b."""
        if self.weight.requires_grad:
            self.add_weight_gradient(x, grad_y)
        adapter = (None, None) if self.a is None else self.adapter_gradients(x, grad_y, self.b)
        return already_added(self.weight), *adapter

    def column_backward(self, x: Operand, grad_y: Operand) -> tuple[torch.Tensor, Gradients]:
        """For a layer whose outputs TP divides: the gradient of this rank's x, and its own. They hide the traffic."""
        whole = self.setting.gathering(x)
        grad_x = self.setting.summing(self.input_gradient(grad_y))
        own = self.own_gradients(whole(), grad_y)
        return grad_x(), own

    def row_forward(self, x: Operand, residual: torch.Tensor) -> torch.Tensor:
        """For a layer whose inputs TP divides: its output plus the residual."""
        if not self.setting.needs_output:
            return torch.empty_like(residual)
        if self.setting.tp is None:
            return self.forward(x, residual.contiguous().view(-1, len(self.weight))).view(residual.shape)
        return residual + self.setting.summing(self.forward(x))().view(residual.shape)


class Fp8Linear(Linear):
    """The weight is quantised for each product, so no copy of it takes memory or goes stale."""

    _weight_scales: torch.Tensor | None = None

    def operand(self, x: torch.Tensor) -> fp8.Rows:
        return fp8.quantise(x)

    def normalised(self, x: torch.Tensor, scale: torch.Tensor, eps: float, centred: bool) -> fp8.Rows:
        return norm.quantised(x, scale, eps, centred)

    def forward(self, x: fp8.Rows, added: torch.Tensor | None = None) -> torch.Tensor:
        _, self._weight_scales = rows = fp8.quantise(self.weight)
        return multiply(x, rows, self.weight.new_empty(len(x.scales), len(self.weight)), added)

    def input_gradient(self, grad_y: fp8.Rows) -> torch.Tensor:
        grad_x = self.weight.new_empty(len(grad_y.scales), self.weight.shape[1])
        scales = fp8.quantise(self.weight).scales if self._weight_scales is None else self._weight_scales
        return multiply(grad_y, fp8.quantise_columns(self.weight, scales.max()), grad_x)

    def add_weight_gradient(self, x: fp8.Rows, grad_y: fp8.Rows) -> None:
        left, right = map(fp8.transposed, fp8.balanced(grad_y, x))
        multiply(left, right, self.weight.main_grad)


def keep(ctx: Any, *kept: Operand) -> None:
    """`save_for_backward` for operands of either form."""
    ctx.pairs = [isinstance(one, fp8.Rows) for one in kept]
    ctx.save_for_backward(*(part for one in kept for part in (one if isinstance(one, fp8.Rows) else [one])))


def kept_by(ctx: Any) -> list[Operand]:
    tensors = iter(ctx.saved_tensors)
    return [fp8.Rows(next(tensors), next(tensors)) if is_pair else next(tensors) for is_pair in ctx.pairs]


class Project(torch.autograd.Function):
    """A layer by itself, outside any fused block, for x [T, 1, C]."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, setting: Setting) -> torch.Tensor:
        ctx.linear = linear = setting.linear(weight)
        operand = linear.operand(x)
        keep(ctx, operand)
        return linear.forward(setting.gathering(operand)()).unsqueeze(1)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Gradients:
        grad_x, own = ctx.linear.column_backward(*kept_by(ctx), ctx.linear.operand(gradients[0]))
        return grad_x.unsqueeze(1), own[0], None
