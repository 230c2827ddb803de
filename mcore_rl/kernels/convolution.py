"""The short causal convolution of the recurrent mixers, with SiLU, and unit length for queries and keys."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from mcore_rl.kernels.choice import tuned
from mcore_rl.kernels.segments import Segments

L2_EPS = 1e-6


def conv_silu(
    x: torch.Tensor, weight: torch.Tensor, segments: Segments, unit_length: bool, first: int = 0
) -> torch.Tensor:
    """[T, H, D] from x [T, H, D] and one filter per channel: H * D rows of weight [C, ..., width], from `first`."""
    width = weight.shape[-1]
    return _across_forks(lambda x, roots: _within_segments(x, weight, roots, unit_length, first), x, segments, width)


def convolve(x: torch.Tensor, weight: torch.Tensor, segments: Segments) -> torch.Tensor:
    """[T, C] in fp32, from x [T, C] and weight [C, width], with no activation."""
    filters = weight.float()
    return _across_forks(lambda x, roots: causal_conv(x, filters, roots), x.float(), segments, weight.shape[-1])


def _across_forks(
    within: Callable[[torch.Tensor, Segments], torch.Tensor], x: torch.Tensor, segments: Segments, width: int
) -> torch.Tensor:
    y = within(x, segments)
    if not segments.forks or width == 1:
        return y
    seams = segments.seams(width - 1)  # only these tokens reach back into an ancestor
    again = within(x.index_select(0, seams.tokens), seams.segments)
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
