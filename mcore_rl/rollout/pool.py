"""The engines of a run: requests go to them, weights are pushed to them, and a dead one is replaced."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any

from mcore_rl.data.sample import Picture
from mcore_rl.errors import RunError
from mcore_rl.logs import log
from mcore_rl.recipe import Recipe
from mcore_rl.rollout.engine import Completion, Engine, EngineDied
from mcore_rl.rollout.engine_model import EngineModel, sleeps
from mcore_rl.rollout.placement import Seat
from mcore_rl.rollout.sync.link import Link
from mcore_rl.rollout.trainers import Trainers

SPARE_MEMORY = 0.05


class Engines:
    def __init__(
        self, recipe: Recipe, model: EngineModel, seats: Sequence[Seat], trainers: Trainers, gpu: bool
    ) -> None:
        self.version = 0
        """The steps that the engines' weights have behind them."""
        self.restarts = 0
        self.on_gpu, self.sees = gpu, model.sees
        self._recipe, self._config, self._model, self._seats = recipe, recipe.rollout, model, seats
        self._trainers, self._link = trainers, Link(recipe.rollout, model, trainers, gpu)
        self._sleeps, self._asleep, self._offload = sleeps(recipe, gpu), False, False
        self._lock = asyncio.Lock()
        self._groups = [0] * len(seats)
        self._actors = [self._spawn(index) for index in range(len(seats))]

    async def start(self, trainer_ready: asyncio.Future[Any]) -> str:
        """Returns the name of the transport."""
        if self.on_gpu:  # vLLM measures its memory as it starts, and nothing else on the card may change meanwhile
            await trainer_ready
            await self._make_room()
        await asyncio.gather(*map(self._boot, range(len(self._actors))), trainer_ready)
        await self._link.open(self._actors)
        await self._link.push(self._actors, asleep=False)
        return self._link.transport

    @contextmanager
    def least_busy(self) -> Iterator[int]:
        """An engine for all requests of one group, which share a prompt."""
        index = self._groups.index(min(self._groups))
        self._groups[index] += 1
        try:
            yield index
        finally:
            self._groups[index] -= 1

    async def generate(
        self, index: int, prompt: list[int], sampling: dict[str, Any], images: Sequence[Picture] = ()
    ) -> Completion:
        while True:
            actor = self._actors[index]
            try:
                return await actor.generate.remote(prompt, sampling, images)
            except _deaths():
                async with self._lock:
                    if self._actors[index] is actor:
                        await self._replace(index)
                        await self._push()

    @asynccontextmanager
    async def lent_to_trainer(self) -> AsyncIterator[None]:
        """The trainer may change its weights inside the block, which has to end with `push`."""
        async with self._lock:
            if self._sleeps:
                await self._revive()
                await asyncio.gather(*(actor.sleep.remote() for actor in self._actors))
                self._asleep = True
            if self._offload:
                await self._trainers.call("onload")
            yield

    def undisturbed(self) -> asyncio.Lock:
        """While this is held, no restart calls on the trainer."""
        return self._lock

    async def push(self, version: int) -> None:
        if self._sleeps or self._offload:
            await self._trainers.call("offload" if self._offload else "release_memory")
        await self._push()
        self.version = version

    async def metrics(self) -> dict[str, float]:
        figures: dict[str, float] = {"rollout/engine_restarts": self.restarts}
        if self._config.draft_tokens:
            counts = await asyncio.gather(*(one.take_drafts.remote() for one in self._actors), return_exceptions=True)
            accepted, drafted = map(sum, zip((0, 0), *(c for c in counts if isinstance(c, tuple)), strict=True))
            figures["rollout/draft_acceptance"] = accepted / max(1, drafted)
        return figures

    async def close(self) -> None:
        with suppress(Exception):
            await asyncio.wait_for(
                asyncio.gather(*(a.close.remote() for a in self._actors), return_exceptions=True), 10
            )
        for actor in self._actors:
            _kill(actor)

    async def _push(self) -> None:
        await self._revive()
        await self._link.push(self._actors, self._asleep)
        self._asleep = False

    async def _make_room(self) -> None:
        if self._config.colocate:
            free = min(await self._trainers.all("free_share"))
            needed = free < self._config.gpu_memory + SPARE_MEMORY
            self._offload = needed if self._config.offload is None else self._config.offload
        if self._offload:
            log.info("The optimizer's state moves to host memory between updates.")
            await self._trainers.call("offload")

    def _spawn(self, index: int) -> Any:
        seat = self._seats[index]
        if self._config.colocate and self._config.transport == "broadcast":
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            seat = replace(seat, environment=seat.environment | {"NCCL_HOSTID": f"engine-{os.getpid()}-{index}"})
        return seat.start(Engine, self.on_gpu, max_concurrency=2**20)

    async def _boot(self, index: int) -> None:
        seed = (self._recipe.train.seed + 7919 * index + 104729 * (self.version + 31 * self.restarts)) % 2**31
        try:
            await self._actors[index].start.remote({"seed": seed} | self._model.arguments)
        except Exception as error:
            raise RunError(
                f"vLLM did not start; its own messages are above. {getattr(error, 'cause', error)}"
            ) from None

    async def _revive(self) -> None:
        states = await asyncio.gather(*(actor.check.remote() for actor in self._actors), return_exceptions=True)
        for index, state in enumerate(states):
            if isinstance(state, _deaths()):
                await self._replace(index)

    async def _replace(self, index: int) -> None:
        """The new engine holds requests back until the next push."""
        if self.restarts == self._config.max_restarts:
            raise RunError(f"An engine died, after {self.restarts} restarts (rollout.max_restarts). See its messages.")
        self.restarts += 1
        log.warning(f"Engine {index} died. It is restarted with the current weights, and its requests are redone.")
        _kill(self._actors[index])
        self._actors[index] = self._spawn(index)
        await self._boot(index)
        if self._asleep:
            await self._actors[index].sleep.remote()
        await self._link.open(self._actors)


def _deaths() -> tuple[type[Exception], ...]:
    from ray.exceptions import RayActorError

    return EngineDied, RayActorError


def _kill(actor: Any) -> None:
    import ray

    ray.kill(actor)
