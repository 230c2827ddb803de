"""How the policy is presented to vLLM: a folder without weights, the tensors' names, and the engine's arguments."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from mcore_rl.bridges.locate import write_json
from mcore_rl.bridges.mixers import is_recurrent
from mcore_rl.bridges.naming import multimodal_name, spellings
from mcore_rl.bridges.source import VISION, copy_side_files
from mcore_rl.data.images import GEMMA_BUDGETS, ImageReader
from mcore_rl.errors import UserError
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.layout import graph_sizes
from mcore_rl.inference.vllm.drafts.arguments import draft_arguments
from mcore_rl.inference.vllm.drafts.depth import SPARE_SEQUENCES
from mcore_rl.inference.vllm.environment import DECODE_STEPS, FP8_GROUP, OUR_KERNELS
from mcore_rl.inference.vllm.pages import page_of
from mcore_rl.recipe.defaults import MOST_REPLAYED
from mcore_rl.utils.hugging_face import built_in_type

MULTIMODAL = {"qwen3_5": "Qwen3_5ForConditionalGeneration", "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"}
MULTIMODAL |= {"qwen4_moe": "Qwen4MoeForConditionalGeneration", "qwen4_exp": "Qwen4ExpForConditionalGeneration"}
"""vLLM has these models only with a vision tower, which it can be told to leave out."""
REPLAY_SSM = ("qwen3_5", "qwen3_5_moe", "nemotron_h")
FIXED = (
    *("model", "load_format", "quantization", "logprobs_mode", "generation_config", "speculative_config"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "worker_cls", "weight_transfer_config"),
    *("nnodes", "node_rank", "master_addr", "master_port", "return_sampling_mask"),
)
EXPERT_PLACEMENT = ("enable_expert_parallel", "expert_placement_strategy", "enable_eplb")
OFFLOAD = ("cpu_offload_gb", "offload_backend", "offload_group_size")
CPU_CACHE_BYTES = 2**28
ADAPTERS_AT_ONCE = 8
CHOSEN_BLOCKS = 512, 1024, 2048


def check_model(spec: EngineSpec) -> None:
    """Refuses a model that vLLM lacks, or of which it would compute something else."""
    model = spec.source.model
    if model.short_conv and not model.tied_head:
        raise UserError("vLLM always ties LFM2's head to its embedding, but this model has a head of its own.")
    if model.streams and not model.moe:
        raise UserError("vLLM has no dense Qwen4, so this model can be trained only with sft and dpo.")
    if model.streams and not spec.on_gpu:
        raise UserError("vLLM runs Qwen4 only on GPUs, so it can be neither sampled from nor rehearsed on a CPU.")
    if (indexer := model.attention.indexer) and indexer.budget // indexer.block not in CHOSEN_BLOCKS:
        raise UserError(f"vLLM needs indexer_budget / indexer_compress_ratio to be one of {CHOSEN_BLOCKS}.")
    if spec.family == "gemma4" and spec.vision and spec.config.pp > 1 and not spec.on_gpu:
        raise UserError("On a CPU, only vLLM's first stage learns where Gemma 4's images lie. Set rollout.pp=1.")
    if model.moe and model.moe.clamped:
        alternates = all(bool(model.at(n).attention.window) == (n % 2 == 0) for n in range(len(model.mixers)))
        assumed = {
            "windows in every other layer, from the first": alternates,
            "swiglu_alpha 1.702 and swiglu_limit 7": model.moe.clamped == (1.702, 7.0),
            "rms_norm_eps 1e-5": model.norm_eps == 1e-5,
            "attention_bias": model.attention.bias,
            "a head of its own": not model.tied_head,
            "YaRN": model.rope.parameters["rope_type"] == "yarn",
            "a KV head for each rank of rollout.tp": model.attention.kv_heads >= spec.config.tp,
        }
        if lacking := [what for what, holds in assumed.items() if not holds]:
            raise UserError(f"vLLM's gpt-oss always has {lacking[0]}, and this one does not.")


def write_folder(spec: EngineSpec, folder: Path) -> None:
    folder.mkdir()
    copy_side_files(spec.source.folder, folder)
    write_json(folder / "config.json", _config(spec))
    if spec.family == "gemma4":  # vLLM would leave out its `suppress_tokens`, and the trainer does not
        (folder / "generation_config.json").unlink(missing_ok=True)


def has_tower(spec: EngineSpec) -> bool:
    """Whether vLLM's class of the model has a place for a vision tower, and so other names for the text model."""
    return spec.family in MULTIMODAL or spec.vision


