"""The output folder of a run: who may write to it, what it resumes from, and its metrics."""

import fcntl
import json
import math
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcore_rl.bridges.atomic import remove
from mcore_rl.bridges.locate import read_json
from mcore_rl.bridges.training_format import read_manifest
from mcore_rl.errors import RunError, UserError
from mcore_rl.logs import log
from mcore_rl.recipe import Recipe, dump_recipe

VERSION = 1
MARKER = "run.json"
OURS = ("hf", "adapter", "checkpoints", "exports", "rollouts", "references", "metrics.jsonl")


@dataclass
class RunFolder:
    path: Path

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"step-{step}.jsonl"

    def reference(self, step: int) -> Path:
        return self.path / "references" / f"step-{step}"

    def references(self) -> list[int]:
        """The steps after which the policy became the reference, as far as a resume may need them."""
        return _steps(self.path / "references")

    def saved_steps(self) -> list[int]:
        return _steps(self.path / "checkpoints")

    def progress(self, identity: dict[str, Any]) -> dict[str, Any] | None:
        """What the newest checkpoint recorded, or None for a new run. `identity` is what a resumed run must keep."""
        taken = [name for name in OURS if (self.path / name).exists()]  # first, as rank 0 may be in `begin` by now
        marker = read_json(self.path / MARKER) if (self.path / MARKER).exists() else None
        if marker and marker.get("version") != VERSION:
            raise UserError(f"{self.path} has run format {marker.get('version')}; this release reads {VERSION}.")
        if not (steps := self.saved_steps()):
            if marker and marker["checkpointed"]:
                raise UserError(f"The checkpoints of the run in {self.path} are gone. Restore them, or change output.")
            if not marker and taken:
                raise UserError(
                    f"{self.path} is not a run folder, and its {taken[0]} would be replaced. Change output."
                )
            return None
        progress = read_manifest(self.checkpoint(steps[-1]))["progress"]
        if changed := [name for name, value in identity.items() if progress.get("identity", {}).get(name) != value]:
            raise UserError(
                f"Cannot resume the run in {self.path}: {' and '.join(changed)} changed since its checkpoint. "
                f"Restore what its recipe.yaml has, or change output to start a new run."
            )
        return progress

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system releases the lock when the process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise UserError(f"Cannot write to the output folder {self.path}: {error.strerror}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another run is using {self.path}. Wait for it, or change output.") from None
            except OSError as error:
                log.warning(f"{self.path} cannot be locked ({error.strerror}), so a second run there goes unnoticed.")
            yield

    def begin(self, recipe: Recipe, step: int) -> None:
        """Record the recipe, and forget the steps after `step`, which are about to be run again."""
        _replace(self.path / MARKER, json.dumps({"version": VERSION, "checkpointed": step > 0}))
        _replace(self.path / "recipe.yaml", dump_recipe(recipe))
        lines = self.metrics()
        kept = [line for line in lines if line["step"] <= step]
        if len(kept) < len(lines):
            log.warning(f"Steps {step + 1} to {lines[-1]['step']} ran but were not saved, so they run again.")
        _replace(self.path / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        for later in (later for later in _steps(self.path / "rollouts") if later > step):
            self.rollouts(later).unlink()
        for later in (later for later in self.references() if later > step):
            remove(self.reference(later))
        for unfinished in (*self.path.glob("*/.step-*.partial"), *self.path.glob("*/.step-*.deleted")):
            shutil.rmtree(unfinished)

    def record(self, step: int, metrics: dict[str, float]) -> None:
        """JSON has no NaN or infinity, so they are written as null."""
        line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with _writing(self.path / "metrics.jsonl") as path, path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []  # a kill can cut the last one short
        try:
            return [json.loads(line) for line in whole_lines if line.strip()]
        except ValueError as error:
            raise UserError(f"{path} has a line that is not JSON ({error}). Mend or remove it.") from None

    def saved(self, keep: int) -> None:
        """Call once a new checkpoint is whole."""
        _replace(self.path / MARKER, json.dumps({"version": VERSION, "checkpointed": True}))
        for step in self.saved_steps()[:-keep]:
            remove(self.checkpoint(step))


def _steps(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(\d+)(\.jsonl)?", path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def _replace(path: Path, text: str) -> None:
    with _writing(path.with_name(f".{path.name}.draft")) as draft:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror}. The checkpoints are intact.") from None
