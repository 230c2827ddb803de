"""From one step's scored episodes to the trainer's updates."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from typing import Any, Protocol

import numpy as np
import torch

from mcore_rl.algorithms.advantages import ESTIMATORS, Rewarded, length_penalty, returns
from mcore_rl.algorithms.critic import explained_variance, resample
from mcore_rl.algorithms.loss import Loss
from mcore_rl.algorithms.policy_loss import PolicyLoss, token_weights, with_defaults
from mcore_rl.algorithms.statistics import spread
from mcore_rl.algorithms.surrogates import SURROGATES, kl
from mcore_rl.data.episode import Episode, Group, usable
from mcore_rl.data.sample import Sample
from mcore_rl.errors import Interrupted, RunError
from mcore_rl.recipe.schema import AlgorithmConfig, RolloutConfig, TrainConfig
from mcore_rl.utils.logs import log
from mcore_rl.utils.stopwatch import Stopwatch
from mcore_rl.utils.user_code import describe, resolve


class Learner(Protocol):
    """What an update needs of a trainer. Where no type is given, the result is the trainer's `Outcome`."""

    def forward_backward(
        self, samples: Sequence[Sample], loss: Loss, weights: Sequence[float] | None, temperature: float
    ) -> Any: ...

    def score(self, samples: Sequence[Sample], temperature: float) -> Any: ...

    def reference_logprobs(self, samples: Sequence[Sample], temperature: float) -> list[np.ndarray]: ...


def check_algorithm(config: AlgorithmConfig) -> None:
    resolve("algorithm.advantage", config.advantage, ESTIMATORS)
    resolve("algorithm.loss", config.loss, SURROGATES)


