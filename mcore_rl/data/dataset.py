"""The data of a run: chats, prompts or preferences. Every row has been checked by the time one is returned."""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, repeat
from typing import Any, NamedTuple

import numpy as np

from mcore_rl.data.encoding.cache import Cache, open_cache
from mcore_rl.data.encoding.encode import Encoder
from mcore_rl.data.formats.chat import check_mapping
from mcore_rl.data.io.sources import Files, find_sources
from mcore_rl.data.packing.mix import Mix, Schedule
from mcore_rl.data.packing.order import RowOrder
from mcore_rl.data.problems import plural
from mcore_rl.data.prompt import Prompt
from mcore_rl.data.renderer import Renderer
from mcore_rl.data.sample import ImageSpan, Sample
from mcore_rl.errors import UserError
from mcore_rl.recipe import DataConfig
from mcore_rl.recipe.checks import schedule_of
from mcore_rl.recipe.schema import PreferenceConfig
from mcore_rl.utils.text import printable


class Part(NamedTuple):
    """One entry of a mapping in data.train, or one of several held-out files."""

    name: str
    fraction: float
    end: int
    """Where its rows end among the cache's."""
    schedule: Schedule = ()
    """If any entry has one, all have, and their fractions are 0."""


@dataclass
class Dataset:
    """The usable rows. It is cheap to pickle: another process maps the same cache."""

    name: str
    cache: Cache
    data: DataConfig
    most_rows: int | None = None
    parts: tuple[Part, ...] = ()
    split: tuple[float, bool] | None = None
    """The fraction of the cache's rows that is held out, and whether these are they."""
    files: tuple[str, ...] = ()
    left_out: frozenset[int] = frozenset()
    """Held-out rows that are trained too, by their place in the cache."""

    def __len__(self) -> int:
        return len(self.cache_rows)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "cache_rows"}

    @cached_property
    def cache_rows(self) -> Any:
        """Each row's place in the cache. The held-out prompts are those with the lowest hashes."""
        if self.left_out:
            return np.setdiff1d(np.arange(self.cache.report.usable), list(self.left_out))[: self.most_rows]
        if not self.split:
            return range(self.cache.report.usable)[: self.most_rows]
        (fraction, held_out), keys = self.split, self.cache.arrays["keys"]
        below_last = np.sort(keys[keys < keys.max()])
        highest = below_last[min(max(1, round(fraction * len(keys))), len(below_last)) - 1]
        rows = np.flatnonzero((keys <= highest) == held_out)
        return np.sort(rows[np.argsort(keys[rows], kind="stable")[: self.most_rows]])

    @property
    def prompt_keys(self) -> np.ndarray:
        return self.cache.arrays["keys"][self.cache_rows]

    @property
    def part_rows(self) -> list[int]:
        return np.diff([0, *(bisect_left(self.cache_rows, part.end) for part in self.parts)]).tolist()

    def part_of(self, index: int) -> int:
        return bisect_right(self.parts, self.cache_rows[index], key=lambda part: part.end)

    @property
    def schedules(self) -> list[Schedule]:
        return [part.schedule for part in self.parts if part.schedule]

    def order(self, seed: int, batch_size: int = 1) -> RowOrder:
        mix = tuple(zip(self.part_rows, (part.fraction for part in self.parts), strict=True))
        schedule = Mix.scheduled(self.schedules, batch_size) if self.schedules else None
        return RowOrder(len(self), self.data.shuffle, seed, mix=mix, schedule=schedule)

    @property
    def fingerprint(self) -> str:
        """A hash of what is trained. Where the file lies and how it was saved do not change it."""
        if not (self.parts or self.split):
            return self.cache.fingerprint
        choice = self.cache.fingerprint, self.split, [(round(part.fraction, 12), part.end) for part in self.parts]
        return hashlib.sha256(json.dumps([*choice, *self.schedules]).encode()).hexdigest()

    def samples(self, index: int) -> list[Sample]:
        """The samples of a usable row. A prompt is one sample without targets."""
        index, arrays = int(self.cache_rows[index]), self.cache.arrays
        row = self.cache.span("row_ends", index)
        spans = [self.cache.span("sample_ends", sample) for sample in range(row.start, row.stop)]
        number = int(arrays["numbers"][index])
        samples = [Sample(arrays["tokens"][span], np.array(arrays["mask"][span]), row=number) for span in spans]
        for sample, images in zip(samples, self._record(index).get("images", ()), strict=False):
            sample.images = [ImageSpan(*fields) for fields in images]
        return samples

    @property
    def longest(self) -> int:
        return int(np.diff(self.cache.arrays["sample_ends"], prepend=0).max())

    @property
    def median_length(self) -> int:
        return int(np.median(np.diff(self.cache.arrays["sample_ends"], prepend=0)))

    @property
    def has_images(self) -> bool:
        return "images" in self.cache.report.notes

    def _record(self, index: int) -> dict:
        return json.loads(self.cache.arrays["records"][self.cache.span("record_ends", index)].tobytes() or b"{}")

    def lengths(self, index: int) -> list[int]:
        """The lengths of a row's samples, without reading their tokens."""
        row = self.cache.span("row_ends", int(self.cache_rows[index]))
        spans = (self.cache.span("sample_ends", sample) for sample in range(row.start, row.stop))
        return [span.stop - span.start for span in spans]

    def summary(self) -> str:
        """Says what will be trained on, and how that differs from what was given."""
        return self._rows_used()

    def _rows_used(self) -> str:
        report = self.cache.report
        if report.added_rows:
            return f"{self.name}: {plural(report.rows, 'row')} split into {report.usable:,}{self._of_these}"
        if self.split:
            return f"{self.name}: {plural(report.usable, 'row')}{self._of_these}"
        return f"{self.name}: {'' if len(self) == report.rows else f'{len(self):,} of '}{plural(report.rows, 'row')}"

    @property
    def _of_these(self) -> str:
        use = "held out" if self.split and self.split[1] else "used"
        return f" ({len(self):,} of them {use})" if len(self) < self.cache.report.usable else ""

    def _remarks(self) -> list[str]:
        """Of a split, only the training side has them."""
        if self.split and self.split[1]:
            return []
        left_out = f"Left out {plural(len(self.left_out), 'row')} with a prompt that data.train has too."
        return (
            ([left_out] if self.left_out else [])
            + [
                f"{part.name}: {plural(rows, 'row')}, and {part.fraction:.1%} of those drawn, so each is seen "
                f"{part.fraction * len(self) / rows:.2g} times in an epoch."
                for part, rows in zip(self.parts, self.part_rows, strict=True)
                if part.fraction
            ]
            + self.cache.report.losses(self.data)
        )


