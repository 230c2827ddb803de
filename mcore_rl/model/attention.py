"""Megatron's self-attention, on packs and with context parallelism."""

import math
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention

from mcore_rl.kernels.attention import attention
from mcore_rl.kernels.gate import sigmoid_gate
from mcore_rl.kernels.rotary import rotate
from mcore_rl.kernels.sections import sections
from mcore_rl.model.context import share, to_heads, to_tokens
from mcore_rl.model.pack import Pack
from mcore_rl.model.residual import around


class CoreAttention(torch.nn.Module):
    def __init__(self, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.cp = pg_collection.cp

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack) -> torch.Tensor:
        query, key = (rotate(x, share(pack.cos, self.cp), share(pack.sin, self.cp)) for x in (query, key))
        if (copies := self.cp.size() // math.gcd(self.cp.size(), key.shape[1])) > 1:  # ranks that share a KV head
            key, value = key.repeat_interleave(copies, dim=1), value.repeat_interleave(copies, dim=1)
        query, key, value = (to_heads(x, self.cp) for x in (query, key, value))
        return to_tokens(attention(query, key, value, pack.segments), self.cp)


class Attention(SelfAttention):
    def forward(self, hidden_states: torch.Tensor, packed_seq_params: Pack, **_: Any) -> tuple[torch.Tensor, None]:
        if self.config.num_query_groups >= self.world_size:
            return around(self.linear_qkv, partial(self._mix, packed_seq_params), self.linear_proj, hidden_states), None
        # Ranks that share a KV head gather its projection.
        tensors = self.get_query_key_value_tensors(hidden_states, output_gate=self.config.attention_output_gate)
        mixed = self._attend(packed_seq_params, *(x.squeeze(1) for x in tensors))
        return hidden_states + self.linear_proj(mixed.unsqueeze(1))[0], None

    def _mix(self, pack: Pack, projected: torch.Tensor) -> torch.Tensor:
        """A token's row has, for each KV head in turn: its queries, their gates, the key and the value."""
        groups, size = self.num_query_groups_per_partition, self.hidden_size_per_attention_head
        shapes = [(self.num_attention_heads_per_partition // groups, size)] * (1 + self.config.attention_output_gate)
        query, *gate, key, value = sections(projected.view(len(projected) * groups, -1), [*shapes, *[(1, size)] * 2])
        if self.q_layernorm is not None:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        return self._attend(pack, *(x.reshape(len(projected), -1, size) for x in (query, key, value)), *gate)

    def _attend(self, pack: Pack, *tensors: torch.Tensor) -> torch.Tensor:
        query, key, value, *gate = tensors
        mixed = self.core_attention(query, key, value, pack)
        if gate:
            mixed = sigmoid_gate(mixed.reshape(gate[0].shape), gate[0])
        return mixed.reshape(len(query), -1)
