"""Megatron's own MLA and KDA layers in its HybridModel, on Transformer Engine with its fusions on."""

from typing import Any

from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer import MLATransformerConfig

from benchmarks.stock_megatron import COMMON, MOE, Packed
from mcore_rl.bridges.families import read_architecture

SYMBOLS = {"mla": "+", "kda": "K", "dense": "-", "moe": "E"}


class Hybrids(Packed):
    def _build(self, config: dict[str, Any]) -> Any:
        model = read_architecture(config)
        mla, moe = model.mla, model.moe
        assert mla and moe
        sizes: dict[str, Any] = {}
        if kda := model.kda:
            sizes |= {"linear_num_key_heads": kda.heads, "linear_num_value_heads": kda.heads}
        if moe.groups > 1:
            sizes |= {"moe_router_num_groups": moe.groups, "moe_router_group_topk": moe.top_groups}
        settings = MLATransformerConfig(
            **COMMON | MOE | self.options | sizes,
            is_hybrid_model=True,
            num_layers=len(model.blocks),
            hidden_size=model.hidden_size,
            ffn_hidden_size=model.dense_channels,
            num_attention_heads=model.attention.heads,
            q_lora_rank=mla.query_rank or None,
            kv_lora_rank=mla.kv_rank,
            num_moe_experts=moe.experts,
            moe_ffn_hidden_size=model.mlp_width,
            moe_shared_expert_intermediate_size=moe.shared_width,
            moe_router_topk=moe.top_k,
            moe_router_topk_scaling_factor=moe.scale,
            moe_router_score_function="sigmoid",
            moe_router_enable_expert_bias=True,
            moe_router_fusion=True,
        )
        settings.kda_two_stage_gates = True  # Kimi's low-rank gates; each layer gets a copy of the settings
        pattern = "".join(SYMBOLS[block.kind] for block in model.blocks)
        return HybridModel(settings, None, model.vocab_size, 8192, pattern)
