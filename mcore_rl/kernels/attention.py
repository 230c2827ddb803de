"""Causal softmax attention over a segment and its ancestors, with grouped queries, a window and sinks."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from mcore_rl.kernels.choice import flash_4_applies, tuned
from mcore_rl.kernels.segments import Runs, Segments
from mcore_rl.kernels.wide_attention import WideAttention
from mcore_rl.patches.packed_batches import obstacle

LONG = 65536
"""From here cuDNN's faster kernel repays the plan that it makes for each new length."""
LONG_AND_WIDE = 32768
"""The same for heads of 256 on Hopper, where lengths share their plans."""
WIDEST = 256
"""Of the heads that flash attention takes."""


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    scale: float | None = None,
    window: int = 0,
    sinks: torch.Tensor | None = None,
    runs: Runs = None,
) -> torch.Tensor:
    """[T, H, D'] from queries [T, H, D], keys [T, KV heads, D] and values [T, KV heads, D'], where D' <= D.

    `sinks` is [H]. With `runs`, there are queries for those tokens only.
    """
    options = scale, window, sinks, runs
    if segments.padded and not runs:
        query, key, value = map(segments.batched, (query, key, value))
        return _dense(query, key, value, scale, window, sinks).flatten(0, 1)
    newest = flash_4_applies(query, key, value)
    lacks_kernel = not newest and (sinks is not None or key.shape[-1] > WIDEST)
    if not tuned(query) or obstacle(query.device) or lacks_kernel:
        return reference(query, key, value, segments, *options)
    if not newest and (narrow := value.shape[-1]) < key.shape[-1]:  # torch's kernel takes one width
        return attention(query, key, F.pad(value, (0, key.shape[-1] - narrow)), segments, *options)[..., :narrow]
    wide, is_plain = newest and key.shape[-1] == 256, not (segments.forks or window or runs) and sinks is None
    if max(segments.lengths) >= (LONG_AND_WIDE if wide else LONG) and is_plain:
        if wide:
            samples = zip(*(x.split(list(segments.lengths)) for x in (query, key, value)), strict=True)
            outputs = [_one_sample(q, k, v, scale) for q, k, v in samples]
            return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            return reference(query, key, value, segments, scale)
    queries, keys, places = segments.seen(window, runs)
    key, value = copied(key, places), copied(value, places)
    if newest:
        from mcore_rl.kernels.flash_attention import causal_attention

        return causal_attention(query, key, value, queries, keys, scale, window, sinks)[0]
    from torch.nn.attention.varlen import varlen_attn

    sizes = queries.bounds, keys.bounds, max(queries.lengths), max(keys.lengths)
    # The window aligns the last query and key.
    output = varlen_attn(query, key, value, *sizes, scale=scale, window_size=(window - 1, 0), enable_gqa=True)
    assert isinstance(output, torch.Tensor)
    return output


def reference(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    scale: float | None = None,
    window: int = 0,
    sinks: torch.Tensor | None = None,
    runs: Runs = None,
) -> torch.Tensor:
    queries, keys, places = segments.seen(window, runs)
    seen = (copied(tensor, places)[None].split(list(keys.lengths), 1) for tensor in (key, value))
    attend = partial(_dense, scale=scale, window=window, sinks=sinks)
    if tuned(query) and key.shape[-1] > WIDEST and not window and sinks is None:
        attend = partial(WideAttention.apply, attend, scale or key.shape[-1] ** -0.5)
    return torch.cat(list(map(attend, query[None].split(list(queries.lengths), 1), *seen)), dim=1)[0]


def copied(x: torch.Tensor, places: torch.Tensor | None) -> torch.Tensor:
    """Each segment gets a copy of its ancestors' keys and values, which are small beside its other activations."""
    return x if places is None else x.float().index_select(0, places).to(x.dtype)  # the gradients add up in fp32


def _one_sample(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
    if len(query) < LONG_AND_WIDE:
        return attention(query, key, value, Segments((len(query),), query.device), scale)
    from mcore_rl.kernels.hopper.long_attention import LongAttention

    return LongAttention.apply(scale, query, key, value)


def _dense(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float | None,
    window: int,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """All are [samples, length, heads, D]."""
    size, scale = value.shape[-1], scale or query.shape[-1] ** -0.5
    if sinks is not None:  # a first key without a value, which meets the sink in a further channel of the queries
        further = F.pad(sinks[:, None] / scale, (0, 7)).to(query.dtype).expand(*query.shape[:2], -1, -1)
        query, (key, value) = torch.cat([query, further], -1), (F.pad(x, (0, 8, 0, 0, 1, 0)) for x in (key, value))
        key[:, 0, :, -8] = 1
    queries, keys = query.shape[1], key.shape[1]
    mask: torch.Tensor | None = None
    if 0 < window < keys:
        mask = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries).triu(keys - queries - window + 1)
        mask[:, 0] |= sinks is not None
    elif queries < keys:
        mask = causal_lower_right(queries, keys)
    if is_repeated := query.is_cuda and (mask is not None or size > WIDEST):  # for torch's memory-efficient kernel
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (key, value))
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=not is_repeated
    )
    return output.transpose(1, 2)[..., :size]
