"""Rotary position embedding on the first channels of each head."""

import torch

from mcore_rl.kernels.choice import tuned


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """x [T, H, D], with channels i and i + R turned together by the angles in the fp32 tables [T, R]."""
    if not cos.shape[-1]:
        return x
    if tuned(x):
        from mcore_rl.kernels.triton.rotary import Rotate

        return Rotate.apply(x, cos, sin)
    return reference(x, cos, sin)


def reference(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    pairs, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]
    first, second, still = x.float().split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, still], dim=-1).to(x.dtype)
