"""One row to what the cache keeps of it. This is the work that runs in parallel."""

import json
import os
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

import numpy as np

from mcore_rl.data.chat import Chat, Columns, read_chat, read_prompt
from mcore_rl.data.images import PAD, PLACEHOLDER, ImageReader, check_count, expand, keep, lift_images
from mcore_rl.data.long_text import overflow, without_middle
from mcore_rl.data.nulls import without_nulls
from mcore_rl.data.parsing import RawRow, parse_row
from mcore_rl.data.problems import OVERLONG, BadRow
from mcore_rl.data.reading import Reading
from mcore_rl.data.renderer import Renderer
from mcore_rl.data.report import Report, Tally
from mcore_rl.data.sample import Sample
from mcore_rl.data.turns import Rendering, note_losses, render_split, render_whole, target_turns
from mcore_rl.recipe import DataConfig
from mcore_rl.utils.renamed import Moved

CUTS = ("left", "right", "middle")
MANY_TURNS = 16


@dataclass
class EncodedRow:
    samples: list[Sample]
    record: bytes = b""
    """For a prompt: its fields, as JSON."""
    meaning: bytes = b""
    """What decides training besides the samples, in a form that does not depend on how the file was saved."""
    notes: set[str] = field(default_factory=set)
    unread_columns: list[str] = field(default_factory=list)
    cut_tokens: int = 0


@dataclass
class Encoder:
    renderer: Renderer
    data: DataConfig
    prompts: bool
    tools: list[dict] | None = None
    """Offered in every prompt, in place of a row's own."""
    pictures = Moved()

    def __post_init__(self) -> None:
        store = cache_root(self.data) / "images"
        self.image_reader = ImageReader(self.renderer.folder, self.data.max_pixels, self.data.fetch_images, store)

    def encode(self, raw: RawRow, report: Report) -> EncodedRow | None:
        """None for a row that cannot be used. Either way, the row is counted in `report`."""
        report.rows += 1
        try:
            fields, self._images = parse_row(raw.text), []
            if "image" in raw.text.lower():
                fields, given = lift_images(fields, self.renderer.legacy)
                self._images = [self.image_reader.read(one, raw.folder) for one in given]
            columns = Columns(fields, self.data.columns, Reading(self.renderer.legacy))
            row = self._prompt(columns, raw.origin) if self.prompts else self._chat(columns)
        except BadRow as error:
            report.bad.setdefault(error.kind, Tally(0, raw.origin, error.detail)).count += 1
            return None
        if self._images:
            placed = [[astuple(one) for one in sample.images] for sample in row.samples]
            row.record = json.dumps(json.loads(row.record or "{}") | {"images": placed}).encode()
            row.meaning += "".join(digest for _, digest in self._images).encode()
            row.notes.add("images")
        report.usable += 1
        report.samples += len(row.samples)
        report.tokens += sum(map(len, row.samples))
        report.repeated_tokens += sum(map(len, row.samples[:-1]))
        report.cut_rows += bool(row.cut_tokens)
        report.cut_tokens += row.cut_tokens
        for note in sorted(row.notes | columns.reading.notes):
            report.notes.setdefault(note, Tally(0, raw.origin)).count += 1
        report.add_unread(row.unread_columns, columns.reading.unread_keys)
        return row

    def _chat(self, columns: Columns) -> EncodedRow:
        chat = read_chat(columns, self.data)
        row = EncodedRow([], unread_columns=columns.unused_names())
        self._check_images(chat)
        turns = target_turns(chat, row.notes)
        if self.data.reasoning == "split":
            if len(turns) > MANY_TURNS and self.data.overlong not in CUTS:
                # Splitting renders the chat for every turn, so first see whether the last one fits at all.
                self._fit(next(render_split(chat, turns[-1:], self.renderer)), row)
            renderings = render_split(chat, turns, self.renderer)
        else:
            renderings = iter([render_whole(chat, turns, self.renderer)])
        for rendering in renderings:
            note_losses(chat, rendering, row.notes)
            sample = self._fit(rendering, row)
            if sample.loss_mask.any():
                row.samples.insert(0, sample)  # they come last first
            else:
                row.notes.add("cut bare")
        if not row.samples:
            detail = f"data.overlong={self.data.overlong} leaves none of its answer. Raise data.max_length."
            raise BadRow(OVERLONG, detail)
        return row

    def _prompt(self, columns: Columns, origin: str) -> EncodedRow:
        chat, for_reward = read_prompt(columns, self.data)
        chat = replace(chat, tools=self.tools or chat.tools)
        self._check_images(chat)
        row = EncodedRow(
            [],
            record=json.dumps({"origin": origin, **vars(chat), **for_reward}).encode(),
            meaning=json.dumps(without_nulls(for_reward), sort_keys=True).encode(),  # parquet drops null keys
        )
        rendering = Rendering(self.renderer.render(chat.messages, chat.tools, chat.enable_thinking, prompt=True))
        note_losses(chat, rendering, row.notes)
        if for_reward["ground_truth"] is None:
            row.notes.add("no truth")
        row.samples.append(self._fit(rendering, row))
        return row

    def _check_images(self, chat: Chat) -> None:
        if self._images or any(PLACEHOLDER in message["content"] for message in chat.messages):
            check_count(chat.messages, self._images)

    def _fit(self, rendering: Rendering, row: EncodedRow) -> Sample:
        limit, shown = self.data.max_length, rendering
        if self.data.overlong not in CUTS:
            if overflow(rendering.text, self.renderer, limit):
                raise _overlong(f"{len(rendering.text):,} characters, and over {limit}", limit)
        elif not (self._images or self.renderer.legacy):
            shown = without_middle(rendering, self.renderer, limit)
        sample = shown.sample(self.renderer)
        row.cut_tokens += (len(rendering.text) - len(shown.text)) * len(sample) // len(shown.text)  # an estimate
        if self._images:
            sample = expand(sample, self.renderer.encode(PAD).ids[0], [image for image, _ in self._images])
        if len(sample) <= limit:
            return sample
        if self.data.overlong not in CUTS:
            raise _overlong(len(sample), limit)
        head = {"left": 0, "right": limit, "middle": limit // 2}[self.data.overlong]
        places = np.arange(len(sample))
        kept = keep(sample, (places < head) | (places >= len(sample) - (limit - head)))
        row.cut_tokens += len(sample) - len(kept)
        return kept


def cache_root(data: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mcore-rl"
    return Path(data.cache_dir or default).expanduser().absolute()


def _overlong(tokens: object, limit: int) -> BadRow:
    remedy = "Raise that, or set data.overlong to drop, left, right or middle."
    return BadRow(OVERLONG, f"it has {tokens} tokens, but data.max_length is {limit}. {remedy}")
