"""Tensors that live in host memory while the GPU has other work."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from mcore_rl.bridges.source import Source
from mcore_rl.errors import MEMORY_REMEDY, RunError
from mcore_rl.trainer.weights import Shard


def _on_host(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(f"{'. '.join(str(error).split('. ')[:2])}. {MEMORY_REMEDY}") from None


def inputs_on_host(hidden_size: int) -> AbstractContextManager:
    """Inside, the hidden states that recomputed layers keep for the backward pass go to the host."""

    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.device]:
        moves = tensor.shape[1:] == (1, hidden_size)
        if not moves:
            return tensor, tensor.device
        kept = _on_host(tensor).copy_(tensor.detach(), non_blocking=True)
        return kept, tensor.device

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved[0].to(saved[1], non_blocking=True))


class Offloader:
    """`kept` tensors stay readable on the host, so a checkpoint can be written. `scratch` ones lose their contents."""

    def __init__(self, kept: Sequence[torch.Tensor], scratch: Sequence[torch.Tensor], device: torch.device) -> None:
        self._kept, self._device = [(tensor, _on_host(tensor)) for tensor in kept], device
        self._scratch = [(tensor.untyped_storage(), tensor.untyped_storage().nbytes()) for tensor in scratch]
        self._away = False

    def offload(self) -> None:
        if not self._away:
            for tensor, host in self._kept:
                tensor.grad = None
                tensor.data = host.copy_(tensor.data)
            for storage, _ in self._scratch:
                storage.resize_(0)
        self._away = True

    def onload(self) -> None:
        if self._away:
            for tensor, host in self._kept:
                tensor.data = host.to(self._device, non_blocking=True, copy=True)
            for storage, size in self._scratch:
                storage.resize_(size)
        self._away = False


class Reference:
    """A second set of weights for the same modules."""

    def __init__(self, shards: Sequence[Shard], source: Source) -> None:
        self._weights = {shard.weight: _on_host(shard.weight) for shard in shards}
        for shard in shards:
            for start, block in shard.read(source.rows):
                self._weights[shard.weight].view(-1)[start : start + block.numel()] = block.reshape(-1)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        own = {weight: weight.data for weight in self._weights}
        try:
            for weight, values in self._weights.items():
                weight.data = values.to(weight.device, non_blocking=True)
            yield
        finally:
            for weight, values in own.items():
                weight.data = values
