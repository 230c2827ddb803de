"""The groups that each step trains on, generated in the data's order and as far ahead as staleness allows."""

import asyncio
from dataclasses import dataclass, replace

from mcore_rl.data.dataset import PromptDataset
from mcore_rl.job import Job
from mcore_rl.logs import log
from mcore_rl.rollout.episode import Episode, Player, cancel

Group = list[Episode]


@dataclass
class Harvest:
    trained: list[Group]
    filtered: list[Group]


class Supply:
    """A group is known by its position in the stream of rows.

    The run's saved position counts only those handed out, so what was generated ahead is generated again on resume.
    """

    def __init__(self, job: Job[PromptDataset], player: Player) -> None:
        self._job, self._player = job, player
        self._tasks: dict[int, asyncio.Task[Group]] = {}

    async def take(self, count: int) -> Harvest:
        """For the step that has just drawn `count` rows."""
        order, algorithm = self._job.order, self._job.recipe.algorithm
        pending = {self._start(position): position for position in range(order.position - count, order.position)}
        self._look_ahead()
        refills = algorithm.max_refills * self._job.recipe.train.batch_size
        trained, filtered = {}, {}
        while pending:
            for task in (await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED))[0]:
                position, group = pending.pop(task), task.result()
                del self._tasks[position]
                if not algorithm.filter_groups or len({one.reward for one in self.usable(group)}) > 1:
                    trained[position] = group
                    continue
                filtered[position] = group
                if refills:
                    refills -= 1
                    pending[self._start(order.position)] = order.position
                    order.take(1)
        if missing := count - len(trained):
            log.warning(f"Step {self._job.step}: algorithm.max_refills is spent, so {missing} flat groups stay in.")
            trained |= {position: filtered.pop(position) for position in sorted(filtered)[:missing]}
        self._look_ahead()
        return Harvest(*([groups[position] for position in sorted(groups)] for groups in (trained, filtered)))

    def usable(self, group: Group) -> Group:
        return [one for one in group if not (one.score.failure and self._job.recipe.reward.on_error == "drop")]

    async def aclose(self) -> None:
        await cancel(list(self._tasks.values()))

    def _look_ahead(self) -> None:
        job, ahead = self._job, replace(self._job.order)
        for _ in range(min(job.recipe.rollout.max_staleness, job.total_steps - job.step)):
            ahead.take(job.recipe.train.batch_size)
        for position in range(job.order.position, ahead.position):
            self._start(position)

    def _start(self, position: int) -> asyncio.Task[Group]:
        if position not in self._tasks:
            (row,), config = replace(self._job.order, position=position).take(1), self._job.recipe.rollout
            group = self._player.group(
                self._job.train[row], config.n, {"temperature": config.temperature}, [0, position]
            )
            self._tasks[position] = asyncio.create_task(group)
        return self._tasks[position]
