"""Training and validation data together: splitting the one off the other, and finding the rows that are in both."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mcore_rl.data.dataset import Dataset
from mcore_rl.data.problems import plural
from mcore_rl.data.renderer import Renderer
from mcore_rl.data.sources import Files, as_held_out
from mcore_rl.errors import UserError
from mcore_rl.recipe import DataConfig
from mcore_rl.utils.logs import log

type Load[D] = Callable[[Files, Renderer, DataConfig], D]


def training_rows[D: Dataset](load: Load[D], renderer: Renderer, data: DataConfig) -> D:
    rows = load(data.train, renderer, data)
    return _side(rows, data.val, held_out=False) if isinstance(data.val, float) else rows


def validation_rows[D: Dataset](load: Load[D], renderer: Renderer, data: DataConfig) -> D:
    if isinstance(data.val, float):
        rows = _side(load(data.train, renderer, data), data.val, held_out=True)
    else:
        rows = load(as_held_out(data.val), renderer, data)
    return replace(rows, most_rows=data.val_rows)


def report_overlap(train: Dataset, val: Dataset) -> None:
    if len(common := np.flatnonzero(np.isin(val.prompt_keys, train.prompt_keys))):
        first = val.samples(int(common[0]))[0].row
        assert first is not None
        log.warning(
            f"{len(common):,} of the {plural(len(val), 'row')} of data.val have a prompt that data.train has too "
            f"(first: its row {first + 1}), so validation will look better than it is. Remove them, or let "
            "data.val=0.05 split by prompt."
        )


def _side[D: Dataset](rows: D, share: float, held_out: bool) -> D:
    if len(np.unique(rows.prompt_keys)) < 2:
        raise UserError(f"data.val={share} splits by prompt, but all rows of {rows.name} have the same one.")
    side = replace(rows, split=(share, held_out))
    if empty := [part.name for part, count in zip(side.parts, side.part_rows, strict=True) if not (count or held_out)]:
        raise UserError(f"data.val={share} leaves no row of {empty[0]} to train on. Lower it, or name held-out files.")
    return side
