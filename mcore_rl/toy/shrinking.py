"""Narrow and shallow copies of a published config."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.bridges.families import read_architecture
from mcore_rl.bridges.quantised import unquantised
from mcore_rl.toy.model import GEMMA_VISION, MARKERS, VISION


def shrink(config: dict[str, Any], layers: int = 8, experts: int = 16, vocab_size: int = 512) -> dict[str, Any]:
    """A narrow, shallow copy of a config. It keeps the heads, which decide the layouts and the kernels."""
    config = unquantised(copy.deepcopy(config))
    config.pop("auto_map", None)
    text, model = config.get("text_config", config), read_architecture(config)
    text.setdefault("head_dim", model.mla.shared_dim if model.mla else model.attention.head_dim)
    keep_layers(text, _sample_of_layers(model, layers))
    heads = math.lcm(model.attention.heads, text.get("mamba_n_heads", 1))
    limits = {
        "hidden_size": -(-128 // heads) * heads,
        "vocab_size": vocab_size,
        **dict.fromkeys(("intermediate_size", "block_ff_dim"), 256),
        **dict.fromkeys(("moe_intermediate_size", "moe_latent_size", "q_lora_rank", "kv_lora_rank"), 64),
        **{f"{shared}_intermediate_size": 64 for shared in ("shared", "shared_expert", "moe_shared_expert")},
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), experts),
        **dict.fromkeys(("chunk_size", "mamba_chunk_size"), 16),  # transformers' own scan is quadratic in it
        **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "top_k_experts"), 4),
        # Short samples then pass the window and the indexer's budget.
        **dict.fromkeys(("sliding_window", "indexer_budget", "hc_lowrank"), 48),
        **dict.fromkeys(("ngram_vocab_size_base", "ple_embed_dim"), 128),
        "split_ngram_parts": 2,
    }
    text |= {name: min(text[name], limit) for name, limit in limits.items() if text.get(name)}
    text["pad_token_id"] = 0 if model.is_gemma else None  # Gemma puts it in place of the tokens of images
    if model.attention.indexer:  # with few heads, many blocks have the score 0, and implementations break ties apart
        text["indexer_n_heads"] = 32
    text |= {name: min(text[name], 1) for name in ("first_k_dense_replace", "num_dense_layers") if name in text}
    if "mamba_d_head" in text:  # Granite derives its heads' size from the hidden size
        text["mamba_d_head"] = text["mamba_expand"] * text["hidden_size"] // text["mamba_n_heads"]
    text |= {name: text["hidden_size"] for name in ("block_dim", "conv_dim") if name in text}  # vLLM reads LFM2's
    if not (model.vision_blocks or model.is_gemma) and "vision_config" in config:
        config["vision_config"] = None
    elif config.get("vision_config"):
        config["vision_config"] |= GEMMA_VISION if model.is_gemma else VISION | {"out_hidden_size": text["hidden_size"]}
        config |= {name: min(config[name], vocab_size - 1 - at) for at, name in enumerate(MARKERS) if name in config}
    return config


def choose_every_expert(config: dict[str, Any]) -> None:
    """Changes a config so that rounding cannot send a token to other experts."""
    text, moe = config.get("text_config", config), read_architecture(config).moe
    if moe:
        text |= {
            name: moe.experts
            for name in ("num_experts_per_tok", "num_experts_per_token", "top_k_experts")
            if name in text
        }
        text |= {"topk_group": moe.groups} if moe.groups > 1 else {}


def keep_layers(text: dict[str, Any], numbers: Sequence[int]) -> None:
    """Changes a text model's config to one of these layers, whichever keys its family lists their kinds under."""
    text["num_hidden_layers"] = len(numbers)
    for key in ("layer_types", "layers_block_type", "mlp_layer_types", "hybrid_override_pattern"):
        if kinds := text.get(key):
            kept = [kinds[number] for number in numbers]
            text[key] = "".join(kept) if isinstance(kinds, str) else kept
    if text.get("per_layer_config"):
        own = {int(number): settings for number, settings in text["per_layer_config"].items()}
        text["per_layer_config"] = {str(new): own[old] for new, old in enumerate(numbers) if old in own}
    linear = text.get("linear_attn_config", {})
    lists = (
        (text, "full_attn_idxs", 0),
        (text, "ple_layer_ids", 1),
        (linear, "full_attn_layers", 1),
        (linear, "kda_layers", 1),
    )
    for owner, key, first in lists:
        if owner.get(key):
            owner[key] = [new for new, old in enumerate(numbers, first) if old + first in owner[key]]


def _sample_of_layers(model: Architecture, count: int) -> list[int]:
    """Returns the first layers if four of them have every kind, and otherwise a repeating choice that does."""
    kinds = [(layer.mixer or layer.feed_forward, model.at(n).attention) for n, layer in enumerate(model.layers)]
    if set(kinds[:4]) == set(kinds):
        return list(range(min(count, len(kinds))))
    period = list(dict.fromkeys([*map(kinds.index, kinds), *range(len(kinds))]))[:4]
    return (sorted(period) * count)[:count]
