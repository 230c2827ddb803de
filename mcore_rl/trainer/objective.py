"""A loss over one batch: it feeds the head micro-batch by micro-batch, and gathers the outcome from all ranks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from mcore_rl.algorithms.loss import Loss
from mcore_rl.data.sample import Sample
from mcore_rl.kernels.segments import to_device
from mcore_rl.model.head import HeadTask, Scores
from mcore_rl.trainer.microbatch import MicroBatch, episode_numbers
from mcore_rl.trainer.outcome import Outcome
from mcore_rl.trainer.world import from_all_ranks


class Objective:
    def __init__(
        self, samples: Sequence[Sample], temperature: float, loss: Loss | None, weights: Sequence[float] | None
    ) -> None:
        self.temperature, self.loss = temperature, loss
        self.counts = np.array([sample.num_targets for sample in samples], dtype=np.int64)
        if weights is None:
            weights = [1 / max(1, self.counts.sum())] * len(samples)
        self.weights = np.repeat(np.array(weights, np.float32), self.counts)
        self.data = {"sample": np.repeat(np.arange(len(samples)), self.counts)}
        self.data["episode"] = np.repeat(episode_numbers(samples), self.counts)
        for name in {name for sample in samples for name in sample.target_data} if loss else ():
            if any(len(sample.target_data.get(name, ())) != sample.num_targets for sample in samples):
                raise ValueError(f"target_data[{name!r}] must have one value for each target, in every sample.")
            self.data[name] = np.concatenate([sample.target_data.get(name, ()) for sample in samples])
        self._sums: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._scores: list[tuple[np.ndarray, torch.Tensor]] = []

    def task(self, batch: MicroBatch) -> HeadTask:
        task = HeadTask(batch.positions, batch.targets, self.temperature)
        if self.loss is not None:
            task.token_wise = self.loss.token_wise
            numbers = batch.target_numbers[batch.own] if task.token_wise else batch.target_numbers
            weights = to_device(self.weights[numbers], batch.tokens.device)
            data = {name: to_device(values[numbers], weights.device) for name, values in self.data.items()}
            if task.token_wise:
                task.gradient = partial(self._gradient, weights, data)
            else:
                task.gradient = partial(self._gradient_over_samples, weights, data, batch.own)
        return task

    def record(self, batch: MicroBatch, scores: Scores) -> None:
        self._scores.append((batch.target_numbers[batch.own], torch.stack(scores)))

    def outcome(self, batches: Sequence[MicroBatch]) -> Outcome:
        """The same on every rank. It is the only point at which a pass waits for the GPU."""
        balances = [batch.pack.balance for batch in batches if batch.pack.balance]
        sums = {"router_loss": sum(float(loss) for balance in balances for loss in balance.losses.values())}
        scores = []
        if parallel_state.get_tensor_model_parallel_rank() == 0:
            sums |= {name: torch.stack(terms).double().sum().item() for name, terms in self._sums.items()}
            scores = [(numbers, values.cpu().numpy()) for numbers, values in self._scores]

        totals: Counter[str] = Counter()
        table = np.full((2, self.counts.sum()), np.nan, dtype=np.float32)
        for rank_sums, rank_scores in from_all_ranks((sums, scores)):
            totals.update(rank_sums)
            for numbers, values in rank_scores:
                table[:, numbers] = values
        logprobs, entropy = (np.split(row, np.cumsum(self.counts))[:-1] for row in table)
        loss, router_loss = totals.pop("loss", 0.0), totals.pop("router_loss")
        means = {
            name: total / (1 if name.endswith("loss") else max(1, table.shape[1])) for name, total in totals.items()
        }
        return Outcome(logprobs, entropy, loss, router_loss, means)

    def _gradient(
        self, weights: torch.Tensor, data: dict[str, torch.Tensor], run: slice, scores: Scores, own: slice = slice(None)
    ) -> Scores:
        assert self.loss is not None
        with torch.enable_grad():
            inputs = [score.detach().requires_grad_() for score in scores]
            losses, others = self.loss(inputs[0], inputs[1], {name: values[run] for name, values in data.items()})
            gradients = torch.autograd.grad((losses * weights[run]).sum(), inputs, materialize_grads=True)
        for name, values in {**others, "loss": losses}.items():
            values = values.detach() * weights[run] if name.endswith("loss") else values.detach()
            self._sums[name].append(values[own].float().sum())
        return Scores(*(gradient[own] for gradient in gradients))

    def _gradient_over_samples(
        self, weights: torch.Tensor, data: dict[str, torch.Tensor], own: slice, run: slice, scores: Scores
    ) -> Scores:
        """A sample may span CP ranks. Each computes the loss on the whole pack, and keeps its own part."""
        whole = weights.new_zeros(2, len(weights))
        whole[:, own] = torch.stack(scores)
        dist.all_reduce(whole, group=parallel_state.get_context_parallel_group())
        return self._gradient(weights, data, run, Scores(*whole), own)
