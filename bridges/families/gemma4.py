"""Gemma 4, dense and MoE: windows beside a few layers of wide global heads, and norms on both sides of each block."""

from dataclasses import replace
from typing import Any

from mcore_rl.bridges.architecture import Architecture, Attention, Moe, Multipliers, Override, Rope
from mcore_rl.bridges.errors import BridgeError
from mcore_rl.bridges.families import blocks, settings
from mcore_rl.bridges.families.settings import size
from mcore_rl.bridges.names import Names
from mcore_rl.bridges.rules import Rule, replicated, tensor

MODEL_TYPES: tuple[str, ...] = ("gemma4", "gemma4_text")
ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000.0},
}
TOWER = ("model.vision_tower.", "model.embed_vision.")
"""To us both lie under `model.visual.`, as Qwen's tower does."""


def spellings(name: str) -> list[str]:
    return [name.replace("model.visual.", "model.")]


def architecture(config: dict[str, Any]) -> Architecture:
    text = settings.with_defaults(config, hidden_size_per_layer_input=256, max_position_embeddings=2**17)
    if text["hidden_size_per_layer_input"] or text.get("num_kv_shared_layers"):
        raise BridgeError("Gemma 4's small sizes, with embeddings for each layer or shared keys, are not supported.")
    settings.assume(text, hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention="vision")
    layers, hidden = size(text, "num_hidden_layers"), size(text, "hidden_size")
    windowed = tuple(layer % 6 < 5 for layer in range(layers))
    if text.get("layer_types"):
        windowed = settings.layer_kinds(text, "layer_types", settings.WINDOWED)
    # transformers makes the last layer a global one, whatever the config says.
    parts = [_attention(text, layer, windowed[layer] and layer < layers - 1) for layer in range(layers)]
    dense, moe = size(text, "intermediate_size"), None
    if text.get("enable_moe_block"):
        moe = Moe(size(text, "num_experts"), size(text, "top_k_experts"), dense, renormalise=True, shared_gate=False)
    return Architecture(
        model_type=config["model_type"],
        vocab_size=size(text, "vocab_size"),
        hidden_size=hidden,
        mixers=("attention",) * layers,
        mlp_width=size(text, "moe_intermediate_size") if moe else dense,
        norm_eps=text.get("rms_norm_eps", 1e-6),
        zero_centred_norms=False,
        tied_head=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings", True))),
        attention=parts[-1][0],
        rope=parts[-1][1],
        moe=moe,
        multipliers=Multipliers(embedding=hidden**0.5, rounds_embedding=True),
        gelu=True,
        post_norms=True,
        logit_cap=float(text.get("final_logit_softcapping") or 0),
        overrides=tuple(
            Override(layer, name, value)
            for layer, own in enumerate(parts)
            for name, value in zip(("attention", "rope"), own, strict=True)
            if own != parts[-1]
        ),
    )


def rules(model: Architecture) -> list[Rule]:
    return blocks.decoder(model, names=Names(mlp_norm="pre_feedforward_layernorm", moe_rules=_moe))


def carried(model: Architecture) -> dict[str, list[str]]:
    return {part: [] for part in (*TOWER, "model.audio_tower.", "model.embed_audio.")}


def _attention(text: dict[str, Any], layer: int, windowed: bool) -> tuple[Attention, Rope]:
    value_is_key = bool(text.get("attention_k_eq_v")) and not windowed
    if "per_layer_config" in text:  # as transformers saves it
        own = {int(number): sizes for number, sizes in (text["per_layer_config"] or {}).items()}.get(layer, {})
        if others := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise BridgeError(f"config.json sets {min(others)} in per_layer_config, which is not supported.")
    else:
        own = {} if windowed else {"head_dim": text.get("global_head_dim", 512)}
        own |= (
            {"num_key_value_heads": heads} if value_is_key and (heads := text.get("num_global_key_value_heads")) else {}
        )
    text = text | own
    sizes = size(text, "num_attention_heads"), size(text, "num_key_value_heads", 4), size(text, "head_dim", 256)
    window = size(text, "sliding_window", 512) if windowed else 0
    attention = Attention(*sizes, False, True, scale=1.0, window=window, value_norm=True, value_is_key=value_is_key)
    rope = (text.get("rope_parameters") or ROPES).get("sliding_attention" if windowed else "full_attention")
    text |= {"rope_parameters": rope, "rope_scaling": None}
    return attention, settings.rope(text, attention.head_dim, kinds=("default", "proportional"))


def _moe(at: str, hf: str, model: Architecture, names: Names) -> list[Rule]:
    """The dense MLP is a shared expert. It, the routed experts and the router each normalise for themselves."""
    assert model.moe is not None
    hidden, count, at = model.hidden_size, model.moe.experts, f"{at}.mlp"
    vectors = {
        "shared_experts.linear_fc1.layer_norm_weight": f"{names.mlp_norm}.weight",
        "shared_experts.output_norm.weight": "post_feedforward_layernorm_1.weight",
        "input_norm.weight": "pre_feedforward_layernorm_2.weight",
        "output_norm.weight": "post_feedforward_layernorm_2.weight",
        "router.scale": "router.scale",
    }
    experts = blocks.mlp_rules(f"{at}.experts", f"{hf}.experts.{{expert}}", hidden, model.mlp_width, names, True)
    return [
        *(replicated(f"{at}.{ours}", tensor(f"{hf}.{theirs}", hidden)) for ours, theirs in vectors.items()),
        replicated(f"{at}.router.weight", tensor(f"{hf}.router.proj.weight", count, hidden)),
        replicated(f"{at}.router.expert_scale", tensor(f"{hf}.router.per_expert_scale", count)),
        *blocks.mlp_rules(f"{at}.shared_experts", f"{hf}.mlp", hidden, model.moe.shared_width, names, True),
        *(replace(rule, experts=count) for rule in experts),
    ]
