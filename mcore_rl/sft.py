"""Supervised fine-tuning."""

import os
import time
from contextlib import nullcontext
from typing import TYPE_CHECKING

from mcore_rl.data.dataset import ChatDataset, load_chats
from mcore_rl.errors import Stopped
from mcore_rl.job import Job, prepare
from mcore_rl.launch import gpu_count, run_ranks
from mcore_rl.logs import log
from mcore_rl.performance import flops_done, peak_flops
from mcore_rl.planning.preflight import check_memory
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.layout import world_size
from mcore_rl.trainer import world

if TYPE_CHECKING:
    from mcore_rl.trainer import Trainer


def run_sft(recipe: Recipe) -> None:
    """Train as one of torchrun's ranks, or start the ranks that the layout needs."""
    launched = int(os.environ.get("WORLD_SIZE", 0))
    job = prepare(recipe, "sft", load_chats, launched or gpu_count() or None)
    if launched:
        world.layout_for_ranks(job.recipe.parallel, job.source.model, launched)
    check_memory(job, launched or gpu_count())
    main = int(os.environ.get("RANK", 0)) == 0
    with job.folder.locked() if main else nullcontext():
        job.resume()
        for data in filter(None, (job.train, job.val)):
            log.info(data.summary())
        if main:
            job.folder.begin(job.recipe, job.step)
        if not launched and (ranks := world_size(job.recipe.parallel)) > 1:
            return run_ranks(ranks, train, job)
        try:
            train(job)
        except Stopped:
            world.leave()
            raise
        world.leave()


def train(job: Job[ChatDataset]) -> None:
    from mcore_rl.trainer import Trainer

    trainer = Trainer(job.recipe, job.source, checkpoint=job.checkpoint)
    job.main = trainer.rank == 0
    log.info(trainer.kernels)
    ranks, peak = world_size(trainer.parallel), peak_flops(trainer.device, trainer.dtype)

    for rows in job.steps():
        began = time.perf_counter()
        samples = [sample for row in rows for sample in job.train[row]]
        outcome = trainer.forward_backward(samples)
        grad_norm = trainer.step(job.lr)
        job.count_update(grad_norm)

        seconds, lengths = time.perf_counter() - began, [len(sample) for sample in samples]
        metrics = {
            "train/loss": outcome.loss,
            "train/grad_norm": grad_norm,
            "train/tokens": sum(sample.num_targets for sample in samples),
            "train/lr": job.lr,
            "perf/throughput": sum(lengths) / seconds / ranks,
            "perf/mfu": flops_done(trainer.model, lengths, outcome.prefix_saved, job.recipe) / seconds / ranks / peak,
            "perf/prefix_saved": outcome.prefix_saved,
        }
        if job.recipe.train.router_aux_loss:
            metrics["train/router_loss"] = outcome.router_loss
        if job.recipe.train.mtp_loss:
            metrics["train/mtp_loss"] = outcome.mtp_loss / job.recipe.train.mtp_loss
        if job.val and job.due(job.recipe.train.val_every):
            metrics["val/loss"] = validation_loss(trainer, job.val, job.recipe.train.batch_size)
            log.info(f"Step {job.step}: validation loss {metrics['val/loss']:.4f}")
        job.end_step(trainer, metrics, shown=["train/loss"], stop=any(world.from_all_ranks(job.terminated)))
    job.finish(trainer)


def validation_loss(trainer: "Trainer", data: ChatDataset, batch_size: int) -> float:
    total, targets = 0.0, 0
    for start in range(0, len(data), batch_size):
        rows = range(start, min(start + batch_size, len(data)))
        for logprobs in trainer.logprobs([sample for row in rows for sample in data[row]]):
            total, targets = total - float(logprobs.sum(dtype=float)), targets + len(logprobs)
    return total / targets
