"""The sending end of a channel, in the process that has the tensors."""

from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import Any

import torch

from mcore_rl.inference.transfer.buckets import fill, used_bytes
from mcore_rl.inference.transfer.channels import CHANNELS, SLOTS


class BucketSender:
    def __init__(self, transport: str, options: dict[str, Any], device: torch.device) -> None:
        self.channel = CHANNELS[transport](device=device, **options)
        self._buckets: Iterator[dict[str, Any]] = iter(())

    def begin(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._buckets = self._send(tensors)

    def next_bucket(self) -> dict[str, Any] | None:
        """Publishes a bucket, and returns what the receivers are to be told. Returns None after the last."""
        return next(self._buckets, None)

    def _send(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, Any]]:
        buckets = self.channel.buckets()
        for number, pieces in enumerate(fill(tensors, cycle(buckets))):
            slot = number % SLOTS
            self.channel.publish(slot, buckets[slot, : used_bytes(pieces)])
            self.channel.wait()
            yield {"slot": slot, "manifest": [tuple(piece) for piece in pieces]}
