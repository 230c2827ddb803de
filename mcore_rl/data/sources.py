"""What `data.train` and `data.val` name: files, globs and hub data sets."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcore_rl.data.parsing import RawRow
from mcore_rl.data.problems import printable
from mcore_rl.data.readers import read_file
from mcore_rl.data.tables import BATCH_ROWS, arrow_rows
from mcore_rl.errors import UserError, suggest

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+){0,2}")
FILE_SUFFIXES = {".json", ".jsonl", ".ndjson", ".parquet", ".gz", ".gzip", ".csv", ".tsv", ".txt"}


@dataclass
class FileSource:
    name: str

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
        return read_file(Path(self.name), progress)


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


type Source = FileSource | HubSource


def find_sources(files: str | list[str], legacy: bool = False) -> list[Source]:
    """The sources in the order given. A glob's files come in the order of their names."""
    names = [files] if isinstance(files, str) else files
    if not names:
        raise UserError("The list of data files is empty. Name at least one.")
    return [source for name in names for source in _find(os.path.expanduser(name), legacy)]


def _find(name: str, legacy: bool) -> list[Source]:
    shown = printable(name)
    if os.path.isfile(name):
        return [FileSource(name)]
    if os.path.isdir(name):
        raise UserError(f"{shown} is a folder. Name its files with a glob, such as {shown.rstrip('/')}/*.jsonl.")
    if os.path.exists(name):
        raise UserError(f"{shown} is a pipe or a device, but data is read more than once. Save it to a file.")
    found = sorted(glob.glob(name, recursive=True))
    if not legacy and (broken := [path for path in found if not os.path.exists(path)]):
        target = printable(os.readlink(broken[0]))
        raise UserError(f"{printable(broken[0])} is a link to {target}, which does not exist. Mend or remove the link.")
    if matches := list(filter(os.path.isfile, found)):
        return [FileSource(match) for match in matches]
    folder = os.path.dirname(name)
    if HUB_NAME.fullmatch(name) and Path(name).suffix.lower() not in FILE_SUFFIXES and not os.path.isdir(folder):
        return [_load_from_hub(name)]
    neighbours = glob.glob(os.path.join(glob.escape(folder), "*" + glob.escape(Path(name).suffix)))
    hint = printable(suggest(name, neighbours))
    raise UserError(f"No data file matches {shown}. Relative paths start at {printable(os.getcwd())}. {hint}".strip())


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
