"""The trainer's side, on one rank."""

from collections.abc import Iterable, Iterator
from itertools import cycle

import torch

from mcore_rl.rollout.sync.buckets import fill, used_bytes
from mcore_rl.rollout.sync.channels import SLOTS, Channel


def send(tensors: Iterable[tuple[str, torch.Tensor]], channel: Channel, buckets: torch.Tensor) -> Iterator[dict]:
    """Publishes a bucket each time it is advanced, and yields what the receivers are to be told."""
    for number, pieces in enumerate(fill(tensors, cycle(buckets))):
        slot = number % SLOTS
        channel.publish(slot, buckets[slot, : used_bytes(pieces)])
        channel.wait()
        yield {"slot": slot, "manifest": [tuple(piece) for piece in pieces]}
