"""Where the samples of a micro-batch begin and end."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy that does not wait for the work queued on the GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@dataclass(frozen=True)
class Segments:
    """Consecutive runs of tokens that do not see each other. The lengths stay on the host."""

    lengths: tuple[int, ...]
    device: torch.device
    padded: bool = False
    """All lengths are equal, and kernels get a batch axis in place of boundaries."""

    @cached_property
    def host_bounds(self) -> np.ndarray:
        return np.cumsum([0, *self.lengths], dtype=np.int32)

    @cached_property
    def host_offsets(self) -> np.ndarray:
        """[T]: each token's distance from the start of its segment."""
        return np.arange(self.host_bounds[-1], dtype=np.int32) - np.repeat(self.host_bounds[:-1], self.lengths)

    @cached_property
    def bounds(self) -> torch.Tensor:
        return to_device(self.host_bounds, self.device)

    @cached_property
    def offsets(self) -> torch.Tensor:
        return to_device(self.host_offsets, self.device)

    def batched(self, tensor: torch.Tensor) -> torch.Tensor:
        """[T, ...] as [samples, length, ...] when padded, and as [1, T, ...] when packed."""
        return tensor.unflatten(0, (len(self.lengths) if self.padded else 1, -1))
