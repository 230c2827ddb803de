"""How the policy is presented to vLLM: a folder without weights, the tensors' names, and the engine's arguments."""

from pathlib import Path
from typing import Any

from mcore_rl.bridges.locate import write_json
from mcore_rl.bridges.mixers import is_recurrent
from mcore_rl.bridges.naming import multimodal_name, spellings
from mcore_rl.bridges.source import copy_side_files
from mcore_rl.data.images import ImageReader
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.layout import graph_sizes
from mcore_rl.inference.vllm.pages import page_of
from mcore_rl.utils.hugging_face import built_in_type

MULTIMODAL = {"qwen3_5": "Qwen3_5ForConditionalGeneration", "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"}
"""vLLM has these models only with a vision tower, which it can be told to leave out."""
FIXED = (
    *("model", "load_format", "quantization", "logprobs_mode", "generation_config", "speculative_config"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "worker_cls", "weight_transfer_config"),
    *("nnodes", "node_rank", "master_addr", "master_port"),
)
EXPERT_PLACEMENT = ("enable_expert_parallel", "expert_placement_strategy", "enable_eplb")
SINGLE_STEP = ("async_scheduling", "scheduler_cls", "logits_processors")
"""Arguments that only vLLM's own decoding serves."""
CPU_CACHE_BYTES = 2**28


def write_folder(spec: EngineSpec, folder: Path) -> None:
    folder.mkdir()
    copy_side_files(spec.source.folder, folder)
    write_json(folder / "config.json", _config(spec))


def renamed(spec: EngineSpec) -> dict[str, str]:
    """Returns vLLM's name for each tensor whose plain name it would not know."""
    if spec.family in MULTIMODAL:
        return {name: multimodal_name(name) for name in spec.shapes if not name.startswith("model.visual.")}
    return {name: published for name in spec.shapes if (published := spellings(name, spec.source.model)[0]) != name}


def obstacle(spec: EngineSpec) -> str | None:
    """Names the setting, if there is one, that rules out the multi-step decoding which the recipe asks for."""
    config = spec.config
    causes = ["rollout.draft_tokens"] * bool(config.draft_tokens) + ["rollout.pp"] * (config.pp > 1)
    causes += [f"rollout.engine_args.{name}" for name in SINGLE_STEP if config.engine_args.get(name)]
    causes += ["cascade attention"] * (config.engine_args.get("disable_cascade_attn") is False)
    return causes[0] if causes and config.decode_steps > 1 else None


def decode_steps(spec: EngineSpec) -> int:
    return 1 if obstacle(spec) else spec.config.decode_steps


def engine_arguments(spec: EngineSpec, folder: Path) -> dict[str, Any]:
    config, recurrent = spec.config, is_recurrent(spec.source.model)
    arguments: dict[str, Any] = {
        "model": str(folder),
        "load_format": "dummy",
        "skip_tokenizer_init": not spec.vision,
        "language_model_only": spec.family in MULTIMODAL and not spec.vision,
        "dtype": "bfloat16" if spec.on_gpu or recurrent else "float32",  # vLLM's GDN has no fp32
        "generation_config": "vllm",  # the model's own may ask for top-k or a repetition penalty
        "logprobs_mode": "processed_logprobs",  # after the temperature
        "max_model_len": spec.context,
        "max_num_seqs": config.max_sequences,
        "max_num_batched_tokens": max(8192 if spec.on_gpu else 1024, config.max_sequences),
        "tensor_parallel_size": config.tp,
        "pipeline_parallel_size": config.pp,
        "enable_expert_parallel": config.expert_parallel,
        "enable_return_routed_experts": spec.return_routes,
        "enforce_eager": not (spec.on_gpu and config.cuda_graphs),
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if recurrent:
        arguments |= {"mamba_ssm_cache_dtype": config.state_dtype, "gdn_prefill_backend": "triton"}
    if recurrent and spec.prefix_cache:
        # A prompt then advances by whole blocks, and one of them has to fit in a step beside the decoding requests.
        least = page_of(spec, arguments | config.engine_args).tokens + config.max_sequences
        budget = max(least, arguments["max_num_batched_tokens"])
        arguments |= {"mamba_cache_mode": "align", "max_num_batched_tokens": budget}
    if config.ranks > 1:
        arguments["distributed_executor_backend"] = "mp"
    if config.pp > 1:
        arguments["async_scheduling"] = False  # the stages overlap batches without it, and the runner lacks it there
    if spec.on_gpu:
        # The other MoE backends rearrange their weights after loading, which an update in place would undo.
        arguments |= {"gpu_memory_utilization": config.gpu_memory, "moe_backend": "triton"}
        arguments["enable_sleep_mode"] = spec.sleeps
    else:
        arguments["kv_cache_memory_bytes"] = CPU_CACHE_BYTES
    if spec.vision:
        size = ImageReader(spec.source.folder, spec.max_pixels).processor.size
        arguments["mm_processor_kwargs"] = {"size": {edge: size[edge] for edge in ("shortest_edge", "longest_edge")}}
        arguments["limit_mm_per_prompt"] = {"video": 0}
    if config.draft_tokens:
        arguments["speculative_config"] = {"method": "mtp", "num_speculative_tokens": config.draft_tokens}
    if decode_steps(spec) > 1:
        arguments["scheduler_cls"] = "mcore_rl.inference.vllm.scheduler.MultiStepScheduler"
        arguments["async_scheduling"] = False
        if not arguments["enforce_eager"]:
            # A graph of the whole decode step gives what torch.compile would, without its minutes at every start.
            sizes = graph_sizes(config.max_sequences)
            graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": sizes}
            arguments["compilation_config"] = {"mode": 0} | graphs
    arguments |= config.engine_args | {"enable_prefix_caching": spec.prefix_cache}
    # With TP on Hopper vLLM would turn this fusion on, and FlashInfer compiles it with a system nvcc at run time.
    compilation = dict(arguments.get("compilation_config") or {})
    compilation["pass_config"] = {"fuse_allreduce_rms": False} | compilation.get("pass_config", {})
    return arguments | {"compilation_config": compilation}


def _config(spec: EngineSpec) -> dict[str, Any]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model, family = spec.source.model, built_in_type(spec.family)
    config = {name: value for name, value in spec.source.config.items() if name != "auto_map"}  # vLLM has its own code
    if family in MULTIMODAL and "text_config" not in config:
        config = {"text_config": config, "tie_word_embeddings": model.tied_head}
    elif model.moe and "text_config" not in config:
        config["num_experts_per_tok"] = model.moe.top_k  # vLLM reports routes only if it finds this key
    architecture = MULTIMODAL.get(family) or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]
    return config | {"model_type": family, "architectures": [architecture]}
