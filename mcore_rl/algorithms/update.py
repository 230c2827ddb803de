"""From one rank's share of a step's scored episodes to the gradients of the step's updates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Protocol

import numpy as np
import torch

from mcore_rl.algorithms.advantages import ESTIMATORS, Rewarded, length_penalty, returns
from mcore_rl.algorithms.critic import explained_variance
from mcore_rl.algorithms.loss import Loss
from mcore_rl.algorithms.policy_loss import PolicyLoss, token_weights, with_defaults
from mcore_rl.algorithms.shares import Assignment
from mcore_rl.algorithms.surrogates import SURROGATES, kl
from mcore_rl.algorithms.whole_batch import on_whole_batch
from mcore_rl.data.episode import Episode, Group, usable
from mcore_rl.data.prompt import Prompt
from mcore_rl.data.sample import Sample
from mcore_rl.errors import RunError
from mcore_rl.recipe.schema import AlgorithmConfig, RolloutConfig, TeacherConfig, TrainConfig
from mcore_rl.utils.stopwatch import Stopwatch
from mcore_rl.utils.user_code import describe, resolve

type Metrics = dict[str, float]
type Teach = Callable[[Sequence[Sample], Sequence[Prompt]], None]
"""Takes samples and their prompts, and adds a teacher's scores to their target data."""


class Learner(Protocol):
    """What an update needs of a trainer. Where no type is given, the result is the trainer's `Outcome`."""

    def forward_backward(
        self, samples: Sequence[Sample], loss: Loss, weights: Sequence[float], temperature: float, scores: bool
    ) -> Any: ...

    def score(self, samples: Sequence[Sample], temperature: float) -> Any: ...

    def reference_logprobs(self, samples: Sequence[Sample], temperature: float) -> list[np.ndarray]: ...

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Over the shares, as is `max`."""

    def max(self, values: torch.Tensor) -> torch.Tensor: ...

    def on_first[A, R](self, function: Callable[[list[A]], list[R]], own: A) -> R:
        """One rank calls `function` with every share's `own`, and each gets the result for its share."""


class UpdateRefused(RunError):
    """The step cannot be trained on. No weight has changed."""

    on_every_rank = True


@dataclass
class BatchShard:
    """What a data-parallel rank gets of a step."""

    groups: list[tuple[Assignment, Group]] = field(default_factory=list)
    probe: list[Sample] = field(default_factory=list)
    """If the episodes are stale, one rank gets a few responses from the current weights."""


def check_algorithm(config: AlgorithmConfig) -> None:
    resolve("algorithm.advantage", config.advantage, ESTIMATORS)
    if not config.pairs:
        resolve("algorithm.loss", config.loss, SURROGATES)


