"""All trainer ranks, called as one."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mcore_rl.errors import RunError
from mcore_rl.rollout.cluster import result
from mcore_rl.rollout.placement import Seat
from mcore_rl.rollout.rank import Rank


class Trainers:
    def __init__(self, seats: Sequence[Seat]) -> None:
        self.seats = seats
        self._ranks = [seat.start(Rank) for seat in seats]
        self._loop = asyncio.get_running_loop()

    async def start(self, **arguments: Any) -> str:
        """Takes `Trainer`'s arguments, and returns a description of the kernels."""
        self.host = self.seats[0].host
        self.port = await self._answer(self._ranks[0].listen.remote(self.host))
        size = len(self._ranks)
        answers = await self.each("start", [(rank, size, self.host, self.port, arguments) for rank in range(size)])
        kernels, self.peak_flops = answers[0]
        return kernels

    async def each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """A method of `Rank`, with each rank's own arguments."""
        calls = [getattr(rank, method).remote(*own) for rank, own in zip(self._ranks, arguments, strict=True)]
        return await asyncio.gather(*map(self._answer, calls))

    async def all(self, method: str, *arguments: Any) -> list[Any]:
        return await self.each(method, [arguments] * len(self._ranks))

    async def call(self, method: str, *arguments: Any) -> Any:
        """A method of `Trainer`."""
        import ray

        return (await self.all("call", method, ray.put(arguments)))[0]

    def save(self, folder: Path, progress: dict[str, Any]) -> None:
        """Like `export` it blocks, and is called from another thread than the event loop's."""
        asyncio.run_coroutine_threadsafe(self.call("save", folder, progress), self._loop).result()

    def export(self, folder: Path) -> None:
        asyncio.run_coroutine_threadsafe(self.call("export", folder), self._loop).result()

    def export_adapter(self, folder: Path) -> None:
        asyncio.run_coroutine_threadsafe(self.call("export_adapter", folder), self._loop).result()

    def close(self) -> None:
        import ray

        for rank in self._ranks:
            ray.kill(rank)

    async def _answer(self, call: Any) -> Any:
        from ray.exceptions import RayActorError

        try:
            return await result(call)
        except RayActorError as error:
            cause = str(error).strip().splitlines()[-1]
            raise RunError(f"A trainer process died. Run the same command to resume. Ray says: {cause}") from None
