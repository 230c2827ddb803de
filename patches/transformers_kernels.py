"""Defect: transformers calls fla's GPU kernels whenever fla is installed, even on a CPU.

This puts its plain torch functions back. They are also what makes transformers an independent reference for
a trainer that uses those kernels itself.
"""

import importlib
import inspect

MODELS = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "kimi_linear")
FUNCTIONS = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)


def apply() -> bool:
    modules = [importlib.import_module(f"transformers.models.{model}.modeling_{model}") for model in MODELS]
    wrapped = [
        (module, name)
        for module in modules
        for name in FUNCTIONS
        if hasattr(getattr(module, name, None), "__wrapped__")
    ]
    for module, name in wrapped:
        setattr(module, name, inspect.unwrap(getattr(module, name)))
    return bool(wrapped)
