"""Megatron's self-attention, on packs and with context parallelism."""

import math
from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention

from mcore_rl.kernels.attention import attention
from mcore_rl.kernels.rotary import rotate
from mcore_rl.model.context import share, to_heads, to_tokens
from mcore_rl.model.pack import Pack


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
        tensors = self.get_query_key_value_tensors(hidden_states, output_gate=self.config.attention_output_gate)
        query, key, value, *gate = (x.squeeze(1) for x in tensors)
        mixed = self.core_attention(query, key, value, packed_seq_params)
        if gate:
            mixed = mixed * gate[0].sigmoid()
        return self.linear_proj(mixed.flatten(1).unsqueeze(1))
