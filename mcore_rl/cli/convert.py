import time
from pathlib import Path

import torch

from mcore_rl.bridges.formats import convert, open_model
from mcore_rl.errors import RunError
from mcore_rl.recipe import load_recipe
from mcore_rl.utils.logs import log


def run(src: str, dst: str, overrides: list[str]) -> None:
    recipe, given = load_recipe(None, overrides), {override.partition("=")[0] for override in overrides}
    if unused := sorted(given - {"model.path", "model.dtype"}):
        log.warning(f"Ignoring {', '.join(unused)}: a checkpoint loads on any layout.")
    began = time.perf_counter()
    source = open_model(src, original=recipe.model.path or None)
    dtype = getattr(torch, recipe.model.dtype) if "model.dtype" in given else None
    try:
        written = convert(source, Path(dst).expanduser(), dtype)
    except OSError as error:
        raise RunError(f"Could not write {dst}: {error}.") from None
    print(
        f"Wrote {dst} in {written} format: {len(source.naming.stored)} tensors in {time.perf_counter() - began:.1f} s."
    )
