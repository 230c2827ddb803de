"""The one way from a recipe to checked inputs, so that every command gives the same answer.

`plan` and `status` stop after `settled`, and `data` after `read_data`. Nothing here writes to the output folder.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from mcore_rl.algorithms.update import check_algorithm
from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.source import VISION, Source
from mcore_rl.data.dataset import load_chats, preference_loader
from mcore_rl.data.formats.dataset_type import holds_preferences, holds_prompts
from mcore_rl.data.held_out import Load, training_rows, validation_rows, without_trained
from mcore_rl.data.io.sources import as_held_out, find_sources
from mcore_rl.data.problems import quote
from mcore_rl.data.renderer import Renderer
from mcore_rl.distributed.ray.placement import trainer_gpus
from mcore_rl.errors import UserError, suggest
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.engines import ENGINES
from mcore_rl.jobs.drafting import with_drafts
from mcore_rl.jobs.first_checkpoint import from_checkpoint
from mcore_rl.jobs.preflight import fitted, local_cluster
from mcore_rl.jobs.teachers import check_teachers
from mcore_rl.jobs.trained_model import check_base, open_trained, with_stored_targets
from mcore_rl.recipe import Recipe, require
from mcore_rl.recipe.defaults import can_replay_routes
from mcore_rl.recipe.schema import AlgorithmConfig
from mcore_rl.rollout.task import Task
from mcore_rl.run.folder import folder_of
from mcore_rl.run.inputs import Inputs, checked_for_training
from mcore_rl.run.settings import Job, say_what_was_chosen, settled, stored_values
from mcore_rl.utils.logs import log


class Data(NamedTuple):
    train: Any
    val: Any
    task: Task | None
    """What rolls out and scores the rows, if they are prompts."""


def prepare(given: Recipe, job: Job, gpus: int = 0, ranks: int | None = None) -> Inputs[Any]:
    """`gpus` are those of the whole job. `ranks` is given where a launcher has fixed their number."""
    learns = job in ("sft", "dpo", "rl")
    given = from_checkpoint(given, job) if learns else given
    require(given, "model.path", "data.val" if job == "eval" else "data.train", "output")
    recipe = settled(given, job)
    samples = job == "sample" or (rows_for(recipe, job) == "rl")
    if samples:
        ENGINES[recipe.rollout.engine].check_settings(recipe.rollout)
    recipe, source = _open_to_train(recipe) if learns else _open_to_score(recipe)
    devices = ranks or (trainer_gpus(recipe.rollout, gpus) if job == "rl" else gpus) or None
    has_trainer = learns or not samples
    if has_trainer:
        checked_for_training(recipe, source, devices)  # before the data, which takes longer
    renderer = load_renderer(recipe, source)
    train, val, task = read_data(recipe, job, renderer)
    inputs = Inputs(recipe, source, renderer, *{"eval": (val, None), "sample": (train, None)}.get(job, (train, val)))
    if inputs.has_images and not source.has(VISION):
        raise UserError(f"There are images, but the model in {source.folder} has no vision tower that we run.")
    context = (
        task.longest_episode(inputs.datasets, source, recipe.validation if val and job != "sample" else None)
        if task
        else 0
    )

    def engine(recipe: Recipe) -> EngineSpec | None:
        if not task:
            return None
        sleeps, on_gpu = recipe.rollout.sleeps and learns, gpus > 0 or bool(recipe.ray.address and not learns)
        spec = EngineSpec.of(recipe, source, context, on_gpu, inputs.has_images, sleeps)
        if learns:
            spec.sync_adapter(recipe)
        return spec

    if (cluster := local_cluster(ranks or gpus, bool(task))) and (learns or task):

        def fit(recipe: Recipe, strictly: bool = True) -> Recipe:
            return fitted(replace(inputs, recipe=recipe), cluster, engine, stored_values(given, job), learns, strictly)

        recipe = (with_drafts(recipe, source, learns, fit) if task else None) or fit(recipe, strictly=False)
    if job == "rl":
        recipe = with_protections(recipe, source)
        devices = trainer_gpus(recipe.rollout, gpus) or None
    inputs.recipe = checked_for_training(recipe, source, devices) if has_trainer else recipe
    inputs.engine = engine(inputs.recipe)
    if learns:
        check_teachers(inputs.recipe, renderer, train, inputs.has_images)
    say_what_was_chosen(given, recipe)
    return inputs


def rows_for(recipe: Recipe, job: Job | None) -> Job:
    """Returns the job whose way of reading rows applies. `eval` and `data` go by the recipe and the rows."""
    if job not in ("eval", None):
        return "rl" if job == "sample" else job
    data = recipe.data
    files = as_held_out(data.val) if job and not isinstance(data.val, float) else data.train
    return "rl" if holds_prompts(recipe, files) else "dpo" if holds_preferences(recipe, files) else "sft"


def read_data(recipe: Recipe, job: Job, renderer: Renderer, needs_reward: bool = True) -> Data:
    """Checks every row, and what will be asked of it by the rewards, the tools and the template."""
    data, kind, task = recipe.data, rows_for(recipe, job), None
    load: Load[Any] = preference_loader(recipe.preference) if kind == "dpo" else load_chats
    if kind == "rl":
        if job == "rl":
            check_algorithm(recipe.algorithm)
        task = Task.of(recipe, keeps_chats=job == "sample")
        load = partial(task.load_prompts, answers=job == "rl" and recipe.algorithm.loss == "spin")
    train = _trained_rows(load, renderer, recipe) if job == "eval" else training_rows(load, renderer, data)
    wants_val = job != "sample" or recipe.rollout.by_source or recipe.reward.by_source
    val = whole = validation_rows(load, renderer, data) if data.val and wants_val else None
    if train and val and job != "sample":
        has_tasks = any(one.environment or one.has_agent or one.tools for one in recipe.rollout.variants)
        if not (val := without_trained(val, train, has_tasks)):
            if job == "eval" or not (recipe.output and folder_of(recipe).saved_steps()):
                raise UserError(
                    "Every row of data.val has a prompt that data.train has too, so none is held out. Name other rows, "
                    "or let data.val=0.05 split by prompt. To score the training rows with `eval`, set data.train=null."
                )
            log.info("The run goes on without validation, as every row of data.val is trained.")
            val = None
    if task and whole and (named := recipe.validation.by_source):
        every = replace(whole, most_rows=None)
        known = set(map(every.scored_as, range(len(every))))
        if unknown := next((name for name in named if name not in known), None):
            hint = suggest(unknown, known) or f"They are scored as {quote(sorted(known))}."
            raise UserError(f"validation.by_source has {unknown!r}, but no held-out row does. {hint}")
    if task:
        used = {"eval": [val], "sample": [train]}.get(job, [train, val])
        task.check([one for one in used if one], [one for one in (train, whole) if one], renderer, needs_reward)
    return Data(train, val, task)


def with_protections(recipe: Recipe, source: Source) -> Recipe:
    return recipe.unless_set({"algorithm.router_replay": can_replay_routes(recipe, source.model)})


def load_renderer(recipe: Recipe, source: Source) -> Renderer:
    renderer = Renderer.load(source.folder, recipe.data, recipe.model.trust_remote_code, needs_template=False)
    if renderer.vocab_size > source.model.vocab_size:
        raise UserError(
            f"The tokenizer in {source.folder} has {renderer.vocab_size} ids, but the model only "
            f"{source.model.vocab_size} embeddings. Use the model's own tokenizer, or resize the embeddings first."
        )
    return renderer


def _open_to_train(recipe: Recipe) -> tuple[Recipe, Source]:
    source, has_begun = open_model(recipe.model.path), folder_of(recipe).saved_steps()
    if recipe.lora.path and not has_begun:
        check_base(recipe.lora.path, source)
    return with_stored_targets(recipe, source) if has_begun else recipe, source


def _open_to_score(recipe: Recipe) -> tuple[Recipe, Source]:
    recipe, source = open_trained(recipe)
    train = replace(recipe.train, mtp_loss=0.0, vision_tower="frozen", recompute="none")
    return replace(recipe, train=train, algorithm=AlgorithmConfig()), source


def _trained_rows(load: Load[Any], renderer: Renderer, recipe: Recipe) -> Any:
    """For `eval`, which needs only their prompts. They may be for another job, and then none can be read."""
    if not recipe.data.train or isinstance(recipe.data.val, float):
        return None
    find_sources(recipe.data.train)
    try:
        return training_rows(load, renderer, replace(recipe.data, on_error="skip", overlong="left"))
    except UserError:
        return None
