"""The training checkpoint, which is free of any parallel layout. docs/checkpoints.md describes the format."""

import zlib
from pathlib import Path
from typing import Any, Literal

import torch

from mcore_rl.bridges.errors import BridgeError
from mcore_rl.bridges.locate import read_json
from mcore_rl.bridges.source import CARRIED, VISION, Source, read_companion, read_rows
from mcore_rl.bridges.tensor_files import TensorReader

VERSION = 1
MANIFEST = "checkpoint.json"
State = Literal["master", "exp_avg", "exp_avg_sq"]
STATES: tuple[State, ...] = ("master", "exp_avg", "exp_avg_sq")


def describe_file(path: Path) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(16 << 20):
            checksum = zlib.crc32(block, checksum)
    return {"bytes": path.stat().st_size, "crc32": checksum}


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of a checkpoint whose files are all there, in their full size."""
    if not (folder / MANIFEST).exists():
        raise _damaged(folder, f"{MANIFEST} is missing")
    manifest = read_json(folder / MANIFEST)
    if not manifest.keys() >= {"version", "files", "optimizer_steps", "progress"}:
        raise _damaged(folder, f"{MANIFEST} is incomplete")
    if manifest["version"] != VERSION:
        raise BridgeError(
            f"{folder} has checkpoint format {manifest['version']}; this release reads {VERSION}. Upgrade."
        )
    for name, expected in manifest["files"].items():
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
        if (size := (folder / name).stat().st_size) != expected["bytes"]:
            raise _damaged(folder, f"{name} has {size} bytes, not {expected['bytes']}")
    return manifest


class TrainingSource(Source):
    """Reads as a model whose weights are the fp32 masters."""

    def __init__(self, folder: Path) -> None:
        self.checkpoint = folder
        self.manifest = read_manifest(folder)
        super().__init__(*read_companion(folder))
        self._readers = {
            state: TensorReader(folder / name for name in self.manifest["files"] if name.startswith(f"{state}/"))
            for state in STATES
        }
        self.trained = {name: spec.shape for name, spec in self._readers["master"].specs.items()}
        expected = dict(self.naming.shapes)
        if any(name.startswith(VISION) for name in self.trained):  # to any other reader, a trained tower is carried
            expected |= {name: spec.shape for name, spec in self.naming.stored.items() if name.startswith(VISION)}
            masters = [folder / name for name in self.manifest["files"] if name.startswith("master/")]
            self.carried = TensorReader([self.folder / CARRIED, *masters])
        for state, reader in self._readers.items():
            if {name: spec.shape for name, spec in reader.specs.items()} != expected:
                raise _damaged(folder, f"the tensors in {state} are not the model's")

    def read(self, name: str, start: int, stop: int, state: State = "master") -> torch.Tensor:
        return read_rows(self._readers[state], name, 0, self.trained[name], start, stop)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        for name, expected in list(self.manifest["files"].items())[rank::ranks]:
            if describe_file(self.checkpoint / name) != expected:
                raise _damaged(self.checkpoint, f"the checksum of {name} has changed")


def _damaged(folder: Path, reason: str) -> BridgeError:
    return BridgeError(
        f"The checkpoint {folder} is damaged: {reason}. Restore it, or move it away to resume from the one before."
    )
