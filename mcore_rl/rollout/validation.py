"""Rewards on held-out prompts."""

from statistics import fmean

from mcore_rl.algorithms.statistics import Tally, pass_at
from mcore_rl.data.episode import Group, usable


def summarise(group: Group, n: int) -> Tally:
    """Each figure is a mean over a source's prompts. A response passes if its `acc`, or else its reward, reaches 1."""
    tally = Tally()
    if kept := usable(group):
        source = kept[0].prompt.data_source
        tally.mean(f"val-core/{source}/reward/mean@{n}", [fmean(one.reward for one in kept)])
        passed = sum(one.score.details.get("acc", one.reward) >= 1 for one in kept)
        for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
            tally.mean(f"val-core/{source}/reward/pass@{k}", [pass_at(min(k, len(kept)), passed, len(kept))])
        for name in {name for one in kept for name in one.score.details}:
            details = [one.score.details[name] for one in kept if name in one.score.details]
            tally.mean(f"val-aux/{source}/{name}/mean@{n}", [fmean(details)])
    tally.total("val-aux/reward_failures", (bool(one.score.failure) for one in group))
    tally.total("val-aux/episode_failures", (bool(one.failure) for one in group))
    return tally
