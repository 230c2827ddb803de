"""Where the segments of a micro-batch begin and end, and which continue which."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

type Runs = tuple[tuple[int, int], ...] | None
"""Some of a micro-batch's tokens, as ranges of places. None stands for all."""


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy that does not wait for the work queued on the GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Level(NamedTuple):
    """The segments with the same number of ancestors."""

    segments: "Segments"
    parents: torch.Tensor
    """Each one's place in the level before."""


class Seen(NamedTuple):
    """Runs of queries, each with the keys that it attends to. The last of the one are the last of the other."""

    queries: "Segments"
    keys: "Segments"
    places: torch.Tensor | None
    """The keys' places in the micro-batch, unless they are just its tokens."""


class Seams(NamedTuple):
    """The first tokens of each segment that has a parent, behind the last ones before them."""

    segments: "Segments"
    tokens: torch.Tensor
    """Their places in the micro-batch."""
    own: torch.Tensor
    """Which of `tokens` are the segment's own."""


class Chunking(NamedTuple):
    """The segments cut into chunks of at most L tokens."""

    bounds: torch.Tensor
    """[chunks + 1]: each chunk's first token."""
    firsts: torch.Tensor
    """[segments + 1]: each segment's first chunk."""
    slots: torch.Tensor
    """[T]: each token's place, if all chunks are padded to L."""


