"""A run's own checks of its recipe, made with no data, no weights and none of the user's code."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mcore_rl.algorithms.update import check_algorithm
from mcore_rl.bridges.families import family_of, gemma4, read_architecture
from mcore_rl.bridges.families.blocks import mtp
from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.locate import config_folder, read_json
from mcore_rl.bridges.naming import as_published
from mcore_rl.bridges.ngram_table import NgramTable
from mcore_rl.bridges.rules import plain_shapes
from mcore_rl.bridges.source import VISION, Source
from mcore_rl.bridges.tensor_files import Spec, TensorReader
from mcore_rl.distributed.ray.placement import count_engines, trainer_gpus
from mcore_rl.distributed.world import layout_for_ranks
from mcore_rl.inference.engine import EngineSpec, most_positions
from mcore_rl.inference.engines import ENGINES
from mcore_rl.jobs.teachers import teacher_models
from mcore_rl.planning.nodes import Cluster
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.by_source import LIBRARIES
from mcore_rl.recipe.layout import teacher_recipe, world_size
from mcore_rl.rollout.task import Task
from mcore_rl.run.inputs import checked_for_training


class ConfigSource(Source):
    """A model of which only config.json is at hand. It is taken to have all the tensors that this implies."""

    def __init__(self, folder: Path) -> None:
        model = read_architecture(config := read_json(folder / "config.json"))
        if model.model_type == "qwen3_next":  # its config does not mention the head that it is published with
            model = replace(model, mtp_layers=model.mtp_layers or 1)
        family = family_of(model.model_type)
        shapes = plain_shapes(family.rules(model) + mtp(model))
        shapes |= dict.fromkeys(family.carried(model).get(VISION, ()), (1,))  # the tower's size is not planned
        if family is gemma4 and config.get("vision_config"):
            shapes[f"{VISION}embed_vision.embedding_projection.weight"] = (1,)
        stored = dict(as_published(name, shape, model) for name, shape in shapes.items())
        super().__init__(folder, {name: Spec("BF16", shape) for name, shape in stored.items()}, TensorReader([]))

    def _open_ngram_tables(self) -> dict[int, NgramTable]:
        return {}

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        raise TypeError(f"{self.folder} has no weights.")


def describe_model(path: str) -> Source:
    """Opens the model if its weights are here, as they may lack a part that config.json names. None are downloaded."""
    folder = config_folder(path)
    has_weights = Path(path).expanduser().is_dir() and any(folder.glob("*.safetensors"))
    return open_model(path) if has_weights else ConfigSource(folder)


@dataclass
class DryRun:
    """Makes the calls with which `sft` and `rl` check a recipe before they start on `cluster`."""

    source: Source
    cluster: Cluster
    rl: bool
    engine_of: Callable[[Recipe], EngineSpec | None] | None = None
    """Given by a run, which knows its longest prompt."""

    def names(self, recipe: Recipe) -> None:
        """Checks the names of the reward, the advantage and the loss, unless that would import a file."""
        rollout, reward, algorithm = recipe.rollout, recipe.reward, recipe.algorithm
        if not _names_a_file(algorithm.advantage, algorithm.loss):
            check_algorithm(algorithm)
        runners = [(one.environment, one.tools, one.has_agent) for one in rollout.variants]
        if not _names_a_file(reward.function, reward.by_source, runners):
            Task(rollout, reward)

    def layout(self, recipe: Recipe) -> Recipe:
        gpus = self.cluster.gpus
        recipe = checked_for_training(recipe, self.source, trainer_gpus(recipe.rollout, gpus) if self.rl else gpus)
        for path, model in zip(recipe.teacher.paths, teacher_models(recipe), strict=True):
            teacher_recipe(recipe, path, model)
        if self.rl:
            count_engines(recipe.rollout, world_size(recipe.parallel), on_gpu=True)
        elif len(self.cluster.nodes) > 1:  # torchrun starts a rank on every GPU
            layout_for_ranks(recipe.parallel, self.source.model, gpus)
        return recipe

    def engine(self, recipe: Recipe) -> EngineSpec | None:
        if self.engine_of:
            return self.engine_of(recipe)
        return checked_engine(recipe, self.source) if self.rl else None


def checked_engine(recipe: Recipe, source: Source) -> EngineSpec:
    """Describes the recipe's engine on GPUs, for the longest prompt that `data.max_length` and the model allow."""
    rollout = recipe.rollout
    ENGINES[rollout.engine].check_settings(rollout)
    allowed = rollout.longest_episode(recipe.data.max_length, recipe.validation)
    context = max(min(allowed, most_positions(source, allowed)), rollout.longest_episode(1, recipe.validation))
    spec = EngineSpec.of(recipe, source, context, True, rollout.images, rollout.sleeps)
    spec.sync_adapter(recipe)
    ENGINES[rollout.engine].check_spec(spec)
    return spec


def _names_a_file(*values: object) -> bool:
    return bool(re.search(rf"\.(py|ya?ml)\b|{'|'.join(LIBRARIES)}", str(values)))