def renamed(spec: EngineSpec) -> dict[str, str]:
    """Returns vLLM's name for each tensor whose plain name it would not know."""
    names = {name: spellings(name, spec.source.model)[0] for name in spec.shapes}
    if has_tower(spec):
        names |= {name: multimodal_name(name) for name in names if not name.startswith(VISION)}
    return {name: theirs for name, theirs in names.items() if theirs != name}


def replays_states(spec: EngineSpec) -> bool:
    """Whether vLLM has ReplaySSM here, which writes a recurrent state back only every 16 tokens."""
    return (
        spec.on_gpu and spec.family in REPLAY_SSM and spec.config.pp == 1 and spec.config.draft_tokens <= MOST_REPLAYED
    )


def engine_dtype(spec: EngineSpec) -> str:
    return "bfloat16" if spec.on_gpu or is_recurrent(spec.source.model) else "float32"  # vLLM's GDN has no fp32


def engine_arguments(spec: EngineSpec, folder: Path) -> dict[str, Any]:
    config, recurrent = spec.config, is_recurrent(spec.source.model)
    arguments: dict[str, Any] = {
        "model": str(folder),
        "load_format": "dummy",
        "skip_tokenizer_init": not (spec.vision or spec.can_constrain),
        "structured_outputs_config": {"backend": "xgrammar"},  # the endpoint checks a grammar against this one
        "language_model_only": spec.family in MULTIMODAL and not spec.vision,
        "dtype": engine_dtype(spec),
        "generation_config": "vllm",  # the model's own may ask for top-k or a repetition penalty
        "logprobs_mode": "processed_logprobs",  # after the temperature
        "max_model_len": spec.context,
        "max_num_seqs": config.max_sequences,
        "max_num_batched_tokens": max(8192 if spec.on_gpu else 1024, config.max_sequences + SPARE_SEQUENCES),
        "tensor_parallel_size": config.tp,
        "pipeline_parallel_size": config.pp,
        "enable_expert_parallel": config.expert_parallel,
        "enable_return_routed_experts": spec.return_routes,
        "return_sampling_mask": spec.returns_supports,
        "enforce_eager": not (spec.on_gpu and config.cuda_graphs),
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if recurrent:
        arguments |= {"mamba_ssm_cache_dtype": config.state_dtype, "gdn_prefill_backend": "triton"}
        arguments["use_replayssm"] = replays_states(spec)
    if config.draft_tokens:
        arguments |= draft_arguments(spec)
    elif config.pp == 1 and config.decode_steps > 1:
        overlaps = spec.on_gpu and config.engine_args.get("async_scheduling", True)
        arguments["async_scheduling"] = overlaps
        arguments["scheduler_cls"] = (
            f"mcore_rl.inference.vllm.decoding.scheduler.{'Async' if overlaps else ''}Scheduler"
        )
    if recurrent and spec.prefix_cache:
        # A prompt then advances by whole blocks, and one of them has to fit in a step beside the decoding requests.
        least = page_of(spec, arguments | config.engine_args).tokens + arguments["max_num_seqs"]
        arguments["max_num_batched_tokens"] = max(least, arguments["max_num_batched_tokens"])
    if config.ranks > 1:
        arguments["distributed_executor_backend"] = "mp"
    if spec.on_gpu:
        # The other MoE backends rearrange their weights after loading, which an update in place would undo.
        arguments |= {"gpu_memory_utilization": config.gpu_memory, "moe_backend": "triton"}
        arguments |= {"enable_sleep_mode": spec.sleeps, "additional_config": {OUR_KERNELS: True}}
        arguments["enable_extensible_kv_cache"] = False  # it goes by the free memory, which a trainer changes meanwhile
    else:
        arguments["kv_cache_memory_bytes"] = CPU_CACHE_BYTES
    if has_tower(spec):
        arguments["mm_device_do_normalize"] = False  # there vLLM lacks the processor's defaults for mean and deviation
    if spec.vision:
        arguments["mm_processor_kwargs"] = ImageReader(spec.source.folder, spec.max_pixels).limits
        arguments["limit_mm_per_prompt"] = {"video": 0}
        if spec.family == "gemma4":  # an image's tokens see each other, so they have to be in one step
            arguments["disable_chunked_mm_input"] = True
            arguments["max_num_batched_tokens"] = max(2 * GEMMA_BUDGETS[-1], arguments["max_num_batched_tokens"])
    if spec.adapter_rank:
        at_once = 1 if spec.syncs_adapter else ADAPTERS_AT_ONCE
        arguments |= {"enable_lora": True, "max_lora_rank": spec.adapter_rank, "max_loras": at_once}
        arguments["max_cpu_loras"] = 2 * at_once
        verified = arguments["max_num_seqs"] * (1 + config.draft_tokens)  # with adapters, vLLM insists on room for all
        arguments["max_num_batched_tokens"] = max(verified, arguments["max_num_batched_tokens"])
        arguments["enable_mixed_moe_lora_format"] = bool(spec.source.model.moe)
    if not arguments["enforce_eager"]:
        # A graph of the whole decode step gives what torch.compile would, without its minutes at every start.
        sizes = graph_sizes(config.max_sequences)
        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": sizes}
        arguments["compilation_config"] = {"mode": 0, "prefill_cudagraph_capture_token_sizes": []} | graphs
    derived = {name: arguments[name] for name in ("speculative_config", "max_num_seqs") if spec.adapts_depth}
    arguments |= config.engine_args | derived | {"enable_prefix_caching": spec.prefix_cache}
    ours = {FP8_GROUP: spec.fp8_group, DECODE_STEPS: config.decode_steps}
    return arguments | {"additional_config": arguments.get("additional_config", {}) | ours}


def _config(spec: EngineSpec) -> dict[str, Any]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model, family = spec.source.model, built_in_type(spec.family)
    config = deepcopy(spec.source.config)
    config.pop("auto_map", None)  # vLLM has its own code
    if family == "gemma4" and spec.vision:
        return config | {"audio_config": None, "architectures": ["Gemma4ForConditionalGeneration"]}
    if family == "gemma4":  # its text model alone
        family, config = "gemma4_text", config.get("text_config", config) | {"tie_word_embeddings": model.tied_head}
        config["use_bidirectional_attention"] = None
    if family in MULTIMODAL and "text_config" not in config:
        config = {"text_config": config, "tie_word_embeddings": model.tied_head}
    elif model.moe and "text_config" not in config:
        config["num_experts_per_tok"] = model.moe.top_k  # vLLM reports routes only if it finds this key
    if (family in MULTIMODAL or model.mla) and model.rope.parameters["rope_type"] in ("linear", "llama3"):
        # vLLM has no such classes for MRoPE or latent attention. The plain one gets our tables.
        text = config.get("text_config", config)
        text.pop("rope_scaling", None)
        text["rope_parameters"] = model.rope.parameters | {"rope_type": "default"}
    architecture = MULTIMODAL.get(family) or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]
    return config | {"model_type": family, "architectures": [architecture]}
