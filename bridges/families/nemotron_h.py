"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without positions, an MLP or experts."""

import re
from dataclasses import replace
from typing import Any

from mcore_rl.bridges.architecture import Architecture, Attention, Layer, Mamba
from mcore_rl.bridges.families import blocks, settings
from mcore_rl.bridges.families.settings import size
from mcore_rl.bridges.names import Names
from mcore_rl.bridges.rules import Rule

MODEL_TYPES: tuple[str, ...] = ("nemotron_h",)
NAMES = Names(
    mixer_norm="norm",
    attention="mixer",
    recurrent="mixer",
    mlp_norm="norm",
    mlp="mixer",
    mlp_inputs=("up_proj",),
    moe="mixer",
    shared_expert="mixer.shared_experts",
    final_norm="model.norm_f",
)
LAYERS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), Layer("mamba", "")),
    **dict.fromkeys(("*", "attention", "full_attention"), Layer("attention", "")),
    **dict.fromkeys(("-", "mlp"), Layer("", "dense")),
    **dict.fromkeys(("E", "moe"), Layer("", "moe")),
}


def architecture(config: dict[str, Any]) -> Architecture:
    settings.assume(config, mlp_hidden_act="relu2", mamba_hidden_act="silu", sliding_window=None)
    settings.assume(config, use_bias=False, mamba_proj_bias=False, use_conv_bias=True, n_shared_experts=1)
    settings.assume_free_time_steps(config)
    key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    mixers, feed_forwards = zip(*settings.layer_kinds(config, key, LAYERS), strict=True)
    moe, dense = None, size(config, "intermediate_size") if "dense" in feed_forwards else 0
    if "moe" in feed_forwards:
        moe = settings.biased_moe(config, size(config, "moe_shared_expert_intermediate_size"))
        moe = replace(moe, latent=size(config, "moe_latent_size") if config.get("moe_latent_size") else 0)
    heads = size(config, "num_attention_heads"), size(config, "num_key_value_heads")
    mamba = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
    return Architecture(
        model_type=config["model_type"],
        vocab_size=size(config, "vocab_size"),
        hidden_size=size(config, "hidden_size"),
        mixers=mixers,
        mlp_width=size(config, "moe_intermediate_size" if moe else "intermediate_size"),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        zero_centred_norms=False,
        tied_head=bool(config.get("tie_word_embeddings")),
        attention=Attention(*heads, size(config, "head_dim", config.get("attention_head_dim", 128)), False, False),
        rope=settings.no_rope(size(config, "max_position_embeddings", 4096)),
        moe=moe,
        mamba=Mamba(*(size(config, name) for name in mamba)),
        feed_forwards=feed_forwards,
        dense_width=dense if moe else 0,
        gated_mlp=False,
    )


def rules(model: Architecture) -> list[Rule]:
    return blocks.decoder(model, names=NAMES)


def carried(model: Architecture) -> dict[str, list[str]]:
    return {"mtp.": []}


def spellings(name: str) -> list[str]:
    name = name.replace("embed_tokens", "embeddings")
    return [re.sub(r"^model\.", "backbone.", name), name]
