"""The rollout queue: the groups that each step trains on, generated in the data's order and as far ahead as allowed."""

import asyncio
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

    The run's saved position counts only those handed out, so what was generated ahead is generated again on resume.
    """

    worker: RolloutWorker
    prompts: PromptDataset
    order: RowOrder
    batch_size: int
    algorithm: AlgorithmConfig
    stopwatch: Stopwatch
    _tasks: dict[int, asyncio.Task[Group]] = field(default_factory=dict)

    def take(self, rows: list[int], steps_left: int) -> RolloutBatch:
        """Returns the batch of the step that has just drawn `rows`. It is followed by `steps_left` more."""
        with self.stopwatch("gen"):
            return self.worker.pool.loop.wait_unless_interrupted(self._take(rows, steps_left))

    def close(self) -> None:
        self.worker.pool.loop.wait(cancel(self._tasks.values()))

    async def _take(self, rows: list[int], steps_left: int) -> RolloutBatch:
        first, probe = self.order.position - len(rows), None
        if first in self._tasks:  # it was begun before the last push
            shortest = min(rows, key=lambda row: self.prompts.lengths(row)[0])
            probe = asyncio.create_task(self.worker.probe(self.prompts[shortest], [2, first]))
        try:
            batch = await self._collect(range(first, self.order.position), steps_left)
            return replace(batch, probe=await probe) if probe else batch
        finally:
            await cancel([probe] if probe else [])

    async def _collect(self, positions: range, steps_left: int) -> RolloutBatch:
        order, pending = self.order, {self._start(position): position for position in positions}
        self._look_ahead(steps_left)
        refills = self.algorithm.max_refills * self.batch_size
        trained, filtered = {}, {}
        while pending:
            for task in (await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED))[0]:
                position, group = pending.pop(task), task.result()
                del self._tasks[position]
                if not (self.algorithm.filter_groups and is_flat(group)):
                    trained[position] = group
                    continue
                filtered[position] = group
                if refills:
                    refills -= 1
                    pending[self._start(order.position)] = order.position
                    order.take(1)
        if missing := len(positions) - len(trained):
            log.warning(f"algorithm.max_refills is spent, so {missing} flat groups stay in this step.")
            trained |= {position: filtered.pop(position) for position in sorted(filtered)[:missing]}
        self._look_ahead(steps_left)
        return RolloutBatch([trained[at] for at in sorted(trained)], [filtered[at] for at in sorted(filtered)])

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
            self._tasks[position] = asyncio.create_task(group)
        return self._tasks[position]
