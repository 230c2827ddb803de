"""The CPU backend's operators in plain torch, with the signatures that vLLM calls.

N requests, L new tokens of one request, T tokens of all, H heads, D a head's width.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    """A cache is [blocks, H, block size, D]."""
    used = torch.nonzero(slots >= 0)[:, 0]
    blocks, places = slots[used] // key_cache.shape[2], slots[used] % key_cache.shape[2]
    key_cache[blocks, :, places], value_cache[blocks, :, places] = key[used], value[used]


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    block_table: Tensor,
    **options: Any,
) -> None:
    """Causal attention, with a window and sinks. `images.py` has the rest."""
    if options.get("softcap") or options.get("alibi_slopes") is not None:
        raise NotImplementedError("The attention for vLLM on a CPU does not support capped scores or ALiBi.")
    block_size, window, sinks = key_cache.shape[2], options.get("sliding_window", -1), options.get("s_aux")
    for requests, tokens in of_equal_length(query_start_loc):
        lengths = seq_lens[requests, None].long()
        own = lengths - tokens.shape[1] + torch.arange(tokens.shape[1])
        first = (own[:, :1] - window + 1).clamp(min=0) if window > 0 else torch.zeros_like(lengths)
        span = first + torch.arange(int((lengths - first).max()))
        positions = span.minimum(lengths - 1)  # before a window and beyond a request's end the cache may hold NaN
        blocks = block_table[requests].long().gather(1, positions // block_size)
        seen = [cache[blocks, :, positions % block_size] for cache in (key_cache, value_cache)]
        distances = own[:, None, :, None] - span[:, None, None]
        visible = distances >= 0
        if window > 0 and (images := options.get("scheduler_metadata")):
            for row, request in enumerate(requests.tolist()):
                for start, last in images.get(request, ()):
                    queries, keys = ((places[row] >= start) & (places[row] <= last) for places in (own, span))
                    visible[row, 0] |= queries[:, None] & keys
        mask = torch.where(visible & ((distances < window) | (window <= 0)), 0.0, -torch.inf)
        if sinks is not None:  # a further key and value of zeros, whose score is the mask's
            seen = [functional.pad(tensor, (0, 0, 0, 0, 0, 1)) for tensor in seen]
            mask = functional.pad(mask, (0, 1)) + functional.pad(sinks.float()[:, None, None], (span.shape[1], 0))
        inputs = (tensor.transpose(1, 2).float() for tensor in (query[tokens], *seen))
        mixed = functional.scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True)  # type: ignore
        output[tokens] = mixed.transpose(1, 2).to(output.dtype)


def fused_gdn_gating_cpu(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    log_decay = -A_log.float().exp() * functional.softplus(a.float() + dt_bias.float())
    return log_decay[None], b.float().sigmoid()[None]


def chunk_gated_delta_rule_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    initial_state_indices: Tensor,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Token by token. Inputs are [1, T, H, ...], and `g` is the decay's logarithm for each head or each key channel.

    The states, [rows, H, key width, value width], change in place. That after a request's first `checkpoint_offsets`
    tokens is also written to its row of `checkpoint_slots`, for the prefix cache.
    """
    repeats = value.shape[2] // key.shape[2]
    query, key = (unit(tensor[0].float()).repeat_interleave(repeats, 1) for tensor in (query, key))
    output, decay = torch.empty(value.shape[1:]), g[0].exp().view(*value.shape[1:3], -1, 1)
    kept_after = set() if checkpoint_offsets is None else set(checkpoint_offsets.tolist())
    for requests, tokens in of_equal_length(cu_seqlens):
        rows = initial_state_indices[requests].long()
        state = initial_state[rows].float()
        for count, at in enumerate(tokens.T, 1):
            state *= decay[at]
            error = value[0, at, :, None].float() - key[at, :, None] @ state
            state.addcmul_(key[at, :, :, None], beta[0, at, :, None, None] * error)
            output[at] = (query[at, :, None] @ state)[:, :, 0] * key.shape[-1] ** -0.5
            if count in kept_after and checkpoint_offsets is not None and checkpoint_slots is not None:
                kept = checkpoint_offsets[requests] == count
                initial_state[checkpoint_slots[requests][kept].long()] = state[kept].to(initial_state.dtype)
        initial_state[rows] = state.to(initial_state.dtype)
    return output[None].to(value.dtype), initial_state


def fused_sigmoid_gating_delta_rule_update_cpu(
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    **_: Any,
) -> Tensor:
    """One token of each request. Returns [N, 1, H, D]."""
    gates = fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    output, _states = chunk_gated_delta_rule_cpu(
        q, k, v, *gates, initial_state_source, cu_seqlens, initial_state_indices
    )
    return output.transpose(0, 1)


def unit(vectors: Tensor) -> Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)


def of_equal_length(starts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Requests [N] with the same count of new tokens, and the places [N, L] of those."""
    counts = starts.diff()
    for count in counts[counts > 0].unique().tolist():
        requests = torch.nonzero(counts == count)[:, 0]
        yield requests, starts[requests, None].long() + torch.arange(count)
