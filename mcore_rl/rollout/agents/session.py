"""One episode, as the endpoint serves it: from a request's messages to tokens, and from sampled tokens to an answer."""

import asyncio
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

from mcore_rl.data.images import PLACEHOLDER, check_count, lift_images
from mcore_rl.data.messages import Message, read_messages, read_tools
from mcore_rl.data.problems import BadRow
from mcore_rl.data.sample import ImageSpan
from mcore_rl.rollout.agents.exchange import Answer, ContextFull, Refusal, Request
from mcore_rl.rollout.agents.history import History, Turn, digests_of
from mcore_rl.rollout.parser import Call, Parsers, TurnParser
from mcore_rl.rollout.play import Play
from mcore_rl.rollout.template import Template, as_text, read_turn
from mcore_rl.rollout.transcript import Transcript
from mcore_rl.utils.event_loop import cancel


@dataclass
class Asked:
    """A request that has been read."""

    request: Request
    template: Template
    parser: TurnParser
    messages: list[Message]
    digests: list[bytes]
    parent: Turn | None
    context: Transcript


class Session:
    """Until it is closed, only the endpoint's thread uses it."""

    def __init__(self, play: Play, parsers: Parsers) -> None:
        self._play, self._parsers, self._renderer = play, parsers, play.stage.renderer
        config, self.history = play.config, History()
        longest = config.max_context or play.stage.max_prompt + config.max_new_tokens
        self._context_limit = min(longest, play.stage.pool.spec.context)
        self._numbers, self._generating = count(1), set[asyncio.Future[Any]]()
        self.turns = self.sampled = 0
        self.last: tuple[Asked, Turn, str] | None = None
        """The latest turn, with its request, and its text after the reasoning."""
        self.was_cut = False
        """Whether a limit has cut the latest turn, or refused a request since."""
        self.refusal: Refusal | None = None
        """The last one since that turn."""
        self.error: Exception | None = None
        """A fault of the run's, which must not pass for the agent's."""

    def read(self, request: Request) -> Asked:
        thinking = self._play.episode.prompt.enable_thinking if request.thinking is None else request.thinking
        messages, images = self._messages(request.messages)
        template = Template(self._renderer, read_tools(as_text(self._renderer, request.tools)), thinking)
        digests = digests_of(messages, images, [template.tools, thinking])
        parent = self.history.find(messages, digests)
        context = self._extended(parent, template, messages, images) if parent else None
        if context is None:
            context = template.prompt(messages, self._images(images))
        return Asked(request, template, self._parsers[template.tools], messages, digests, parent, context)

    def start(self, asked: Asked) -> asyncio.Future[list[Answer]]:
        """Refuses at once, so that a stream does not begin with success, or else begins to generate."""
        config, length, n = self._play.config, len(asked.context), asked.request.n
        if length >= self._context_limit:
            raise self._full(length, self._context_limit, "Shorten the messages.")
        if self.sampled >= config.max_new_tokens:
            raise self._full(length, length, f"The episode has sampled rollout.max_new_tokens={config.max_new_tokens}.")
        if 1 < config.max_turns < self.turns + n:
            raise self._full(length, length, f"The episode has reached rollout.max_turns={config.max_turns}.")
        self.turns += n
        room = min(self._context_limit - length, config.max_new_tokens - self.sampled)
        most = min(room, asked.request.max_tokens or room)
        answers = asyncio.gather(*(self._answer(asked, most, next(self._numbers)) for _ in range(n)))
        self._generating.add(answers)
        answers.add_done_callback(self._ended)
        return answers

    async def close(self) -> None:
        await cancel(self._generating)

    def _ended(self, answers: asyncio.Future[Any]) -> None:
        self._generating.discard(answers)
        if not answers.cancelled() and isinstance(error := answers.exception(), Exception):
            self.error = self.error or error

    def _full(self, tokens: int, limit: int, cause: str) -> ContextFull:
        self.was_cut = True
        return ContextFull(tokens, limit, cause)

    async def _answer(self, asked: Asked, most: int, number: int) -> Answer:
        request, context = asked.request, asked.context
        completion = await self._play.generate(context, most, number, request.stop)
        stop_text = completion.stop_text if completion.stop_text in request.stop else None
        reasoning, text = read_turn(self._renderer, asked.parser, context.tokens, completion, stop_text or "")
        message: Message = {"role": "assistant", "content": text}
        if asked.template.tools and request.reads_calls and not completion.truncated:
            beside, found = asked.parser.calls(text)
            if (calls := [call for call in found if isinstance(call, Call)]) and len(calls) == len(found):
                listed = [{"id": f"call_{uuid4().hex[:24]}"} | call.as_openai() for call in calls]
                message |= {"content": beside.strip(), "tool_calls": listed}
        message = as_text(self._renderer, message | ({"reasoning_content": reasoning} if reasoning else {}))
        own = context.fork(len(context), Transcript([]))  # each of `n` answers needs a copy
        turn = self.history.add(asked.parent, own, completion, message, asked.digests)
        self.sampled += len(completion.tokens)
        self.last, self.was_cut, self.refusal = (asked, turn, text), completion.truncated, None
        return Answer(message, completion.truncated, stop_text, len(context), len(completion.tokens))

    def _extended(
        self, turn: Turn, template: Template, messages: list[Message], images: list[str]
    ) -> Transcript | None:
        history, replies = [*messages[: turn.place], turn.message], messages[turn.place + 1 :]
        known = [one for one in turn.transcript.images if one.start < turn.end]
        added, is_kept = template.after_turn(history, replies, self._images(images[len(known) :]), turn.is_closed)
        context = turn.transcript.fork(turn.end, added)
        if self._play.config.agent_history == "template" and not is_kept():
            return None
        return None if added.images and template.has_stray_placeholder(context) else context

    def _messages(self, given: list[Any]) -> tuple[list[Message], list[str]]:
        """Returns them in the template's form, and their images' URLs. No string in them spells a control token."""
        lifted, images = lift_images({"messages": as_text(self._renderer, given)})
        messages = [
            # Reading decodes JSON, which may have hidden one.
            as_text(self._renderer, one)
            | {"content": PLACEHOLDER.join(as_text(self._renderer, one["content"].split(PLACEHOLDER)))}
            for one in read_messages(lifted["messages"])
        ]
        if not messages:
            raise Refusal("There are no messages.")
        check_count(messages, images)
        urls = [one.get("url") if isinstance(one, dict) else one for one in images]
        if not all(isinstance(url, str) and url.startswith(("data:", "http://", "https://")) for url in urls):
            raise BadRow("bad image", "an image has to be a data URL or a web address. The endpoint reads no files.")
        return messages, list(map(str, urls))

    def _images(self, urls: list[str]) -> list[ImageSpan]:
        return [self._play.stage.image_reader.read(url, Path())[0] for url in urls]
