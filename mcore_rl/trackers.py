"""Where metrics go besides metrics.jsonl."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from mcore_rl.errors import UserError
from mcore_rl.recipe import Recipe

Track = Callable[[int, dict[str, float]], None]


def check_trackers(recipe: Recipe) -> None:
    if recipe.logging.wandb_project and not find_spec("wandb"):
        raise UserError("logging.wandb_project is set, but wandb is missing. Install mcore-rl[wandb].")


@contextmanager
def tracking(recipe: Recipe, folder: Path, first_step: int) -> Iterator[Track]:
    with ExitStack() as stack:
        board = run = None
        if recipe.logging.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            board = stack.enter_context(
                SummaryWriter(str(folder / "tensorboard"), purge_step=first_step, flush_secs=10)
            )
        if project := recipe.logging.wandb_project:
            import wandb

            identity = hashlib.sha256(bytes(folder)).hexdigest()[:16]
            run = wandb.init(
                project=project, name=folder.name, id=identity, resume="allow", dir=folder, config=asdict(recipe)
            )
            stack.callback(run.finish)
            run.define_metric("*", step_metric="step")  # its own counter cannot go back, as a resumed run may

        def track(step: int, metrics: dict[str, float]) -> None:
            if board:
                for name, value in metrics.items():
                    board.add_scalar(name, value, step)
            if run:
                run.log(metrics | {"step": step})

        yield track
