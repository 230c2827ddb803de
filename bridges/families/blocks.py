"""The rules that the families have in common.

HybridModel counts a mixer and its MLP as two layers, so Hugging Face's layer i is Megatron's 2i and 2i + 1.
In each function `at` is a Megatron module and `hf` a Hugging Face layer.
"""

from collections.abc import Callable
from dataclasses import replace

from mcore_rl.bridges.architecture import Architecture, Gdn
from mcore_rl.bridges.rules import Rows, Rule, by_columns, by_rows, plain_shapes, replicated, tensor

EMBEDDING = "model.embed_tokens.weight"
VALUE_HEAD = "value_head."
DRAFTER = "drafter."
"""Our module for the multi-token head. Megatron would take one named `mtp` for its own."""
GdnProjections = Callable[[str, Gdn, int], list[list[Rows]]]
"""The query, key, value, z, beta and alpha rows of a GDN module with a given name, sizes and hidden size."""


def decoder(model: Architecture, gdn_projections: GdnProjections | None = None) -> list[Rule]:
    hidden = model.hidden_size
    rules = [by_rows("embedding.word_embeddings.weight", tensor(EMBEDDING, model.vocab_size, hidden))]
    for layer, mixer in enumerate(model.mixers):
        at, hf = f"decoder.layers.{2 * layer}.self_attention", f"model.layers.{layer}"
        rules += gdn(at, hf, model, gdn_projections) if gdn_projections and mixer == "gdn" else attention(at, hf, model)
        rules += feed_forward(f"decoder.layers.{2 * layer + 1}", hf, model)
    rules.append(replicated("decoder.final_norm.weight", tensor("model.norm.weight", hidden)))
    if not model.tied_head:
        rules.append(by_rows("output_layer.weight", tensor("lm_head.weight", model.vocab_size, hidden)))
    return rules


def attention(at: str, hf: str, model: Architecture) -> list[Rule]:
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


def gdn(at: str, hf: str, model: Architecture, projections: GdnProjections) -> list[Rule]:
    assert model.gdn is not None
    hidden, sizes, module = model.hidden_size, model.gdn, f"{hf}.linear_attn"
    keys, values = sizes.key_channels, sizes.value_channels
    conv = tensor(f"{module}.conv1d.weight", 2 * keys + values, 1, sizes.conv_width).split(keys, keys, values)
    names = ("query", "key", "value", "z", "beta", "alpha")
    norm = replicated(f"{at}.out_norm.weight", tensor(f"{module}.norm.weight", sizes.value_dim))
    return [
        replicated(f"{at}.in_proj.layer_norm_weight", tensor(f"{hf}.input_layernorm.weight", hidden)),
        Rule(f"{at}.in_proj.weight", projections(module, sizes, hidden), "rows", section_names=names),
        replace(by_rows(f"{at}.conv1d.weight", *conv), section_names=names[:3]),
        replace(by_rows(f"{at}.A_log", tensor(f"{module}.A_log", sizes.value_heads)), precise=True),
        by_rows(f"{at}.dt_bias", tensor(f"{module}.dt_bias", sizes.value_heads)),
        replace(norm, precise=True, zero_centred_in_megatron=True),
        by_columns(f"{at}.out_proj.weight", tensor(f"{module}.out_proj.weight", hidden, values)),
    ]


def feed_forward(at: str, hf: str, model: Architecture) -> list[Rule]:
    hidden, moe = model.hidden_size, model.moe
    norm = tensor(f"{hf}.post_attention_layernorm.weight", hidden)
    if moe is None:
        dense = swiglu(f"{at}.mlp", f"{hf}.mlp", hidden, model.mlp_width)
        return [replicated(f"{at}.mlp.linear_fc1.layer_norm_weight", norm), *dense]
    experts = swiglu(f"{at}.mlp.experts", f"{hf}.mlp.experts.{{expert}}", hidden, model.mlp_width)
    rules = [
        replicated(f"{at}.pre_mlp_layernorm.weight", norm),
        replicated(f"{at}.mlp.router.weight", tensor(f"{hf}.mlp.gate.weight", moe.experts, hidden)),
        *(replace(rule, experts=moe.experts) for rule in experts),
    ]
    if moe.shared_width:
        gate = tensor(f"{hf}.mlp.shared_expert_gate.weight", 1, hidden)
        rules += swiglu(f"{at}.mlp.shared_experts", f"{hf}.mlp.shared_expert", hidden, moe.shared_width)
        rules.append(replicated(f"{at}.mlp.shared_experts.gate_weight", gate))
    return rules


def swiglu(at: str, module: str, hidden: int, width: int) -> list[Rule]:
    gate, up = (tensor(f"{module}.{x}_proj.weight", width, hidden) for x in ("gate", "up"))
    return [
        by_rows(f"{at}.linear_fc1.weight", gate, up),
        by_columns(f"{at}.linear_fc2.weight", tensor(f"{module}.down_proj.weight", hidden, width)),
    ]


def mtp(model: Architecture) -> list[Rule]:
    """The multi-token-prediction head, if the config declares one."""
    if not model.mtp_layers:
        return []
    hidden, norms = model.hidden_size, [f"pre_fc_norm_{x}.weight" for x in ("embedding", "hidden")]
    rules = [replicated(f"{DRAFTER}fc.weight", tensor("mtp.fc.weight", hidden, 2 * hidden))]
    rules += [replicated(DRAFTER + name, tensor(f"mtp.{name}", hidden)) for name in norms]
    for layer in range(model.mtp_layers):
        rules += attention(f"{DRAFTER}stack.layers.{2 * layer}.self_attention", f"mtp.layers.{layer}", model)
        rules += feed_forward(f"{DRAFTER}stack.layers.{2 * layer + 1}", f"mtp.layers.{layer}", model)
    return [*rules, replicated(f"{DRAFTER}stack.final_norm.weight", tensor("mtp.norm.weight", hidden))]


def mtp_tensors(model: Architecture) -> list[str]:
    return list(plain_shapes(mtp(model)))


def value_head(model: Architecture) -> list[Rule]:
    """The critic's, which no Hugging Face model has."""
    weight, bias = tensor(f"{VALUE_HEAD}weight", 1, model.hidden_size), tensor(f"{VALUE_HEAD}bias", 1)
    return [replicated(rows.name, rows) for rows in (weight, bias)]
