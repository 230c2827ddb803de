"""Folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def staging_path(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(folder: Path) -> None:
    """Delete a folder in such a way that no half of it is ever left under its name."""
    doomed = folder.with_name(f".{folder.name}.deleted")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        folder.rename(doomed)
        shutil.rmtree(doomed)


def publish(staging: Path, folder: Path) -> None:
    for path in [*staging.rglob("*"), staging]:
        flush(path)
    remove(folder)
    staging.rename(folder)
    flush(folder.parent)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which then replaces `folder`. After an error `folder` is as it was."""
    staging = staging_path(folder)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        publish(staging, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
