"""The figures of training and validating on chats."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mcore_rl.data.dataset import ChatDataset
from mcore_rl.data.sample import Sample
from mcore_rl.recipe.layout import world_size
from mcore_rl.trainer.outcome import Outcome

if TYPE_CHECKING:
    from mcore_rl.trainer import Trainer


def step_metrics(
    trainer: "Trainer", samples: Sequence[Sample], outcome: Outcome, update: dict[str, float], seconds: float
) -> dict[str, float]:
    metrics = {
        "train/loss": outcome.loss,
        "train/grad_norm": update["grad_norm"],
        "train/tokens": sum(sample.num_targets for sample in samples),
        "train/lr": update["lr"],
        "perf/throughput": sum(map(len, samples)) / seconds / world_size(trainer.parallel),
        "perf/mfu": outcome.flops / seconds / trainer.peak_flops,
        "perf/prefix_saved": outcome.prefix_saved,
    }
    if trainer.recipe.train.router_aux_loss:
        metrics["train/router_loss"] = outcome.router_loss
    if weight := trainer.recipe.train.mtp_loss:
        metrics["train/mtp_loss"] = outcome.mtp_loss / weight
    return metrics


def validation_loss(trainer: "Trainer", data: ChatDataset, batch_size: int) -> dict[str, float]:
    total, targets = 0.0, 0
    for start in range(0, len(data), batch_size):
        rows = range(start, min(start + batch_size, len(data)))
        for logprobs in trainer.logprobs([sample for row in rows for sample in data[row]]):
            total, targets = total - float(logprobs.sum(dtype=float)), targets + len(logprobs)
    return {"val/loss": total / targets}
