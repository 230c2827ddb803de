"""The trainer's ranks as the engines' source of weights. The driver opens the channel, and passes the manifests on."""

import asyncio
from collections.abc import Sequence
from itertools import count
from typing import Any

from mcore_rl.errors import EXPECTED, RunError
from mcore_rl.inference.engine import Engine, EngineSpec
from mcore_rl.inference.transfer.push import WeightSource, first_line
from mcore_rl.trainer.remote import RemoteTrainer
from mcore_rl.utils.logs import log
from mcore_rl.weight_sync.rank import SendingRank


class TrainerWeights(WeightSource):
    def __init__(self, spec: EngineSpec, trainer: RemoteTrainer[SendingRank]) -> None:
        super().__init__(spec)
        self._trainer, self._openings = trainer, count()
        self.transport = spec.config.transport
        if self.transport == "auto":
            self.transport = ("ipc" if spec.on_gpu else "host") if spec.config.colocate else "broadcast"

    async def open(self, engines: Sequence[Engine]) -> None:
        try:
            await self._open(engines)
        except EXPECTED:
            raise
        except Exception as error:
            if (self.spec.config.transport, self.transport) != ("auto", "ipc"):
                cause = first_line(error)
                raise RunError(f"The {self.transport} transport for weights did not open: {cause}") from None
            log.warning(f"CUDA IPC does not work here, so weights pass through host memory: {first_line(error)}")
            self.transport, self._trainer.in_step = "host", True  # opening it involves no collective
            await self.open(engines)

    async def begin(self) -> None:
        await self._trainer.all(SendingRank.begin_push)

    async def next_bucket(self) -> dict[str, Any] | None:
        return (await self._trainer.all(SendingRank.next_bucket))[0]

    async def _open(self, engines: Sequence[Engine]) -> None:
        trainer, options = self._trainer, {"size": self.bucket_bytes}
        meeting: dict[str, Any] = {}
        if self.transport == "broadcast":
            meeting = {"host": trainer.host, "port": trainer.port, "name": f"push-{next(self._openings)}"}
            meeting["members"] = 1 + len(engines) * self.spec.config.tp
        nodes = [slot.node for slot in trainer.slots]
        ranks = range(len(nodes))
        senders = {"ipc": ranks, "host": set(map(nodes.index, nodes)), "broadcast": [0]}[self.transport]
        channels = [(self.transport, options | meeting) if rank in senders else ("none", options) for rank in ranks]
        await trainer.all(SendingRank.serve, self.spec)
        offers = {key: own[key] for own in await trainer.each(SendingRank.offer, channels) for key in own}
        try:
            accepted = self.accept(engines, self.transport, options | meeting, offers)
            await asyncio.gather(trainer.all(SendingRank.settle), accepted)
        finally:
            await trainer.all(SendingRank.tidy)
