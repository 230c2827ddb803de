"""Defect: vLLM ships FlashAttention 4, with its backward pass, under packages that a trainer should not import.

Those take seconds, log, and set environment variables. The `flash-attn-4` package is no way out: its folder
`flash_attn` makes vLLM look for parts of FlashAttention 2. So vLLM's copy is imported under two empty packages.
"""

import functools
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any


@functools.cache
def varlen_attention() -> Callable[..., Any]:
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", os.path.expanduser("~/.cache/flash-attention"))
    empty = [name for name in ("vllm", "vllm.vllm_flash_attn") if name not in sys.modules]
    try:
        for name in empty:
            if (spec := find_spec(name)) is not None:
                sys.modules[name] = module_from_spec(spec)
        return import_module("vllm.vllm_flash_attn.cute").flash_attn_varlen_func
    finally:
        for name in empty:
            sys.modules.pop(name, None)
