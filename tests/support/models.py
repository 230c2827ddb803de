"""Toy models, recipes for a layout, and comparisons. A Trainer is only ever built inside `on_ranks`."""

import io
import json
import os
import re
from contextlib import chdir, redirect_stderr
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file, save_file

from mcore_rl.bridges.families import read_architecture
from mcore_rl.bridges.locate import config_folder
from mcore_rl.cli import main
from mcore_rl.distributed.launch import run_ranks
from mcore_rl.recipe import ParallelConfig, load_recipe
from mcore_rl.recipe.layout import resolve_layout, world_size
from mcore_rl.toy.model import toy_config, write_toy
from mcore_rl.toy.shrinking import shrink
from tests.support.families import COMMON, FAMILIES, GEMMA_WITH_TOWER, ON_GPU_ONLY

SHARED = Path(__file__).parents[3] / "shared" / "data"
TOLERANCE = 5e-4

# Eight layers put attention on an early pipeline stage, and no TP size divides the vocabulary.
SIZES = {"hidden_size": 64, "num_hidden_layers": 8, "num_attention_heads": 8, "head_dim": 32, "vocab_size": 321}
GDN = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 16, "linear_value_head_dim": 8}
DENSE = SIZES | GDN | {"intermediate_size": 96}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MOE = SIZES | GDN | EXPERTS | {"shared_expert_intermediate_size": 32}
SMALL = SIZES | {"num_hidden_layers": 4, "num_key_value_heads": 2, "intermediate_size": 96}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "dense": toy_config(**DENSE),
    "gemma-tower": GEMMA_WITH_TOWER,
    "moe": toy_config(moe=True, tied=False, **MOE),
    "short": toy_config(**DENSE | {"num_hidden_layers": 4}),
    "short-moe": toy_config(moe=True, **MOE | {"num_hidden_layers": 4, "num_experts": 4}),
    "deep": toy_config(**DENSE | {"num_hidden_layers": 40}),
    "24-heads": toy_config(
        **DENSE
        | {"num_hidden_layers": 4, "num_attention_heads": 24, "num_key_value_heads": 4}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 48}
    ),
    "text-only": toy_config(**DENSE | {"num_hidden_layers": 4})["text_config"],
    "qwen3-next": MOE | SMALL | {"model_type": "qwen3_next", "norm_topk_prob": True},
    "qwen3": SMALL | {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3-moe": SMALL | EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": False},
    "llama": SMALL | {"model_type": "llama", "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    **FAMILIES,
    **ON_GPU_ONLY,
}
PUBLISHED_HYBRIDS = (
    *("NVIDIA-Nemotron-3-Nano-4B-BF16", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Kimi-Linear-48B-A3B-Instruct"),
    *("DeepSeek-V3", "LFM2.5-350M", "LFM2.5-8B-A1B", "granite-4.0-h-tiny"),
    *("Qwen3.8-Flash-Next", "gpt-oss-20b", "gemma-4-26B-A4B"),
)


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is third-party data, kept outside the project in ../shared/data")
    return SHARED / name


def smollm2(needed="tokenizer.json"):
    """The default tests download nothing."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    found = os.environ.get("SMOLLM2") or try_to_load_from_cache(name, needed)
    if not isinstance(found, str):
        pytest.skip(f"needs `hf download {name}`, or its folder in SMOLLM2")
    return Path(found.removesuffix(needed))


def published(model):
    """The folder with a published model's config."""
    model = model.removesuffix("-it")
    return shared(f"{'families' if (SHARED / 'families' / model).exists() else 'models'}/{model}")


def with_published_heads(folder, model, change=lambda config: None, **options):
    """Writes a toy of four layers, whose mixers have the published sizes that choose a GPU's kernels."""
    config = json.loads((published(model) / "config.json").read_text())
    kept = ["kv_lora_rank", "block_dim", "conv_dim", "mamba_d_head"]
    kept += ["hidden_size"] * config["model_type"].startswith(("lfm2", "granite"))  # their heads' sizes follow from it
    small = shrink(config, 4) | {name: config[name] for name in kept if name in config}
    small.get("text_config", small).update({name: COMMON[name] for name in ("bos_token_id", "eos_token_id")})
    change(small)
    write_toy(folder, small, noisy=True, **options)
    tensors = {name: tensor.clone() for name, tensor in stored_tensors(folder).items()}
    for name in tensors.keys() & {"model.norm.weight", "model.embedding_norm.weight"}:
        tensors[name][::2] *= -1  # or a tied head would only repeat its input
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def overrides(settings):
    """In `settings`, such as "tp=2 train.recompute=full", the keys of `parallel` go without their section."""
    return [f"parallel.{s}" if hasattr(ParallelConfig, s.partition("=")[0]) else s for s in settings.split()]


def on_ranks(function, model, settings="", *args):
    """Rank 0's result of `function(recipe, *args)`, run in fp32 on as many new processes as the layout has ranks."""
    defaults = [f"model.path={model}", "model.dtype=float32", "train.tokens_per_microbatch=160"]
    recipe = load_recipe(None, defaults + overrides(settings))
    architecture = read_architecture(json.loads((config_folder(model) / "config.json").read_text()))
    return run_ranks(world_size(resolve_layout(recipe.parallel, architecture)), function, recipe, *args)


def arrays(tensors):
    """Copies that a rank can return: torch would send its tensors as handles to the rank's own memory."""
    return {name: tensor.detach().float().cpu().numpy().copy() for name, tensor in dict(tensors).items()}


def stored_tensors(folder, files="model*.safetensors"):
    return {name: tensor for path in folder.glob(files) for name, tensor in load_file(path).items()}


def assert_close(actual, expected, tolerance=TOLERANCE):
    """For each tensor, the largest difference over the reference's largest magnitude."""
    assert actual.keys() == expected.keys()
    errors = {name: np.abs(actual[name] - e).max() / max(np.abs(e).max(), 1e-30) for name, e in expected.items()}
    wrong = {name: float(error) for name, error in errors.items() if not error <= tolerance}
    assert not wrong, f"{len(wrong)} of {len(errors)} differ: {list(wrong.items())[:8]}"


def assert_identical(actual, expected):
    """Names, dtypes, shapes and bits."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(actual[name].view(torch.uint8), tensor.view(torch.uint8)), name


def is_carried(name):
    return bool(re.match(r"mtp\.|model\.visual\.", name))


def contents(folder):
    """Every file below `folder`, but for a lock."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def said_on_a_rank(arguments, folder="."):
    """Runs a command that has to succeed in a process of its own, and returns its messages."""
    status, said = run_ranks(1, _main_with_messages, arguments, folder)
    assert status == 0, said
    return said


def _main_with_messages(arguments, folder):
    with chdir(folder), redirect_stderr(io.StringIO()) as said:
        return main(arguments), said.getvalue()
