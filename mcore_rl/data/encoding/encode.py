"""One row to what the cache keeps of it. This is the work that runs in parallel."""

import hashlib
import json
import os
from dataclasses import astuple, dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from mcore_rl.data.encoding.long_text import overflow, without_middle
from mcore_rl.data.encoding.report import Report, RowCount
from mcore_rl.data.encoding.turns import Rendering, check_shown, render_answer, render_split, render_whole, target_turns
from mcore_rl.data.formats.chat import Chat, Columns, document_column, read_chat, read_prompt
from mcore_rl.data.formats.documents import text_tokens, token_samples, windows
from mcore_rl.data.formats.messages import PLACEHOLDER, reasoning_of
from mcore_rl.data.formats.nulls import without_nulls
from mcore_rl.data.formats.preferences import read_answers
from mcore_rl.data.formats.reading import Reading
from mcore_rl.data.images import ImageReader, check_count, expand, keep, lift_images
from mcore_rl.data.io.parsing import RawRow, parse_row
from mcore_rl.data.problems import OVERLONG, BadRow
from mcore_rl.data.renderer import Renderer
from mcore_rl.data.sample import Sample
from mcore_rl.recipe import DataConfig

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
    keys: list[int] = field(default_factory=list)
    """A hash of its prompt. With one for each sample, each sample is a row of its own."""

    def as_rows(self) -> list["EncodedRow"]:
        if len(self.keys) == 1:
            return [self]
        return [EncodedRow([sample], keys=[key]) for sample, key in zip(self.samples, self.keys, strict=True)]


