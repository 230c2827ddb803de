"""Defect: with more TP ranks than KV heads, some Megatron builds slice a rank's queries but not their gates.

The ranks that share a KV head each take a part of its query heads. The output gate then has more heads than
the attention output that it multiplies.
"""

import functools
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch


def needed() -> bool:
    """Run the real method as the second of two ranks that share one KV head, with the collectives stood in for."""
    from megatron.core.transformer import attention

    group = SimpleNamespace(rank=lambda: 1, size=lambda: 2)
    layer = SimpleNamespace(
        config=SimpleNamespace(num_query_groups=1, test_mode=False),
        linear_qkv=_Projection(),
        pg_collection=SimpleNamespace(tp=group),
        tp_group=group,
        world_size=2,
        num_attention_heads_per_partition=2,
        num_query_groups_per_partition=1,
        hidden_size_per_attention_head=1,
        q_layernorm=None,
        k_layernorm=None,
    )
    collectives: dict[str, Any] = {
        "all_gather_last_dim_from_tensor_parallel_region": lambda projected, **_: projected,
        "get_pg_rank": lambda _: 1,
        "SplitAlongDim": None,
    }
    with mock.patch.multiple(attention, **collectives):
        query, _, _, gate = attention.SelfAttention.get_query_key_value_tensors(
            layer, torch.zeros(1, 1, 6), output_gate=True
        )
    return gate.shape != query.shape


def apply() -> bool:
    if not needed():
        return False
    from megatron.core.transformer.attention import SelfAttention

    unsliced = SelfAttention.get_query_key_value_tensors

    @functools.wraps(unsliced)
    def sliced(layer: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = unsliced(layer, *args, **kwargs)
        if len(tensors) < 4:
            return tensors
        query, key, value, gate = tensors
        parts = gate.split(query.shape[2], dim=2)
        return query, key, value, parts[layer.tp_group.rank() % len(parts)]

    SelfAttention.get_query_key_value_tensors = sliced
    return True


class _Projection(torch.nn.Module):
    def forward(self, hidden: torch.Tensor) -> tuple[torch.Tensor, None]:
        return hidden, None
