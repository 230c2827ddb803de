"""Tensors that live in host memory while the GPU has other work."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from mcore_rl.distributed.world import current_device
from mcore_rl.errors import MEMORY_REMEDY, RunError
from mcore_rl.trainer.memory.pinned import zeros_on_host
from mcore_rl.trainer.weights import Shard, copy_overlap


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
        kept = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)  # torch reuses these
        return kept.copy_(tensor.detach(), non_blocking=True), tensor.device

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved[0].to(saved[1], non_blocking=True))


class HostCopies:
    """A place on the host for each tensor, which offloading and saving share. It is pinned in the background."""

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        self._tensors, self._device = tensors, device
        pool = ThreadPoolExecutor(1)
        self._places = pool.submit(zeros_on_host, tensors, device)
        pool.shutdown(wait=False)

    def refreshed(self) -> dict[torch.Tensor, torch.Tensor]:
        """Returns each tensor's copy, with its present values. One that is offloaded is its own."""
        copies = dict(zip(self._tensors, self._places.result(), strict=True))
        for tensor, copy in copies.items():
            if tensor.data_ptr() != copy.data_ptr():
                copy.copy_(tensor.data, non_blocking=True)
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return copies


class Offloader:
    """`kept` tensors stay readable on the host, so a checkpoint can be written. `scratch` ones lose their contents."""

    def __init__(self, kept: Sequence[torch.Tensor], scratch: Sequence[torch.Tensor], device: torch.device) -> None:
        self.kept, self._device = kept, device
        self._scratch = [(tensor.untyped_storage(), tensor.untyped_storage().nbytes()) for tensor in scratch]
        self.away = False

    def offload(self, copies: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """`copies` have the values of the `kept` tensors."""
        for tensor in self.kept:
            tensor.grad, tensor.data = None, copies[tensor]
        for storage, _ in self._scratch:
            storage.resize_(0)
        self.away = True

    def onload(self) -> None:
        if self.away:
            for tensor in self.kept:
                tensor.data = tensor.data.to(self._device, non_blocking=True, copy=True)
            for storage, size in self._scratch:
                storage.resize_(size)
        self.away = False


class FrozenOffloader(Offloader):
    """For tensors that never change, and so are copied to the host only once."""

    def __init__(self, frozen: Sequence[torch.Tensor], device: torch.device) -> None:
        super().__init__(frozen, [], device)
        self.copies = HostCopies(frozen, device).refreshed()


class Reference:
    """A second set of weights for the same modules."""

    def __init__(self, shards: Sequence[Shard], read: Callable[[str, int, int], torch.Tensor]) -> None:
        self._shards = shards
        likes = [torch.empty_like(shard.stored, dtype=shard.weight.dtype, device="meta") for shard in shards]
        self._values = list(zeros_on_host(likes, current_device()))
        for shard, values in zip(shards, self._values, strict=True):
            for start, block in shard.read(read):
                copy_overlap(values, shard.span, block, start)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """FSDP keeps views of its rows, so those are overwritten. No save may be reading them meanwhile."""
        with ExitStack() as restoring:
            for shard, values in zip(self._shards, self._values, strict=True):
                if shard.rows is None:
                    restoring.callback(setattr, shard.weight, "data", shard.weight.data)
                    shard.weight.data = values.view(shard.weight.shape).to(shard.weight.device, non_blocking=True)
                else:
                    restoring.callback(shard.stored.copy_, shard.stored.clone())
                    shard.stored.copy_(values.to(shard.weight.device, non_blocking=True))
            yield
