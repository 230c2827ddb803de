"""The tokens of an episode as it grows. What the model sampled is kept as ids, never tokenised again."""

from base64 import b64encode
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mcore_rl.data.images import PAD, PLACEHOLDER, ImageReader, check_count, expand, lift_images
from mcore_rl.data.messages import read_messages, read_tools
from mcore_rl.data.prompt import Prompt
from mcore_rl.data.renderer import Renderer
from mcore_rl.data.sample import ImageSpan, Sample
from mcore_rl.inference.engine import Completion
from mcore_rl.rollout.environment import Start
from mcore_rl.rollout.parser import Call, TurnParser

_ANSWER, _REASONING = "\ue000answer\ue000", "\ue000reasoning\ue000"


@dataclass
class _Run:
    """Turns of which each begins with all tokens of the one before."""

    tokens: list[int]
    images: list[ImageSpan]
    sampled: list[int] = field(default_factory=list)
    logprobs: list[np.ndarray] = field(default_factory=list)
    routes: np.ndarray | None = None


class Conversation:
    def __init__(
        self,
        renderer: Renderer,
        image_reader: ImageReader,
        parser: TurnParser | None,
        prompt: Prompt,
        start: Start | None = None,
    ) -> None:
        """Without a parser, a turn's reasoning is not told from its answer. A single turn's tokens do not need that."""
        self._renderer, self._image_reader, self._parser = renderer, image_reader, parser
        self._thinking, self.last_answer = prompt.enable_thinking, ""
        self.messages, self._tools, self._added = list(prompt.messages), prompt.tools, 0
        self._runs = [_Run(list(prompt.tokens), prompt.images)]
        if start:
            # Messages that come from the prompt have their images' places already.
            lifted, given = lift_images({"messages": start.messages})
            self.messages, self._tools = read_messages(lifted["messages"]), read_tools(start.tools)
            kept = sum(one["content"].count(PLACEHOLDER) for one in self.messages) - len(given)
            images = prompt.images[:kept] + self._read(given)
            check_count(self.messages, images)
            self._runs = [self._run_of(self._render(self.messages), images)]
        self._given = len(self.messages)

    def request(self) -> tuple[list[int], list[ImageSpan]]:
        """The context as vLLM takes it, with one token for each image."""
        tokens, images = list(self.context), self._runs[-1].images
        for image in reversed(images):
            del tokens[image.start + 1 : image.start + image.size]
        return tokens, images

    @property
    def context(self) -> list[int]:
        return self._runs[-1].tokens

    @property
    def length(self) -> int:
        """The tokens after the prompt: sampled ones and replies."""
        return self._added

    def add_turn(self, completion: Completion) -> str:
        """Adds what the model sampled, and returns its text after the reasoning."""
        run, tokens = self._runs[-1], completion.tokens.tolist()
        opened = self._renderer.decode(run.tokens[-8:], keep_special=True).rstrip().endswith("<think>")
        run.sampled += range(len(run.tokens), len(run.tokens) + len(tokens))
        run.tokens = run.tokens + tokens
        run.logprobs.append(completion.logprobs)
        if (routes := completion.routes) is not None:  # earlier turns keep the experts that they were sampled with
            run.routes = routes if run.routes is None else np.concatenate([run.routes, routes[len(run.routes) :]])
        self._added += len(tokens)

        text = self._renderer.decode(tokens if completion.truncated else tokens[:-1], keep_special=True)
        reasoning, self.last_answer = self._parser.split(text, opened) if self._parser else ("", text)
        message = {"role": "assistant", "content": self.last_answer} | (
            {"reasoning_content": reasoning} if reasoning else {}
        )
        self.messages.append({name: self._as_text(text) for name, text in message.items()})
        return self.last_answer

    def add_replies(self, replies: list[dict[str, Any]], most_added: int, most_context: int) -> bool:
        """Does nothing, and returns False, if they would leave the model no room to answer."""
        lifted, given = lift_images(
            {"messages": [reply | {"content": self._as_text(reply["content"])} for reply in replies]}
        )
        replies, images = [read_messages([reply])[0] for reply in lifted["messages"]], self._read(given)
        *earlier, turn = self.messages
        # The template is shown a stand-in for the turn, to learn what it keeps, and what it puts after it.
        probe = {name: _REASONING for name in turn if name == "reasoning_content"}
        probed = self._render([*earlier, probe | {"role": "assistant", "content": _ANSWER}, *replies])
        kept, _, after = probed.rpartition(_ANSWER)
        added, run = self._run_of(after.partition(self._renderer.end_of_turn)[2], images), self._runs[-1]
        if extends := kept.startswith(self._render(earlier)) and (not probe or _REASONING in kept):
            moved = [replace(one, start=one.start + len(run.tokens)) for one in added.images]
            run = replace(run, tokens=run.tokens + added.tokens, images=run.images + moved)
        else:
            run = self._run_of(self._render(self.messages + replies), run.images + images)
        if self._added + len(added.tokens) >= most_added or len(run.tokens) >= most_context:
            return False
        if images and run.tokens.count(self._pad) != sum(one.size for one in run.images):
            return False  # the model has sampled a placeholder, which vLLM would take for the new image's
        self._runs[len(self._runs) - extends :] = [run]
        self.messages += replies
        self._added += len(added.tokens)
        return True

    def samples(self) -> list[Sample]:
        samples = []
        for run in self._runs:
            mask = np.zeros(len(run.tokens), bool)
            mask[run.sampled] = True
            data = {"rollout_logprobs": np.concatenate(run.logprobs)}
            samples.append(Sample(np.array(run.tokens), mask, data, routes=run.routes, images=run.images))
        return samples

    def chat(self) -> list[dict[str, Any]]:
        """Returns all messages in OpenAI's form, with the model's calls as `tool_calls`."""
        return self.messages[: self._given] + list(map(self._with_calls, self.messages[self._given :]))

    def as_row(self) -> dict[str, Any]:
        """Returns the episode as a row on which SFT trains the sampled turns, and no others."""
        messages = self.chat()
        messages[: self._given] = [
            one | {"weight": 0} if one["role"] == "assistant" else one for one in messages[: self._given]
        ]
        sources = [image.source for image in self._runs[-1].images]
        images = [one if isinstance(one, str) else "data:;base64," + b64encode(one).decode() for one in sources]
        row = {"messages": messages, "tools": self._tools, "enable_thinking": self._thinking, "images": images or None}
        return {name: value for name, value in row.items() if value is not None}

    def _with_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        if not (self._parser and self._tools and message["role"] == "assistant"):
            return message
        text, calls = self._parser.calls(message["content"])
        if not calls or not all(isinstance(call, Call) for call in calls):
            return message
        return message | {"content": text, "tool_calls": [call.as_openai() for call in calls if isinstance(call, Call)]}

    def _render(self, messages: list[dict[str, Any]]) -> str:
        return self._renderer.render(messages, self._tools, self._thinking, prompt=True)

    @property
    def _pad(self) -> int:
        return self._renderer.encode(PAD).ids[0]

    def _read(self, given: list[Any]) -> list[ImageSpan]:
        return [self._image_reader.read(one, Path())[0] for one in given]

    def _run_of(self, text: str, images: list[ImageSpan]) -> _Run:
        tokens = self._renderer.encode(text).ids
        if not images:
            return _Run(tokens, [])
        sample = expand(Sample(np.array(tokens), np.zeros(len(tokens), bool)), self._pad, images)
        return _Run(sample.tokens.tolist(), sample.images)

    def _as_text(self, content: Any) -> Any:
        """A zero-width space keeps a reply from spelling a control token, such as the end of its own turn."""
        if isinstance(content, list):
            return [self._as_text(part) for part in content]
        if not isinstance(content, str):
            return (
                content | {"text": self._as_text(content["text"])}
                if isinstance(content, dict) and "text" in content
                else content
            )
        return self._renderer.control_tokens.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", content)
