"""Weight-transfer channels: the ways in which a bucket gets from a sender to an engine's worker. Each holds one end.

A channel has two slots, so that the trainer fills one while the engines read the other.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mcore_rl.distributed.placement import NODE

SLOTS = 2
OUTSIDE_RAY = "driver"
TIMEOUT = timedelta(minutes=10)


@dataclass
class Opening:
    """What an engine needs to open its end."""

    transport: str
    options: dict[str, Any]
    offers: dict[str, Any]
    first_rank: int


class Channel:
    """This base class moves nothing."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device

    def offer(self) -> dict[str, Any]:
        """Open the sending end. The offers of all senders, merged, go to `accept`."""
        return {}

    def accept(self, offers: dict[str, Any], rank: int) -> None:
        """Open the receiving end. Receivers are numbered from 1."""

    def settle(self) -> None:
        """What the sender does while the receivers accept."""

    def tidy(self) -> None:
        """What the sender does once they have."""

    def buckets(self) -> torch.Tensor:
        """[SLOTS, size] on the device, for the length of one update."""
        return torch.empty(SLOTS, self.size, dtype=torch.uint8, device=self.device)

    def publish(self, slot: int, data: torch.Tensor) -> None:
        """Make the filled part of a bucket ready for the receivers."""

    def fetch(self, slot: int, data: torch.Tensor) -> None:
        """Make the receiver's `data` equal what was published."""

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


class CudaIpc(Channel):
    """Both processes map the same memory of their GPU."""

    def offer(self) -> dict[str, Any]:
        self._shared = super().buckets()
        return {self._gpu: self._shared.untyped_storage()._share_cuda_()[1:]}

    def accept(self, offers: dict[str, Any], rank: int) -> None:
        storage = torch.UntypedStorage._new_shared_cuda(self.device.index, *offers[self._gpu])
        self._shared = torch.empty(0, dtype=torch.uint8, device=self.device).set_(
            storage, 0, (SLOTS, self.size), (self.size, 1)
        )

    def buckets(self) -> torch.Tensor:
        return self._shared

    @property
    def _gpu(self) -> str:
        return str(torch.cuda.get_device_properties(self.device).uuid)


class HostMemory(Channel):
    """The processes of a node map one file, which loses its name as soon as they all have."""

    _pinned = False

    def offer(self) -> dict[str, Any]:
        roomy = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2 * SLOTS * self.size
        handle, self._path = tempfile.mkstemp(prefix="mcore-rl-", dir="/dev/shm" if roomy else None)
        os.close(handle)
        self._map(self._path)
        return {os.environ.get(NODE, OUTSIDE_RAY): self._path}

    def accept(self, offers: dict[str, Any], rank: int) -> None:
        if not os.path.exists(path := offers.get(os.environ[NODE]) or offers[OUTSIDE_RAY]):
            raise FileNotFoundError("the engine is on another machine than the weights")
        self._map(path)

    def tidy(self) -> None:
        os.unlink(self._path)

    def publish(self, slot: int, data: torch.Tensor) -> None:
        self._shared[slot, : len(data)] = data

    def fetch(self, slot: int, data: torch.Tensor) -> None:
        data.copy_(self._shared[slot, : len(data)])

    def _map(self, path: str) -> None:
        self._shared = torch.from_file(path, True, SLOTS * self.size, dtype=torch.uint8).view(SLOTS, -1)
        if self.device.type == "cuda":
            self._pinned = int(torch.cuda.cudart().cudaHostRegister(self._shared.data_ptr(), SLOTS * self.size, 0)) == 0
            with suppress(RuntimeError):  # a refusal only costs speed, but the next launch would report it
                torch.ones(1, device=self.device)

    def __del__(self) -> None:
        if self._pinned and torch:  # which is None while Python shuts down
            torch.cuda.cudart().cudaHostUnregister(self._shared.data_ptr())


class Broadcast(Channel):
    """Trainer rank 0 and all workers form a group of their own: NCCL between GPUs, gloo on CPU."""

    def __init__(self, size: int, device: torch.device, host: str, port: int, name: str, members: int) -> None:
        super().__init__(size, device)
        self._store = dist.PrefixStore(name, dist.TCPStore(host, port, timeout=TIMEOUT))
        self._members = members
        self._pending: dict[int, Any] = {}

    def accept(self, offers: dict[str, Any], rank: int) -> None:
        kind: Any = dist.ProcessGroupNCCL if self.device.type == "cuda" else dist.ProcessGroupGloo
        self._group = kind(self._store, rank, self._members, TIMEOUT)
        self.fetch(0, torch.zeros(1, device=self.device))  # NCCL connects, and blocks, at its first use

    def settle(self) -> None:
        self.accept({}, 0)

    def publish(self, slot: int, data: torch.Tensor) -> None:
        self._pending[slot] = self._group.broadcast(data, 0)

    def fetch(self, slot: int, data: torch.Tensor) -> None:
        self._group.broadcast(data, 0).wait()

    def wait(self) -> None:
        """Not for the whole device: a broadcast only ends once the receivers, who are told afterwards, join it."""
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()


CHANNELS: dict[str, Any] = {"none": Channel, "ipc": CudaIpc, "host": HostMemory, "broadcast": Broadcast}
