"""What `data.train` and `data.val` name: files, globs, folders and hub data sets."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mcore_rl.data.folders import SUFFIXES, files_in, split_of
from mcore_rl.data.parsing import RawRow
from mcore_rl.data.problems import printable
from mcore_rl.data.readers import read_file
from mcore_rl.data.tables import BATCH_ROWS, arrow_rows
from mcore_rl.data.verifiers import VerifiersSource
from mcore_rl.errors import UserError, suggest
from mcore_rl.recipe.by_source import HELD_OUT, VERIFIERS
from mcore_rl.utils.logs import log

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+){0,2}")
FILE_SUFFIXES = SUFFIXES

type Files = str | list[str] | dict[str, float]
"""A mapping gives each name's share of the rows drawn."""


@dataclass
class FileSource:
    name: str
    columns: tuple[str, ...] = ()
    """Those that data.columns names, by which a table's header can be found."""

    def stamp(self) -> object:
        """Tells the ranks of a node whether they see the same file."""
        status = os.stat(self.name)
        return os.path.abspath(self.name), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def digest(self) -> str:
        """A hash of the bytes. Size and time would miss an edit that keeps both."""
        try:
            with open(self.name, "rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()
        except OSError as error:
            raise UserError(f"Cannot read {printable(self.name)}: {error.strerror}.") from None

    def rows(self, progress: Callable[[float], object] = lambda share: None) -> Iterator[RawRow]:
        return read_file(Path(self.name), progress, self.columns)


@dataclass
class HubSource:
    name: str
    table: Any

    def stamp(self) -> object:
        return self.digest()

    def digest(self) -> str:
        return self.table._fingerprint

    def rows(self, progress: Callable[[float], object] = lambda share: None) -> Iterator[RawRow]:
        for count, row in enumerate(arrow_rows(self.table.with_format("arrow").iter(BATCH_ROWS), self.name)):
            if count % BATCH_ROWS == 0:
                progress(count / len(self.table))
            yield row


type Source = FileSource | HubSource | VerifiersSource


def find_sources(files: Files, legacy: bool = False, columns: Iterable[str] = ()) -> list[Source]:
    """The sources in the order given. The files of a glob or a folder come in the order of their names."""
    names = [files] if isinstance(files, str) else list(files)
    if not names:
        raise UserError("The list of data files is empty. Name at least one.")
    found = [source for name in names for source in _find(os.path.expanduser(name), legacy)]
    return [FileSource(one.name, tuple(columns)) if isinstance(one, FileSource) else one for one in found]


def as_held_out(files: Files) -> list[str]:
    """Names a folder's validation or test files in its place."""
    held_out: list[str] = []
    for name in [files] if isinstance(files, str) else files:
        name += HELD_OUT * (name.startswith(VERIFIERS) and not name.endswith(HELD_OUT))
        paths = files_in(folder, None, held_out=True) if (folder := Path(name).expanduser()).is_dir() else [name]
        held_out += [name] if folder.is_dir() and not split_of(Path(paths[0]).relative_to(folder)) else map(str, paths)
    return held_out


def _find(name: str, legacy: bool) -> list[Source]:
    shown = printable(name)
    if name.startswith(VERIFIERS):
        return [VerifiersSource.load(name)]
    if os.path.isfile(name):
        return [FileSource(name)]
    folder, _, split = (name, "", None) if os.path.isdir(name) else name.rpartition(":")
    if os.path.isdir(folder):
        return [_file(str(path)) for path in files_in(Path(folder), split)]
    if os.path.exists(name):
        raise UserError(f"{shown} is a pipe or a device, but data is read more than once. Save it to a file.")
    found = sorted(glob.glob(name, recursive=True))
    if matches := [path for path in found if os.path.isfile(path) or not (legacy or os.path.exists(path))]:
        _warn_of_splits(name, matches)
        return list(map(_file, matches))
    folder = os.path.dirname(name)
    if HUB_NAME.fullmatch(name) and Path(name).suffix.lower() not in FILE_SUFFIXES and not os.path.isdir(folder):
        return [_load_from_hub(name)]
    neighbours = glob.glob(os.path.join(glob.escape(folder), "*" + glob.escape(Path(name).suffix)))
    hint = printable(suggest(name, neighbours))
    raise UserError(f"No data file matches {shown}. Relative paths start at {printable(os.getcwd())}. {hint}".strip())


def _file(path: str) -> Source:
    if os.path.islink(path) and not os.path.exists(path):
        target = printable(os.readlink(path))
        raise UserError(f"{printable(path)} is a link to {target}, which does not exist. Mend or remove the link.")
    if not os.path.exists(path):
        raise UserError(f"{printable(path)} is a part of the data set, but does not exist. Copy the folder again.")
    return FileSource(path)


def _warn_of_splits(pattern: str, paths: list[str]) -> None:
    common = os.path.commonpath(list(map(os.path.abspath, paths)))
    by_split = {split_of(Path(os.path.relpath(path, common))): path for path in paths}
    if "train" in by_split and (other := by_split.get("test") or by_split.get("validation")):
        both = printable(f"{pattern} takes both {by_split['train']} and {other}")
        _warn_once(f"{both}, so held-out rows are mixed with those for training. Narrow the glob, or name the folder.")


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _load_from_hub(name: str) -> HubSource:
    """`name` is `owner/set`, `owner/set:split` or `owner/set:subset:split`."""
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"There is no file {name}. If it is a hub data set, install the package that reads those: "
            "pip install datasets"
        ) from None
    repository, *parts = name.split(":")
    subset = parts[0] if len(parts) == 2 else None
    try:
        return HubSource(name, datasets.load_dataset(repository, subset, split=parts[-1] if parts else "train"))
    except Exception as error:  # network, access, subset and split errors share no base class
        raise UserError(
            f"There is no file {name}, and it does not load as a hub data set: {printable(str(error))} "
            "Name one as owner/set, owner/set:split or owner/set:subset:split."
        ) from None
