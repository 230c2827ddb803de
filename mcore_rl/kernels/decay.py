"""The delta rule's two gates: how much of the state a token keeps, and how strongly it writes."""

import torch
import torch.nn.functional as F

from mcore_rl.kernels.choice import tuned


def decay_and_beta(x: torch.Tensor, log_rate: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The decay's logarithm and beta, [T, H] in fp32, from weights [H] and x [T, 2, H], which has beta's first."""
    if tuned(x):
        from mcore_rl.kernels.triton.decay import DecayAndBeta

        return DecayAndBeta.apply(x, log_rate, bias)
    return reference(x, log_rate, bias)


def reference(x: torch.Tensor, log_rate: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    beta, alpha = x.float().unbind(1)
    return -log_rate.float().exp() * F.softplus(alpha + bias), beta.sigmoid()
