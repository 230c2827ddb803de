"""Causal softmax attention over a segment and its ancestors, with grouped queries."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from mcore_rl.kernels.choice import hopper, tuned
from mcore_rl.kernels.segments import Segments
from mcore_rl.patches.flash_attention_4 import varlen_attention
from mcore_rl.patches.packed_batches import obstacle

LONG = 65536
"""From here cuDNN's faster kernel repays the plan that it makes for each new length."""


def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments) -> torch.Tensor:
    """[T, H, D] from queries [T, H, D] and keys and values [T, KV heads, D]."""
    if segments.padded:
        return _dense(*map(segments.batched, (query, key, value))).flatten(0, 1)
    if not tuned(query) or obstacle(query.device):
        return reference(query, key, value, segments)
    if max(segments.lengths) >= LONG and not segments.forks:
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            return reference(query, key, value, segments)
    seen, key, value = _visible(key, value, segments)
    sizes = segments.bounds, seen.bounds, max(segments.lengths), max(seen.lengths)
    if hopper(query) and query.shape[-1] == 256:
        # It would compile again for samples of one block, or for a pass without gradients.
        longest = (max(length, 256) for length in sizes[2:])
        return varlen_attention()(query, key, value, None, *sizes[:2], *longest, causal=True, return_lse=True)[0]
    from torch.nn.attention.varlen import varlen_attn

    output = varlen_attn(query, key, value, *sizes, window_size=(-1, 0))  # it aligns the last query and key
    assert isinstance(output, torch.Tensor)
    return output


def reference(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments) -> torch.Tensor:
    seen, key, value = _visible(key, value, segments)
    keys, values = (tensor[None].split(list(seen.lengths), 1) for tensor in (key, value))
    return torch.cat(list(map(_dense, query[None].split(list(segments.lengths), 1), keys, values)), dim=1)[0]


def _visible(key: torch.Tensor, value: torch.Tensor, segments: Segments) -> tuple[Segments, torch.Tensor, torch.Tensor]:
    """Each segment gets a copy of its ancestors' keys and values, which are small beside its other activations."""
    if not segments.forks:
        return segments, key, value
    paths, places = segments.unshared
    key, value = (
        x.float().index_select(0, places).to(x.dtype) for x in (key, value)
    )  # the copies' gradients add up in fp32
    return paths, key, value


def _dense(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    queries, keys = query.shape[1], key.shape[1]
    mask = None if queries == keys else query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
    return output.transpose(1, 2)