class ChatDataset(Dataset):
    def __getitem__(self, index: int) -> list[Sample]:
        return self.samples(index)

    def __iter__(self) -> Iterator[list[Sample]]:
        return map(self.samples, range(len(self)))

    def summary(self) -> str:
        report = self.cache.report
        lines = [
            f"{self._rows_used()}, {plural(report.samples, 'sample')}, {plural(report.tokens, 'token')}, "
            f"{report.targets:,} supervised ({report.targets / report.tokens:.1%})."
        ]
        if report.repeated_tokens:
            factor = report.tokens / (report.tokens - report.repeated_tokens)
            lines.append(
                f"data.reasoning=split repeats history: {factor:.2f} times the tokens of one sample a chat. "
                "data.reasoning=template repeats nothing, but trains earlier turns without their reasoning."
            )
        elif self.data.reasoning == "split" and report.usable > report.documents + report.added_rows:
            lines.append("data.reasoning=split repeats no history here: one sample a chat, as with `template`.")
        lines += self._remarks()
        if self.data.reasoning == "template" and "reasoning lost" in report.notes:
            lines.append("data.reasoning=split keeps the reasoning of earlier turns, if the template shows any.")
        return "\n  ".join(lines)


class PromptDataset(Dataset):
    def __getitem__(self, index: int) -> Prompt:
        index, arrays = int(self.cache_rows[index]), self.cache.arrays
        record = self._record(index)
        record["images"] = [ImageSpan(*fields) for fields in record.get("images", [[]])[0]]
        tokens = arrays["tokens"][self.cache.span("sample_ends", index)].tolist()
        return Prompt(row=int(arrays["numbers"][index]), tokens=tokens, **record)

    def scored_as(self, index: int) -> str:
        """Returns the name under which a held-out row is reported: its `data_source`, or else its file's."""
        source = self._record(int(self.cache_rows[index]))["data_source"]
        return self.parts[self.part_of(index)].name if source == "default" and self.parts and not self.split else source

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))

    def summary(self) -> str:
        report = self.cache.report
        lines = [f"{self._rows_used()} as prompts, {plural(report.tokens, 'token')}.", *self._remarks()]
        if report.cut_rows and self.data.overlong == "right":
            lines.append("A cut on the right takes the generation prompt with it; `left` and `middle` keep it.")
        return "\n  ".join(lines)


