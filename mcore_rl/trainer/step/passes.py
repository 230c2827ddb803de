"""Forward and backward passes over a batch, through Megatron's schedules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func

from mcore_rl.algorithms.loss import CrossEntropy, FunctionLoss, Loss
from mcore_rl.data.sample import Sample
from mcore_rl.distributed.collectives import NamedSums, reduced
from mcore_rl.errors import Interrupted
from mcore_rl.model.activations import Recomputed
from mcore_rl.model.flops import training_flops
from mcore_rl.trainer.memory import recompute
from mcore_rl.trainer.memory.offload import explaining_memory, inputs_on_host
from mcore_rl.trainer.step.flops import flops_done
from mcore_rl.trainer.step.heads import Heads
from mcore_rl.trainer.step.microbatch import Batcher, MicroBatch, Planned
from mcore_rl.trainer.step.objective import Objective, Totals, mtp_targets
from mcore_rl.trainer.step.outcome import Outcome
from mcore_rl.trainer.step.wanted import Wanted

if TYPE_CHECKING:
    from mcore_rl.trainer.trainer import Trainer


class Passes:
    """A pass takes the whole batch on every rank or, with `share`, each data-parallel rank's own samples."""

    def __init__(self, trainer: "Trainer", chunks: list[Any], padded: bool) -> None:
        self._trainer, self._chunks, self._micro_batches = trainer, chunks, 0
        recipe = self._recipe = trainer.recipe
        multiple = 16 if recipe.model.fp8 and recipe.model.backend == "te" else 1
        sizes = recipe.train.tokens_per_microbatch, padded, trainer.device, multiple
        self.batcher = Batcher(trainer.model, trainer.parallel, *sizes, recipe.train)
        self.batcher.ngram_tables, text = trainer.source.ngram_tables, trainer.source.config.get("text_config", {})
        self.batcher.sees_whole_images = text.get("use_bidirectional_attention") == "vision"
        self._add_up, self._recomputation = NamedSums(), None
        if recompute.is_ours(recipe):
            resolved = replace(recipe, parallel=trainer.parallel)
            self._recomputation = recompute.Recomputation(resolved, trainer.model, chunks, trainer.device)

    def forward_backward(
        self,
        samples: Sequence[Sample],
        loss: Loss | Callable[..., Any] | None,
        weights: Sequence[float] | None,
        temperature: float,
        share: bool = False,
        scores: bool = True,
    ) -> Outcome:
        (wanted := Wanted.by(loss)).check(samples, self._trainer.model.vocab_size)
        self._trainer.zero_gradients()
        checked = loss or CrossEntropy()
        checked = checked if isinstance(checked, CrossEntropy) else FunctionLoss(checked)
        totals = self._totals(samples, share, checked)
        objective = Objective(samples, totals, temperature, checked, weights, scores, wanted)
        return self._run(samples, objective, share)

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], temperature: float, wanted: Wanted, share: bool = False) -> Outcome:
        wanted.check(samples, self._trainer.model.vocab_size)
        objective = Objective(samples, self._totals(samples, share), temperature, None, None, True, wanted)
        return self._run(samples, objective, share)

    def _totals(self, samples: Sequence[Sample], share: bool, loss: Loss | None = None) -> Totals:
        lengths, targets = list(map(len, samples)), sum(sample.num_targets for sample in samples)
        drafted = int(mtp_targets(samples, loss).sum()) if self._recipe.train.mtp_loss else 0
        own = [sum(lengths), targets, drafted, float(training_flops(self._trainer.model, lengths))]
        groups = [parallel_state.get_data_parallel_group()] if share else []
        return Totals(*reduced(torch.tensor(own, dtype=torch.float64), *groups).tolist())

    @explaining_memory()
    def _run(self, samples: Sequence[Sample], objective: Objective, share: bool) -> Outcome:
        trainer, model, train, totals = self._trainer, self._trainer.model, self._recipe.train, objective.totals
        for sample in samples:
            ids = sample.tokens if sample.labels is None else np.append(sample.tokens, sample.labels)
            if ids.min() < 0 or ids.max() >= model.vocab_size:
                raise ValueError(f"A sample has token ids outside the model's 0 to {model.vocab_size - 1}.")
        whole_episodes = objective.loss is not None and not objective.loss.token_wise
        balance = train.router_aux_loss if objective.loss and model.moe else 0.0
        routers = sum(layer.feed_forward == "moe" for layer in model.layers)
        batches = self.batcher(samples, balance / max(1, routers * totals.tokens), whole_episodes, share)
        drafts = None
        if objective.loss and train.mtp_loss:
            drafts = Objective.of_mtp(samples, totals, train.mtp_loss, objective.loss)
        batches = self._with_recomputation(batches) if objective.loss else batches
        if parallel_state.is_pipeline_first_stage() and any(sample.images for sample in samples):
            batches = trainer.vision.decoding_ahead(batches)
        with ExitStack() as ending:
            ending.callback(trainer.fp8_layers.release)
            if trainer.sharding:
                ending.callback(trainer.sharding.end_pass)
            get_forward_backward_func()(
                forward_step_func=partial(self._forward, Heads(self._recipe, objective, drafts)),
                data_iterator=[self._unless_interrupted(batches) for _ in self._chunks],
                model=self._chunks,
                num_microbatches=len(batches),
                seq_length=trainer.parallel.tp * trainer.parallel.cp,  # unused: the stages tell each other the shapes
                micro_batch_size=1,
                forward_only=objective.loss is None,
            )
        self._micro_batches += len(batches) if trainer.interrupt else 0  # it counts from its first
        if trainer.interrupt and not trainer.interrupt.allows(self._micro_batches):
            raise Interrupted
        outcome = objective.outcome([batch() for batch in batches], self._add_up)
        outcome.flops = flops_done(totals.flops, outcome.prefix_saved, bool(trainer.lora))
        if drafts:
            outcome.mtp_loss = drafts.outcome([], self._add_up).loss
        if objective.keeps_scores:
            replica = [parallel_state.get_model_parallel_group(), parallel_state.get_context_parallel_group()]
            objective.add_scores(outcome, self._recipe.has_critic, replica if share else [None])
        return outcome

    def _with_recomputation(self, batches: list[Planned]) -> list[Planned]:
        if not (recomputation := self._recomputation):
            return batches

        def marked(planned: Planned, choice: Recomputed) -> MicroBatch:
            batch = planned()
            batch.pack.recomputed = frozenset(recomputation.layers[place] for place in choice.blocks)
            batch.pack.remade = frozenset(recomputation.layers[place] for place in choice.remade)
            batch.offloads = choice.offloads
            return batch

        sharding = self._trainer.sharding
        reserved = sharding.bytes_of_a_pass() if sharding else self._trainer.fp8_layers.largest_bytes
        choices = recomputation.choose([planned.tokens for planned in batches], reserved)
        return [Planned(one.tokens, partial(marked, one, own)) for one, own in zip(batches, choices, strict=True)]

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
        offloads = batch.offloads or self._recipe.train.recompute == "offload"

        def work() -> torch.Tensor:
            embedded = trainer.vision.embed(model, batch)
            with inputs_on_host(trainer.model.stream_width) if offloads else nullcontext():
                return chunk(batch.tokens, None, None, embedded, packed_seq_params=batch.pack, output_processor=head)

        return trainer.sharding.run(work) if trainer.sharding else work(), lambda carrier: (carrier.clone(), 0, {})
