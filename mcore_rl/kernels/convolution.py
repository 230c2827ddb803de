"""What GDN does to its projections: a short causal convolution, SiLU, and unit length for queries and keys."""

import torch
import torch.nn.functional as F

from mcore_rl.kernels.choice import tuned
from mcore_rl.kernels.segments import Segments

L2_EPS = 1e-6


def conv_silu(
    x: torch.Tensor, weight: torch.Tensor, segments: Segments, unit_length: bool, first: int = 0
) -> torch.Tensor:
    """[T, H, D] from x [T, H, D] and one filter per channel: H * D rows of weight [C, ..., width], from `first`."""
    y = _within_segments(x, weight, segments, unit_length, first)
    if not segments.forks:
        return y
    seams = segments.seams(weight.shape[-1] - 1)  # only these tokens reach back into an ancestor
    again = _within_segments(x.index_select(0, seams.tokens), weight, seams.segments, unit_length, first)
    return y.index_copy_(0, seams.tokens[seams.own], again.index_select(0, seams.own))


def _within_segments(
    x: torch.Tensor, weight: torch.Tensor, segments: Segments, unit_length: bool, first: int
) -> torch.Tensor:
    if tuned(x):
        from mcore_rl.kernels.triton.convolution import ConvSilu

        return ConvSilu.apply(x, weight, segments.offsets, L2_EPS if unit_length else None, first)
    return reference(x, weight.flatten(1).narrow(0, first, x.shape[1] * x.shape[2]), segments, unit_length)


def reference(x: torch.Tensor, weight: torch.Tensor, segments: Segments, unit_length: bool) -> torch.Tensor:
    y = F.silu(causal_conv(x.flatten(1).float(), weight.float(), segments)).view(x.shape)
    if unit_length:
        y = y * torch.rsqrt(y.square().sum(-1, keepdim=True) + L2_EPS)
    return y.to(x.dtype)


def causal_conv(x: torch.Tensor, weight: torch.Tensor, segments: Segments) -> torch.Tensor:
    """[T, C] from x [T, C] and weight [C, width], whose last column multiplies the current token."""
    y = x * weight[:, -1]
    for lag in range(1, weight.shape[1]):
        y = y + torch.where(segments.offsets[:, None] >= lag, x.roll(lag, 0), 0) * weight[:, -1 - lag]
    return y