@dataclass(frozen=True)
class Segments:
    """A forest of consecutive runs of tokens. A run sees its ancestors and nothing else. Lengths stay on the host."""

    lengths: tuple[int, ...]
    device: torch.device
    padded: bool = False
    """All lengths are equal, and kernels get a batch axis in place of boundaries."""
    parents: tuple[int, ...] = ()
    """The earlier segment that each continues, or -1. Without it all are roots."""
    images: tuple[tuple[int, int], ...] = ()
    """The ranges of places whose tokens all see each other within a window."""

    @property
    def forks(self) -> bool:
        return max(self.parents, default=-1) >= 0

    @cached_property
    def host_bounds(self) -> np.ndarray:
        return np.cumsum([0, *self.lengths], dtype=np.int32)

    @cached_property
    def host_offsets(self) -> np.ndarray:
        """[T]: each token's distance from the start of its segment."""
        return np.arange(self.host_bounds[-1], dtype=np.int32) - np.repeat(self.host_bounds[:-1], self.lengths)

    @cached_property
    def bounds(self) -> torch.Tensor:
        return to_device(self.host_bounds, self.device)

    @cached_property
    def offsets(self) -> torch.Tensor:
        return to_device(self.host_offsets, self.device)

    @cached_property
    def paths(self) -> list[np.ndarray]:
        """For each segment, the places of its ancestors' tokens and of its own."""
        paths = np.split(np.arange(self.host_bounds[-1]), self.host_bounds[1:-1])
        for number, parent in enumerate(self.parents):
            if parent >= 0:
                paths[number] = np.concatenate([paths[parent], paths[number]])
        return paths

    @cached_property
    def host_positions(self) -> np.ndarray:
        """[T]: each token's distance from the start of its root."""
        return self.host_offsets + np.repeat(
            [len(path) for path in self.paths] - np.diff(self.host_bounds), self.lengths
        )

    @cached_property
    def positions(self) -> torch.Tensor:
        return to_device(self.host_positions.astype(np.int32), self.device)

    @cached_property
    def path_starts(self) -> torch.Tensor:
        """[T]: where each token's path begins among the keys of `seen()`."""
        return to_device(np.repeat(self.seen().keys.host_bounds[:-1], self.lengths), self.device)

    @cached_property
    def host_previous(self) -> np.ndarray:
        """[T]: the place of the token before each. A root's first has its own."""
        previous = np.arange(self.host_bounds[-1]) - (self.host_offsets > 0)
        for start, parent in zip(self.host_bounds, self.parents, strict=False):
            previous[start] = start if parent < 0 else self.host_bounds[parent + 1] - 1
        return previous

    @cached_property
    def previous(self) -> torch.Tensor:
        return to_device(self.host_previous, self.device)

    def history(self, reach: int) -> np.ndarray:
        """[1 + reach, T]: the places of each token and of those before it, or -1 before its root's start."""
        places = [np.arange(self.host_bounds[-1])]
        for _ in range(reach):
            places.append(self.host_previous[places[-1]])
        return np.where(np.arange(1 + reach)[:, None] <= self.host_positions, places, -1)

    def within(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yields each segment that has some of these places, with the range of them that it has."""
        bounds = self.host_bounds
        for number in range(np.searchsorted(bounds, start, "right") - 1, np.searchsorted(bounds, stop)):
            yield number, max(start, int(bounds[number])), min(stop, int(bounds[number + 1]))

    def seen(self, window: int = 0, runs: Runs = None) -> Seen:
        if not (self.forks or runs):
            return Seen(self, self, None)
        if (window, runs) not in self._seen:
            lengths, paths = [], []
            for run in runs or [(0, int(self.host_bounds[-1]))]:
                for number, start, stop in self.within(*run):
                    first = max(0, self.host_positions[start] - window + 1) if window else 0
                    lengths.append(stop - start)
                    paths.append(self.paths[number][first : self.host_positions[stop - 1] + 1])
            queries, keys = (Segments(tuple(sizes), self.device) for sizes in (lengths, map(len, paths)))
            self._seen[window, runs] = Seen(queries, keys, to_device(np.concatenate(paths), self.device))
        return self._seen[window, runs]

    @cached_property
    def _seen(self) -> dict[tuple[int, Runs], Seen]:
        return {}

    @cached_property
    def levels(self) -> list[Level]:
        """Only for segments in the order of their levels."""
        depths: list[int] = []
        for parent in self.parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        levels, before = [], -1
        for _, run in groupby(range(len(depths)), depths.__getitem__):
            numbers = list(run)
            segments = Segments(tuple(self.lengths[number] for number in numbers), self.device)
            levels.append(Level(segments, to_device(np.take(self.parents, numbers) - before, self.device)))
            before = numbers[0]
        return levels

    def seams(self, reach: int) -> Seams:
        """With up to `reach` tokens on each side."""
        if reach not in self._seams:
            windows, own = [], []
            for path, length in zip(self.paths, self.lengths, strict=True):
                if before := len(path) - length:
                    windows.append(path[max(0, before - reach) : before + reach])
                    own.append(np.arange(len(windows[-1])) >= min(before, reach))
            places = np.concatenate(windows), np.flatnonzero(np.concatenate(own))
            segments = Segments(tuple(map(len, windows)), self.device)
            self._seams[reach] = Seams(segments, *(to_device(array, self.device) for array in places))
        return self._seams[reach]

    @cached_property
    def _seams(self) -> dict[int, Seams]:
        return {}

    def chunking(self, size: int) -> Chunking:
        if size not in self._chunkings:
            starts, firsts = self.host_offsets % size == 0, np.cumsum([0, *-(-np.array(self.lengths) // size)])
            bounds = np.append(np.flatnonzero(starts), len(starts))
            slots = (starts.cumsum() - 1) * size + self.host_offsets % size
            tables = bounds.astype(np.int32), firsts.astype(np.int32), slots
            self._chunkings[size] = Chunking(*(to_device(table, self.device) for table in tables))
        return self._chunkings[size]

    @cached_property
    def _chunkings(self) -> dict[int, Chunking]:
        return {}

    def fla_options(self, states: torch.Tensor | None) -> dict[str, Any]:
        """Returns the arguments by which fla's kernels take these roots, and their first states."""
        packed = {} if self.padded else self._fla_bounds
        return packed | {"initial_state": states, "output_final_state": states is not None}

    @cached_property
    def _fla_bounds(self) -> dict[str, Any]:
        """fla keeps its tables for as long as it is given the same tensors."""
        return {"cu_seqlens": self.bounds, "cu_seqlens_cpu": torch.from_numpy(self.host_bounds)}

    def without_first_tokens(self) -> "Segments":
        """The same tokens, with each root's first cut off from those that follow it."""
        lengths: list[int] = []
        parents: list[int] = []
        ends: list[int] = []
        for length, parent in zip(self.lengths, self.parents or [-1] * len(self.lengths), strict=True):
            parts = [length] if parent >= 0 or length == 1 else [1, length - 1]
            parents += [ends[parent] if parent >= 0 else -1] * len(parts)
            lengths += parts
            ends.append(-1 if parent < 0 and length == 1 else len(lengths) - 1)
        return Segments(tuple(lengths), self.device, parents=tuple(parents))

    def batched(self, tensor: torch.Tensor) -> torch.Tensor:
        """[T, ...] as [samples, length, ...] when padded, and as [1, T, ...] when packed."""
        return tensor.unflatten(0, (len(self.lengths) if self.padded else 1, -1))
