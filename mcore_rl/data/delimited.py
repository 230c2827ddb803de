"""CSV and TSV files to rows of JSON text. Every cell stays the text that it is, and an empty one counts as absent."""

import csv
import json
from collections.abc import Collection, Iterator
from itertools import islice
from typing import IO, Any

from mcore_rl.data.parsing import RawRow
from mcore_rl.data.problems import printable, quote
from mcore_rl.errors import UserError

SEPARATORS = ",\t;|"
HEADER_LINES = 20
"""A title and empty lines above the header may take so many."""
BLOCK_BYTES = 2**22
"""pyarrow reads a row only if it fits a block."""


def delimited_rows(text: IO[str], name: str, known: Collection[str], separator: str) -> Iterator[RawRow]:
    """The header is the first line that has a `known` name. `separator` is for a header of one column."""
    import pyarrow
    import pyarrow.csv

    skipped, separator, names = _header(text, known, separator)
    if repeated := [one for one in names if one and names.count(one) > 1]:
        raise UserError(f"{name} has two columns called {quote(repeated[0])}. Rename one.")
    names = [one or f"column {number}" for number, one in enumerate(names, 1)]
    misshapen: list[Any] = []

    def on_misshapen(row: Any) -> str:
        misshapen.extend([row] * bool(row.text.strip(f'{SEPARATORS}" ')))
        return "error" if misshapen else "skip"

    text.seek(0)
    for _ in range(skipped + 1):
        text.readline()
    reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=names)
    parsing = pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=on_misshapen)
    cells = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.binary()))
    number = 0
    try:
        for batch in pyarrow.csv.open_csv(_Utf8(text), reading, parsing, cells) if names else ():
            for row in batch.to_pylist():
                number += 1
                if values := {key: cell.decode(errors="surrogateescape") for key, cell in row.items() if cell.strip()}:
                    yield RawRow(f"{name}, row {number} below the header", json.dumps(values, ensure_ascii=False))
    except pyarrow.ArrowException as error:
        if misshapen:
            raise UserError(
                f"{name}: the row {quote(misshapen[0].text)} has {misshapen[0].actual_columns} cells, but the header "
                f"has {len(names)}. Put a cell that holds {separator!r} or a line break in double quotes."
            ) from None
        if "Empty CSV" not in str(error):
            hint = f"A quote may be left open, or a row may pass the limit of {BLOCK_BYTES:,} bytes."
            raise UserError(f"Cannot read {name}: {printable(str(error))[:200]}. {hint}") from None


def _header(text: IO[str], known: Collection[str], usual: str) -> tuple[int, str, list[str]]:
    """Returns the count of lines above it, the separator and the names."""
    readings = []
    for number, line in enumerate(islice(iter(lambda: text.readline(csv.field_size_limit()), ""), HEADER_LINES)):
        for separator in dict.fromkeys(usual + SEPARATORS) if line.strip(f"{SEPARATORS} \r\n") else ():
            names = [one.strip() for one in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            is_known = any(one in known or one.lower() in known for one in names)
            readings.append(((not is_known, number, -len(names)), separator, names))
    (_, number, _), separator, names = min(readings, key=lambda reading: reading[0], default=((0, 0, 0), usual, []))
    return number, separator, names


class _Utf8:
    """The rest of a text stream, as the bytes that pyarrow reads."""

    closed = False

    def __init__(self, text: IO[str]) -> None:
        self._text, self._left = text, b""

    def read(self, size: int) -> bytes:
        if len(self._left) < size:
            self._left += self._text.read(size).encode(errors="surrogateescape")
        block, self._left = self._left[:size], self._left[size:]
        return block
