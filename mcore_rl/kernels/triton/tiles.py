"""What the kernels share."""

import torch
import triton
import triton.language as tl


def dense_heads(x: torch.Tensor) -> torch.Tensor:
    """[T, H, D] with unit stride in D. Slices of a wider projection are read where they lie."""
    return x if x.stride(-1) == 1 else x.contiguous()


@triton.jit
def silu_and_slope(x):
    sigmoid = tl.sigmoid(x)
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))
