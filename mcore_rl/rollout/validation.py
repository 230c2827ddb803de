"""Rewards on held-out prompts."""

import asyncio
from collections import defaultdict
from statistics import fmean

from mcore_rl.algorithms.statistics import pass_at
from mcore_rl.data.dataset import PromptDataset
from mcore_rl.data.episode import Group, usable
from mcore_rl.inference.engine import Sampling
from mcore_rl.recipe.schema import ValidationConfig
from mcore_rl.rollout.worker import RolloutWorker
from mcore_rl.utils.event_loop import cancel


def play_held_out(worker: RolloutWorker, prompts: PromptDataset, config: ValidationConfig) -> list[Group]:
    temperature = worker.config.temperature if config.temperature is None else config.temperature
    sampling = Sampling(temperature=temperature, top_p=config.top_p, top_k=config.top_k)

    async def play() -> list[Group]:
        tasks = [asyncio.create_task(worker.group(prompt, config.n, sampling, [1, prompt.row])) for prompt in prompts]
        try:
            return await asyncio.gather(*tasks)
        finally:
            await cancel(tasks)

    return worker.pool.loop.wait_unless_interrupted(play())


def summarise(groups: list[Group], n: int) -> dict[str, float]:
    """Each figure is a mean over a source's prompts. A response passes if its `acc`, or else its reward, reaches 1."""
    values = defaultdict(list)
    for kept in filter(None, map(usable, groups)):
        source = kept[0].prompt.data_source
        values[f"val-core/{source}/reward/mean@{n}"].append(fmean(one.reward for one in kept))
        passed = sum(one.score.details.get("acc", one.reward) >= 1 for one in kept)
        for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
            values[f"val-core/{source}/reward/pass@{k}"].append(pass_at(min(k, len(kept)), passed, len(kept)))
        for name in {name for one in kept for name in one.score.details}:
            details = [one.score.details[name] for one in kept if name in one.score.details]
            values[f"val-aux/{source}/{name}/mean@{n}"].append(fmean(details))
    episodes = [one for group in groups for one in group]
    return {name: fmean(terms) for name, terms in values.items()} | {
        "val-aux/reward_failures": sum(bool(one.score.failure) for one in episodes),
        "val-aux/episode_failures": sum(bool(one.failure) for one in episodes),
    }
