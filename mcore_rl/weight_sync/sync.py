"""A trainer and its engines: they start together, take turns on shared GPUs, and have the same weights."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from mcore_rl.distributed.ray.placement import place
from mcore_rl.errors import Interrupted
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.pool import EnginePool
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.layout import world_size
from mcore_rl.trainer.remote import RemoteTrainer
from mcore_rl.utils.event_loop import EventLoop
from mcore_rl.utils.logs import announced, log
from mcore_rl.utils.stopwatch import Stopwatch
from mcore_rl.weight_sync.rank import SendingRank
from mcore_rl.weight_sync.source import TrainerWeights

SPARE_MEMORY = 0.05


class WeightSync:
    def __init__(
        self, recipe: Recipe, spec: EngineSpec, loop: EventLoop, stopwatch: Stopwatch, stack: ExitStack
    ) -> None:
        """Gives the ranks and the engines their places. They end when `stack` closes."""
        trainer_slots, engine_slots = place(recipe.rollout, world_size(recipe.parallel), spec.on_gpu, recipe.parallel)
        self.trainer = stack.enter_context(closing(RemoteTrainer(loop, trainer_slots, SendingRank)))
        self.pool = stack.enter_context(closing(EnginePool(loop, spec, engine_slots)))
        self.weights = TrainerWeights(spec, self.trainer, recipe.model.path)
        self._recipe, self._loop, self._stopwatch, self._offloads = recipe, loop, stopwatch, False

    def start(self, checkpoint: Path | None = None, version: int = 0) -> None:
        """Starts both sides, and syncs the first weights."""
        self.pool.version = version
        self._loop.wait(self._start(self._recipe, checkpoint))
        self._loop.wait(self.pool.update_weights(self.weights))
        log.info(f"{self.trainer.kernels}\n{self.weights.describe()}")

    @contextmanager
    def trainers_turn(self) -> Iterator[None]:
        """The trainer may change its weights inside the block, which has to end with `update_weights`."""
        self._loop.wait_unless_interrupted(self.pool.weights_lock.acquire())
        try:
            if self.pool.spec.sleeps:
                self._loop.wait(self.pool.sleep())
            if self._offloads:
                self.trainer.as_one.onload()
            yield
        finally:
            self.pool.weights_lock.release()

    def update_weights(self, version: int) -> None:
        if self._loop.interrupted:
            raise Interrupted
        with self._stopwatch("update_weights"):
            if self._offloads:
                self.trainer.as_one.offload()
            elif self.pool.spec.sleeps:
                self.trainer.as_one.release_memory()
            self._loop.wait(self.pool.update_weights(self.weights))
        self.pool.version = version

    async def _start(self, recipe: Recipe, checkpoint: Path | None) -> None:
        """The engines wait only until it is known that they fit. Then both sides compile at the same time."""
        spec, built = self.pool.spec, asyncio.create_task(self._build(recipe, checkpoint))
        graphs = ", with its kernels and CUDA graphs" if spec.on_gpu and spec.config.cuda_graphs else ""
        starting = f"Starting {spec.config.engine_name}{graphs}"
        await asyncio.gather(announced(starting, self.pool.start(built)), self._warm_up_beside_engines(built))

    async def _build(self, recipe: Recipe, checkpoint: Path | None) -> None:
        await announced("Loading the trainer", self.trainer.start(recipe, self.pool.spec.source, checkpoint))
        self._offloads = self.pool.spec.on_gpu and await self._is_crowded()
        if self._offloads:
            await self._warm_up()
            base = " and the FP8 base move" if recipe.lora.base == "fp8" else " moves"
            log.info(f"The optimizer's state{base} to host memory between updates.")
            await self.trainer.all(SendingRank.call, "offload")

    async def _warm_up_beside_engines(self, built: Awaitable[None]) -> None:
        await built
        if self.pool.spec.on_gpu and not self._offloads:
            await self._warm_up()

    async def _warm_up(self) -> None:
        compiled = self.trainer.all(SendingRank.warm_up)
        await announced("Compiling the trainer's kernels, or reading their caches", compiled)

    async def _is_crowded(self) -> bool:
        config = self.pool.spec.config
        if not config.colocate or config.offload is not None:
            return bool(config.colocate and config.offload)
        return min(await self.trainer.all(SendingRank.free_fraction)) < config.gpu_memory + SPARE_MEMORY
