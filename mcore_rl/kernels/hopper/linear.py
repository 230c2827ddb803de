"""A linear layer as the fused blocks use it: its GEMMs in bf16 or FP8, its adapter, and TP's sums and gathers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mcore_rl.kernels.hopper.gemms import FORWARD, GRAD_INPUT, add_weight_gradient, as_rows, gemm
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
    """A block that runs again, for its backward pass, leaves out its last GEMM."""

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
        return _after(dist.all_gather_single(whole, x, self.tp, async_op=True), whole)

    def summing(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Begins to add up all ranks' values for this rank's tokens. The result waits for them."""
        if self.tp is None:
            return lambda: x
        if not self.splits_tokens:
            return _after(dist.all_reduce(x, group=self.tp, async_op=True), x)
        own = x.new_empty(len(x) // self.tp.size(), x.shape[1])
        return _after(dist.reduce_scatter_single(own, x, group=self.tp, async_op=True), own)


PLAIN = Setting()


def _after(work: Any, result: torch.Tensor) -> Callable[[], torch.Tensor]:
    def wait() -> torch.Tensor:
        work.wait()
        return result

    return wait


class Linear:
    """One call of a layer. TP divides a column layer's outputs, and a row layer's inputs: the wide side of each.

    An adapter a, b never writes that side again. It lengthens the sum of a GEMM that writes it, and is
    an addend of one that reads it. Merged into a bf16 weight, its small values would be rounded away.
    """

    def __init__(self, setting: Setting, weight: Any, a: Any = None, b: Any = None) -> None:
        self.setting, self.weight, self.a, self.b = setting, weight, a, b
        self._low: torch.Tensor | None = None

    def operand(self, x: torch.Tensor) -> Operand:
        return as_rows(x)

    def normalised(self, x: torch.Tensor, scale: torch.Tensor, eps: float, centred: bool) -> Operand:
        return as_rows(norm.forward(x, scale, None, eps, centred))

    def forward(self, x: Operand, added: torch.Tensor | None = None) -> torch.Tensor:
        return gemm(x, self.weight.T, FORWARD, added)

    def input_gradient(self, grad_y: Operand, added: torch.Tensor | None = None) -> torch.Tensor:
        return gemm(grad_y, self.weight, GRAD_INPUT, added)

    def add_weight_gradient(self, x: Operand, grad_y: Operand) -> None:
        add_weight_gradient(x, grad_y, self.weight.main_grad)

    def column_forward(self, x: Operand) -> torch.Tensor:
        return self.forward(x) if self.a is None else gemm(*self.factors(x), FORWARD)

    def column_backward(self, x: Operand, grad_y: Operand) -> tuple[torch.Tensor, Gradients]:
        """Returns the gradient of this rank's x, and those of the weight, a and b. The GEMMs hide TP's traffic."""
        whole, grad_low = self.setting.gathering(x), self.low_gradient(grad_y)
        grad_x = self.setting.summing(self.input_gradient(grad_y, None if grad_low is None else grad_low @ self.a))
        own = self.own_gradients(whole(), grad_y, grad_low)
        return grad_x(), own

    def row_forward(self, x: Operand, residual: torch.Tensor) -> torch.Tensor:
        """Returns the output plus the residual."""
        if not self.setting.needs_output:
            return torch.empty_like(residual)
        if self.setting.tp is None and self.a is None:
            return self.forward(x, as_rows(residual)).view(residual.shape)
        y = self.forward(x, None if self.a is None else self.low(x) @ self.b.T)
        return residual + self.setting.summing(y)().view(residual.shape)

    def row_backward(self, x: Operand, grad_y: Operand) -> tuple[torch.Tensor, Gradients]:
        """`grad_y` has all ranks' tokens."""
        own = self.own_gradients(x, grad_y, grad_low := self.low_gradient(grad_y))
        if grad_low is None:
            return self.input_gradient(grad_y), own
        return gemm(*self.gradient_factors(grad_y, grad_low), GRAD_INPUT), own

    def factors(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Two matrices whose product is the output."""
        if self.a is None:
            return x, self.weight.T
        return torch.cat([x, self.low(x)], 1), torch.cat([self.weight, self.b], 1).T

    def gradient_factors(
        self, grad_y: torch.Tensor, grad_low: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Two matrices whose product is the input's gradient."""
        if grad_low is None:
            return grad_y, self.weight
        return torch.cat([grad_y, grad_low], 1), torch.cat([self.weight, self.a])

    def low(self, x: torch.Tensor) -> torch.Tensor:
        """It is narrow, and kept for the backward pass."""
        self._low = x @ self.a.T if self._low is None else self._low
        return self._low

    def low_gradient(self, grad_y: Operand) -> torch.Tensor | None:
        return None if self.a is None else grad_y @ self.b

    def own_gradients(self, x: Operand, grad_y: Operand, grad_low: torch.Tensor | None) -> Gradients:
        """What autograd gets for the weight, a and b."""
        if self.weight.requires_grad:
            self.add_weight_gradient(x, grad_y)
        adapter = (None, None) if grad_low is None else (grad_low.T @ x, grad_y.T @ self.low(x))
        return already_added(self.weight), *adapter


class Fp8Linear(Linear):
    """The weight is quantised for each GEMM, so no copy of it takes memory or goes stale."""

    _weight_scales: torch.Tensor | None = None

    def operand(self, x: torch.Tensor) -> fp8.Rows:
        return fp8.quantise(x)

    def normalised(self, x: torch.Tensor, scale: torch.Tensor, eps: float, centred: bool) -> fp8.Rows:
        return norm.quantised(x, scale, eps, centred)

    def forward(self, x: fp8.Rows, added: torch.Tensor | None = None) -> torch.Tensor:
        _, self._weight_scales = rows = fp8.quantise(self.weight)
        return multiply(x, rows, self.weight.new_empty(len(x.scales), len(self.weight)), added)

    def input_gradient(self, grad_y: fp8.Rows, added: torch.Tensor | None = None) -> torch.Tensor:
        grad_x = self.weight.new_empty(len(grad_y.scales), self.weight.shape[1])
        return multiply(grad_y, fp8.quantise_columns(self.weight, self._weight_scales), grad_x, added)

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
        return linear.column_forward(setting.gathering(operand)()).unsqueeze(1)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Gradients:
        grad_x, own = ctx.linear.column_backward(*kept_by(ctx), ctx.linear.operand(gradients[0]))
        return grad_x.unsqueeze(1), own[0], None
