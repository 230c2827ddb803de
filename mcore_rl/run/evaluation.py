"""`eval`: scoring a model on held-out data, without training it."""

import json
import os
import re
from contextlib import ExitStack
from dataclasses import replace

from mcore_rl.bridges.ownership import check_file
from mcore_rl.bridges.source import Source
from mcore_rl.data.dataset import ChatDataset, load_chats
from mcore_rl.data.kind import holds_prompts
from mcore_rl.distributed.devices import gpu_count, keep_launch_order
from mcore_rl.distributed.launch import on_every_rank
from mcore_rl.inference.sampler import Sampler
from mcore_rl.recipe import Recipe, require
from mcore_rl.recipe.schema import AlgorithmConfig
from mcore_rl.rollout.records import is_episode_file
from mcore_rl.rollout.server import Purpose, WorkerSpec
from mcore_rl.rollout.task import Task
from mcore_rl.rollout.worker_group import WorkerGroup
from mcore_rl.run.chats import validation_loss
from mcore_rl.run.folder import RunFolder, as_json, replace_file, writing
from mcore_rl.run.inputs import checked_for_training, held_out, load_renderer
from mcore_rl.run.run import folder_of
from mcore_rl.run.trained_model import open_trained
from mcore_rl.utils.logs import log
from mcore_rl.utils.processes import reaping

RESULT, EPISODES = "eval.json", "eval-episodes.jsonl"


def run_eval(recipe: Recipe) -> dict[str, float]:
    """Writes the figures to OUTPUT/eval.json, and returns them."""
    require(recipe, "model.path", "data.val", "output")
    folder, main = folder_of(recipe), int(os.environ.get("RANK", 0)) == 0
    check_file(folder.path / RESULT, re.compile(rb'\{\n  "val[/-]').match, "Move it away, or change output.")
    check_file(folder.path / EPISODES, is_episode_file, "Move it away, or change output.")
    prompts = holds_prompts(recipe, recipe.data.val)
    with ExitStack() as stack:
        recipe, source = open_trained(recipe)
        metrics = _score_prompts(recipe, source, folder, stack) if prompts else _score_chats(recipe, source, folder)
    if main:
        replace_file(folder.path / RESULT, json.dumps(as_json(metrics), indent=2) + "\n")
    return metrics


def _score_chats(recipe: Recipe, source: Source, folder: RunFolder) -> dict[str, float]:
    keep_launch_order(recipe.parallel)
    train = replace(recipe.train, mtp_loss=0.0, vision_tower="frozen", recompute="none")
    recipe = replace(recipe, train=train, algorithm=AlgorithmConfig())
    recipe = checked_for_training(recipe, source, int(os.environ.get("WORLD_SIZE", 0)) or gpu_count() or None)
    chats = held_out(recipe, load_renderer(recipe, source), load_chats)
    log.info(chats.summary())
    folder.make()
    return on_every_rank(recipe.parallel, _loss_on_rank, recipe, source, chats)


def _loss_on_rank(recipe: Recipe, source: Source, chats: ChatDataset) -> dict[str, float]:
    from mcore_rl.trainer import Trainer
    from mcore_rl.trainer.share import Share

    return validation_loss(Share(Trainer(recipe, source, trainable=False)), chats, recipe.train.batch_size)


def _score_prompts(recipe: Recipe, source: Source, folder: RunFolder, stack: ExitStack) -> dict[str, float]:
    stack.enter_context(reaping())
    task, renderer = Task(recipe.rollout, recipe.reward), load_renderer(recipe, source)
    prompts = held_out(recipe, renderer, task.load_prompts)
    context = task.prepare([prompts], renderer, source)
    log.info(prompts.summary())
    folder.make()
    workers = WorkerGroup(WorkerSpec(recipe, {Purpose.VALIDATE: prompts}))
    sampler = stack.enter_context(Sampler(recipe, source, context, prompts.has_images, workers.start))
    stack.callback(workers.close)
    with writing(folder.path / EPISODES) as path:
        return sampler.loop.wait(workers.validate(path))
