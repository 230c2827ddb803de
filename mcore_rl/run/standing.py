"""How far a run is, as its folder tells without the model or the data."""

from pathlib import Path
from typing import NamedTuple

import yaml

from mcore_rl.recipe import Recipe, require
from mcore_rl.run.folder import RunFolder, has_weights


class Standing(NamedTuple):
    folder: RunFolder
    step: int
    """Of the newest checkpoint."""
    finished: bool
    """Whether the last step is done, and the trained model written."""


def standing_of(recipe: Recipe) -> Standing:
    require(recipe, "output")
    folder, train = RunFolder(Path(recipe.output).expanduser().absolute()), recipe.train
    marker, step = folder.marker(), max(folder.saved_steps(), default=0)
    exported = marker.get("exported", step) == step and has_weights(folder.path / "hf")
    # The recipe may ask for more than the one under which the run ended.
    before = yaml.safe_load(marker.get("recipe") or "{}").get("train", {})
    enough = step >= train.steps if train.steps else before.get("epochs", train.epochs) >= train.epochs
    return Standing(folder, step, step > 0 and exported and enough)
