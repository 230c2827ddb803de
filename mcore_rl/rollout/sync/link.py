"""The driver's part: it opens a channel between trainer and engines, and passes the manifests on."""

import asyncio
from collections.abc import Sequence
from itertools import count
from typing import Any

from mcore_rl.errors import RunError
from mcore_rl.logs import log
from mcore_rl.recipe.schema import RolloutConfig
from mcore_rl.rollout.engine_model import EngineModel
from mcore_rl.rollout.sync.buckets import padded
from mcore_rl.rollout.sync.channels import SLOTS
from mcore_rl.rollout.trainers import Trainers


class Link:
    def __init__(self, config: RolloutConfig, model: EngineModel, trainers: Trainers, on_gpu: bool) -> None:
        self._config, self._model, self._trainers = config, model, trainers
        self._size = padded(max(1, min(int(config.bucket_mib * 2**20) // SLOTS, model.most_bytes)))
        self._openings = count()
        self.transport = config.transport
        if config.transport == "auto":
            self.transport = ("ipc" if on_gpu else "host") if config.colocate else "broadcast"

    async def open(self, engines: Sequence[Any]) -> None:
        from ray.exceptions import RayError

        try:
            await self._open(engines)
        except RayError as error:
            if (self._config.transport, self.transport) != ("auto", "ipc"):
                raise RunError(f"The {self.transport} transport for weights did not open: {_cause(error)}") from None
            log.warning(f"CUDA IPC does not work here, so weights pass through host memory: {_cause(error)}")
            self.transport = "host"
            await self.open(engines)

    async def push(self, engines: Sequence[Any], asleep: bool) -> None:
        async def on_engines(method: str, argument: Any) -> None:
            try:
                await asyncio.gather(*(getattr(engine, method).remote(argument) for engine in engines))
            except Exception as error:
                raise RunError(f"The weights did not reach an engine intact: {_cause(error)}") from None

        async def next_bucket() -> Any:
            return (await self._trainers.all("next_bucket"))[0]

        await self._trainers.all("begin_push", self._size, self._model.sees)
        bucket, _ = await asyncio.gather(next_bucket(), on_engines("begin_update", asleep))
        while bucket:
            bucket, _ = await asyncio.gather(next_bucket(), on_engines("update", bucket))
        await on_engines("finish_update", asleep)

    async def _open(self, engines: Sequence[Any]) -> None:
        trainers, tp = self._trainers, self._config.tp
        options: dict[str, Any] = {"size": self._size}
        if self.transport == "broadcast":
            options |= {"host": trainers.host, "port": trainers.port, "name": f"push-{next(self._openings)}"}
            options["members"] = 1 + len(engines) * tp
        nodes = [seat.node for seat in trainers.seats]
        ranks = range(len(nodes))
        senders = {"ipc": ranks, "host": set(map(nodes.index, nodes)), "broadcast": [0]}[self.transport]
        offers = await trainers.each("offer", [(self.transport if r in senders else None, options) for r in ranks])
        opening = {"transport": self.transport, "options": options, "shapes": self._model.shapes}
        opening |= {"renamed": self._model.renamed, "offers": {key: own[key] for own in offers for key in own}}
        accepts = [engine.open_channel.remote(opening | {"first_rank": 1 + i * tp}) for i, engine in enumerate(engines)]
        try:
            await asyncio.gather(trainers.all("on_channel", "settle"), *accepts)
        finally:
            await trainers.all("on_channel", "tidy")


def _cause(error: Exception) -> str:
    return str(getattr(error, "cause", error)).strip().splitlines()[0]