@dataclass
class Encoder:
    renderer: Renderer
    data: DataConfig
    prompts: bool
    tools: list[dict] | None = None
    """Offered in every prompt, in place of a row's own."""
    preferences: str = ""
    """`pairs`, or `any` if a row may also be one answer with a label."""
    answers: bool = False
    """Whether a prompt comes with the tokens of the row's own answer."""
    source_tools: dict[str, list[dict] | None] = field(default_factory=dict)
    """For a `data_source`, what is offered in place of `tools`."""

    def __post_init__(self) -> None:
        store = cache_root(self.data) / "images"
        self.image_reader = ImageReader(self.renderer.folder, self.data.max_pixels, self.data.fetch_images, store)

    def encode(self, raw: RawRow, report: Report) -> EncodedRow | None:
        """None for a row that cannot be used. Either way, the row is counted in `report`."""
        report.rows += 1
        try:
            fields, self._images = parse_row(raw.text), []
            if "image" in raw.text.lower():
                fields, given = lift_images(fields)
                self._images = [self.image_reader.read(one, raw.folder) for one in given]
            empty = frozenset([*raw.empty, *(name for name, value in fields.items() if value is None)])
            columns = Columns(
                fields, self.data.columns, Reading(self.renderer.dialect.part_separator, empty, raw.is_text)
            )
            row = self._row(columns, raw, report)
        except BadRow as error:
            report.bad.setdefault(error.kind, RowCount(0, raw.origin, error.detail)).count += 1
            return None
        if self._images:
            placed = [[astuple(one) for one in sample.images] for sample in row.samples]
            row.record = json.dumps(json.loads(row.record or "{}") | {"images": placed}).encode()
            row.meaning += "".join(digest for _, digest in self._images).encode()
            row.notes.add("images")
        report.usable += len(row.keys)
        report.added_rows += len(row.keys) - 1
        report.samples += len(row.samples)
        report.tokens += sum(map(len, row.samples))
        report.repeated_tokens += 0 if self.preferences or len(row.keys) > 1 else sum(map(len, row.samples[:-1]))
        report.cut_rows += bool(row.cut_tokens)
        report.cut_tokens += row.cut_tokens
        for note in sorted(row.notes | columns.reading.notes):
            report.notes.setdefault(note, RowCount(0, raw.origin)).count += 1
        report.add_unread(row.unread_columns, columns.reading.unread_keys)
        return row

    def _row(self, columns: Columns, raw: RawRow, report: Report) -> EncodedRow:
        if self.prompts:
            return self._prompt(columns, raw.origin)
        if self.preferences:
            row = self._preference(columns)
        elif kind := document_column(columns):
            row = self._document(columns, kind, raw.piece)
            report.documents += 1
        else:
            row = self._chat(read_chat(columns, self.data))
        row.unread_columns = columns.unused_names()
        return row

    def _document(self, columns: Columns, kind: str, piece: tuple[bool, bool] | None) -> EncodedRow:
        row, limit = EncodedRow([]), self.data.max_length
        if self._images:
            raise BadRow("bad image", "it has an image, which plain text has no place for. Make it a chat.")
        if kind == "text":
            row.samples += windows(text_tokens(columns.take(kind), self.renderer, *piece or ()), limit)
        for sample in token_samples(columns, self.renderer.vocab_size) if kind == "input_ids" else ():
            # Splitting would part an answer from its prompt, so only what is trained throughout is split.
            row.samples += windows(sample.tokens, limit) if sample.loss_mask[1:].all() else [self._cut(sample, row)]
        if not (samples := [sample for sample in row.samples if sample.loss_mask.any()]):
            raise BadRow("no target", "none of its tokens is trained. A document's first token never is.")
        # A text file may be all the data that there is, so its windows may go to both sides of a split.
        prompts = [sample if piece else samples[0] for sample in samples]
        keys = [_key(one.tokens[: None if one.loss_mask[1] else one.loss_mask.argmax()].tolist()) for one in prompts]
        return replace(row, samples=samples, keys=keys)

    def _preference(self, columns: Columns) -> EncodedRow:
        answers = read_answers(columns, self.data)
        if len(answers) == 1 and self.preferences == "pairs":
            raise BadRow("no preference", "it has one answer and a label, which only preference.loss=kto learns from.")
        texts = [one.content for one in answers if isinstance(one.content, str)]
        chats = [(one.content, one.chosen) for one in answers if isinstance(one.content, Chat)]
        # Both answers are set behind one prompt, so if either has reasoning, that prompt asks for it.
        thinks = len(chats) > 1 and any(reasoning_of(chat.messages[-1]) for chat, _ in chats)
        is_pair = len(answers) > 1 and self.data.overlong in ("left", "middle")
        sides = self._texts(texts, is_pair) or [self._chat(chat, chosen, thinks, is_pair) for chat, chosen in chats]
        if is_pair:
            _cut_prompt(sides, self.data)
        chosen = [answer.chosen for answer, side in zip(answers, sides, strict=True) for _ in side.samples]
        record = json.dumps({"chosen": chosen}).encode()
        samples, notes = [one for side in sides for one in side.samples], {n for side in sides for n in side.notes}
        cut = sum(side.cut_tokens for side in sides)
        return EncodedRow(samples, record, record, notes, cut_tokens=cut, keys=sides[0].keys)

    def _texts(self, texts: list[str], uncut: bool) -> list[EncodedRow]:
        """Their prompt is what they begin with alike."""
        if not texts:
            return []
        tokens = [text_tokens(text, self.renderer) for text in texts]
        shortest = min(map(len, tokens))
        start = max(1, int(np.append(tokens[0][: shortest - 1] != tokens[1][: shortest - 1], True).argmax()))
        sides = [EncodedRow([], keys=[_key(tokens[0][:start].tolist())]) for _ in texts]
        for side, own in zip(sides, tokens, strict=True):
            sample = Sample(own, np.arange(len(own)) >= start)
            side.samples.append(sample if uncut else self._cut(sample, side))
            if not side.samples[0].loss_mask.any():
                raise _nothing_left(self.data)
        return sides

    def _chat(self, chat: Chat, is_good: bool = True, thinks: bool = False, uncut: bool = False) -> EncodedRow:
        row, (chat, renderer) = EncodedRow([], keys=[self._prompt_key(chat)]), self._for_template(chat)
        turns = target_turns(chat, row.notes)
        if self.data.reasoning == "split":
            if len(turns) > MANY_TURNS and self.data.overlong not in CUTS:
                # Splitting renders the chat for every turn, so first see whether the last one fits at all.
                self._cut(self._tokenised(next(render_split(chat, turns[-1:], renderer)), row), row)
            renderings = render_split(chat, turns, renderer, thinks)
        else:
            renderings = iter([render_whole(chat, turns, renderer)])
        for rendering in renderings:
            check_shown(chat, rendering, row.notes, is_good)
            sample = self._tokenised(rendering, row)
            sample = sample if uncut else self._cut(sample, row)
            if sample.loss_mask.any():
                row.samples.insert(0, sample)  # they come last first
            else:
                row.notes.add("cut bare")
        if not row.samples:
            raise _nothing_left(self.data)
        return row

    def _prompt(self, columns: Columns, origin: str) -> EncodedRow:
        chat, for_reward = read_prompt(columns, self.data)
        chat = replace(chat, tools=self.source_tools.get(for_reward["data_source"], self.tools) or chat.tools)
        key, (chat, renderer) = self._prompt_key(chat), self._for_template(chat)
        rendering = Rendering(renderer.render(chat.messages, chat.tools, chat.enable_thinking, prompt=True))
        answer = {"answer": self._answer(columns, chat)} if self.answers else {}
        others = {"columns": columns.unread() if "reward_model" in columns.found else {}}
        row = EncodedRow(
            [],
            record=json.dumps({"origin": origin, **vars(chat), **for_reward, **answer, **others}).encode(),
            meaning=json.dumps(without_nulls(for_reward | answer), sort_keys=True).encode(),  # parquet drops null keys
            keys=[key],
        )
        check_shown(chat, rendering, row.notes)
        if for_reward["ground_truth"] is None:
            row.notes.add("no truth")
        row.samples.append(self._cut(self._tokenised(rendering, row), row))
        return row

    def _answer(self, columns: Columns, chat: Chat) -> list[int]:
        """Returns the tokens that follow the prompt in the row's own last answer."""
        if (last := read_chat(columns, self.data).messages[-1])["role"] != "assistant":
            raise BadRow("no assistant turn", "it does not end on an answer. Add one.")
        answered, renderer = self._for_template(replace(chat, messages=[*chat.messages, last]))
        text, start, end = render_answer(answered, len(chat.messages), renderer, chat.enable_thinking)
        tokens = renderer.encode(text[start:end]).ids
        if len(tokens) > self.data.max_length:
            raise _overlong(f"an answer of {len(tokens)}", self.data.max_length)
        return tokens

    def _prompt_key(self, chat: Chat) -> int:
        """Hashes the chat up to its first answer, so that the longer and shorter versions of one stay together."""
        asked = next(number for number, message in enumerate(chat.messages) if message["role"] == "user")
        rest = takewhile(lambda message: message["role"] != "assistant", chat.messages[asked:])
        texts = [message["content"].strip() for message in (*chat.messages[:asked], *rest)]
        return _key([texts, [digest for _, digest in self._images]])

    def _for_template(self, chat: Chat) -> tuple[Chat, Renderer]:
        if self._images or any(PLACEHOLDER in message["content"] for message in chat.messages):
            check_count(chat.messages, self._images, self.renderer.image_token)
        renderer, messages = self.renderer.with_options(chat.chat_template_kwargs), []
        for message in map(renderer.dialect.with_reasoning_apart, chat.messages):
            while message["role"] == "assistant" and (text := message["content"].rstrip()).endswith(
                renderer.stop_texts
            ):
                end = next(filter(text.endswith, renderer.stop_texts))  # the template adds its own
                message = message | {"content": text.removesuffix(end)}
            messages.append(message)
        return replace(chat, messages=messages), renderer

    def _tokenised(self, rendering: Rendering, row: EncodedRow) -> Sample:
        limit, shown = self.data.max_length, rendering
        if self.data.overlong not in CUTS:
            if overflow(rendering.text, self.renderer, limit):
                raise _overlong(f"{len(rendering.text):,} characters, and over {limit}", limit)
        elif not self._images:
            shown = without_middle(rendering, self.renderer, limit)
        sample = shown.sample(self.renderer)
        row.cut_tokens += (len(rendering.text) - len(shown.text)) * len(sample) // len(shown.text)  # an estimate
        if self._images:
            sample = expand(sample, self.renderer.image_id, [image for image, _ in self._images])
        return sample

    def _cut(self, sample: Sample, row: EncodedRow) -> Sample:
        if len(sample) <= (limit := self.data.max_length):
            return sample
        if self.data.overlong not in CUTS:
            raise _overlong(len(sample), limit)
        head = {"left": 0, "right": limit, "middle": limit // 2}[self.data.overlong]
        places = np.arange(len(sample))
        kept = keep(sample, (places < head) | (places >= len(sample) - (limit - head)))
        row.cut_tokens += len(sample) - len(kept)
        return kept


def _cut_prompt(sides: list[EncodedRow], data: DataConfig) -> None:
    """Takes the same tokens from the prompt of both answers, so many that the longer one fits."""
    samples = [sample for side in sides for sample in side.samples]
    if max(map(len, samples)) <= data.max_length:
        return
    starts = [int(sample.loss_mask.argmax()) for sample in samples]
    if all(np.array_equal(sample.tokens[: min(starts)], samples[0].tokens[: min(starts)]) for sample in samples):
        starts = [min(starts)] * len(samples)  # they differ otherwise only where a huge text has lost its middle
    room = data.max_length - max(len(sample) - start for sample, start in zip(samples, starts, strict=True))
    if room < 1:
        raise BadRow(OVERLONG, "one of its answers leaves no room for the prompt. Raise data.max_length.")
    head, ends = room // 2 if data.overlong == "middle" else 0, iter(starts)
    for side in sides:
        whole, places = side.samples, [np.arange(len(sample)) for sample in side.samples]
        kept = ((own < head) | (own >= next(ends) - (room - head)) for own in places)
        side.samples = list(map(keep, whole, kept))
        side.cut_tokens += sum(map(len, whole)) - sum(map(len, side.samples))


def cache_root(data: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mcore-rl"
    return Path(data.cache_dir or default).expanduser().absolute()


def _overlong(tokens: object, limit: int) -> BadRow:
    remedy = "Raise that, or set data.overlong to drop, left, right or middle."
    return BadRow(OVERLONG, f"it has {tokens} tokens, but data.max_length is {limit}. {remedy}")


def _nothing_left(data: DataConfig) -> BadRow:
    return BadRow(OVERLONG, f"data.overlong={data.overlong} leaves none of its answer. Raise data.max_length.")


def _key(prompt: list[Any]) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(prompt).encode(), digest_size=8).digest())
