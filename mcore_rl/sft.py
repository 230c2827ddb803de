"""Supervised fine-tuning."""

import os
import time
from contextlib import ExitStack

from mcore_rl.data.dataset import ChatDataset, load_chats
from mcore_rl.distributed import world
from mcore_rl.distributed.devices import gpu_count, keep_launch_order
from mcore_rl.distributed.interrupt import Interrupt
from mcore_rl.distributed.launch import on_every_rank
from mcore_rl.recipe import Recipe
from mcore_rl.run.chats import load_share, step_metrics, validation_loss
from mcore_rl.run.limits import rank_limits, time_limit
from mcore_rl.run.preflight import check_memory
from mcore_rl.run.run import Run, inputs_of
from mcore_rl.run.stopping import stopping
from mcore_rl.utils.logs import log


def run_sft(recipe: Recipe) -> None:
    """Trains as one of torchrun's ranks, or starts the ranks that the layout needs."""
    keep_launch_order(recipe.parallel)
    with stopping() as stop, time_limit(stop, recipe.train.max_minutes), ExitStack() as stack:
        launched = int(os.environ.get("WORLD_SIZE", 0))
        inputs = inputs_of(recipe, load_chats, launched or gpu_count() or None)
        if launched:
            world.layout_for_ranks(inputs.recipe.parallel, inputs.source.model, launched)
        check_memory(inputs, launched or gpu_count())
        if run := Run.open(inputs, "sft", stack, main=int(os.environ.get("RANK", 0)) == 0):
            on_every_rank(inputs.recipe.parallel, train, run)


def train(run: Run[ChatDataset]) -> None:
    with stopping() as stop, rank_limits(stop, run.inputs.recipe.train):
        from mcore_rl.trainer import Trainer
        from mcore_rl.trainer.share import Share

        recipe, chats = run.inputs.recipe, run.inputs.train
        trainer = Trainer(recipe, run.inputs.source, run.checkpoint)
        trainer.interrupt = Interrupt(world.shared_store("sft"))
        stop.tell(trainer.interrupt.request)
        log.info(trainer.kernels)
        share = Share(trainer)

        def validate(step: int) -> dict[str, float]:
            return validation_loss(share, run.inputs.val or chats, recipe.train.batch_size)

        with run.training(trainer, stop, validate, "train/loss", main=trainer.rank == 0) as steps:
            for rows in steps:
                began = time.perf_counter()
                outcome = share.forward_backward(load_share(share, chats, rows))
                update = steps.apply_gradient()
                steps.finished(step_metrics(trainer, outcome, update, time.perf_counter() - began))
