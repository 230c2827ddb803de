"""How far a run has come, and what has to stay the same for it to go on from there."""

from dataclasses import dataclass, field
from typing import Any

from mcore_rl.data.order import RowOrder
from mcore_rl.errors import UserError
from mcore_rl.model.additions import choose_lora
from mcore_rl.run.folder import RunFolder
from mcore_rl.run.inputs import Inputs

DATA, READING = "the training data", 2
"""`READING` numbers the rules by which rows are read. Release 0.1.0 had the first, and did not record it."""


@dataclass
class Progress:
    order: RowOrder
    identity: dict[str, Any]
    reading: int
    step: int = 0
    """The number of the step in progress, or of the last one done."""
    total_steps: int = 0
    skipped: int = 0
    checksum: str | None = None
    """Of all the source's weights."""
    validation_due: bool = False
    """Whether a stop came before the last step's validation had ended."""
    pending: list[int] = field(default_factory=list)
    """With partial rollouts: the positions of the groups that were begun, and are still to be trained on."""

    @classmethod
    def of(cls, inputs: Inputs[Any], command: str, folder: RunFolder) -> "Progress":
        """Continues from the folder's newest checkpoint, if there is one."""
        train = inputs.recipe.train
        order = inputs.train.order(train.seed)
        progress = cls(order, _identity(inputs, command), 1 if inputs.renderer.legacy else READING)
        if saved := folder.progress():
            before = saved.get("identity", {})
            _refuse(folder, [name for name, value in progress.identity.items() if before.get(name) != value])
            progress.step, order.position, progress.skipped = saved["step"], saved["rows"], saved["skipped"]
            progress.checksum, progress.validation_due = saved.get("checksum"), saved.get("validation_due", False)
            progress.pending = saved.get("pending", [])
        progress.total_steps = train.steps or progress.step + order.steps_until(train.epochs, train.batch_size)
        if progress.total_steps < progress.step:
            raise UserError(f"train.steps is {train.steps}, but the run in {folder.path} is at step {progress.step}.")
        return progress

    def check_weights(self, inputs: Inputs[Any], folder: RunFolder) -> None:
        """Reads the whole model, which LoRA, the reference and every export go on using after a resume."""
        _refuse(folder, ["the model"] * (self.checksum not in (None, inputs.source.checksum)))
        self.checksum = inputs.source.checksum

    def due(self, every: int | None) -> bool:
        """Whether something that is done every so many steps, and at the end, is to be done now."""
        return self.step == self.total_steps or (every is not None and self.step % every == 0)

    def snapshot(self) -> dict[str, Any]:
        """Returns what a checkpoint of this moment records."""
        position: dict[str, Any] = {"step": self.step, "rows": self.order.position, "skipped": self.skipped}
        position |= {"pending": list(self.pending)} if self.pending else {}
        return position | {name: getattr(self, name) for name in ("identity", "reading", "checksum", "validation_due")}


def legacy_fingerprint(folder: RunFolder) -> str | None:
    """Returns the fingerprint of a run's data, if it was made under the first rules of reading."""
    saved = folder.progress()
    return saved.get("identity", {}).get(DATA) if saved and saved.get("reading", 1) == 1 else None


def _identity(inputs: Inputs[Any], command: str) -> dict[str, Any]:
    recipe, lora = inputs.recipe, choose_lora(inputs.recipe.lora, inputs.source.rules)
    return {
        "train.vision_tower": recipe.train.vision_tower,
        "the command": command,
        "the model": inputs.source.fingerprint(),
        "model.dtype": recipe.model.dtype,
        DATA: inputs.train.fingerprint,
        "data.shuffle": recipe.data.shuffle,
        "train.seed": recipe.train.seed,
        # None where they are off, which is what a checkpoint without these entries gives.
        "lora": lora and lora.description,
        "whether train.mtp_loss is 0": bool(recipe.train.mtp_loss) or None,
        "whether train.optimizer is muon": recipe.train.optimizer == "muon" or None,
        "whether algorithm.advantage is gae": recipe.has_critic or None,
    }


def _refuse(folder: RunFolder, changed: list[str]) -> None:
    if changed:
        raise UserError(
            f"Cannot resume the run in {folder.path}: {' and '.join(changed)} changed since its checkpoint. "
            f"Restore what its recipe.yaml has, or change output to start a new run."
        )
