"""Defect: torch's variable-length attention is missing from some builds, and runs only on Ampere and later GPUs.

Where it cannot run, micro-batches are padded (Megatron's bshd layout) instead of packed. The results are the
same; the padding costs time.
"""

import functools
import logging

import torch


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why attention cannot take a pack on this device, found by giving it one."""
    try:
        _attend_to_a_pack(device)
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        logging.getLogger(__name__).warning(
            f"Attention cannot take packed samples here ({reason}). Padding them instead: same results, slower."
        )
        return reason
    return None


def apply(layout: str, device: torch.device) -> str:
    """The layout to use when `layout` is asked for."""
    return "padded" if layout == "padded" or obstacle(device) else "packed"


def _attend_to_a_pack(device: torch.device) -> None:
    from torch.nn.attention.varlen import varlen_attn

    if device.type == "cuda":
        heads = torch.zeros(3, 1, 64, dtype=torch.bfloat16, device=device)
        bounds = torch.tensor([0, 1, 3], dtype=torch.int32, device=device)
        varlen_attn(heads, heads, heads, bounds, bounds, 2, 2, window_size=(-1, 0))