class PreferenceDataset(Dataset):
    """A row is a pair or, for KTO, may be one answer. An answer of several turns may take several samples."""

    def __getitem__(self, index: int) -> list[tuple[list[Sample], bool]]:
        """Returns each answer's samples, and whether it is a chosen one."""
        pairs = zip(self.samples(index), self._record(int(self.cache_rows[index]))["chosen"], strict=True)
        return [([sample for sample, _ in own], chosen) for chosen, own in groupby(pairs, lambda pair: pair[1])]

    @property
    def longest(self) -> int:
        """Of a whole row, since a pair has to be in one micro-batch."""
        return int(np.diff(self.cache.arrays["sample_ends"][self.cache.arrays["row_ends"] - 1], prepend=0).max())

    def summary(self) -> str:
        report = self.cache.report
        counts = f"{plural(report.tokens, 'token')}, {report.targets:,} of them in answers"
        return "\n  ".join([f"{self._rows_used()} as preferences, {counts}.", *self._remarks()])


def load_chats(files: Files, renderer: Renderer, data: DataConfig) -> ChatDataset:
    """Also takes plain text and token ids."""
    return _load(ChatDataset, files, Encoder(renderer, data, prompts=False))


def load_prompts(
    files: Files,
    renderer: Renderer,
    data: DataConfig,
    tools: list[dict] | None = None,
    answers: bool = False,
    source_tools: dict[str, list[dict] | None] | None = None,
) -> PromptDataset:
    encoder = Encoder(renderer, data, prompts=True, tools=tools, answers=answers, source_tools=source_tools or {})
    return _load(PromptDataset, files, encoder)


def preference_loader(config: PreferenceConfig) -> Callable[[Files, Renderer, DataConfig], PreferenceDataset]:
    """KTO also takes rows that have one answer and a label."""
    kinds = "any" if config.loss == "kto" else "pairs"
    return lambda files, renderer, data: _load(PreferenceDataset, files, Encoder(renderer, data, False, None, kinds))


def _load[D: Dataset](kind: type[D], files: Files, encoder: Encoder) -> D:
    data, names = encoder.data, [files] if isinstance(files, str) else list(files)
    check_mapping(data.columns)
    entries = [[name] for name in names] if isinstance(files, dict) else [names]
    sources = [find_sources(entry, data.columns.values()) for entry in entries]
    cache, name = open_cache([one for own in sources for one in own], encoder), printable(", ".join(names))
    cache.report.check(name, data)
    if not isinstance(files, dict):
        return kind(name, cache, data, files=tuple(source.name for source in sources[0]))
    ends = np.searchsorted(
        cache.arrays["numbers"], np.cumsum(cache.source_rows)[np.cumsum(list(map(len, sources))) - 1]
    )
    if any(isinstance(weight, dict) for weight in files.values()):
        parts = map(Part, map(printable, names), repeat(0.0), ends.tolist(), map(schedule_of, files.values()))
    else:
        fractions = (weight / sum(files.values()) for weight in files.values())
        parts = map(Part, map(printable, names), fractions, ends.tolist())
    mixed = kind(name, cache, data, parts=tuple(parts))
    if empty := [part.name for part, rows in zip(mixed.parts, mixed.part_rows, strict=True) if not rows]:
        raise UserError(f"{empty[0]} has no usable row, but data.train gives it a fraction. Remove it there.")
    return mixed