@dataclass
class PolicyUpdate:
    trainer: Learner
    apply_gradient: Callable[[], dict[str, float]]
    """Steps the optimizer, and returns figures about that."""
    config: AlgorithmConfig
    rollout: RolloutConfig
    train: TrainConfig
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    flops: float = 0.0
    """Of the last call."""

    def __post_init__(self) -> None:
        self.config = with_defaults(self.config, stale=self.rollout.off_policy)
        self.loss, self._has_critic = PolicyLoss(self.config), self.config.advantage == "gae"

    def __call__(self, groups: Sequence[Group], step: int, probe: Sequence[Sample] = ()) -> dict[str, float]:
        """Makes the step's updates, and returns their metrics. `probe` is given when the episodes are stale."""
        config, groups = self.config, list(filter(None, map(usable, groups)))
        self._step, self.flops = step, 0.0
        self._seen: dict[str, list[float]] = defaultdict(list)
        if not groups:
            return {}
        episodes = _numbered(groups)
        if config.kl_coef:
            self._score_reference(_samples(episodes))
        if self._has_critic or (config.kl_coef and config.kl_in == "reward"):
            self._score(_samples(episodes))
        metrics = self._set_advantages(episodes)
        if config.resample != "none":
            groups = self._resampled(groups)

        parts = np.array_split(np.arange(len(groups)), min(config.minibatches, len(groups)))
        batches = [self._minibatch([one for index in part for one in groups[index]]) for part in parts]
        # The first mini-batch's own forward pass is under the old policy.
        later = [s for samples, _ in batches[1:] for s in samples if "old_logprobs" not in s.target_data]
        if later or probe:
            self._score([*later, *probe])
        with self.stopwatch("update_actor"):
            for number, (samples, weights) in enumerate(batches * config.epochs):
                try:
                    outcome = self.trainer.forward_backward(samples, self.loss, weights, self.rollout.temperature)
                except Interrupted:
                    if number == 0:
                        raise
                    # The weights from before this step are gone, so it is this one that has to be saved.
                    log.warning(f"Step {step} ends after {number} of its {len(batches) * config.epochs} updates.")
                    break
                if number == 0:
                    for sample, logprobs in zip(samples, outcome.logprobs, strict=True):
                        sample.target_data.setdefault("old_logprobs", logprobs)
                    metrics |= self._check_gap([sample for samples, _ in batches for sample in samples], probe)
                self._apply(outcome)
        return metrics | {_metric(name): fmean(values) for name, values in self._seen.items()}

    def _score(self, samples: list[Sample]) -> None:
        with self.stopwatch("old_log_prob"):
            outcome = self.trainer.score(samples, self.rollout.temperature)
        _hand_out(samples, "old_logprobs", np.concatenate(outcome.logprobs))
        if outcome.values:
            _hand_out(samples, "old_values", np.concatenate(outcome.values))

    def _score_reference(self, samples: list[Sample]) -> None:
        with self.stopwatch("ref"):
            logprobs = self.trainer.reference_logprobs(samples, self.rollout.temperature)
        _hand_out(samples, "reference_logprobs", np.concatenate(logprobs))

    def _set_advantages(self, episodes: list[Episode]) -> dict[str, float]:
        config = self.config
        lengths = [sum(one.turn_lengths) for one in episodes]
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        rewards = np.zeros(mask.shape)
        for row, one, length in zip(rewards, episodes, lengths, strict=True):
            row[np.cumsum(one.turn_lengths) - 1] = one.turn_rewards
            limit = self.rollout.max_new_tokens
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
        if self._has_critic:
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
            raise RunError(f"algorithm.advantage gave values that are not finite, in step {self._step}.")
        _hand_out(samples, "advantages", per_token)
        figures |= {f"critic/advantages/{name}": float(getattr(per_token, name)()) for name in ("mean", "max", "min")}
        return figures | spread("critic/score", [one.reward for one in episodes]) | spread("critic/rewards", totals)

    def _resampled(self, groups: Sequence[Sequence[Episode]]) -> list[list[Episode]]:
        """An episode that is drawn twice is there twice."""
        scores = np.array([one.reward for group in groups for one in group], float)
        random = np.random.default_rng([self.train.seed, self._step])
        draws = iter(resample(scores, self.config.resample, self.config.resample_power, random))
        return [drawn for group in groups if (drawn := [one for one in group for _ in range(next(draws))])]

    def _minibatch(self, episodes: list[Episode]) -> tuple[list[Sample], list[float]]:
        """Episodes that can give no gradient count in the weights, and are then left out."""
        lengths = [sum(one.turn_lengths) for one in episodes]
        weights = token_weights(str(self.config.aggregation), lengths, self.rollout.max_new_tokens)
        copies, train = Counter(map(id, episodes)), self.train
        distinct = {id(one): (one, weight * copies[id(one)]) for one, weight in zip(episodes, weights, strict=True)}
        pairs = list(distinct.values())
        if self.loss.needs_advantage and not (train.router_aux_loss or train.mtp_loss or self._has_critic):
            # One always stays, so that the gap is measured and Adam's moments decay.
            pairs = [(one, weight) for one, weight in pairs if _joined(one.samples, "advantages").any()] or pairs[:1]
        self._seen["trained_share"].append(len(pairs) / len(episodes))
        return _samples([one for one, _ in pairs]), [weight for one, weight in pairs for _ in one.samples]

    def _check_gap(self, samples: Sequence[Sample], probe: Sequence[Sample]) -> dict[str, float]:
        """Only samples from the current weights can show a mismatch. In stale ones, the policy's drift hides it."""

        def gaps(of: Sequence[Sample]) -> np.ndarray:
            return np.abs(_joined(of, "old_logprobs") - _joined(of, "rollout_logprobs"))

        fresh, drift, limit = gaps(probe or samples), float(gaps(samples).mean()), self.rollout.max_logprob_diff
        gap = float(fresh.mean()) if np.isfinite(drift) else drift
        if not gap <= limit:
            raise RunError(
                f"In step {self._step} the log-probabilities of vLLM and the trainer differ by {gap:.3g} "
                f"on average, and rollout.max_logprob_diff is {limit}. No update was made."
            )
        metrics = {"rollout/logprob_diff_mean": gap, "rollout/logprob_diff_max": float(fresh.max())}
        return metrics | ({"rollout/logprob_drift_mean": drift} if probe else {})

    def _apply(self, outcome: Any) -> None:
        figures = outcome.means | self.apply_gradient() | {"loss": outcome.loss, "prefix_saved": outcome.prefix_saved}
        self.flops += outcome.flops
        if self.train.mtp_loss:
            figures["mtp_loss"] = outcome.mtp_loss / self.train.mtp_loss
        if self.train.router_aux_loss:
            figures["router_loss"] = outcome.router_loss
        for name, value in figures.items():
            self._seen[name].append(value)


def _numbered(groups: Sequence[Group]) -> list[Episode]:
    """Tells each sample where it belongs, and returns all episodes."""
    numbers = count()
    for place, group in enumerate(groups):
        for episode, number in zip(group, numbers, strict=False):
            for sample in episode.samples:
                sample.row, sample.episode, sample.group = episode.prompt.row, number, place
                sample.policy_version = episode.version
    return [episode for group in groups for episode in group]


def _metric(name: str) -> str:
    return f"{'critic' if name.startswith('vf_') else 'perf' if name == 'prefix_saved' else 'actor'}/{name}"


def _hand_out(samples: Sequence[Sample], name: str, values: np.ndarray) -> None:
    for sample, own in zip(samples, np.split(values, np.cumsum([one.num_targets for one in samples])), strict=False):
        sample.target_data[name] = own


def _samples(episodes: Sequence[Episode]) -> list[Sample]:
    return [sample for episode in episodes for sample in episode.samples]


def _joined(samples: Sequence[Sample], name: str) -> np.ndarray:
    return np.concatenate([sample.target_data[name] for sample in samples])
