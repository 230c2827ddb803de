"""What a step's episodes leave behind: figures, and a file."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mcore_rl.rollout.episode import Episode
from mcore_rl.rollout.supply import Harvest


def spread(name: str, values: Sequence[float]) -> dict[str, float]:
    return {f"{name}/mean": fmean(values), f"{name}/max": max(values), f"{name}/min": min(values)} if values else {}


def measure(harvest: Harvest, step: int, max_prompt: int) -> dict[str, float]:
    """Of all episodes generated, those filtered out too."""
    episodes = [one for group in harvest.trained + harvest.filtered for one in group]
    prompts = [int(one.samples[0].loss_mask.argmax()) for one in episodes]
    metrics = spread("prompt_length", prompts) | spread("response_length", [one.length for one in episodes])
    metrics |= spread("num_turns", [len(one.turn_lengths) for one in episodes])
    metrics |= spread("rollout/staleness", [step - 1 - one.version for one in episodes])
    metrics |= {
        "prompt_length/clip_ratio": fmean(length >= max_prompt for length in prompts),
        "response_length/clip_ratio": fmean(one.truncated for one in episodes),
        "rollout/filtered_groups": len(harvest.filtered),
        "rollout/cached_tokens": sum(one.cached_tokens for one in episodes),
        "timing_s/episode_generation": fmean(one.generation_seconds for one in episodes),
        "timing_s/episode_environment": fmean(one.environment_seconds for one in episodes),
        "reward/mean": fmean(one.reward for one in episodes),
        "reward/failures": sum(bool(one.score.failure) for one in episodes),
    }
    details: dict[str, list[float]] = defaultdict(list)
    counts: Counter[str] = Counter()
    for one in episodes:
        counts.update(one.counts)
        for name, value in one.score.details.items():
            details[name].append(value)
    metrics |= {f"reward/{name}/mean": fmean(values) for name, values in details.items()}
    return metrics | {f"environment/{name}": total for name, total in counts.items()}


def write_rollouts(path: Path, harvest: Harvest) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        for number, group in enumerate(harvest.trained + harvest.filtered):
            for episode in group:
                line = {"group": number, "filtered": number >= len(harvest.trained)} | _line(episode)
                file.write(json.dumps(line, separators=(",", ":")) + "\n")


def _line(episode: Episode) -> dict[str, Any]:
    *earlier, last = (
        {
            "tokens": sample.tokens.tolist(),
            "loss_mask": sample.loss_mask.astype(int).tolist(),
            "logprobs": sample.target_data["rollout_logprobs"].astype(float).round(5).tolist(),
        }
        for sample in episode.samples
    )
    line = {
        "row": episode.prompt.row,
        "data_source": episode.prompt.data_source,
        "policy_version": episode.version,
        "reward": episode.reward,
        "details": episode.score.details,
        "failure": episode.score.failure,
        "turns": len(episode.turn_lengths),
        "truncated": episode.truncated,
        "text": episode.text,
    }
    return line | last | ({"earlier_samples": earlier} if earlier else {})
