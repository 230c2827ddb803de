"""The one rule for what may be replaced or deleted: a file that we wrote, and that nobody has changed since.

A folder that we write carries a record of its files. An export has it in the metadata of its safetensors files, so
that it holds no file that transformers would not have written. A training checkpoint has it in its manifest, and any
other folder in a hidden file.
"""

import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mcore_rl.bridges.errors import BridgeError
from mcore_rl.errors import UserError

KEY, SIDECAR, MANIFEST, RUN_MARKER = "mcore_rl", ".mcore-rl.json", "checkpoint.json", "run.json"
WEIGHTS = re.compile(r"(adapter_)?model[^/]*\.safetensors(\.index\.json)?")
LARGE = 64 << 20
"""Files above this size are shards, which nobody edits. Reading them again before each deletion would take minutes."""

type Record = dict[str, dict[str, int]]


class NotOurs(BridgeError, UserError):
    """A file is in the way."""


def describe_file(path: Path) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return {"bytes": path.stat().st_size, "crc32": checksum}


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def stamp(path: Path) -> dict[str, int]:
    size = path.stat().st_size
    return {"bytes": size} if size > LARGE else describe_file(path)


def as_metadata(folder: Path) -> dict[str, str]:
    """Records the files in `folder` so far, for the safetensors files that are written beside them."""
    return {KEY: json.dumps({name: stamp(folder / name) for name in files_in(folder)})}


def ensure_record(folder: Path) -> None:
    """Adds the hidden file, unless the folder's own records cover all that is in it."""
    record, carriers = read_record(folder)
    if missing := [name for name in files_in(folder) if name not in record and name not in carriers]:
        (folder / SIDECAR).write_text(json.dumps({"files": {name: stamp(folder / name) for name in missing}}))


def read_record(folder: Path) -> tuple[Record, set[str]]:
    """Returns the files as they were written, and the names of the files that say so."""
    record: Record = {}
    carriers = set()
    for name in (MANIFEST, SIDECAR):
        content = _read_json(folder / name)
        if isinstance(content.get("files"), dict) and (name == SIDECAR or "optimizer_steps" in content):
            record |= content["files"]
            carriers.add(name)
    for path in folder.glob("*.safetensors"):
        if listed := _metadata(path).get(KEY):
            record |= json.loads(listed)
            carriers.add(path.name)
    if not carriers and _predates_records(folder):
        carriers = {path.name for path in folder.glob("*") if WEIGHTS.fullmatch(path.name)}
    return record, carriers


def our_files(folder: Path) -> set[str]:
    """Returns the names, relative to `folder`, of the files that may be replaced or deleted."""
    record, carriers = read_record(folder)
    present = [name for name in files_in(folder) if (folder / name).resolve() == folder.resolve() / name]  # no links
    return {
        name
        for name in present
        if name in carriers or (name in record and stamp(folder / name).items() <= record[name].items())
    }


def check_file(path: Path, is_ours: Callable[[bytes], object], remedy: str) -> None:
    """Refuses to replace a single file unless `is_ours` recognises its first bytes."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not is_ours(file.read(4096)):
                raise refusal(path, remedy)


def refusal(path: Path, remedy: str = "Move it away, or write to another folder.") -> NotOurs:
    return NotOurs(f"That would overwrite {path}, which mcore-rl did not write, or which has changed since. {remedy}")


def _predates_records(folder: Path) -> bool:
    """Release 0.1.0 kept no record of an export, so its weights are known by their place in one of its run folders."""
    nested = folder.parent.name in ("exports", "references") and folder.name.startswith("step-")
    run = folder.parent.parent if nested else folder.parent
    marker = _read_json(run / RUN_MARKER) if nested or folder.name in ("hf", "adapter") else {}
    return "checkpointed" in marker and not marker.get("records")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "np") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):
        return {}
