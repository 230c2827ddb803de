"""From one step's scored episodes to the trainer's updates."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from typing import Any

import numpy as np
import torch

from mcore_rl.algorithms.advantages import ESTIMATORS, Rewarded, length_penalty, returns
from mcore_rl.algorithms.critic import explained_variance, resample
from mcore_rl.algorithms.policy_loss import PolicyLoss, token_weights, with_defaults
from mcore_rl.algorithms.surrogates import kl
from mcore_rl.data.sample import Sample
from mcore_rl.errors import RunError
from mcore_rl.job import Job
from mcore_rl.performance import Stopwatch, flops_done
from mcore_rl.rollout.episode import Episode
from mcore_rl.rollout.records import spread
from mcore_rl.rollout.trainers import Trainers
from mcore_rl.user_code import describe, resolve


@dataclass
class PolicyUpdate:
    job: Job[Any]
    trainers: Trainers
    watch: Stopwatch
    flops: float = 0.0
    _seen: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self.recipe = self.job.recipe
        self.config = with_defaults(self.recipe.algorithm, stale=self.recipe.rollout.max_staleness > 0)
        self.loss = PolicyLoss(self.config)

    async def run(self, groups: Sequence[Sequence[Episode]]) -> dict[str, float]:
        config, groups = self.config, [group for group in groups if group]
        if not groups:
            raise RunError(f"The reward failed on every episode of step {self.job.step}. The causes are in rollouts/.")
        episodes = [one for group in groups for one in group]
        numbers = count()
        for place, group in enumerate(groups):
            for episode, number in zip(group, numbers, strict=False):
                for sample in episode.samples:
                    sample.row, sample.episode, sample.group = episode.prompt.row, number, place
                    sample.policy_version = episode.version
        if config.kl_coef:
            await self._score_reference(_samples(episodes))
        if self.recipe.has_critic or (config.kl_coef and config.kl_in == "reward"):
            await self._score(_samples(episodes))
        metrics = self._set_advantages(episodes)
        if config.resample != "none":
            groups = self._resampled(groups)

        parts = np.array_split(np.arange(len(groups)), min(config.minibatches, len(groups)))
        batches = [self._minibatch([one for index in part for one in groups[index]]) for part in parts]
        # The first mini-batch's own forward pass is under the old policy.
        if later := [s for samples, _ in batches[1:] for s in samples if "old_logprobs" not in s.target_data]:
            await self._score(later)
        with self.watch("update_actor"):
            for number, (samples, weights) in enumerate(batches * config.epochs):
                outcome = await self.trainers.call("forward_backward", samples, self.loss, weights, self._temperature)
                if number == 0:
                    for sample, logprobs in zip(samples, outcome.logprobs, strict=True):
                        sample.target_data.setdefault("old_logprobs", logprobs)
                    metrics |= self._check_gap([sample for samples, _ in batches for sample in samples])
                await self._step(samples, outcome)
        return metrics | {_metric(name): fmean(values) for name, values in self._seen.items()}

    @property
    def _temperature(self) -> float:
        return self.recipe.rollout.temperature

    async def _score(self, samples: list[Sample]) -> None:
        with self.watch("old_log_prob"):
            outcome = await self.trainers.call("score", samples, self._temperature)
        _hand_out(samples, "old_logprobs", np.concatenate(outcome.logprobs))
        if outcome.values:
            _hand_out(samples, "old_values", np.concatenate(outcome.values))

    async def _score_reference(self, samples: list[Sample]) -> None:
        with self.watch("ref"):
            logprobs = await self.trainers.call("reference_logprobs", samples, self._temperature)
        _hand_out(samples, "reference_logprobs", np.concatenate(logprobs))

    def _set_advantages(self, episodes: list[Episode]) -> dict[str, float]:
        config = self.config
        lengths = [sum(one.turn_lengths) for one in episodes]
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        rewards = np.zeros(mask.shape)
        for row, one, length in zip(rewards, episodes, lengths, strict=True):
            row[np.cumsum(one.turn_lengths) - 1] = one.turn_rewards
            limit = self.recipe.rollout.max_new_tokens
            row[length - 1] += one.score.value + length_penalty(
                one.length, limit, config.length_buffer, config.length_penalty
            )
        groups = torch.tensor([one.samples[0].group for one in episodes])
        batch, samples = Rewarded(torch.from_numpy(rewards), mask, groups), _samples(episodes)
        if config.kl_coef and config.kl_in == "reward":
            old, reference = (torch.from_numpy(_joined(samples, f"{name}_logprobs")) for name in ("old", "reference"))
            divergence = kl(old, reference, str(config.kl_estimator))
            batch.rewards[mask] -= config.kl_coef * divergence
            self._seen["reward_kl_penalty"].append(divergence.mean().item())
        totals, figures = batch.rewards.sum(1).tolist(), {}
        if self.recipe.has_critic:
            batch.values = torch.zeros_like(batch.rewards)
            batch.values[mask] = torch.from_numpy(_joined(samples, "old_values")).double()
            values, targets = batch.values[mask], returns(batch, config)[mask]
            _hand_out(samples, "returns", targets.float().numpy())
            figures["critic/vf_explained_var"] = explained_variance(values, targets)
            figures |= spread("critic/values", values.tolist()) | spread("critic/returns", targets.tolist())

        try:
            advantages = resolve("algorithm.advantage", config.advantage, ESTIMATORS)(batch, config)
            per_token = advantages.reshape(len(episodes), -1).expand_as(mask)[mask].float().numpy()
        except Exception as error:
            raise RunError(f"algorithm.advantage failed with {describe(error)}") from error
        if not np.isfinite(per_token).all():
            raise RunError(f"algorithm.advantage gave values that are not finite, in step {self.job.step}.")
        _hand_out(samples, "advantages", per_token)
        figures |= {f"critic/advantages/{name}": float(getattr(per_token, name)()) for name in ("mean", "max", "min")}
        return figures | spread("critic/score", [one.reward for one in episodes]) | spread("critic/rewards", totals)

    def _resampled(self, groups: Sequence[Sequence[Episode]]) -> list[list[Episode]]:
        """An episode that is drawn twice is there twice."""
        scores = np.array([one.reward for group in groups for one in group], float)
        random = np.random.default_rng([self.recipe.train.seed, self.job.step])
        draws = iter(resample(scores, self.config.resample, self.config.resample_power, random))
        return [drawn for group in groups if (drawn := [one for one in group for _ in range(next(draws))])]

    def _minibatch(self, episodes: list[Episode]) -> tuple[list[Sample], list[float]]:
        """Episodes that can give no gradient count in the weights, and are then left out."""
        lengths = [sum(one.turn_lengths) for one in episodes]
        weights = token_weights(str(self.config.aggregation), lengths, self.recipe.rollout.max_new_tokens)
        copies, train = Counter(map(id, episodes)), self.recipe.train
        distinct = {id(one): (one, weight * copies[id(one)]) for one, weight in zip(episodes, weights, strict=True)}
        pairs = list(distinct.values())
        if self.loss.needs_advantage and not (train.router_aux_loss or train.mtp_loss or self.recipe.has_critic):
            # One always stays, so that the gap is measured and Adam's moments decay.
            pairs = [(one, weight) for one, weight in pairs if _joined(one.samples, "advantages").any()] or pairs[:1]
        self._seen["trained_share"].append(len(pairs) / len(episodes))
        return _samples([one for one, _ in pairs]), [weight for one, weight in pairs for _ in one.samples]

    def _check_gap(self, samples: list[Sample]) -> dict[str, float]:
        gaps = np.abs(_joined(samples, "old_logprobs") - _joined(samples, "rollout_logprobs"))
        gap, limit = float(gaps.mean()), self.recipe.rollout.max_logprob_diff
        if not gap <= limit:
            raise RunError(
                f"In step {self.job.step} the log-probabilities of vLLM and the trainer differ by {gap:.3g} "
                f"on average, and rollout.max_logprob_diff is {limit}. No update was made."
            )
        return {"rollout/logprob_diff_mean": gap, "rollout/logprob_diff_max": float(gaps.max())}

    async def _step(self, samples: list[Sample], outcome: Any) -> None:
        lr = self.job.lr if self.job.step > self.recipe.critic.warmup_steps else 0.0
        grad_norm = await self.trainers.call("step", lr)
        self.job.count_update(grad_norm)
        self.flops += flops_done(self.job.source.model, list(map(len, samples)), outcome.prefix_saved, self.recipe)
        figures = outcome.means | {"loss": outcome.loss, "grad_norm": grad_norm, "lr": lr}
        figures["prefix_saved"] = outcome.prefix_saved
        if self.recipe.train.mtp_loss:
            figures["mtp_loss"] = outcome.mtp_loss / self.recipe.train.mtp_loss
        if self.recipe.train.router_aux_loss:
            figures["router_loss"] = outcome.router_loss
        for name, value in figures.items():
            self._seen[name].append(value)


def _metric(name: str) -> str:
    return f"{'critic' if name.startswith('vf_') else 'perf' if name == 'prefix_saved' else 'actor'}/{name}"


def _hand_out(samples: Sequence[Sample], name: str, values: np.ndarray) -> None:
    for sample, own in zip(samples, np.split(values, np.cumsum([one.num_targets for one in samples])), strict=False):
        sample.target_data[name] = own


def _samples(episodes: Sequence[Episode]) -> list[Sample]:
    return [sample for episode in episodes for sample in episode.samples]


def _joined(samples: Sequence[Sample], name: str) -> np.ndarray:
    return np.concatenate([sample.target_data[name] for sample in samples])
