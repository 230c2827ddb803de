"""Causal softmax attention within segments, with grouped queries."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from mcore_rl.kernels.choice import tuned
from mcore_rl.kernels.segments import Segments

LONG = 65536
"""From here cuDNN's faster kernel repays the plan that it makes for each new length."""


def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments) -> torch.Tensor:
    """[T, H, D] from queries [T, H, D] and keys and values [T, KV heads, D]."""
    if segments.padded:
        return _dense(*map(segments.batched, (query, key, value))).flatten(0, 1)
    if not tuned(query):
        return reference(query, key, value, segments)
    if max(segments.lengths) >= LONG:
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            return reference(query, key, value, segments)
    from torch.nn.attention.varlen import varlen_attn

    bounds, longest = segments.bounds, max(segments.lengths)
    output = varlen_attn(query, key, value, bounds, bounds, longest, longest, window_size=(-1, 0))
    assert isinstance(output, torch.Tensor)
    return output


def reference(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments) -> torch.Tensor:
    by_segment = zip(*(tensor[None].split(list(segments.lengths), 1) for tensor in (query, key, value)), strict=True)
    return torch.cat([_dense(*tensors) for tensors in by_segment], dim=1)[0]


def _dense(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)
