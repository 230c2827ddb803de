"""One function per operation: a plain torch reference, and the GPU path that bf16 tensors take.

Shapes: T tokens, H heads, D channels of a head, C channels, V vocabulary rows, E experts.
"""

import os

os.environ.setdefault("TILELANG_PRINT_ON_COMPILATION", "0")  # two lines for every kernel, from every rank
# FlashAttention and QuACK read these when Megatron imports them. Otherwise their kernels would not outlast a run.
os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", os.path.expanduser("~/.cache/flash-attention"))
os.environ.setdefault("QUACK_CACHE_DIR", os.path.expanduser("~/.cache/quack"))
