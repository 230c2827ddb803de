"""The gate on attention's output."""

import torch

from mcore_rl.kernels.choice import tuned


def sigmoid_gate(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """Both are [T, H, D]."""
    if tuned(x):
        from mcore_rl.kernels.triton.gate import SigmoidGate

        return SigmoidGate.apply(x, gate)
    return reference(x, gate)


def reference(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return x * gate.sigmoid()
