"""Mamba-2's recurrence. Per head, from a state S that is the parent's last one, or zero in a root:

S <- exp(log_decay) S + B x^T;   output = S^T C
"""

from collections.abc import Sequence

import torch

from mcore_rl.kernels.recurrence import Chunks, by_levels
from mcore_rl.kernels.segments import Segments


def state_space(
    c: torch.Tensor, b: torch.Tensor, x: torch.Tensor, log_decay: torch.Tensor, segments: Segments
) -> torch.Tensor:
    """[T, H, D], from C and B [T, groups, state], x [T, H, D] times its time step, and the fp32 decay [T, H]."""
    return by_levels(_chunked, (c, b, x, log_decay), segments, (x.shape[1], b.shape[2], x.shape[2]))


def _chunked(
    inputs: Sequence[torch.Tensor], segments: Segments, states: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    *projections, log_decay = inputs
    chunks = Chunks(segments, 16 if max(segments.lengths) <= 128 else 64, log_decay.shape[1])
    (c, b, x), decay = map(chunks.cut, projections), chunks.cut(log_decay[..., None]).cumsum(2)
    output, last = chunks.scan(x, None, c, b, c @ b.mT * (decay - decay.mT).tril().exp().tril(), decay, states)
    return output.to(projections[-1].dtype), last
