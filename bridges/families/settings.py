"""Reading the config.json keys that the families have in common."""

from typing import Any

from mcore_rl.bridges.architecture import Architecture, Attention, Gdn, Mixer, Moe, Rope
from mcore_rl.bridges.errors import BridgeError

# A model that differs in one of these would load and train, and compute something else.
ASSUMED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "attn_output_gate": True,
    "use_sliding_window": False,
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
MIXERS: dict[str, Mixer] = {"linear_attention": "gdn", "full_attention": "attention"}


def decoder(config: dict[str, Any], *, hybrid: bool, qk_norm: bool, moe: bool, renormalise: bool) -> Architecture:
    """A pre-norm decoder. `hybrid` brings GDN layers, gated attention, partial rotation and zero-centred norms."""
    text = config.get("text_config", config)
    for name, assumed in ASSUMED.items():
        if text.get(name) not in (None, assumed):
            raise BridgeError(f"config.json has {name} = {text[name]!r}, but only {assumed!r} is supported.")
    hidden, heads = size(text, "hidden_size"), size(text, "num_attention_heads")
    head_dim = size(text, "head_dim", None if qk_norm else hidden // heads)
    mixers = _mixers(text, hybrid)
    return Architecture(
        model_type=config["model_type"],
        vocab_size=size(text, "vocab_size"),
        hidden_size=hidden,
        mixers=mixers,
        mlp_width=size(text, "moe_intermediate_size" if moe else "intermediate_size"),
        norm_eps=text.get("rms_norm_eps", 1e-6),
        zero_centred_norms=hybrid,
        tied_head=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings", False))),
        attention=Attention(heads, size(text, "num_key_value_heads", heads), head_dim, hybrid, qk_norm),
        rope=_rope(text, head_dim, default_share=0.25 if hybrid else 1.0),
        gdn=_gdn(text) if hybrid else None,
        moe=_moe(text, renormalise, shared=hybrid) if moe else None,
        mtp_layers=text.get("mtp_num_hidden_layers") or 0,
        vision_blocks=(config.get("vision_config") or {}).get("depth", 0),
    )


def size(config: dict[str, Any], name: str, default: int | None = None) -> int:
    value = default if config.get(name) is None else config[name]
    if not isinstance(value, int) or value < 1:
        raise BridgeError(f"config.json needs {name} to be a positive whole number, but has {value!r}.")
    return value


def _mixers(text: dict[str, Any], hybrid: bool) -> tuple[Mixer, ...]:
    layers = size(text, "num_hidden_layers")
    if not (kinds := text.get("layer_types")):
        interval = size(text, "full_attention_interval", 4) if hybrid else 1
        return tuple("gdn" if (layer + 1) % interval else "attention" for layer in range(layers))
    if unknown := set(kinds) - (set(MIXERS) if hybrid else {"full_attention"}):
        raise BridgeError(f"config.json's layer_types has {sorted(unknown)}, which this family does not support.")
    if len(kinds) != layers:
        raise BridgeError(f"config.json has {len(kinds)} layer_types for num_hidden_layers = {layers}.")
    return tuple(MIXERS[kind] for kind in kinds)


def _rope(text: dict[str, Any], head_dim: int, default_share: float) -> Rope:
    parameters = dict(text.get("rope_scaling") or text.get("rope_parameters") or {})
    parameters.setdefault("rope_type", parameters.pop("type", "default"))
    parameters.setdefault("rope_theta", text.get("rope_theta", 10000.0))
    parameters.setdefault("partial_rotary_factor", text.get("partial_rotary_factor", default_share))
    if parameters["rope_type"] not in ROPE_TYPES:
        raise BridgeError(f"config.json has rope_type {parameters['rope_type']!r}. Use: {', '.join(ROPE_TYPES)}.")
    dim = int(head_dim * parameters["partial_rotary_factor"])
    return Rope(dim, parameters, size(text, "max_position_embeddings", 2048))


def _gdn(text: dict[str, Any]) -> Gdn:
    return Gdn(
        key_heads=size(text, "linear_num_key_heads"),
        value_heads=size(text, "linear_num_value_heads"),
        key_dim=size(text, "linear_key_head_dim"),
        value_dim=size(text, "linear_value_head_dim"),
        conv_width=size(text, "linear_conv_kernel_dim", 4),
    )


def _moe(text: dict[str, Any], renormalise: bool, shared: bool) -> Moe:
    return Moe(
        experts=size(text, "num_experts", text.get("num_local_experts")),
        top_k=size(text, "num_experts_per_tok"),
        shared_width=size(text, "shared_expert_intermediate_size") if shared else 0,
        renormalise=renormalise,
    )
