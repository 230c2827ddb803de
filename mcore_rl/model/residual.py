"""Blocks that add their own input to their output, which on Hopper lets the addition run inside other kernels."""

from collections.abc import Callable
from typing import Any

import torch

from mcore_rl.kernels.choice import hopper
from mcore_rl.model.layers import Mlp, NormLinear, scaled


def already_summed(*_: Any) -> Callable[..., torch.Tensor]:
    """Takes the place of Megatron's addition after such a block."""
    return lambda output_and_bias, *_: output_and_bias[0]


def scaled_sum(scale: float) -> Callable[..., Callable[..., torch.Tensor]]:
    """Returns Megatron's addition for a block that does not do its own."""
    return lambda *_: lambda output_and_bias, residual, *_: residual.add(output_and_bias[0], alpha=scale)


def around(
    first: Any, mix: Callable[[torch.Tensor], torch.Tensor], last: Any, x: torch.Tensor, scale: float = 1.0
) -> torch.Tensor:
    """x + scale * last(mix(first(x))), for x [T, 1, hidden] and a `mix` from [T, C] to [T, C']."""
    if not _fused(first, last, x):
        return x.add(last(mix(first(x)[0].squeeze(1)).unsqueeze(1))[0], alpha=scale)
    from mcore_rl.kernels.hopper.mixer import Enter, Leave

    projected, x = Enter.apply(x, first.layer_norm_weight, _arrived(first), *_norm_settings(first))
    return Leave.apply(scaled(mix(projected.squeeze(1)), scale), _arrived(last), x)


class MlpBlock(Mlp):
    scale = 1.0

    @classmethod
    def build(cls, scale: float, **options: Any) -> "MlpBlock":
        block = cls.as_mlp_submodule(**options)
        block.scale = scale
        return block

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        up, down = self.linear_fc1, self.linear_fc2
        if not (self.scale == 1 and _fused(up, down, hidden_states)):
            return hidden_states.add(super().forward(hidden_states)[0], alpha=self.scale), None
        from mcore_rl.kernels.hopper.mlp import FusedMlp

        weights = up.layer_norm_weight, _arrived(up), _arrived(down)
        return FusedMlp.apply(hidden_states, *weights, *_norm_settings(up)), None


def _fused(first: Any, last: Any, x: torch.Tensor) -> bool:
    """Not under TP, LoRA or Transformer Engine, which all act in the linear layers' own `forward`."""
    plain = isinstance(first, NormLinear) and first.tp_group.size() == 1 and hasattr(first.weight, "main_grad")
    return plain and hopper(x) and all(size % 8 == 0 for size in (*first.weight.shape, *last.weight.shape))


def _arrived(linear: Any) -> torch.Tensor:
    for hook in linear._forward_pre_hooks.values():  # DDP's, which waits for the updated weight
        hook(linear, ())
    return linear.weight


def _norm_settings(linear: Any) -> tuple[float, bool]:
    return linear.config.layernorm_epsilon, linear.config.layernorm_zero_centered_gamma
