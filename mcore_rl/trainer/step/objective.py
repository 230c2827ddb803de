"""A loss over one batch: it feeds the head micro-batch by micro-batch, and adds up the outcome over the ranks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from mcore_rl.algorithms.critic import value_loss
from mcore_rl.algorithms.loss import CrossEntropy, Loss
from mcore_rl.data.sample import Sample
from mcore_rl.distributed.collectives import NamedSums, reduced
from mcore_rl.kernels.segments import to_device
from mcore_rl.model.scores import HeadTask, ScoreGradients, Scores
from mcore_rl.recipe.schema import CriticConfig
from mcore_rl.trainer.step.microbatch import MicroBatch, episode_numbers
from mcore_rl.trainer.step.outcome import Outcome
from mcore_rl.trainer.step.wanted import Supports, Wanted, column

Own = slice | torch.Tensor


class Totals(NamedTuple):
    """Of the whole batch, over all shares."""

    tokens: float
    targets: float
    mtp_targets: float
    flops: float


def mtp_targets(samples: Sequence[Sample], loss: Loss | None) -> np.ndarray:
    """For each target, whether the MTP head learns it: it needs two tokens before it.

    Beside a policy's loss the head only has to keep up, and every fourth token does that at a quarter of the logits.
    """
    places = np.concatenate([np.zeros(0, int), *(np.flatnonzero(one.loss_mask) for one in samples)])
    return (places > 1) & (isinstance(loss, CrossEntropy) | (places % 4 == 2))


class Objective:
    def __init__(
        self,
        samples: Sequence[Sample],
        totals: Totals,
        temperature: float,
        loss: Loss | None,
        weights: Sequence[float] | None,
        keeps_scores: bool,
        wanted: Wanted = Wanted(),  # noqa: B008
    ) -> None:
        self.totals, self.temperature, self.loss, self.keeps_scores = totals, temperature, loss, keeps_scores
        self.counts = np.array([sample.num_targets for sample in samples], dtype=np.int64)
        if weights is None:
            weights = [1 / max(1, totals.targets)] * len(samples)
        self.weights = np.repeat(np.array(weights, np.float32), self.counts)
        self.data = {"sample": np.repeat(np.arange(len(samples)), self.counts)}
        self.data["episode"] = np.repeat(np.array(episode_numbers(samples), np.int64), self.counts)
        for name in {name for sample in samples for name in sample.target_data} if loss else ():
            self.data[name] = column(samples, name)
        self.wanted, self.ids, self.supports = wanted, wanted.named_ids(samples), Supports.of(samples)
        self._sums: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._scores: list[tuple[np.ndarray, torch.Tensor]] = []

    @classmethod
    def of_mtp(cls, samples: Sequence[Sample], totals: Totals, weight: float, beside: Loss) -> "Objective":
        """The mean cross-entropy of the `mtp_targets`, times `weight`."""
        objective = cls(samples, totals, 1.0, CrossEntropy(), None, keeps_scores=False)
        objective.supports = None
        objective.weights = (mtp_targets(samples, beside) * weight / max(1, totals.mtp_targets)).astype(np.float32)
        return objective

    def weighted_part(self, batch: MicroBatch) -> MicroBatch:
        """Returns it without the targets whose weight is 0."""
        own = np.arange(len(batch.target_numbers))[batch.own]
        kept = np.flatnonzero(self.weights[batch.target_numbers[own]])
        on_device = to_device(kept, batch.tokens.device)
        return replace(batch, own=own[kept], positions=batch.positions[on_device], targets=batch.targets[on_device])

    def task(self, batch: MicroBatch) -> HeadTask:
        numbers, device = batch.target_numbers[batch.own], batch.tokens.device
        ids = to_device(self.ids[numbers], device).long() if self.ids.size else batch.targets.new_empty(len(numbers), 0)
        task = HeadTask(batch.positions, batch.targets, self.temperature, ids, self.wanted.top_k)
        task.support = self.supports.padded(numbers, device) if self.supports else None
        if self.loss is not None:
            task.token_wise = self.loss.token_wise
            weights, data = self._inputs(batch, batch.own if task.token_wise else slice(None))
            if task.token_wise:
                task.gradient = partial(self._gradient, weights, data)
            else:
                own = batch.own if isinstance(batch.own, slice) else to_device(batch.own, weights.device)
                task.gradient = partial(self._gradient_over_samples, weights, data, own)
        return task

    def value_term(self, batch: MicroBatch, values: torch.Tensor, config: CriticConfig) -> torch.Tensor:
        """The critic's part of the loss. Without `returns` it is a zero, as DDP waits for every weight's gradient."""
        if "returns" not in self.data:
            return 0 * values.sum()
        weights, data = self._inputs(batch, batch.own)
        losses, others = value_loss(values, data, config.clip)
        self._report(others | {"vf_loss": losses}, weights, slice(None))
        return config.loss_weight * (losses * weights).sum()

    def record(self, batch: MicroBatch, scores: Scores, values: torch.Tensor | None = None) -> None:
        if self.keeps_scores and parallel_state.get_tensor_model_parallel_rank() == 0:
            single = [scores.logprobs, scores.entropy, *([] if values is None else [values.detach()])]
            wide = [scores.chosen, scores.ids[:, self.ids.shape[1] :]] if self.loss is None else []
            self._scores.append((batch.target_numbers[batch.own], torch.column_stack([*single, *wide]).float()))

    def outcome(self, batches: Sequence[MicroBatch], add_up: NamedSums) -> Outcome:
        """Has no scores, and is the same on every rank. It is the first point at which a pass waits for its work."""
        balances = [batch.pack.balance for batch in batches if batch.pack.balance]
        sums = {"router_loss": sum(float(loss) for balance in balances for loss in balance.losses.values())}
        if parallel_state.get_model_parallel_group().rank() == parallel_state.get_context_parallel_rank() == 0:
            sums["prefix_saved"] = sum(batch.saved for batch in batches) / max(1, self.totals.tokens)
        if parallel_state.get_tensor_model_parallel_rank() == 0:
            sums |= {name: torch.stack(terms).double().sum().item() for name, terms in self._sums.items()}
        totals, tokens, targets = add_up(sums), int(self.totals.tokens), int(self.totals.targets)
        loss, router_loss, saved = (totals.pop(name, 0.0) for name in ("loss", "router_loss", "prefix_saved"))
        means = {name: total / (1 if name.endswith("loss") else max(1, targets)) for name, total in totals.items()}
        return Outcome([], [], loss, router_loss, means, prefix_saved=saved, tokens=tokens, targets=targets)

    def add_scores(self, outcome: Outcome, has_values: bool, groups: Sequence[Any]) -> None:
        """`groups` span the ranks that have these samples."""
        named, top_k = (self.ids.shape[1], self.wanted.top_k) if self.loss is None else (0, 0)
        widths = [1, 1, int(has_values), named, top_k, top_k]
        table = np.zeros((self.counts.sum(), sum(widths)), np.float32)  # it holds ids below 2^24 exactly
        for numbers, rows in self._scores:
            table[numbers] = rows.cpu().numpy()
        whole = reduced(torch.from_numpy(table), *groups).numpy()  # one rank has scored each target
        *single, chosen, top, ids = np.split(whole, np.cumsum(widths)[:-1], axis=1)

        def by_sample(values: np.ndarray, is_wanted: object) -> list[np.ndarray]:
            return np.split(np.ascontiguousarray(values), np.cumsum(self.counts))[:-1] if is_wanted else []

        outcome.logprobs, outcome.entropy, outcome.values = (by_sample(one.ravel(), one.shape[1]) for one in single)
        outcome.id_logprobs, outcome.top_logprobs = by_sample(chosen, named), by_sample(top, top_k)
        outcome.top_ids = by_sample(ids.astype(np.int32), top_k)

    def _inputs(self, batch: MicroBatch, chosen: slice | np.ndarray) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        numbers, device = batch.target_numbers[chosen], batch.tokens.device
        data = {name: to_device(values[numbers], device) for name, values in self.data.items()}
        return to_device(self.weights[numbers], device), data

    def _report(self, terms: dict[str, torch.Tensor], weights: torch.Tensor, own: Own) -> None:
        for name, values in terms.items():
            values = values.detach() * weights if name.endswith("loss") else values.detach()
            self._sums[name].append(values[own].float().sum())

    def _gradient(
        self, weights: torch.Tensor, data: dict[str, torch.Tensor], run: slice, scores: Scores, own: Own = slice(None)
    ) -> ScoreGradients:
        assert self.loss is not None
        if not len(self.counts):  # an empty share has none of the data that the loss reads
            return ScoreGradients(scores.logprobs)
        with torch.enable_grad():
            inputs = logprobs, entropy, chosen = [score.detach().requires_grad_() for score in scores[:3]]
            given = {name: values[run] for name, values in data.items()} | self.wanted.by_name(chosen, scores.ids)
            losses, others = self.loss(logprobs, entropy, given)
            by_logprob, *rest = torch.autograd.grad((losses * weights[run]).sum(), inputs, allow_unused=True)
        self._report({**others, "loss": losses}, weights[run], own)
        return ScoreGradients(torch.zeros_like(logprobs) if by_logprob is None else by_logprob, *rest).of(own)

    def _gradient_over_samples(
        self, weights: torch.Tensor, data: dict[str, torch.Tensor], own: Own, run: slice, scores: Scores
    ) -> ScoreGradients:
        """A sample may span CP ranks. Each computes the loss on the whole pack, and keeps its own part."""
        width = scores.ids.shape[1]
        whole = weights.new_zeros(len(weights), 2 + 2 * width)
        whole[own] = torch.column_stack(scores).float()
        dist.all_reduce(whole, group=parallel_state.get_context_parallel_group())
        chosen, ids = whole[:, 2 : 2 + width], whole[:, 2 + width :].long()
        return self._gradient(weights, data, run, Scores(whole[:, 0], whole[:, 1], chosen, ids), own)
