"""Blocks that add their own input to their output, which on Hopper lets the addition run inside other kernels."""

from collections.abc import Callable
from typing import Any

import torch

from mcore_rl.kernels.choice import hopper
from mcore_rl.model.layers import Mlp, NormLinear


def already_summed(*_: Any) -> Callable[..., torch.Tensor]:
    """Takes the place of Megatron's addition after such a block."""
    return lambda output_and_bias, *_: output_and_bias[0]


def around(first: Any, mix: Callable[[torch.Tensor], torch.Tensor], last: Any, x: torch.Tensor) -> torch.Tensor:
    """x + last(mix(first(x))), for x [T, 1, hidden] and a `mix` from [T, C] to [T, C']."""
    if not _fused(first, last, x):
        return x + last(mix(first(x)[0].squeeze(1)).unsqueeze(1))[0]
    from mcore_rl.kernels.hopper.mixer import Enter, Leave

    projected, x = Enter.apply(x, first.layer_norm_weight, _arrived(first), *_norm_settings(first))
    return Leave.apply(mix(projected.squeeze(1)), _arrived(last), x)


class MlpBlock(Mlp):
    def forward(self, hidden_states: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        up, down = self.linear_fc1, self.linear_fc2
        if not _fused(up, down, hidden_states):
            return hidden_states + super().forward(hidden_states)[0], None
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
