"""The rollout queue: the groups that each step trains on, generated in the data's order and as far ahead as allowed."""

import asyncio
import math
from dataclasses import dataclass, field, replace

from mcore_rl.data.dataset import PromptDataset
from mcore_rl.data.episode import Group, is_flat
from mcore_rl.data.order import RowOrder
from mcore_rl.data.sample import Sample
from mcore_rl.inference.engine import Sampling
from mcore_rl.recipe.schema import AlgorithmConfig
from mcore_rl.rollout.worker import RolloutWorker
from mcore_rl.utils.event_loop import cancel
from mcore_rl.utils.logs import log
from mcore_rl.utils.stopwatch import Stopwatch


@dataclass
class RolloutBatch:
    trained: list[Group]
    filtered: list[Group] = field(default_factory=list)
    """Flat groups that dynamic sampling has replaced."""
    probe: list[Sample] = field(default_factory=list)
    """If the episodes are stale: a few responses from the current weights."""


@dataclass
class RolloutQueue:
    """A group is known by its position in the stream of rows.

    The order's position counts only those handed out, so what was generated ahead is generated again on resume.
    Partial rollouts are handed out of turn: all positions below that count plus `len(pending)` have been begun.
    """

    worker: RolloutWorker
    prompts: PromptDataset
    order: RowOrder
    batch_size: int
    algorithm: AlgorithmConfig
    stopwatch: Stopwatch
    pending: list[int] = field(default_factory=list)
    """The positions that earlier steps have left over. Changed in place, for the checkpoint."""
    _tasks: dict[int, asyncio.Task[Group]] = field(default_factory=dict)
    _versions: dict[int, int] = field(default_factory=dict)
    """Of the weights with which each task began."""

    def take(self, rows: list[int], steps_left: int) -> RolloutBatch:
        """Returns the batch of the step that has just drawn `rows`. It is followed by `steps_left` more."""
        with self.stopwatch("gen"):
            return self.worker.pool.loop.wait_unless_interrupted(self._take(rows, steps_left))

    def close(self) -> None:
        self.worker.pool.loop.wait(cancel(self._tasks.values()))

    async def _take(self, rows: list[int], steps_left: int) -> RolloutBatch:
        first, probe = self.order.position - len(rows), None
        if self._tasks:  # they were begun before the last push
            shortest = min(rows, key=lambda row: self.prompts.lengths(row)[0])
            probe = asyncio.create_task(self.worker.probe(self.prompts[shortest], [2, first]))
        try:
            batch = await self._collect(len(rows), steps_left)
            return replace(batch, probe=await probe) if probe else batch
        finally:
            await cancel([probe] if probe else [])

    async def _collect(self, size: int, steps_left: int) -> RolloutBatch:
        order, begun = self.order, self.order.position - size + len(self.pending)
        horizon = max(begun, order.position + self._extra(steps_left))
        running = {self._start(position): position for position in [*self.pending, *range(begun, horizon)]}
        self._look_ahead(steps_left)
        refills, wanted = self.algorithm.max_refills * self.batch_size, size
        trained, filtered = {}, {}
        while wanted:
            position = running.pop(task := await self._next(running, wanted))
            del self._tasks[position], self._versions[position]
            group, wanted = task.result(), wanted - 1
            if not (self.algorithm.filter_groups and is_flat(group)):
                trained[position] = group
                continue
            filtered[position] = group
            if refills:
                running[self._start(horizon)] = horizon
                refills, wanted, horizon = refills - 1, wanted + 1, horizon + 1
                order.take(1)
        self.pending[:] = running.values()
        if missing := size - len(trained):
            log.warning(f"algorithm.max_refills is spent, so {missing} flat groups stay in this step.")
            trained |= {position: filtered.pop(position) for position in sorted(filtered)[:missing]}
        self._look_ahead(steps_left)
        return RolloutBatch([trained[at] for at in sorted(trained)], [filtered[at] for at in sorted(filtered)])

    async def _next(self, running: dict[asyncio.Task[Group], int], wanted: int) -> asyncio.Task[Group]:
        """Returns the oldest group that has finished. The step's last places are kept for those that are overdue."""
        oldest = self.worker.pool.version - self.worker.config.partial_max_age
        overdue = [task for task, position in running.items() if self._versions[position] <= oldest]
        candidates = overdue if len(overdue) >= wanted else running
        finished, _ = await asyncio.wait(candidates, return_when=asyncio.FIRST_COMPLETED)
        return min(finished, key=running.__getitem__)

    def _extra(self, steps_left: int) -> int:
        """Never more than the next step takes, so that the run ends with none left over."""
        if not (self.worker.config.partial and steps_left):
            return 0
        next_batch = replace(self.order).take(self.batch_size)
        return min(math.ceil(self.worker.config.partial_extra * self.batch_size), len(next_batch))

    def _look_ahead(self, steps_left: int) -> None:
        ahead = replace(self.order)
        for _ in range(min(self.worker.config.max_staleness, steps_left)):
            ahead.take(self.batch_size)
        for position in range(self.order.position, ahead.position):
            self._start(position)

    def _start(self, position: int) -> asyncio.Task[Group]:
        if position not in self._tasks:
            (row,), config = replace(self.order, position=position).take(1), self.worker.config
            group = self.worker.group(
                self.prompts[row], config.n, Sampling(temperature=config.temperature), [0, position]
            )
            self._tasks[position], self._versions[position] = asyncio.create_task(group), self.worker.pool.version
        return self._tasks[position]
