"""Forward and backward passes over a batch, through Megatron's schedules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func

from mcore_rl.algorithms.loss import CrossEntropy, FunctionLoss, Loss
from mcore_rl.data.sample import Sample
from mcore_rl.errors import Interrupted
from mcore_rl.trainer.flops import flops_done
from mcore_rl.trainer.heads import Heads
from mcore_rl.trainer.memory import explaining_memory, inputs_on_host
from mcore_rl.trainer.microbatch import Batcher, MicroBatch
from mcore_rl.trainer.objective import Objective
from mcore_rl.trainer.outcome import Outcome

if TYPE_CHECKING:
    from mcore_rl.trainer.trainer import Trainer


class Passes:
    def __init__(self, trainer: "Trainer", chunks: list[Any], padded: bool) -> None:
        self._trainer, self._chunks, self._micro_batches = trainer, chunks, 0
        recipe = self._recipe = trainer.recipe
        sizes = recipe.train.tokens_per_microbatch, padded, trainer.device, 16 if recipe.model.fp8 else 1
        self.batcher = Batcher(trainer.model, trainer.parallel, *sizes, recipe.train)

    def forward_backward(
        self,
        samples: Sequence[Sample],
        loss: Loss | Callable[..., Any] | None,
        weights: Sequence[float] | None,
        temperature: float,
    ) -> Outcome:
        self._trainer.optimizer.zero_gradients()
        balance = self._recipe.train.router_aux_loss if self._trainer.model.moe else 0.0
        checked = loss or CrossEntropy()
        checked = checked if isinstance(checked, CrossEntropy) else FunctionLoss(checked)
        return self._run(samples, Objective(samples, temperature, checked, weights), balance)

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], temperature: float) -> Outcome:
        return self._run(samples, Objective(samples, temperature, None, None))

    @explaining_memory()
    def _run(self, samples: Sequence[Sample], objective: Objective, balance_weight: float = 0.0) -> Outcome:
        trainer, model = self._trainer, self._trainer.model
        for sample in samples:
            if sample.tokens.min() < 0 or sample.tokens.max() >= model.vocab_size:
                raise ValueError(f"A sample has token ids outside the model's 0 to {model.vocab_size - 1}.")
        whole_episodes = objective.loss is not None and not objective.loss.token_wise
        batches = self.batcher(samples, balance_weight, whole_episodes)
        mtp_weight = self._recipe.train.mtp_loss if objective.loss else 0.0
        drafts = Objective.of_mtp(samples, mtp_weight) if mtp_weight else None
        get_forward_backward_func()(
            forward_step_func=partial(self._forward, Heads(self._recipe, objective, drafts)),
            data_iterator=[self._unless_interrupted(batches) for _ in self._chunks],
            model=self._chunks,
            num_microbatches=len(batches),
            seq_length=trainer.parallel.tp * trainer.parallel.cp,  # unused: the stages tell each other the shapes
            micro_batch_size=1,
            forward_only=objective.loss is None,
        )
        self._micro_batches += len(batches)
        if trainer.interrupt and not trainer.interrupt.allows(self._micro_batches):
            raise Interrupted
        outcome = objective.outcome([batch() for batch in batches])
        flops = flops_done(model, list(map(len, samples)), outcome.prefix_saved, bool(trainer.lora))
        return replace(outcome, mtp_loss=drafts.outcome([]).loss if drafts else 0.0, flops=flops)

    def _unless_interrupted(self, batches: Sequence[Callable[[], MicroBatch]]) -> Iterator[MicroBatch]:
        interrupt = self._trainer.interrupt
        for number, build in enumerate(batches, self._micro_batches + 1):
            if not interrupt or interrupt.allows(number):
                yield build()
            elif self._trainer.parallel.pp > 1:  # the other stages are at other micro-batches; the schedule has to end
                yield self.batcher.empty()
            else:
                raise Interrupted

    def _forward(self, heads: Heads, batches: Iterator[MicroBatch], chunk: Any) -> tuple[torch.Tensor, Any]:
        batch, trainer = next(batches), self._trainer
        model = getattr(chunk, "module", chunk)  # DDP wraps one that trains
        head = partial(heads, model, batch)
        embedded = trainer.vision.embed(model, batch.tokens, batch.images)
        with inputs_on_host(trainer.model.hidden_size) if self._recipe.train.recompute == "offload" else nullcontext():
            output = chunk(batch.tokens, None, None, embedded, packed_seq_params=batch.pack, output_processor=head)
        return output, lambda carrier: (carrier.clone(), 0, {})
