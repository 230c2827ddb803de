"""How the policy is presented to vLLM: a folder without weights, the tensors' names, and the engine's arguments."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcore_rl.additions import require_mtp
from mcore_rl.bridges.locate import write_json
from mcore_rl.bridges.naming import multimodal_name
from mcore_rl.bridges.source import MTP, VISION, Source
from mcore_rl.data.images import Pictures
from mcore_rl.errors import UserError
from mcore_rl.recipe import Recipe

MULTIMODAL = {"qwen3_5": "Qwen3_5ForConditionalGeneration", "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"}
"""vLLM has these models only with a vision tower, which it can be told to leave out."""
FIXED = (
    *("model", "load_format", "quantization", "logprobs_mode", "generation_config", "speculative_config"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "worker_cls", "weight_transfer_config"),
)
CPU_CACHE_BYTES = 2**28
SMALLEST_BLOCK = 256
"""vLLM caches a recurrent state only between blocks of hundreds of tokens, and pays for that at every token."""


@dataclass
class EngineModel:
    arguments: dict[str, Any]
    shapes: dict[str, list[int]]
    renamed: dict[str, str]
    sees: bool

    @property
    def most_bytes(self) -> int:
        return sum(4 * math.prod(shape) + 256 for shape in self.shapes.values())


def check_engine(recipe: Recipe, source: Source, context: int) -> None:
    rollout, text = recipe.rollout, source.config.get("text_config", source.config)
    if fixed := [name for name in FIXED if name in rollout.engine_args]:
        raise UserError(f"rollout.engine_args may not set {fixed[0]}: the sampler has to equal the trainer.")
    for name in ("num_attention_heads", "linear_num_key_heads"):
        if text.get(name, rollout.tp) % rollout.tp:
            raise UserError(f"rollout.tp={rollout.tp} does not divide the model's {text[name]} {name}.")
    if context > (limit := most_positions(source, context)):
        raise UserError(
            f"The longest prompt and rollout.max_new_tokens come to {context} tokens, but the model takes {limit}. "
            "Lower rollout.max_new_tokens or data.max_length."
        )
    if recipe.algorithm.router_replay and not source.model.moe:
        raise UserError("algorithm.router_replay is set, but the model has no router.")
    if rollout.draft_tokens:
        require_mtp(source, "rollout.draft_tokens")
        if recipe.algorithm.router_replay:
            raise UserError("algorithm.router_replay does not work with rollout.draft_tokens. Keep one of them.")


def most_positions(source: Source, default: int) -> int:
    return source.config.get("text_config", source.config).get("max_position_embeddings", default)


def present(recipe: Recipe, source: Source, folder: Path, context: int, on_gpu: bool, sees: bool) -> EngineModel:
    """`context` is the most tokens of a prompt and its response."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    source.copy_side_files(folder)
    family = source.config["model_type"].removesuffix("_text")
    if family in MULTIMODAL and "text_config" not in source.config:
        outer = {"model_type": family, "architectures": [MULTIMODAL[family]], "text_config": source.config}
        write_json(folder / "config.json", outer | {"tie_word_embeddings": source.model.tied_head})

    rollout, recurrent = recipe.rollout, source.model.gdn is not None
    can_hit = not recurrent or rollout.max_turns > 1 or context - rollout.max_new_tokens > SMALLEST_BLOCK
    arguments = {
        "model": str(folder),
        "load_format": "dummy",
        "skip_tokenizer_init": not sees,
        "language_model_only": family in MULTIMODAL and not sees,
        "dtype": "bfloat16" if on_gpu or recurrent else "float32",  # vLLM's GDN has no fp32
        "generation_config": "vllm",  # the model's own may ask for top-k or a repetition penalty
        "logprobs_mode": "processed_logprobs",  # after the temperature
        "max_model_len": context,
        "max_num_seqs": rollout.max_sequences,
        "max_num_batched_tokens": max(8192 if on_gpu else 1024, rollout.max_sequences),
        "tensor_parallel_size": rollout.tp,
        "enable_prefix_caching": rollout.prefix_cache and can_hit,
        "enable_return_routed_experts": recipe.algorithm.router_replay,
        "enforce_eager": not (on_gpu and rollout.cuda_graphs),
        "disable_log_stats": True,
    }
    if recurrent:
        arguments |= {"mamba_ssm_cache_dtype": "float32", "gdn_prefill_backend": "triton"}
    if rollout.tp > 1:
        arguments["distributed_executor_backend"] = "mp"
    if on_gpu:
        # The other MoE backends rearrange their weights after loading, which an update in place would undo.
        arguments |= {"gpu_memory_utilization": rollout.gpu_memory, "moe_backend": "triton"}
        arguments["enable_sleep_mode"] = sleeps(recipe, on_gpu)
    else:
        arguments["kv_cache_memory_bytes"] = CPU_CACHE_BYTES
    shapes = {name: list(shape) for name, shape in source.naming.shapes.items()}
    renamed = {name: multimodal_name(name) for name in shapes} if family in MULTIMODAL else {}
    if sees:
        size = Pictures(source.folder, recipe.data.max_pixels).processor.size
        arguments["mm_processor_kwargs"] = {"size": {edge: size[edge] for edge in ("shortest_edge", "longest_edge")}}
        arguments["limit_mm_per_prompt"] = {"video": 0}
    if rollout.draft_tokens:
        arguments["speculative_config"] = {"method": "mtp", "num_speculative_tokens": rollout.draft_tokens}
    for part in [VISION] * sees + [MTP] * bool(rollout.draft_tokens):
        shapes |= {name: list(shape) for name, (_, shape) in source.tensors_of(part).items()}
    return EngineModel(arguments | rollout.engine_args, shapes, renamed, sees)


def sleeps(recipe: Recipe, on_gpu: bool) -> bool:
    return on_gpu and recipe.rollout.colocate and recipe.rollout.sleep and not recipe.rollout.max_staleness
