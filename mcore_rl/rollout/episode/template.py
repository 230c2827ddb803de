"""The chat template, as an episode uses it: for its first prompt, and for what follows a sampled turn."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import numpy as np

from mcore_rl.data.encoding.long_text import overflow
from mcore_rl.data.encoding.marks import HARMONY
from mcore_rl.data.formats.messages import Message
from mcore_rl.data.images import expand
from mcore_rl.data.problems import OVERLONG, BadRow
from mcore_rl.data.renderer import Renderer, Tools
from mcore_rl.data.sample import ImageSpan, Sample
from mcore_rl.inference.engine import Completion
from mcore_rl.rollout.episode.parser import TurnParser
from mcore_rl.rollout.episode.transcript import Transcript

_ANSWER, _REASONING = uuid4().hex, uuid4().hex
_HALF = re.compile("[\ud800-\udfff]")


class TooLong(BadRow):
    pass


@dataclass
class Template:
    renderer: Renderer
    tools: Tools
    thinking: bool | None
    limit: int = 2**30
    """The most tokens that an engine takes. A text far beyond is not tokenised, which needs 200 bytes a character."""

    def is_served(self, context: Transcript, messages: Sequence[Message]) -> bool:
        """Returns whether the tokens spell the prompt that a server would build for `messages`."""
        return self.renderer.decode(context.request()[0], keep_special=True) == self._render(messages)

    def is_served_behind(self, earlier: Sequence[Message], tokens: list[int], later: Sequence[Message]) -> bool:
        """Returns whether the tokens are all that the `later` messages add to the prompt for the `earlier` ones."""
        added = self.renderer.decode(tokens, keep_special=True)
        return self._render(earlier) + added == self._render([*earlier, *later])

    def prompt(self, messages: Sequence[Message], images: Sequence[ImageSpan]) -> Transcript:
        return self._tokenised(self._render(messages), images)

    def continuing(self, messages: Sequence[Message], images: Sequence[ImageSpan]) -> Transcript:
        """The prompt for going on with the last message, which is the beginning of an answer."""
        return self._tokenised(self.renderer.render(list(messages), self.tools, self.thinking, continues=True), images)

    def after_turn(
        self, history: Sequence[Message], replies: Sequence[Message], images: Sequence[ImageSpan], is_closed: bool
    ) -> tuple[Transcript, Callable[[], bool]]:
        """Returns the tokens between the turn that ends `history` and the next, given the replies and their images.

        Also returns a test of whether the template leaves what came before as it was. It sees a stand-in for the turn.
        """
        *earlier, turn = history
        renderer, reasoning = self.renderer, {name: _REASONING for name in turn if name == "reasoning_content"}
        stand_in: Message = {"role": "assistant", "content": _ANSWER}
        end = renderer.end_of(turn)
        if renderer.dialect.has_call_tokens and turn.get(
            "tool_calls"
        ):  # the results are written with their calls' names
            calls = [
                one | {"function": one["function"] | {"arguments": {"text": _ANSWER}}} for one in turn["tool_calls"]
            ]
            stand_in |= {"content": "", "tool_calls": calls}
        kept, _, after = self._render([*earlier, reasoning | stand_in, *replies]).partition(_ANSWER)
        # gpt-oss ends an answer with one token, and has another there once the chat goes on.
        ends_alike = not (renderer.dialect.marks is HARMONY and end == renderer.end_of_turn)
        end = end if ends_alike else HARMONY.closing
        added = self._tokenised(("" if is_closed else end) + after.partition(end)[2], images)
        return (
            added,
            lambda: ends_alike and kept.startswith(self._render(earlier)) and (not reasoning or _REASONING in kept),
        )

    def has_stray_placeholder(self, context: Transcript) -> bool:
        """Returns whether the model has sampled an image's token, which vLLM would take for a later image's."""
        if not context.images:
            return False
        last = context.images[-1]
        return context.tokens[: last.start + last.size].count(self.renderer.image_id) != sum(
            one.size for one in context.images
        )

    def _render(self, messages: Sequence[Message]) -> str:
        return self.renderer.render(list(messages), self.tools, self.thinking, prompt=True)

    def _tokenised(self, text: str, images: Sequence[ImageSpan]) -> Transcript:
        if overflow(text, self.renderer, self.limit):
            raise TooLong(OVERLONG, f"they come to more than {self.limit:,} tokens.")
        tokens = self.renderer.encode(text).ids
        if not images:
            return Transcript(tokens)
        sample = expand(Sample(np.array(tokens), np.zeros(len(tokens), bool)), self.renderer.image_id, images)
        return Transcript(sample.tokens.tolist(), sample.images)


def opens_reasoning(renderer: Renderer, context: Sequence[int]) -> bool:
    return renderer.decode(context[-8:], keep_special=True).rstrip().endswith(renderer.dialect.marks.opening)


def read_turn(
    renderer: Renderer, parser: TurnParser | None, context: Sequence[int], completion: Completion, until: str = ""
) -> tuple[str, str]:
    """Returns a turn's reasoning and its answer, as far as the text `until`."""
    text = renderer.decode(completion.content, keep_special=True)
    text = text.partition(until)[0] if until else text
    return parser.split(text, opens_reasoning(renderer, context)) if parser else ("", text)


def as_text(renderer: Renderer, value: Any) -> Any:
    """A zero-width space keeps any string in `value` from spelling a control token, such as the end of its own turn.

    Half of a character, which JSON can spell and no tokenizer takes, becomes U+FFFD.
    """
    if isinstance(value, list):
        return [as_text(renderer, item) for item in value]
    if isinstance(value, dict):
        return {as_text(renderer, key): as_text(renderer, item) for key, item in value.items()}
    if isinstance(value, str):
        return renderer.control_tokens.sub(
            lambda found: f"{found[0][0]}\u200b{found[0][1:]}", _HALF.sub("\ufffd", value)
        )
    return value
