"""What the kernels share."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from mcore_rl.patches.weight_gradients import already_added


def dense_heads(x: torch.Tensor) -> torch.Tensor:
    """[T, H, D] with unit stride in D. Slices of a wider projection are read where they lie."""
    return x if x.stride(-1) == 1 else x.contiguous()


def dense_rows(x: torch.Tensor) -> torch.Tensor:
    """[T, ...] with each token's values side by side, wherever the next token's begin."""
    return x if x[0].is_contiguous() else x.contiguous()


def total_of(weight: Any) -> torch.Tensor:
    """The fp32 tensor to which a kernel adds the weight's gradient: DDP's buffer, if the weight has one."""
    return weight.main_grad if hasattr(weight, "main_grad") else weight.new_zeros(weight.shape, dtype=torch.float32)


def reported(weight: Any, total: torch.Tensor) -> torch.Tensor | None:
    """What autograd then gets."""
    return already_added(weight) if hasattr(weight, "main_grad") else total


@triton.jit
def sigmoid(x):
    """In five instructions, where `tl.sigmoid` takes twelve to care for subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * x))
    return root * root


@triton.jit
def silu_and_slope(x):
    opening = sigmoid(x)
    silu = x * opening
    return silu, opening + silu * (1 - opening)


@cache
def can_overlap(device: torch.device) -> bool:
    """Whether a kernel can start before the one ahead of it ends, by programmatic dependent launch."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
