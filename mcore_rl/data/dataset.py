"""The data of a run: chats for SFT, prompts for RL. Every row has been checked by the time one is returned."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mcore_rl.data.cache import Cache, open_cache
from mcore_rl.data.chat import check_mapping
from mcore_rl.data.encode import Encoder
from mcore_rl.data.problems import plural, printable
from mcore_rl.data.prompt import Prompt
from mcore_rl.data.renderer import Renderer
from mcore_rl.data.sample import ImageSpan, Sample
from mcore_rl.data.sources import find_sources
from mcore_rl.recipe import DataConfig


@dataclass
class Dataset:
    """The usable rows. It is cheap to pickle: another process maps the same cache."""

    name: str
    cache: Cache
    data: DataConfig
    most_rows: int | None = None

    def __len__(self) -> int:
        return min(self.cache.report.usable, self.most_rows or self.cache.report.usable)

    @property
    def fingerprint(self) -> str:
        """A hash of what is trained. Where the file lies and how it was saved do not change it."""
        return self.cache.fingerprint

    def samples(self, index: int) -> list[Sample]:
        """The samples of a usable row. A prompt is one sample without targets."""
        index, arrays = range(len(self))[index], self.cache.arrays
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
    def has_images(self) -> bool:
        return "images" in self.cache.report.notes

    def _record(self, index: int) -> dict:
        return json.loads(self.cache.arrays["records"][self.cache.span("record_ends", index)].tobytes() or b"{}")

    def lengths(self, index: int) -> list[int]:
        """The lengths of a row's samples, without reading their tokens."""
        row = self.cache.span("row_ends", range(len(self))[index])
        spans = (self.cache.span("sample_ends", sample) for sample in range(row.start, row.stop))
        return [span.stop - span.start for span in spans]

    def summary(self) -> str:
        """Says what will be trained on, and how that differs from what was given."""
        return self._rows_used()

    def _rows_used(self) -> str:
        rows = self.cache.report.rows
        return f"{self.name}: {'' if len(self) == rows else f'{len(self):,} of '}{plural(rows, 'row')}"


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
        elif self.data.reasoning == "split":
            lines.append("data.reasoning=split repeats no history here: one sample a chat, as with `template`.")
        lines += report.losses(self.data)
        if self.data.reasoning == "template" and "reasoning lost" in report.notes:
            lines.append("data.reasoning=split keeps the reasoning of earlier turns, if the template shows any.")
        return "\n  ".join(lines)


class PromptDataset(Dataset):
    def __getitem__(self, index: int) -> Prompt:
        index, arrays = range(len(self))[index], self.cache.arrays
        record = self._record(index)
        record["images"] = [ImageSpan(*fields) for fields in record.get("images", [[]])[0]]
        tokens = arrays["tokens"][self.cache.span("sample_ends", index)].tolist()
        return Prompt(row=int(arrays["numbers"][index]), tokens=tokens, **record)

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))

    def summary(self) -> str:
        report = self.cache.report
        lines = [f"{self._rows_used()} as prompts, {plural(report.tokens, 'token')}.", *report.losses(self.data)]
        if report.cut_rows and self.data.overlong == "right":
            lines.append("A cut on the right takes the generation prompt with it; `left` and `middle` keep it.")
        return "\n  ".join(lines)


def load_chats(files: str | list[str], renderer: Renderer, data: DataConfig) -> ChatDataset:
    return ChatDataset(*_load(files, Encoder(renderer, data, prompts=False)), data)


def load_prompts(
    files: str | list[str], renderer: Renderer, data: DataConfig, tools: list[dict] | None = None
) -> PromptDataset:
    return PromptDataset(*_load(files, Encoder(renderer, data, prompts=True, tools=tools)), data)


def _load(files: str | list[str], encoder: Encoder) -> tuple[str, Cache]:
    check_mapping(encoder.data.columns)
    name = printable(files if isinstance(files, str) else ", ".join(files))
    cache = open_cache(find_sources(files, encoder.renderer.legacy), encoder)
    cache.report.check(name, encoder.data)
    return name, cache
