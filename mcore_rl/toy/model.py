"""Models with random weights, built by transformers and stored as published checkpoints are."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from mcore_rl.bridges.locate import write_json
from mcore_rl.toy.tokenizer import TOKEN_IDS, VOCAB_SIZE, write_tokenizer
from mcore_rl.utils.hugging_face import config_of, model_class

VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 16}
GEMMA_VISION = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "position_embedding_size": 256}
GEMMA_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 16}
MARKERS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")
DECAY_RATES = 0.01, 16.0
"""As in real models. The slowest state reaches across chunks; the fastest shows terms that fail to cancel."""
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 32 * 32, "longest_edge": 256 * 256},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
}


def toy_config(moe: bool = False, tied: bool = True, **text: Any) -> dict[str, Any]:
    """Qwen3.5 in miniature, for the toy tokenizer. `text` overrides keys of the text model."""
    kind = "qwen3_5_moe" if moe else "qwen3_5"
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    text = {
        "model_type": f"{kind}_text",
        "vocab_size": 320,  # as in the real models, the head has more rows than there are tokens
        "hidden_size": 128,
        "num_hidden_layers": 4,
        "full_attention_interval": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "max_position_embeddings": 32768,
        "mtp_num_hidden_layers": 1,
        "eos_token_id": TOKEN_IDS["<|endoftext|>"],
        "tie_word_embeddings": tied,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        },
        **(experts | {"shared_expert_intermediate_size": 64} if moe else {"intermediate_size": 256}),
        **text,
    }
    assert text["vocab_size"] >= VOCAB_SIZE
    return {
        "architectures": [f"Qwen3_5{'Moe' if moe else ''}ForConditionalGeneration"],
        "model_type": kind,
        "text_config": text,
        "vision_config": VISION | {"out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": tied,
        "image_token_id": TOKEN_IDS["<|image_pad|>"],
        "video_token_id": TOKEN_IDS["<|video_pad|>"],
        "vision_start_token_id": TOKEN_IDS["<|vision_start|>"],
        "vision_end_token_id": TOKEN_IDS["<|vision_end|>"],
    }


def gpu_toy_config(**options: Any) -> dict[str, Any]:
    """A toy with the heads of Qwen3.5-0.8B, which choose the GPU's kernels."""
    heads: dict[str, Any] = {"num_attention_heads": 8, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
    heads |= {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    config = toy_config(tied=False, **heads | options)
    config["text_config"]["rope_parameters"]["mrope_section"] = [11, 11, 10]
    return config


def write_random_model(
    folder: Path,
    config: dict[str, Any],
    dtype: torch.dtype = torch.bfloat16,
    seed: int = 0,
    noisy: bool = False,
    smooth: bool = False,
) -> Path:
    """With `noisy`, no weight keeps a value, such as a norm's 0, that would hide a mistake in its use.

    With `smooth` too, Qwen4's n-grams have a constant gate. Its slope is unbounded near 0, which magnifies rounding.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        loaded = config_of(config)
        model = model_class(config).from_config(loaded, dtype=torch.float32)
        tensors = dict(model.named_parameters()) | weight_buffers(model)
        if config["model_type"].startswith(("qwen3_5", "qwen4")) and config.get("text_config", {}).get(
            "mtp_num_hidden_layers"
        ):
            tensors |= _mtp_head(tensors, loaded.get_text_config().hidden_size)
        elif config["model_type"] in ("qwen3_moe", "qwen3_next"):
            tensors = _experts_one_by_one(tensors)
        for name, tensor in tensors.items() if noisy else ():
            _add_noise(name, tensor)
            if smooth and name.endswith("ple.norm_key.weight"):
                tensor.fill_(-1)
            elif config["model_type"].startswith("gemma4") and name.endswith("k_norm.weight"):
                tensor.mul_(len(tensor) ** -0.5)  # Gemma's attention has no other scale, and would be all but one-hot
    if config["model_type"].startswith("qwen4"):
        tensors = _with_ngram_shards(model, tensors)
    elif not config["model_type"].startswith("qwen3"):
        tensors = _as_published(model, tensors)
    if config.get("num_nextn_predict_layers") and "kv_lora_rank" in config:
        tensors |= _mtp_layer(tensors, config["num_hidden_layers"], seed)
    described = {"architectures": [type(model).__name__]} | config | {"dtype": str(dtype).removeprefix("torch.")}
    write_json(folder / "config.json", described)
    precise = ("A_log", "linear_attn.norm.weight", *ROUTER_BIASES)
    stored = {
        name: t.detach().to(torch.float32 if name.endswith(precise) else dtype).contiguous()
        if t.is_floating_point()
        else t
        for name, t in tensors.items()
    }
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_toy(folder: Path, config: dict[str, Any] | None = None, **options: Any) -> Path:
    """A random model with the toy tokenizer."""
    write_tokenizer(folder)
    write_processor(folder, config := config or toy_config())
    return write_random_model(folder, config, **options)


def write_processor(folder: Path, config: dict[str, Any]) -> None:
    gemma = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}
    write_json(folder / "preprocessor_config.json", gemma if config["model_type"] == "gemma4" else PROCESSOR)


def weight_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns the weights that transformers keeps as buffers, since no loss moves them."""
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if name.endswith((*ROUTER_BIASES, "layer_scalar", "std_bias", "std_scale"))
    }


def _as_published(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns them as transformers saves them, but that Kimi's dense MLP keeps its published name."""
    from transformers.core_model_loading import revert_weight_conversion

    saved = revert_weight_conversion(model, tensors)
    return {re.sub(r"block_sparse_moe(?=\.\w+_proj\.)", "mlp", name): one.clone() for name, one in saved.items()}


def _with_ngram_shards(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    tensors = tensors | {name: buffer for name, buffer in model.named_buffers() if ".ple_embedding." in name}
    for name in [name for name in tensors if name.endswith("ngram_embedding.weight")]:
        shards = tensors.pop(name).chunk(model.config.get_text_config().split_ngram_parts)
        tensors |= {name.replace(".weight", f".shard_{n}.weight"): one.clone() for n, one in enumerate(shards)}
    return tensors


def split_experts(name: str, tensor: torch.Tensor, as_stored: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each expert of a tensor that transformers holds fused, or else the tensor itself.

    gpt-oss's stay `as_stored`, with gates and values in one tensor.
    """
    module, _, projections = name.rpartition(".")
    if not module.endswith(".experts"):
        yield name, tensor
        return
    if as_stored:
        yield from ((f"{module}.{expert}.{projections}", part) for expert, part in enumerate(tensor))
        return
    kinds = projections.removesuffix("_proj").split("_")
    for expert, fused in enumerate(tensor):
        for kind, part in zip(kinds, fused.chunk(len(kinds)), strict=True):
            yield f"{module}.{expert}.{kind}_proj.weight", part


def _add_noise(name: str, tensor: torch.Tensor) -> None:
    if name.endswith("A_log"):
        rates = torch.from_numpy(np.log(np.geomspace(*DECAY_RATES, tensor.numel())))
        tensor.copy_(rates[torch.randperm(tensor.numel())].view_as(tensor))
    elif name.endswith(ROUTER_BIASES):
        tensor.normal_(0, 0.1)
    elif tensor.ndim == 1:
        tensor.add_(torch.randn_like(tensor), alpha=0.3)
    elif "conv1d" in name:
        tensor.normal_(0, 0.05)
    else:  # small writes to the residual keep the model well conditioned, so that rounding does not hide a fault
        gain = 2.0 if "embed" in name or "lm_head" in name else 1.0
        gain = (
            0.1
            if any(output in name for output in ("o_proj", "out_proj", "down_proj", "output_linear", ".w2."))
            else gain
        )
        tensor.normal_(0, gain * tensor.shape[-1] ** -0.5)


def _mtp_head(tensors: dict[str, torch.Tensor], hidden: int) -> dict[str, torch.Tensor]:
    """transformers has no such head. It is an attention layer behind a projection and two norms."""
    layer = next(name for name in tensors if ".self_attn." in name).partition("self_attn")[0]
    head = {name.replace(layer, "mtp.layers.0."): t.clone() for name, t in tensors.items() if name.startswith(layer)}
    head |= {f"mtp.pre_fc_norm_{norm}.weight": torch.zeros(hidden) for norm in ("embedding", "hidden")}
    if mixer := {
        re.sub("^.*(?=hyper)", "mtp.", n, count=1): t.clone() for n, t in tensors.items() if "connection_mixer" in n
    }:
        head |= mixer | {
            f"mtp.fc_{name}.weight": 0.02 * torch.randn(hidden, hidden) for name in ("embedding", "hidden")
        }
        head["mtp.pre_fc_norm_hidden.weight"] = torch.zeros_like(mixer["mtp.hyper_connection_mixer.hc_norm.weight"])
    else:
        head |= {"mtp.norm.weight": torch.zeros(hidden), "mtp.fc.weight": 0.02 * torch.randn(hidden, 2 * hidden)}
    return _experts_one_by_one(head)


def _mtp_layer(tensors: dict[str, torch.Tensor], number: int, seed: int) -> dict[str, torch.Tensor]:
    """DeepSeek's head is stored as one more layer, with copies of the embedding and the output layer."""
    last, embedding = f"model.layers.{number - 1}.", tensors["model.embed_tokens.weight"]
    head = {name.removeprefix(last): tensor for name, tensor in tensors.items() if name.startswith(last)}
    head |= {"embed_tokens.weight": embedding, "shared_head.head.weight": tensors.get("lm_head.weight", embedding)}
    hidden, random = embedding.shape[1], torch.Generator(embedding.device).manual_seed(seed)
    head["eh_proj.weight"] = torch.randn(hidden, 2 * hidden, generator=random) * (2 * hidden) ** -0.5
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        head[f"{norm}.weight"] = 1 + 0.1 * torch.randn(hidden, generator=random)
    return {f"model.layers.{number}.{name}": tensor.clone() for name, tensor in head.items()}


def _experts_one_by_one(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.clone() for whole in tensors.items() for name, tensor in split_experts(*whole)}
