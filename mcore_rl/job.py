"""What both loops need: everything checked before a worker starts, and the bookkeeping around each step."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from mcore_rl.additions import choose_lora, require_mtp
from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.source import VISION, Source
from mcore_rl.data.dataset import Dataset
from mcore_rl.data.order import RowOrder
from mcore_rl.data.renderer import Renderer
from mcore_rl.errors import RunError, Stopped, UserError
from mcore_rl.logs import log
from mcore_rl.recipe import Recipe, require
from mcore_rl.recipe.layout import resolve_layout
from mcore_rl.run_folder import RunFolder
from mcore_rl.trackers import check_trackers, tracking
from mcore_rl.trainer.schedule import learning_rate
from mcore_rl.trainer.world import wait_for_all


class Saves(Protocol):
    def save(self, folder: Path, progress: dict[str, Any]) -> None: ...

    def export(self, folder: Path) -> None: ...

    def export_adapter(self, folder: Path) -> None: ...


@dataclass
class Job[D: Dataset]:
    recipe: Recipe
    source: Source
    renderer: Renderer
    train: D
    val: D | None
    folder: RunFolder
    identity: dict[str, Any]
    order: RowOrder
    step: int = 0
    """The number of the step in progress, or of the last one done."""
    total_steps: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    main: bool = True
    """Of several ranks that run the loop, only one writes and prints."""
    terminated: bool = False

    @property
    def lr(self) -> float:
        return learning_rate(self.recipe.train, self.step, self.total_steps)

    @property
    def checkpoint(self) -> Path | None:
        return self.folder.checkpoint(self.step) if self.step else None

    @property
    def has_images(self) -> bool:
        return self.recipe.rollout.images or any(data.has_images for data in (self.train, self.val) if data)

    def due(self, every: int | None) -> bool:
        """Whether something done every so many steps, and at the end, is to be done now."""
        return self.step == self.total_steps or (every is not None and self.step % every == 0)

    def resume(self) -> None:
        """Continue from the newest checkpoint, if there is one."""
        train = self.recipe.train
        if progress := self.folder.progress(self.identity):
            self.step, self.order.position, self.skipped = progress["step"], progress["rows"], progress["skipped"]
        self.total_steps = train.steps or self.step + self.order.steps_until(train.epochs, train.batch_size)
        if self.total_steps < self.step:
            raise UserError(f"train.steps is {train.steps}, but the run in {self.folder.path} is at step {self.step}.")

    def steps(self) -> Iterator[list[int]]:
        """The rows of each remaining step. From here on SIGTERM asks for a checkpoint instead of killing."""
        if self.step:
            log.info(f"Resuming after step {self.step} of {self.total_steps}.")
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))
        try:
            with (
                tracking(self.recipe, self.folder.path, self.step + 1) if self.main else nullcontext() as self._track,
                tqdm(total=self.total_steps, initial=self.step, unit="step", disable=not self.main) as self._bar,
            ):
                while self.step < self.total_steps:
                    self.step += 1
                    yield self.order.take(self.recipe.train.batch_size)
        finally:
            signal.signal(signal.SIGTERM, previous)

    def count_update(self, grad_norm: float) -> None:
        if math.isfinite(grad_norm):
            self.skipped_in_a_row = 0
            return
        self.skipped += 1
        self.skipped_in_a_row += 1
        log.warning(f"Step {self.step} was skipped: its gradient is not finite.")

    def end_step(self, trainer: Saves, metrics: dict[str, float], shown: list[str], stop: bool) -> None:
        """Record the step, and save and export as the recipe asks. With `stop`, save and raise Stopped."""
        train = self.recipe.train
        if self._track:
            metrics = metrics | {"train/skipped_steps": self.skipped}
            self.folder.record(self.step, metrics)
            self._track(self.step, metrics)
            self._bar.set_postfix({name: f"{metrics[name]:.4g}" for name in shown}, refresh=False)
            self._bar.update()
        if self.skipped_in_a_row >= train.max_skipped_steps:
            wait_for_all()  # the first rank to raise ends the others, and the main one may still be writing
            raise RunError(
                f"The gradient was not finite {self.skipped_in_a_row} times in a row (train.max_skipped_steps), up to "
                f"step {self.step}. Check the weights for NaN, or lower train.lr and resume."
            )
        if train.export_every and self.step % train.export_every == 0:
            trainer.export(self.folder.path / "exports" / f"step-{self.step}")
        if stop or self.due(train.save_every):
            progress = {"step": self.step, "rows": self.order.position, "skipped": self.skipped}
            trainer.save(self.folder.checkpoint(self.step), progress | {"identity": self.identity})
            if self.main:
                self.folder.saved(train.keep_checkpoints)
        if stop and self.step < self.total_steps:
            wait_for_all()
            raise Stopped(f"Stopped after step {self.step}, which is saved. Run the same command to resume.")

    def finish(self, trainer: Saves) -> None:
        if self.identity.get("lora"):
            trainer.export_adapter(self.folder.path / "adapter")
        trainer.export(self.folder.path / "hf")
        log.info(f"The trained model is in {self.folder.path / 'hf'}.")


def prepare[D: Dataset](recipe: Recipe, command: str, load: Callable[..., D], devices: int | None) -> Job[D]:
    """Check the model, the layout and every data row. Nothing is written to the output folder."""
    require(recipe, "model.path", "data.train", "output")
    check_trackers(recipe)
    source = open_model(recipe.model.path)
    recipe = replace(recipe, parallel=resolve_layout(recipe.parallel, source.model, devices))
    if recipe.train.freeze_router and not source.model.moe:
        raise UserError("train.freeze_router is set, but the model has no router.")
    if recipe.train.router_aux_loss and not source.model.moe:
        raise UserError("train.router_aux_loss is set, but the model has no router. Set it to 0.")
    if recipe.train.mtp_loss:
        require_mtp(source, "train.mtp_loss")
    lora = choose_lora(recipe.lora, source.rules)
    if lora and lora.folder:  # Ray's actors have another working directory
        recipe = replace(recipe, lora=replace(recipe.lora, path=str(lora.folder)))
    renderer = Renderer.load(source.folder, recipe.data, recipe.model.trust_remote_code)
    if renderer.vocab_size > source.model.vocab_size:
        raise UserError(
            f"The tokenizer in {source.folder} has {renderer.vocab_size} ids, but the model only "
            f"{source.model.vocab_size} embeddings. Use the model's own tokenizer, or resize the embeddings first."
        )
    if recipe.data.chat_template:
        source.chat_template = renderer.tokenizer.chat_template
    train = load(recipe.data.train, renderer, recipe.data)
    val = (
        replace(load(recipe.data.val, renderer, recipe.data), most_rows=recipe.data.val_rows)
        if recipe.data.val
        else None
    )
    identity = {
        "train.vision_tower": recipe.train.vision_tower,
        "the command": command,
        "the model": source.fingerprint(),
        "model.dtype": recipe.model.dtype,
        "the training data": train.fingerprint,
        "data.shuffle": recipe.data.shuffle,
        "train.seed": recipe.train.seed,
        # None where they are off, which is what a checkpoint without these entries gives.
        "lora": lora and lora.description,
        "whether train.mtp_loss is 0": bool(recipe.train.mtp_loss) or None,
        "whether algorithm.advantage is gae": recipe.has_critic or None,
    }
    order = RowOrder(len(train), recipe.data.shuffle, recipe.train.seed)
    folder = RunFolder(Path(recipe.output).expanduser().absolute())
    job = Job(recipe, source, renderer, train, val, folder, identity, order)
    if job.has_images and not source.has(VISION):
        raise UserError(f"There are images, but the model in {source.folder} has no vision tower.")
    if recipe.train.vision_tower == "trained" and not source.has(VISION):
        raise UserError(f"train.vision_tower is trained, but the model in {source.folder} has no such tower.")
    return job
