"""FlashAttention 4 over a pack."""

import warnings
from typing import Any

import torch
from flash_attn.cute import flash_attn_varlen_func

from mcore_rl.kernels.segments import Segments

warnings.filterwarnings("ignore", "Argument aux_data ")  # its compiler's, about an argument that we leave empty


def causal_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    queries: Segments,
    keys: Segments,
    scale: float | None,
    window: int = 0,
    sinks: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output [T, H, D] and the softmax's normalisers [H, T]. A segment's last query sees its last key."""
    # It would compile again for samples of one block, or for a pass without gradients.
    return flash_attn_varlen_func(
        query,
        key,
        value,
        cu_seqlens_q=queries.bounds,
        cu_seqlens_k=keys.bounds,
        max_seqlen_q=max(256, *queries.lengths),
        max_seqlen_k=max(256, *keys.lengths),
        softmax_scale=scale,
        causal=True,
        window_size=(window - 1, 0) if window else (None, None),
        learnable_sink=sinks,
        return_lse=True,
        **options,
    )
