"""`train.init_from`: the checks of the checkpoint that a new run begins with, and the keys that follow from it."""

from pathlib import Path

from mcore_rl.bridges.families.blocks import VALUE_HEAD
from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.ownership import MANIFEST
from mcore_rl.bridges.source import MTP, VISION
from mcore_rl.bridges.training_format import Checkpoint
from mcore_rl.errors import UserError
from mcore_rl.jobs.trained_model import base_of, holds_adapters
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.defaults import MTP_LOSS
from mcore_rl.run.folder import folder_of


def from_checkpoint(recipe: Recipe, job: str | None = None) -> Recipe:
    """The checkpoint is also the run's reference, if it has one, and its model if the recipe names none."""
    if not recipe.train.init_from:
        return recipe
    folder, run = Path(recipe.train.init_from).expanduser().absolute(), folder_of(recipe)
    has_reference = recipe.preference.loss != "simpo" if job == "dpo" else job == "rl" and recipe.has_reference
    is_the_model = has_reference or not recipe.model.path
    recipe, has_begun = recipe.with_values({"train.init_from": str(folder)}), recipe.output and run.saved_steps()
    if not (folder / MANIFEST).is_file():
        if has_begun and not is_the_model:
            return recipe
        raise UserError(f"train.init_from is {folder}, which is no training checkpoint. Name a checkpoints/step-N.")
    if recipe.output and run.path.resolve() in folder.resolve().parents:
        raise UserError("train.init_from begins a new run, but lies in this one's folder. Change output.")
    if job == "rl" or (job is None and recipe.asks_for_rl):
        recipe = recipe.unless_set({"train.mtp_loss": MTP_LOSS if Checkpoint(folder).has(MTP) else 0.0})
    _check_parts(recipe, folder)
    if holds_adapters(folder):
        return recipe.with_values({"model.path": recipe.model.path or base_of(folder), "lora.path": str(folder)})
    if recipe.has_lora:
        raise UserError(
            f"{folder} has no optimizer state for adapters. Give it as model.path, without train.init_from."
        )
    if recipe.model.path and open_model(recipe.model.path).model != open_model(folder).model:
        raise UserError(f"train.init_from holds another architecture than model.path, {recipe.model.path}.")
    return recipe.with_values({"model.path": str(folder)}) if is_the_model else recipe


def _check_parts(recipe: Recipe, folder: Path) -> None:
    saved, train = Checkpoint(folder), recipe.train
    was_muon = saved.manifest["progress"].get("identity", {}).get("whether train.optimizer is muon")
    for what, then, now in (
        ("train.vision_tower=trained", saved.has(VISION), train.vision_tower == "trained"),
        ("train.mtp_loss", saved.has(MTP), bool(train.mtp_loss)),
        ("a critic", saved.has(VALUE_HEAD), recipe.has_critic),
        ("train.optimizer=muon", bool(was_muon), train.optimizer == "muon"),
    ):
        if then != now:
            raise UserError(
                f"{folder} was saved {'with' if then else 'without'} {what}, so its optimizer state does not fit. "
                "Do as it did, or give it as model.path, which takes only its weights."
            )
