"""Sparse attention as FlashAttention 4 with a mask. It scores every key, which on short samples beats gathering."""

from collections.abc import Callable
from functools import cache
from typing import Any

import cutlass
import cutlass.cute as cute
import torch

from mcore_rl.kernels.flash_attention import causal_attention
from mcore_rl.kernels.segments import Seen


def masked_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bits: torch.Tensor, seen: Seen, block: int
) -> torch.Tensor:
    """`bits` is from `sparse_attention.as_bits`."""
    mask = {"score_mod": _hiding(block), "score_mod_bwd": _unchanged, "aux_tensors": [bits]}
    return causal_attention(query, key, value, seen.queries, seen.keys, None, **mask)[0]


@cache
def _hiding(block: int) -> Callable[..., Any]:
    """As a `mask_mod` it would replace the causal mask, and no tile would be skipped."""

    @cute.jit
    def hide(score: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        number = cutlass.Uint32(kv_idx[0]) // block
        word = cutlass.Uint32(aux_tensors[0][number >> 5, seqlen_info.offset_q + q_idx[0]])
        is_seen = cutlass.Boolean((word >> (number & 31)) & 1)
        return cute.full_like(score, cutlass.select_(is_seen, score[0], -cutlass.Float32.inf))

    return hide


@cute.jit
def _unchanged(
    gradient: Any, score: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    return gradient