@dataclass
class PolicyUpdate:
    """Every rank makes the same calls, and gets the whole batch's metrics. What is per token stays on its rank."""

    trainer: Learner
    config: AlgorithmConfig
    rollout: RolloutConfig
    train: TrainConfig
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    teaching: tuple[Teach, TeacherConfig] | None = None

    def __post_init__(self) -> None:
        self.config = with_defaults(self.config)
        teacher = self.teaching[1] if self.teaching else None
        self.loss, self._has_critic = PolicyLoss(self.config, teacher), self.config.advantage == "gae"
        self._batches: list[tuple[list[Sample], list[float]]] = []
        self._probe: list[Sample] = []
        self.advantages: dict[int, list[float]] = {}
        """For the record: by the number of its group, each episode's mean advantage in the last `prepare`."""

    def prepare(self, batch_shards: Sequence[BatchShard], step: int, minibatches: int, has_probe: bool) -> Metrics:
        """Makes the passes that precede the first update, and sets the advantages."""
        config, dealt = self.config, self._begin(batch_shards, step, has_probe)
        episodes = [episode for _, group in dealt for episode in group]
        if self.teaching:
            with self.stopwatch("teacher"):
                self.teaching[0](samples_of(episodes), [one.prompt for one in episodes for _ in one.samples])
        if config.kl_coef:
            self._score_reference(samples_of(episodes))
        if scored := self._has_critic or (config.kl_coef and config.kl_in == "reward"):
            self._score(samples_of(episodes))
        metrics = self._set_advantages(episodes) | self._form_minibatches(dealt, minibatches)
        # The first mini-batch's own forward pass is under the old policy.
        later = [] if scored else self._batches[1:]
        if later or has_probe:
            self._score([*(sample for samples, _ in later for sample in samples), *self._probe])
        return metrics

    def backward(self, number: int) -> tuple[Metrics, float]:
        """Leaves the gradient of update `number`, from 0, in the trainer. Returns its metrics and its operations."""
        samples, weights = self._batches[number % len(self._batches)]
        outcome = self.trainer.forward_backward(samples, self.loss, weights, self.rollout.temperature, number == 0)
        metrics = self._metrics(outcome)
        if number == 0:
            for sample, logprobs in zip(samples, outcome.logprobs, strict=True):
                sample.target_data.setdefault("old_logprobs", logprobs)
            metrics |= self._check_mismatch([one for samples, _ in self._batches for one in samples])
        if number + 1 == len(self._batches) * self.config.epochs:
            self._batches, self._probe = [], []  # their arrays may lie in Ray's object store, which they would pin
        return metrics, outcome.flops

    def _begin(self, batch_shards: Sequence[BatchShard], step: int, has_probe: bool) -> list[tuple[Assignment, Group]]:
        """Returns the groups in order, with their usable episodes."""
        self._step, self._has_probe = step, has_probe
        self.stopwatch.restart()
        self._probe = [sample for batch_shard in batch_shards for sample in batch_shard.probe]
        dealt = sorted((pair for shard in batch_shards for pair in shard.groups), key=lambda pair: pair[0].number)
        dealt = [(assignment, usable(group)) for assignment, group in dealt]
        _number(dealt)
        return dealt

    def _metrics(self, outcome: Any) -> Metrics:
        metrics = outcome.means | {"loss": outcome.loss, "prefix_saved": outcome.prefix_saved}
        if self.train.mtp_loss:
            metrics["mtp_loss"] = outcome.mtp_loss / self.train.mtp_loss
        if self.train.router_aux_loss:
            metrics["router_loss"] = outcome.router_loss
        return {_metric(name): value for name, value in metrics.items()}

    def _score(self, samples: list[Sample]) -> None:
        with self.stopwatch("old_log_prob"):
            outcome = self.trainer.score(samples, self.rollout.temperature)
        _attach(samples, "old_logprobs", outcome.logprobs)
        if self._has_critic:
            _attach(samples, "old_values", outcome.values)

    def _score_reference(self, samples: list[Sample]) -> None:
        with self.stopwatch("ref"):
            _attach(samples, "reference_logprobs", self.trainer.reference_logprobs(samples, self.rollout.temperature))

    def _set_advantages(self, episodes: list[Episode]) -> Metrics:
        config, batch, samples = self.config, self._rewarded(episodes), samples_of(episodes)
        mask, metrics, spreads = batch.mask, {}, {}
        if config.kl_coef and config.kl_in == "reward":
            old, reference = (_joined(samples, f"{name}_logprobs") for name in ("old", "reference"))
            divergence = kl(old, reference, str(config.kl_estimator))
            batch.rewards[mask] -= config.kl_coef * divergence
            metrics["actor/reward_kl_penalty"] = self._spreads({"kl": divergence})["kl/mean"]
        spreads["critic/score"] = torch.tensor([one.reward for one in episodes], dtype=torch.float64)
        spreads["critic/rewards"] = batch.rewards.sum(1)
        if self._has_critic:
            batch.values = torch.zeros_like(batch.rewards)
            batch.values[mask] = _joined(samples, "old_values").double()
            values, targets = batch.values[mask], returns(batch, config)[mask]
            _hand_out(samples, "returns", targets)
            metrics["critic/vf_explained_var"] = explained_variance(values, targets, self.trainer.sum)
            spreads |= {"critic/values": values, "critic/returns": targets}

        advantages, failure = self._estimate(batch)
        _hand_out(samples, "advantages", advantages[mask])
        self.advantages, means = {}, advantages.where(mask, 0).sum(1) / mask.sum(1)
        for group, mean in zip(batch.groups.tolist(), means.tolist(), strict=True):
            self.advantages.setdefault(group, []).append(mean)
        metrics |= self._spreads(spreads | {"critic/advantages": advantages[mask]})
        if not math.isfinite(metrics["critic/advantages/mean"]):  # a failure on any rank has left NaN there
            said = self.trainer.on_first(lambda failures: [max(failures)] * len(failures), failure)
            raise UpdateRefused(said or f"algorithm.advantage gave values that are not finite, in step {self._step}.")
        return metrics

    def _rewarded(self, episodes: list[Episode]) -> Rewarded:
        config, lengths = self.config, [sum(one.turn_lengths) for one in episodes]
        mask = torch.arange(max(lengths, default=1)) < torch.tensor(lengths)[:, None]
        rewards = np.zeros(mask.shape)
        for row, one, length in zip(rewards, episodes, lengths, strict=True):
            # A turn without trained tokens gives its reward to the nearest one before it, or else to the first.
            np.add.at(row, (np.cumsum(one.turn_lengths) - 1).clip(min=0), one.turn_rewards)
            limit = self.rollout.for_source(one.prompt.data_source).max_new_tokens
            row[length - 1] += one.score.value + length_penalty(
                one.length, limit, config.length_buffer, config.length_penalty
            )
        groups = torch.tensor([one.samples[0].group for one in episodes], dtype=torch.int64)
        return Rewarded(torch.from_numpy(rewards), mask, groups, rows=[one.prompt for one in episodes])

    def _estimate(self, batch: Rewarded) -> tuple[torch.Tensor, str]:
        """Returns [episodes, tokens]. If a user's function has failed they are NaN, and come with its message."""
        estimator, failure = resolve("algorithm.advantage", self.config.advantage, ESTIMATORS), ""

        def estimate(given: Rewarded) -> torch.Tensor:
            nonlocal failure
            try:
                result = estimator(given, self.config)
                return result.reshape(len(given.mask), -1 if len(given.mask) else 1).expand_as(given.mask).float()
            except Exception as error:
                failure = f"algorithm.advantage failed with {describe(error)}"
                return torch.full(given.mask.shape, math.nan)

        own = replace(batch, groups=batch.groups.unique(return_inverse=True)[1])
        if self.config.advantage in ESTIMATORS:
            advantages = estimate(replace(own, total=self.trainer.sum))
        elif getattr(estimator, "group_wise", False):
            advantages = estimate(own) if len(own.groups) else own.rewards
        else:
            advantages = self.trainer.on_first(lambda shares: on_whole_batch(estimate, shares), batch)
        return advantages, failure

    def _form_minibatches(self, dealt: list[tuple[Assignment, Group]], count: int) -> Metrics:
        """Episodes that can give no gradient count in the weights, and are then left out."""
        train, drawn, leaders = self.train, [list[tuple[Episode, int]]() for _ in range(count)], set()
        for assignment, group in dealt:
            if assignment.minibatch is not None:
                pairs = zip(group, assignment.copies or [1] * len(group), strict=True)
                drawn[assignment.minibatch] += [pair for pair in pairs if pair[1]]
                leaders |= {assignment.minibatch} if assignment.leads else set()
        needed = drawn
        if self.loss.needs_advantage and not (train.router_aux_loss or self._has_critic):
            needed = [[pair for pair in own if _joined(pair[0].samples, "advantages").any()] for own in drawn]
        sizes = [
            [sum(copies for _, copies in own), sum(copies * sum(one.turn_lengths) for one, copies in own), len(kept)]
            for own, kept in zip(drawn, needed, strict=True)
        ]
        totals = self.trainer.sum(torch.tensor(sizes)).tolist()
        self._batches = []
        for number, (episodes, tokens, trained) in enumerate(totals):
            # One always stays, so that the mismatch is measured and Adam's moments decay.
            kept = drawn[number][:1] if number in leaders and not trained else needed[number]
            lengths, limit = [sum(one.turn_lengths) for one, _ in kept], self.rollout.max_new_tokens
            weights = token_weights(str(self.config.aggregation), lengths, limit, (episodes, tokens))
            each = [weight * copies for (one, copies), weight in zip(kept, weights, strict=True) for _ in one.samples]
            self._batches.append((samples_of([one for one, _ in kept]), each))
        return {"actor/trained_share": fmean(max(1, trained) / episodes for episodes, _, trained in totals)}

    def _check_mismatch(self, samples: Sequence[Sample]) -> Metrics:
        """Only samples from the current weights can show a mismatch. In stale ones, the policy's drift hides it."""

        def mismatches(of: Sequence[Sample]) -> torch.Tensor:
            return (_joined(of, "old_logprobs") - _joined(of, "rollout_logprobs")).abs()

        trained, limit = mismatches(samples), self.rollout.max_logprob_diff
        found = self._spreads({"all": trained, "fresh": mismatches(self._probe) if self._has_probe else trained})
        drift = found["all/mean"]
        mismatch = found["fresh/mean"] if math.isfinite(drift) else drift
        if not mismatch <= limit:
            raise UpdateRefused(
                f"In step {self._step} the log-probabilities of {self.rollout.engine_name} and the trainer differ by "
                f"{mismatch:.3g} on average, and rollout.max_logprob_diff is {limit}. No update was made."
            )
        metrics = {"rollout/logprob_diff_mean": mismatch, "rollout/logprob_diff_max": found["fresh/max"]}
        return metrics | ({"rollout/logprob_drift_mean": drift} if self._has_probe else {})

    def _spreads(self, named: dict[str, torch.Tensor]) -> Metrics:
        """The mean, max and min of each over all shares, in two reductions."""
        columns = [values.detach().double().numpy() for values in named.values()]
        sums = self.trainer.sum(torch.tensor([[one.sum(), len(one)] for one in columns], dtype=torch.float64))
        ends = [[one.max(initial=-math.inf), -one.min(initial=math.inf)] for one in columns]
        rows = zip(
            named, sums.tolist(), self.trainer.max(torch.tensor(ends, dtype=torch.float64)).tolist(), strict=True
        )
        return {
            f"{name}/{kind}": value
            for name, (total, count), (high, negated_low) in rows
            for kind, value in (("mean", total / count), ("max", high), ("min", -negated_low))
        }


