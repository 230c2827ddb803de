"""One update of all engines, from wherever the weights are."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from dataclasses import asdict
from typing import Any

from mcore_rl.errors import EXPECTED, RunError
from mcore_rl.inference.engine import Engine, EngineSpec
from mcore_rl.inference.transfer.buckets import padded
from mcore_rl.inference.transfer.channels import SLOTS, Opening


class WeightSource(ABC):
    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        most = sum(4 * math.prod(shape) + 256 for shape in spec.shapes.values())
        self.bucket_bytes = padded(max(1, min(int(spec.config.bucket_mib * 2**20) // SLOTS, most)))

    @abstractmethod
    async def open(self, engines: Sequence[Engine]) -> None:
        """Opens a channel to the engines. It is called again when one has been replaced."""

    @abstractmethod
    async def begin(self) -> None: ...

    @abstractmethod
    async def next_bucket(self) -> dict[str, Any] | None: ...

    async def push(self, engines: Sequence[Engine]) -> None:
        """One bucket is filled while the engines read the one before."""
        await self.begin()
        bucket, _ = await asyncio.gather(self.next_bucket(), _all([engine.begin_update() for engine in engines]))
        while bucket:
            bucket, _ = await asyncio.gather(self.next_bucket(), _all([engine.update(bucket) for engine in engines]))
        await _all([engine.finish_update() for engine in engines])

    async def accept(
        self, engines: Sequence[Engine], transport: str, options: dict[str, Any], offers: dict[str, Any]
    ) -> None:
        openings = [Opening(transport, options, offers, 1 + at * self.spec.config.tp) for at in range(len(engines))]
        await asyncio.gather(*(one.open_channel(asdict(own)) for one, own in zip(engines, openings, strict=True)))


def first_line(error: Exception) -> str:
    return (str(getattr(error, "cause", error)).strip().splitlines() or [type(error).__name__])[0]


async def _all(calls: Sequence[Awaitable[None]]) -> None:
    try:
        await asyncio.gather(*calls)
    except EXPECTED:
        raise
    except Exception as error:
        raise RunError(f"The weights did not reach an engine intact: {first_line(error)}") from None
