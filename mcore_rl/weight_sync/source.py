"""The trainer's ranks as the engines' source of weights. The driver chooses the routes, and starts each sync."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from itertools import count
from typing import cast

from mcore_rl.bridges.locate import model_folder
from mcore_rl.errors import EXPECTED, RunError
from mcore_rl.inference.engine import AdapterEngine, Engine, EngineSpec
from mcore_rl.inference.transfer.buckets import SyncError, first_line
from mcore_rl.inference.transfer.channels import Rendezvous
from mcore_rl.inference.transfer.files import FileWeights
from mcore_rl.inference.transfer.routes import Peer, find_routes
from mcore_rl.inference.transfer.source import WeightSource, sending_ends
from mcore_rl.trainer.remote import RemoteTrainer
from mcore_rl.utils.logs import log
from mcore_rl.weight_sync.rank import SendingRank

RECOVERY_SECONDS = 60
"""After an engine has failed in a sync, how long the ranks get to leave it, so that the run can still be saved."""


class TrainerWeights(WeightSource):
    def __init__(self, spec: EngineSpec, trainer: RemoteTrainer[SendingRank], model: str) -> None:
        """The engines read the base of a synced adapter from `model`, which is a `model.path`."""
        super().__init__(spec)
        self._base = FileWeights(spec, model_folder(model), None, spec.base) if spec.syncs_adapter else None
        self._trainer, self._openings = trainer, count()
        self._senders: list[Peer] = []
        self.transport = spec.config.transport
        if self.transport == "auto":
            self.transport = ("ipc" if spec.on_gpu else "host") if spec.config.colocate else "broadcast"

    def describe(self) -> str:
        ways = " and ".join(sorted({route.transport for route in self.routes}, reverse=True))
        senders = len({route.sender for route in self.routes})
        what, name = "Adapters" if self.spec.syncs_adapter else "Weights", self.spec.config.engine_name
        return f"{what} reach {name} by {ways}{f', from {senders} ranks' if senders > 1 else ''}."

    async def open(self, engines: Sequence[Engine]) -> None:
        self._has_base = False
        try:
            failure = await self._open(engines)
        except EXPECTED:
            raise
        except Exception as error:
            self._trainer.in_step = False
            raise RunError(f"The channels for weights did not open: {first_line(error)}") from None
        if failure and (self.spec.config.transport, self.transport) == ("auto", "ipc"):
            log.warning(f"CUDA IPC does not work here, so weights pass through host memory: {failure}")
            self.transport = "host"
            await self.open(engines)
        elif failure:
            raise RunError(f"The {self.transport} transport for weights did not open: {failure}")

    async def transfer(self, engines: Sequence[Engine]) -> None:
        trainer = self._trainer
        if self._base is None:
            await self._exchange(trainer.all(SendingRank.send), (engine.update() for engine in engines))
            return
        if not self._has_base:  # after an `open`, an engine may be new
            await self._base.transfer(engines)
            self._has_base = True
        adapter = (await trainer.each(SendingRank.describe_adapter, [()]))[0]
        updates = (cast(AdapterEngine, engine).update_adapter(*adapter) for engine in engines)
        await self._exchange(trainer.all(SendingRank.send_adapter), updates)

    async def _exchange(self, sends: Awaitable[list[str | None]], updates: Iterable[Awaitable[None]]) -> None:
        sending = asyncio.ensure_future(sends)
        try:
            await asyncio.gather(sending, *updates)
        except Exception:
            if not (await asyncio.wait([sending], timeout=RECOVERY_SECONDS))[0]:
                self._trainer.in_step = False
            raise
        for failure in filter(None, sending.result()):
            raise SyncError(failure)

    async def _open(self, engines: Sequence[Engine]) -> str | None:
        trainer = self._trainer
        self._senders = self._senders or await trainer.all(SendingRank.serve, self.spec)
        self.routes = find_routes(self._senders, await self.receivers(engines), self.transport)
        rendezvous = Rendezvous(trainer.host, trainer.port, f"sync-{next(self._openings)}", self.bucket_bytes)
        openings = [(rendezvous, ends) for ends in sending_ends(self.routes, len(self._senders))]
        offered, accepted = await asyncio.gather(
            trainer.each(SendingRank.open_channels, openings), self.accept(engines, rendezvous, self.routes)
        )
        return next(filter(None, offered + accepted), None)
