"""Kimi Delta Attention: the gated delta rule, with a decay for each of the state's key channels. Per head:

S <- diag(exp(log_decay)) S;   S <- S + beta k (v - S^T k)^T;   output = S^T q / sqrt(D)
"""

from collections.abc import Sequence

import torch

from mcore_rl.kernels.recurrence import Chunks, by_levels, delta_writes
from mcore_rl.kernels.segments import Segments

CHUNK = 8
"""A chunk's decays between its tokens take CHUNK times the memory of its keys."""


def kda(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    segments: Segments,
) -> torch.Tensor:
    """[T, H, D], from queries, keys, values and fp32 decays of that shape, and beta [T, H]."""
    state_shape = value.shape[1], key.shape[2], value.shape[2]
    return by_levels(_chunked, (query, key, value, log_decay, beta), segments, state_shape)


def _chunked(
    inputs: Sequence[torch.Tensor], segments: Segments, states: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    query, key, value, log_decay, beta = inputs
    chunks = Chunks(segments, CHUNK, value.shape[1])
    q, k, v, b = map(chunks.cut, (query.float() * query.shape[-1] ** -0.5, key, value, beta[..., None]))
    decay = chunks.cut(log_decay).cumsum(2)
    causal = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=key.device).tril()[..., None]
    # [chunks, H, to, from, D]: each key as it has decayed by each later token of its chunk.
    keys = k[:, :, None] * torch.where(causal, decay[:, :, :, None] - decay[:, :, None], -torch.inf).exp()
    scores, overlaps = (keys @ torch.stack([q, k], -1)).unbind(-1)
    written, erased = delta_writes(k, v, b, decay, overlaps)
    output, last = chunks.scan(written, erased, q, k, scores, decay, states)
    return output.to(value.dtype), last
