"""Rewards on held-out prompts."""

import asyncio
import math
from collections import defaultdict
from statistics import fmean

from mcore_rl.data.dataset import PromptDataset
from mcore_rl.rollout.episode import Episode, Player, cancel


async def validate(player: Player, prompts: PromptDataset) -> dict[str, float]:
    config, temperature = player.recipe.validation, player.recipe.validation.temperature
    sampling = {"top_p": config.top_p, "top_k": config.top_k}
    sampling["temperature"] = player.recipe.rollout.temperature if temperature is None else temperature
    tasks = [asyncio.create_task(player.group(prompt, config.n, sampling, [1, prompt.row])) for prompt in prompts]
    try:
        groups = await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)
    return summarise(groups, config.n, drop=player.recipe.reward.on_error == "drop")


def summarise(groups: list[list[Episode]], n: int, drop: bool) -> dict[str, float]:
    """Each figure is a mean over a source's prompts. A response passes if its `acc`, or else its reward, reaches 1."""
    values = defaultdict(list)
    for group in groups:
        source = group[0].prompt.data_source
        if not (kept := [one for one in group if not (drop and one.score.failure)]):
            continue
        values[f"val-core/{source}/reward/mean@{n}"].append(fmean(one.reward for one in kept))
        passed = sum(one.score.details.get("acc", one.reward) >= 1 for one in kept)
        for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
            values[f"val-core/{source}/reward/pass@{k}"].append(pass_at(min(k, len(kept)), passed, len(kept)))
        for name in {name for one in kept for name in one.score.details}:
            details = [one.score.details[name] for one in kept if name in one.score.details]
            values[f"val-aux/{source}/{name}/mean@{n}"].append(fmean(details))
    failures = sum(bool(one.score.failure) for group in groups for one in group)
    return {name: fmean(terms) for name, terms in values.items()} | {"val-aux/reward_failures": failures}


def pass_at(k: int, passed: int, n: int) -> float:
    """The chance that k of the n responses, drawn without replacement, hold one that passed."""
    return 1 - math.comb(n - passed, k) / math.comb(n, k)
