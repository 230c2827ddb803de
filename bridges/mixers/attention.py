"""Softmax attention, with or without a gate and norms on its queries and keys."""

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.bridges.rules import Rule, by_columns, replicated, tensor

RECURRENT = False


def heads(model: Architecture) -> tuple[int, str]:
    return model.attention.heads, "attention heads"


def rules(at: str, hf: str, model: Architecture, projections: object = None) -> list[Rule]:
    """Hugging Face keeps each head's gate beside its query. Megatron has, per KV head: queries, gates, key, value."""
    hidden, sizes, dim = model.hidden_size, model.attention, model.attention.head_dim
    stride = 1 + sizes.gated
    queries = tensor(f"{hf}.self_attn.q_proj.weight", stride * sizes.heads * dim, hidden)
    keys, values = (tensor(f"{hf}.self_attn.{x}_proj.weight", sizes.kv_heads * dim, hidden).split(dim) for x in "kv")
    fused = []
    for group, key, value in zip(queries.split(queries.size // sizes.kv_heads), keys, values, strict=True):
        heads = group.split(dim)
        fused += [*heads[::2], *heads[1::2], key, value] if sizes.gated else [group, key, value]
    rules = [
        replicated(f"{at}.linear_qkv.layer_norm_weight", tensor(f"{hf}.input_layernorm.weight", hidden)),
        Rule(f"{at}.linear_qkv.weight", [fused], "rows"),
        by_columns(f"{at}.linear_proj.weight", tensor(f"{hf}.self_attn.o_proj.weight", hidden, sizes.heads * dim)),
    ]
    if sizes.qk_norm:
        rules += [
            replicated(f"{at}.{x}_layernorm.weight", tensor(f"{hf}.self_attn.{x}_norm.weight", dim)) for x in "qk"
        ]
    return rules