def _number(dealt: Sequence[tuple[Assignment, Group]]) -> None:
    """Tells each sample where it belongs."""
    pairs = [(assignment.number, episode) for assignment, group in dealt for episode in group]
    for number, (group, episode) in enumerate(pairs):
        for sample in episode.samples:
            sample.row, sample.episode, sample.group = episode.prompt.row, number, group


def _metric(name: str) -> str:
    if name.startswith("teacher_"):
        return name.replace("_", "/", 1)
    return f"{'critic' if name.startswith('vf_') else 'perf' if name == 'prefix_saved' else 'actor'}/{name}"


def _attach(samples: Sequence[Sample], name: str, values: Sequence[np.ndarray]) -> None:
    for sample, own in zip(samples, values, strict=True):
        sample.target_data[name] = own


def _hand_out(samples: Sequence[Sample], name: str, values: torch.Tensor) -> None:
    ends = np.cumsum([one.num_targets for one in samples], dtype=np.int64)
    _attach(samples, name, np.split(values.detach().float().numpy(), ends)[:-1])


def samples_of(episodes: Sequence[Episode]) -> list[Sample]:
    return [sample for episode in episodes for sample in episode.samples]


def _joined(samples: Sequence[Sample], name: str) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *(one.target_data[name] for one in samples)]))
