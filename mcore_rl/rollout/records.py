"""What episodes leave behind: figures, and lines of JSON."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from mcore_rl.algorithms.statistics import spread
from mcore_rl.data.episode import Episode, Group, is_flat
from mcore_rl.rollout.queue import RolloutBatch


def measure(batch: RolloutBatch, step: int, max_prompt: int) -> dict[str, float]:
    """Describes all episodes that were generated, those filtered out too."""
    groups = batch.trained + batch.filtered
    every = [one for group in groups for one in group]
    metrics: dict[str, float] = {
        "rollout/filtered_groups": len(batch.filtered),
        "rollout/flat_groups": fmean(map(is_flat, groups)),
        "rollout/episode_failures": sum(bool(one.failure) for one in every),
        "rollout/episode_timeouts": sum(one.timed_out for one in every),
        "reward/failures": sum(bool(one.score.failure) for one in every),
    }
    if not (episodes := [one for one in every if not one.failure]):
        return metrics
    prompts = [int(one.samples[0].loss_mask.argmax()) for one in episodes]
    metrics |= spread("prompt_length", prompts) | spread("response_length", [one.length for one in episodes])
    metrics |= spread("num_turns", [len(one.turn_lengths) for one in episodes])
    metrics |= spread("rollout/staleness", [step - 1 - one.version for one in episodes])
    metrics |= {
        "prompt_length/clip_ratio": fmean(length >= max_prompt for length in prompts),
        "response_length/clip_ratio": fmean(one.truncated for one in episodes),
        "rollout/cached_tokens": sum(one.cached_tokens for one in episodes),
        "timing_s/episode_generation": fmean(one.generation_seconds for one in episodes),
        "timing_s/episode_environment": fmean(one.environment_seconds for one in episodes),
        "reward/mean": fmean(one.reward for one in episodes),
    }
    details: dict[str, list[float]] = defaultdict(list)
    counts: Counter[str] = Counter()
    for one in episodes:
        counts.update(one.counts)
        for name, value in one.score.details.items():
            details[name].append(value)
    metrics |= {f"reward/{name}/mean": fmean(values) for name, values in details.items()}
    return metrics | {f"environment/{name}": total for name, total in counts.items()}


def write_rollouts(path: Path, batch: RolloutBatch) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        for number, group in enumerate(batch.trained + batch.filtered):
            file.writelines(group_lines(number, group, filtered=number >= len(batch.trained)))


def is_episode_file(head: bytes) -> bool:
    return head.startswith(b'{"group":0,"filtered":')


def group_lines(number: int, group: Group, filtered: bool = False) -> Iterable[str]:
    for episode in group:
        line = {"group": number, "filtered": filtered} | _fields(episode) | episode.chat
        yield json.dumps(line, separators=(",", ":")) + "\n"


def _fields(episode: Episode) -> dict[str, Any]:
    samples = [
        {
            "tokens": sample.tokens.tolist(),
            "loss_mask": sample.loss_mask.astype(int).tolist(),
            "logprobs": sample.target_data["rollout_logprobs"].astype(float).round(5).tolist(),
        }
        for sample in episode.samples
    ]
    *earlier, last = samples or [{"tokens": [], "loss_mask": [], "logprobs": []}]
    line = {
        "row": episode.prompt.row,
        "data_source": episode.prompt.data_source,
        "policy_version": episode.version,
        "reward": episode.reward,
        "details": episode.score.details,
        "failure": episode.failure or episode.score.failure,
        "turns": len(episode.turn_lengths),
        "truncated": episode.truncated,
        "text": episode.text,
    }
    return line | last | ({"earlier_samples": earlier} if earlier else {})
