"""RMS normalisation over the last axis, computed in fp32."""

import torch
import torch.nn.functional as F

from mcore_rl.kernels.choice import tuned


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, zero_centred: bool = False, gate: torch.Tensor | None = None
) -> torch.Tensor:
    """Scales by `weight`, or by 1 + `weight` if zero-centred, and by SiLU(`gate`) if given."""
    if tuned(x):
        from mcore_rl.kernels.triton.norm import RmsNorm

        return RmsNorm.apply(x, weight, gate, eps, zero_centred)
    return reference(x, weight, eps, zero_centred, gate)


def reference(
    x: torch.Tensor, weight: torch.Tensor, eps: float, zero_centred: bool = False, gate: torch.Tensor | None = None
) -> torch.Tensor:
    y = F.rms_norm(x.float(), weight.shape, weight.float() + zero_centred, eps)
    return (y if gate is None else y * F.silu(gate.float())).to(x.dtype)


def gated_norm(x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Normalises each of the G groups of x * SiLU(gate), both [T, G, C], and scales by weight [G * C]."""
    if tuned(x):
        from mcore_rl.kernels.triton.gated_norm import GatedNorm

        return GatedNorm.apply(x, gate, weight, eps)
    normed = F.rms_norm(x.float() * F.silu(gate.float()), x.shape[2:], eps=eps)
    return (normed * weight.view(x.shape[1:])).to(x.dtype)
