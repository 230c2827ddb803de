"""One function per operation: a plain torch reference, and the GPU path that bf16 tensors take.

Shapes: T tokens, H heads, D channels of a head, C channels, V vocabulary rows, E experts.
"""

import os

os.environ.setdefault("TILELANG_PRINT_ON_COMPILATION", "0")  # two lines for every kernel, from every rank
