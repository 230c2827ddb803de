"""The model's own chat template and tokenizer. What is known of the template is learnt by rendering small chats."""

import copy
import hashlib
import json
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Encoding

from mcore_rl.data.encoding import qwen4
from mcore_rl.data.encoding.dialect import ANSWER, CALL, QUESTION, TOOL, Dialect
from mcore_rl.data.encoding.tokenizer import load_tokenizer, restore_published
from mcore_rl.data.formats.chat import split_switch
from mcore_rl.data.formats.messages import PLACEHOLDER, Message
from mcore_rl.data.images import PAD
from mcore_rl.data.problems import BadRow, quote
from mcore_rl.errors import UserError
from mcore_rl.recipe import DataConfig
from mcore_rl.utils.text import printable, read_text

type Tools = list[dict[str, Any]] | None

_STAND_INS = {"</think>": "\ufdd0/think\ufdd1", "<think>": "\ufdd0think\ufdd1"}
_OURS = ("messages", "tools", "add_generation_prompt", "chat_template", "tokenize", "continue_final_message")
MOST_VARIANTS = 64
GEMMA_IMAGE = "<|image>", "<|image|>", "<image|>"
"""Its template writes the second for an image, and its processor adds the other two."""


class Renderer:
    def __init__(self, tokenizer: Any, eos_ids: Iterable[int] = ()) -> None:
        self.options: dict[str, Any] = {}
        """Variables of the template, but for those that switch thinking."""
        self._variants: dict[str, Renderer] = {}
        self.trusts_remote_code = False
        self.split_restored = False
        """Whether transformers, left to itself, would split text differently."""
        self.tokenizer, self.thinking_changes_history = tokenizer, False
        self.folder = Path(tokenizer.name_or_path)
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()  # tokenizer.json may ask for either; transformers turns them off as well
        self._backend.no_padding()
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1

        eos_ids = list(eos_ids)
        self.text_end: int | None = next(iter(eos_ids), tokenizer.eos_token_id)
        """Ends a document. In Qwen's chat models the tokenizer's own is that of a turn, so the config's comes first."""
        opening = self._backend.encode("").ids[:1]
        self.text_start: list[int] = opening if opening == [tokenizer.bos_token_id] else []

        self.dialect = Dialect.of(self._try, str(tokenizer.chat_template)) if tokenizer.chat_template else Dialect()
        self.end_of_turn, end_id = self._find_end_of_turn() if tokenizer.chat_template else ("", None)
        """The text of the token that closes an assistant turn."""
        self.end_of_calls, call_id = self.end_of_turn, None
        """That of a turn with tool calls."""
        if self.dialect.has_call_tokens:
            self.end_of_calls, call_id = self._find_end_of_calls()
        ends = (end_id, call_id, tokenizer.eos_token_id, *eos_ids)
        self.stop_tokens: list[int] = list(dict.fromkeys(token for token in ends if token is not None))
        if tokenizer.chat_template:  # plain text needs none, and `render` refuses anything else
            self._find_openings()

    def with_options(self, options: dict[str, Any]) -> "Renderer":
        """Returns a renderer that also gives the template these variables. Raises BadRow if it has no such one."""
        if not options:
            return self
        if (key := json.dumps(options, sort_keys=True)) not in self._variants:
            if unknown := [name for name in options if not self.reads(name)]:
                raise BadRow("bad value", f"the template has no variable {quote(unknown[0])}. Remove it.")
            variant = copy.copy(self)
            variant.options, variant._variants = self.options | options, {}
            vars(variant).pop("digest", None)
            variant._find_openings()
            self._variants = dict(list(self._variants.items())[-MOST_VARIANTS:]) | {key: variant}
        return self._variants[key]

    def reads(self, variable: str) -> bool:
        is_ours = variable in _OURS or variable in self.tokenizer.special_tokens_map or not variable.isidentifier()
        return not is_ours and bool(re.search(rf"\b{variable}\b", str(self.tokenizer.chat_template)))

    def _find_openings(self) -> None:
        self.generation_prompts = {thinking: self._generation_prompt(thinking) for thinking in (False, True)}
        """What the template adds to ask for an answer, with thinking off and on."""
        earlier_turn = self.render([QUESTION, ANSWER, QUESTION]).removeprefix(self.render([QUESTION]))
        openings = [earlier_turn, *self.generation_prompts.values()]
        self.turn_header = os.path.commonprefix(openings)  # noqa: RUF071 (these are not paths)
        """What opens every assistant turn. Empty if the template has no such thing."""
        on, off = (self.render([QUESTION, ANSWER], enable_thinking=thinking) for thinking in (True, False))
        self.thinking_changes_history = on != off
        """Whether `enable_thinking` changes more than the generation prompt. In Qwen's templates it does not."""

    @cached_property
    def stop_texts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.decode([token], keep_special=True) for token in self.stop_tokens)))

    @cached_property
    def control_tokens(self) -> re.Pattern[str]:
        special = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        return re.compile("|".join(map(re.escape, special)))

    @classmethod
    def load(
        cls, folder: Path, data: DataConfig, trust_remote_code: bool = False, needs_template: bool = True
    ) -> "Renderer":
        """`folder` needs the tokenizer's files, but no weights. Without `needs_template`, only a chat needs one."""
        template = None if data.chat_template is None else _read_template(data.chat_template)
        tokenizer = load_tokenizer(folder, trust_remote_code)
        restored = restore_published(tokenizer, folder)
        if template is not None:
            tokenizer.chat_template = template
        elif not tokenizer.chat_template and qwen4.is_qwen4(folder):
            qwen4.give_format(tokenizer)
        if needs_template:
            _require_template(tokenizer, folder)
        try:
            renderer = cls(tokenizer, _configured_eos(folder))
        except BadRow as error:
            where = data.chat_template or f"The chat template of {folder}"
            raise UserError(f"{where} fails on a plain question and answer: {error.detail}") from None
        renderer.split_restored, renderer.trusts_remote_code = restored, trust_remote_code
        try:
            thinking, options = split_switch(data.chat_template_kwargs)
            if None not in (thinking, data.enable_thinking) and thinking != data.enable_thinking:
                raise BadRow("bad value", "it contradicts data.enable_thinking. Keep one.")
            return renderer.with_options(options)
        except BadRow as error:
            raise UserError(f"data.chat_template_kwargs: {error.detail}") from None

    def render(
        self,
        messages: list[Message],
        tools: Tools = None,
        enable_thinking: bool | None = None,
        prompt: bool = False,
        continues: bool = False,
    ) -> str:
        """The template's text. Raises BadRow if it refuses.

        With `prompt` it ends in the generation prompt, and with `continues` in the last message's own text.
        """
        _require_template(self.tokenizer, self.folder)
        options = self.options | (
            {} if enable_thinking is None else dict.fromkeys(self.dialect.switches, enable_thinking)
        )
        shown = self.dialect.adapted(list(map(_hide_mentions, messages)))
        if in_parts := self.image_token != PAD and any(PLACEHOLDER in str(one.get("content")) for one in shown):
            shown = list(map(_with_image_parts, shown))
        try:
            text = self.tokenizer.apply_chat_template(
                shown,
                tools=tools,
                add_generation_prompt=prompt,
                continue_final_message=continues,
                tokenize=False,
                **options,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            cause = printable(str(error)[:300]).rstrip(".")
            remedy = "Change the chat, or give another template as data.chat_template."
            raise BadRow("refused by the template", f"the template says: {cause}. {remedy}") from None
        for tag, stand_in in _STAND_INS.items():
            text = text.replace(stand_in, tag)
        return text.replace(self.image_token, "".join(GEMMA_IMAGE)) if in_parts else text

    @cached_property
    def image_token(self) -> str:
        """That which is repeated for an image's features."""
        return GEMMA_IMAGE[1] if all(self._backend.token_to_id(token) for token in GEMMA_IMAGE) else PAD

    @cached_property
    def image_id(self) -> int:
        return self.encode(self.image_token).ids[0]

    def end_of(self, turn: Message) -> str:
        return self.end_of_calls if turn.get("tool_calls") else self.end_of_turn

    def encode(self, text: str) -> Encoding:
        return self._backend.encode(text, add_special_tokens=False)

    def prompt_tokens(
        self, messages: list[Message], tools: Tools = None, enable_thinking: bool | None = None
    ) -> list[int]:
        """What a server would give the model to answer `messages`. They are in the form of `read_messages`."""
        return self.encode(self.render(messages, tools, enable_thinking, prompt=True)).ids

    def decode(self, tokens: Iterable[int], keep_special: bool = False) -> str:
        """A model's head has more rows than there are tokens, so it can sample ids that have none. They are skipped.

        Without `keep_special`, reasoning is in `<think>` tags, also where the model's own marks are special tokens.
        """
        known = [int(token) for token in tokens if 0 <= token < self.vocab_size]
        if self.dialect.marks.as_think_tags and not keep_special:
            return self.control_tokens.sub("", self.dialect.marks.translated(self._backend.decode(known, False)))
        return self._backend.decode(known, skip_special_tokens=not keep_special)

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides the tokens of a chat."""
        parts = [self._backend.to_str(), self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self.options]
        return hashlib.sha256(json.dumps([*parts, self.text_end], default=str, sort_keys=True).encode()).hexdigest()

    def _try(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        except Exception:  # a template may fail in any way
            return ""

    def _find_end_of_turn(self) -> tuple[str, int]:
        _, found, after = self.render([QUESTION, ANSWER]).rpartition(ANSWER["content"])
        added = self._backend.get_added_tokens_decoder()
        for token in self.encode(after).ids if found else ():
            if token in added and added[token].content.strip():
                return added[token].content, token
        raise BadRow(
            "no end token",
            "it must show the answer and close it with one of the tokenizer's special tokens, or the model cannot "
            "learn to stop. Give a template that fits this tokenizer as data.chat_template.",
        )

    def _find_end_of_calls(self) -> tuple[str, int]:
        last = self.encode(
            self.render([QUESTION, ANSWER | {"content": "", "tool_calls": [CALL]}], [TOOL]).rstrip()
        ).ids[-1]
        if (token := self._backend.get_added_tokens_decoder().get(last)) is None:
            raise BadRow("no end token", "it must close a tool call with one of the tokenizer's special tokens.")
        return token.content, last

    def _generation_prompt(self, thinking: bool) -> str:
        history = self.render([QUESTION], enable_thinking=thinking)
        prompt = self.render([QUESTION], enable_thinking=thinking, prompt=True)
        return prompt[len(history) :] if prompt.startswith(history) else ""


def _require_template(tokenizer: Any, folder: Path) -> None:
    if not tokenizer.chat_template:
        raise UserError(f"{folder} has no chat template. Give one as data.chat_template=FILE.jinja.")


def _hide_mentions(message: Message) -> Message:
    """Hides the think tags that do not enclose reasoning. Templates split an answer at each, and drop text."""
    content = message.get("content")
    if message.get("role") != "assistant" or not isinstance(content, str) or "</think>" not in content:
        return message

    def hidden(text: str) -> str:
        for tag, stand_in in _STAND_INS.items():
            text = text.replace(tag, stand_in)
        return text

    if "reasoning_content" in message:
        return message | {"content": hidden(content)}
    block, closing, answer = content.partition("</think>")
    before, opening, reasoning = block.partition("<think>")
    return message | {"content": before + opening + hidden(reasoning) + closing + hidden(answer)}


def _with_image_parts(message: Message) -> Message:
    """Qwen's templates write `PLACEHOLDER` for an image, so they can be given that. Gemma's trims each part."""
    if PLACEHOLDER not in str(content := message.get("content")):
        return message
    texts = ({"type": "text", "text": text} for text in str(content).split(PLACEHOLDER))
    return message | {"content": [part for text in texts for part in ({"type": "image"}, text)][1:]}


def _read_template(name: str) -> str:
    try:
        template = read_text(Path(name).expanduser())
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read data.chat_template, a Jinja file: {printable(str(error)[:300])}") from None
    if not template.strip():
        raise UserError(f"data.chat_template, {printable(name)}, is empty. Write a template there, or remove the key.")
    return template


def _configured_eos(folder: Path) -> list[int]:
    """Qwen3.5's config names another token than the one that its turns end with. Both end a response."""
    ids: list[int] = []
    for path in filter(Path.is_file, (folder / "config.json", folder / "generation_config.json")):
        try:
            config = json.loads(path.read_bytes())
            for section in (config, config.get("text_config") or {}):
                value = section.get("eos_token_id")
                ids += [int(token) for token in (value if isinstance(value, list) else [value]) if token is not None]
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"Cannot read eos_token_id from {path}: {printable(str(error))}") from None
    return ids
