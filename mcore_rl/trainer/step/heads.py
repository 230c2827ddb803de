"""What the last stage makes of the hidden states: the targets' scores and, if asked for, values and drafts."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mcore_rl.algorithms.loss import CrossEntropy
from mcore_rl.bridges.families.blocks import value_head
from mcore_rl.bridges.rules import Rule
from mcore_rl.bridges.source import MTP, Source
from mcore_rl.model.backends import linears
from mcore_rl.model.lora_choice import require_mtp
from mcore_rl.model.mtp import add_mtp
from mcore_rl.model.value import ValueHead
from mcore_rl.recipe import Recipe
from mcore_rl.trainer.step.microbatch import MicroBatch
from mcore_rl.trainer.step.objective import Objective


def add_heads(chunks: list[Any], recipe: Recipe, source: Source) -> list[Rule]:
    """Returns the rules of what the source does not have."""
    if recipe.train.mtp_loss:
        require_mtp(source, "train.mtp_loss")
        source.train_also(MTP)
        add_mtp(chunks, source.model, linears(recipe.model.backend, recipe.model.fp8))
    if recipe.has_critic and chunks[-1].post_process:
        chunks[-1].value_head = ValueHead(chunks[-1].config)
    return value_head(source.model) if recipe.has_critic else []


@dataclass
class Heads:
    """For one pass over a batch."""

    recipe: Recipe
    objective: Objective
    drafts: Objective | None
    kept: dict[str, Any] = field(default_factory=dict)

    def __call__(
        self, model: Any, batch: MicroBatch, hidden_states: torch.Tensor, output_weight: Any, **_: Any
    ) -> torch.Tensor:
        """A scalar whose backward pass gives the micro-batch's gradient."""
        task, streams = replace(self.objective.task(batch), kept=self.kept), hidden_states
        if not model.decoder.post_layer_norm:
            hidden_states = model.decoder.final_norm(streams)
        carrier, scores = model.output_layer(hidden_states, output_weight, task)
        values = None
        if self.recipe.has_critic:
            values = model.value_head(hidden_states, batch.positions)
            carrier = carrier + self.objective.value_term(batch, values, self.recipe.critic)
        self.objective.record(batch, scores, values)
        if self.drafts:
            alone = not isinstance(self.objective.loss, CrossEntropy)
            ahead = model.drafter(streams, batch.tokens, batch.pack, alone)
            task = self.drafts.task(self.drafts.weighted_part(batch))
            task = replace(task, trains_head=not alone, kept=self.kept)
            carrier = carrier + model.output_layer(ahead, output_weight, task)[0]
        return carrier
