"""`eval`: scoring a model on held-out data, without training it."""

import gc
import json
import os
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mcore_rl.bridges.ownership import check_file
from mcore_rl.bridges.source import Source
from mcore_rl.data.dataset import ChatDataset, PreferenceDataset, load_chats, preference_loader
from mcore_rl.data.held_out import validation_rows
from mcore_rl.data.kind import holds_preferences, holds_prompts
from mcore_rl.data.sources import as_held_out
from mcore_rl.distributed.devices import gpu_count, keep_launch_order
from mcore_rl.distributed.launch import on_every_rank
from mcore_rl.errors import UserError
from mcore_rl.inference.sampler import Sampler
from mcore_rl.recipe import Recipe, require
from mcore_rl.recipe.schema import AlgorithmConfig
from mcore_rl.rollout.records import is_episode_file
from mcore_rl.rollout.server import Purpose, WorkerSpec
from mcore_rl.rollout.task import Task
from mcore_rl.rollout.worker_group import WorkerGroup
from mcore_rl.run.chats import validation_loss
from mcore_rl.run.folder import RunFolder, as_json, replace_file, writing
from mcore_rl.run.inputs import checked_for_training, load_renderer
from mcore_rl.run.preferences import Preferences
from mcore_rl.run.run import folder_of
from mcore_rl.run.trained_model import open_trained, recipe_that_trained
from mcore_rl.utils.logs import log
from mcore_rl.utils.processes import reaping

RESULT, EPISODES = "eval.json", "eval-episodes.jsonl"


def run_eval(recipe: Recipe) -> dict[str, float]:
    """Writes the figures to OUTPUT/eval.json, and returns them."""
    require(recipe, "model.path", "data.val", "output")
    folder, main = folder_of(recipe), int(os.environ.get("RANK", 0)) == 0
    check_file(folder.path / RESULT, re.compile(rb'\{\n  "val[/-]').match, "Move it away, or change output.")
    check_file(folder.path / EPISODES, is_episode_file, "Move it away, or change output.")
    files = recipe.data.train if isinstance(recipe.data.val, float) else as_held_out(recipe.data.val)
    score = _score_preferences if holds_preferences(recipe, files) else _score_chats
    metrics = (_score_prompts if holds_prompts(recipe, files) else score)(*open_trained(recipe), folder)
    if main:
        replace_file(folder.path / RESULT, json.dumps(as_json(metrics), indent=2) + "\n")
    return metrics


def _for_scoring(recipe: Recipe, source: Source) -> Recipe:
    keep_launch_order(recipe.parallel)
    train = replace(recipe.train, mtp_loss=0.0, vision_tower="frozen", recompute="none")
    recipe = replace(recipe, train=train, algorithm=AlgorithmConfig())
    return checked_for_training(recipe, source, int(os.environ.get("WORLD_SIZE", 0)) or gpu_count() or None)


def _score_chats(recipe: Recipe, source: Source, folder: RunFolder) -> dict[str, float]:
    recipe = _for_scoring(recipe, source)
    chats = validation_rows(load_chats, load_renderer(recipe, source), recipe.data)
    log.info(chats.summary())
    folder.make()
    return on_every_rank(recipe.parallel, _loss_on_rank, recipe, source, chats)


def _loss_on_rank(recipe: Recipe, source: Source, chats: ChatDataset) -> dict[str, float]:
    from mcore_rl.trainer import Trainer
    from mcore_rl.trainer.share import Share

    return validation_loss(Share(Trainer(recipe, source, trainable=False)), chats, recipe.train.batch_size)


def _score_preferences(recipe: Recipe, source: Source, folder: RunFolder) -> dict[str, float]:
    """The reference is the model that the run began with."""
    recipe = _for_scoring(recipe, source)
    reference = recipe, source
    if recipe.preference.loss != "simpo":
        if not (run := recipe_that_trained(Path(recipe.lora.path or recipe.model.path))):
            raise UserError(
                f"preference.loss={recipe.preference.loss} compares a model with the one that its run began with, but "
                f"{recipe.model.path} is not in a run's folder. preference.loss=simpo needs no reference."
            )
        reference = open_trained(replace(recipe, model=replace(recipe.model, path=run.model.path), lora=run.lora))
    rows = validation_rows(preference_loader(recipe.preference), load_renderer(recipe, source), recipe.data)
    log.info(rows.summary())
    folder.make()
    return on_every_rank(recipe.parallel, _preferences_on_rank, recipe, source, rows, reference)


def _preferences_on_rank(
    recipe: Recipe, source: Source, rows: PreferenceDataset, reference: tuple[Recipe, Source]
) -> dict[str, float]:
    from mcore_rl.trainer import Trainer
    from mcore_rl.trainer.share import Share

    preferences = Preferences(rows, *reference)
    if unscored := preferences.unscored():
        preferences.score_reference(Share(Trainer(*reference, trainable=False)), unscored)
        gc.collect()  # or both models would be on the GPU
    return preferences.validate(Share(Trainer(recipe, source, trainable=False)))


def _score_prompts(recipe: Recipe, source: Source, folder: RunFolder) -> dict[str, float]:
    with reaping(), ExitStack() as stack:
        task, renderer = Task(recipe.rollout, recipe.reward), load_renderer(recipe, source)
        prompts = validation_rows(task.load_prompts, renderer, recipe.data)
        context = task.prepare([prompts], renderer, source)
        log.info(prompts.summary())
        folder.make()
        workers = WorkerGroup(WorkerSpec(recipe, {Purpose.VALIDATE: prompts}))
        sampler = stack.enter_context(Sampler(recipe, source, context, prompts.has_images, workers.start))
        stack.callback(workers.close)
        with writing(folder.path / EPISODES) as path:
            return sampler.loop.wait(workers.validate(path))
