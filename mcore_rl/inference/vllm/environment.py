"""The environment variables through which vLLM's processes are told things."""

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
    "TQDM_DISABLE": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # These would compile C++ or CUDA code that is never needed.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",
}
"""Defaults: what the user has set stays."""
RENDEZVOUS = "MCORE_RL_ENGINE_STORE"
"""The file at which vLLM's workers meet."""
OUR_KERNELS = "mcore_rl_kernels"
"""The key of vLLM's `additional_config` that gives it our kernels for log-probabilities and adapters."""
FP8_GROUP = "mcore_rl_fp8_group"
"""The key there for `EngineSpec.fp8_group`."""
DECODE_STEPS = "mcore_rl_decode_steps"
"""The key there for `rollout.decode_steps`."""
