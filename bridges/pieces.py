"""The rectangles of Hugging Face tensors that a span of a rank's flattened parameter holds, and files of them.

A tensor is seen as a matrix here: its first axis, by all the others.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from mcore_rl.bridges.rules import Rule, Shape
from mcore_rl.bridges.tensor_files import Spec, TensorReader

KEY = re.compile(r"(.+)@(\d+(?:x\d+)*)@(\d+),(\d+)")


class Piece(NamedTuple):
    """`rows` by `columns` elements, from `row` and `column` on, of the tensor `name`, whose whole shape is `shape`."""

    name: str
    shape: Shape
    row: int
    column: int
    rows: int
    columns: int

    @classmethod
    def stored_as(cls, key: str, shape: Shape) -> "Piece":
        if match := KEY.fullmatch(key):
            return cls(match[1], tuple(map(int, match[2].split("x"))), int(match[3]), int(match[4]), *shape)
        return cls(key, shape, 0, 0, math.prod(shape[:1]), math.prod(shape[1:]))

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def width(self) -> int:
        """Of the whole tensor."""
        return math.prod(self.shape[1:])

    @property
    def stored(self) -> tuple[str, Spec]:
        """Its key and form in a file. A whole tensor keeps its own."""
        if self.size == math.prod(self.shape):
            return self.name, Spec("F32", self.shape)
        key = f"{self.name}@{'x'.join(map(str, self.shape))}@{self.row},{self.column}"
        return key, Spec("F32", (self.rows, self.columns))


def pieces_of(rules: Sequence[Rule], rank: int, ranks: int, span: slice, limit: int) -> Iterator[tuple[slice, Piece]]:
    """Cuts a span of a TP rank's shards of `rules`, laid end to end, into pieces.

    The whole rows in which one lies, which loading may have to read, have about `limit` elements at most.
    Each comes with its place in the span. TP's padding is in none of them.
    """
    for number, rule in enumerate(rules):
        height, *rest = rule.shard_shape(ranks)
        width = math.prod(rest)
        offset, left = number * height * width - span.start, rank * width * (rule.split == "columns")
        for run in rule.rows_of(rank, ranks):
            first, last = max(-offset, 0), min(span.stop - span.start - offset, run.size * width)
            while first < last:
                row, column = divmod(first, width)
                rows = 0 if column else min((last - first) // width, max(1, limit // math.prod(run.shape[1:])))
                sizes = (rows, width) if rows else (1, min(width - column, last - first))
                piece = Piece(run.name, run.shape, run.start + row, left + column, *sizes)
                yield slice(offset + first, offset + first + piece.size), piece
                first += piece.size
            offset += run.size * width


def joined[T](pieces: Iterable[tuple[Piece, T]]) -> list[tuple[Piece, list[T]]]:
    """Joins the pieces that lie right below each other. Each comes with what its parts came with, from the top."""
    result: list[tuple[Piece, list[T]]] = []
    for piece, content in sorted(pieces, key=lambda pair: pair[0]):
        above, contents = result[-1] if result else (None, [])
        if above and piece == above._replace(row=above.row + above.rows, rows=piece.rows):
            result[-1] = (above._replace(rows=above.rows + piece.rows), [*contents, content])
        else:
            result.append((piece, [content]))
    return result


class PieceReader:
    """Reads any rectangle of a tensor from files that hold it whole or in pieces."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._reader = TensorReader(files)
        self._pieces: dict[str, list[tuple[str, Piece]]] = {}
        for key, spec in self._reader.specs.items():
            piece = Piece.stored_as(key, spec.shape)
            self._pieces.setdefault(piece.name, []).append((key, piece))
        self.shapes = {name: pieces[0][1].shape for name, pieces in self._pieces.items()}

    @property
    def incomplete(self) -> list[str]:
        """The tensors whose pieces do not add up to them."""
        sizes = {name: sum(piece.size for _, piece in pieces) for name, pieces in self._pieces.items()}
        return [name for name, size in sizes.items() if size != math.prod(self.shapes[name])]

    def rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        shape = self.shapes[name]
        return self.read(Piece(name, shape, start, 0, stop - start, math.prod(shape[1:]))).view(-1, *shape[1:])

    def read(self, wanted: Piece) -> torch.Tensor:
        values = torch.empty(wanted.rows, wanted.columns)
        for key, piece in self._pieces[wanted.name]:
            top, bottom = max(wanted.row, piece.row), min(wanted.row + wanted.rows, piece.row + piece.rows)
            left = max(wanted.column, piece.column)
            right = min(wanted.column + wanted.columns, piece.column + piece.columns)
            if top < bottom and left < right:
                found = self._reader.read(key, (top - piece.row) * piece.columns, (bottom - top) * piece.columns)
                found = found.view(-1, piece.columns)[:, left - piece.column : right - piece.column]
                if found.shape == values.shape:
                    return found.contiguous()
                values[top - wanted.row : bottom - wanted.row, left - wanted.column : right - wanted.column] = found
        return values
