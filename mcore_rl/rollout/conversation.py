"""The tokens of an episode as it grows. What the model sampled is kept as ids, never tokenised again."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mcore_rl.data.renderer import Renderer
from mcore_rl.data.sample import Sample
from mcore_rl.rollout.engine import Completion

_ANSWER, _REASONING = "\ue000answer\ue000", "\ue000reasoning\ue000"


@dataclass
class _Run:
    """Turns of which each begins with all tokens of the one before."""

    tokens: list[int]
    sampled: list[int] = field(default_factory=list)
    logprobs: list[np.ndarray] = field(default_factory=list)
    routes: np.ndarray | None = None


class Conversation:
    def __init__(
        self, renderer: Renderer, tokens: list[int], messages: list[dict[str, Any]], tools: Any, thinking: bool | None
    ) -> None:
        self.messages = list(messages)
        self._renderer, self._tools, self._thinking = renderer, tools, thinking
        self._runs = [_Run(list(tokens))]
        self._added = 0

    @property
    def context(self) -> list[int]:
        return self._runs[-1].tokens

    @property
    def length(self) -> int:
        """The tokens after the prompt: sampled ones and replies."""
        return self._added

    def add_turn(self, completion: Completion) -> str:
        """Returns the turn's text after its reasoning."""
        run, tokens = self._runs[-1], completion.tokens.tolist()
        opened = self._renderer.decode(run.tokens[-8:], keep_special=True).rstrip().endswith("<think>")
        run.sampled += range(len(run.tokens), len(run.tokens) + len(tokens))
        run.tokens = run.tokens + tokens
        run.logprobs.append(completion.logprobs)
        if (routes := completion.routes) is not None:  # earlier turns keep the experts that they were sampled with
            run.routes = routes if run.routes is None else np.concatenate([run.routes, routes[len(run.routes) :]])
        self._added += len(tokens)

        text = self._renderer.decode(tokens if completion.truncated else tokens[:-1], keep_special=True)
        reasoning, closed, answer = text.partition("</think>")
        if not closed:
            reasoning, answer = (text, "") if opened or text.lstrip().startswith("<think>") else ("", text)
        message = {"role": "assistant", "content": answer.strip()}
        if reasoning := reasoning.strip().removeprefix("<think>").strip():
            message["reasoning_content"] = reasoning
        self.messages.append(message)
        return message["content"]

    def add_replies(self, replies: list[dict[str, Any]], most_added: int, most_context: int) -> bool:
        """Does nothing, and returns False, if they would leave the model no room to answer."""
        replies = [reply | {"content": self._as_text(reply["content"])} for reply in replies]
        *earlier, turn = self.messages
        # The template is shown a stand-in for the turn, to learn what it keeps, and what it puts after it.
        probe = {name: _REASONING for name in turn if name == "reasoning_content"}
        probed = self._render([*earlier, probe | {"role": "assistant", "content": _ANSWER}, *replies])
        kept, _, after = probed.rpartition(_ANSWER)
        suffix = self._renderer.encode(after.partition(self._renderer.end_of_turn)[2]).ids
        extends = kept.startswith(self._render(earlier)) and (not probe or _REASONING in kept)
        tokens = self.context + suffix if extends else self._renderer.encode(self._render(self.messages + replies)).ids
        if self._added + len(suffix) >= most_added or len(tokens) >= most_context:
            return False
        if extends:
            self._runs[-1].tokens = tokens
        else:
            self._runs.append(_Run(tokens))
        self.messages += replies
        self._added += len(suffix)
        return True

    def samples(self) -> list[Sample]:
        samples = []
        for run in self._runs:
            mask = np.zeros(len(run.tokens), bool)
            mask[run.sampled] = True
            data = {"rollout_logprobs": np.concatenate(run.logprobs)}
            samples.append(Sample(np.array(run.tokens), mask, data, routes=run.routes))
        return samples

    def _render(self, messages: list[dict[str, Any]]) -> str:
        return self._renderer.render(messages, self._tools, self._thinking, prompt=True)

    def _as_text(self, content: str) -> str:
        """A zero-width space keeps a reply from spelling a control token, such as the end of its own turn."""
        controls = (token.content for token in self._renderer.tokenizer.added_tokens_decoder.values() if token.special)
        return re.sub("|".join(map(re.escape, controls)), lambda found: f"{found[0][0]}\u200b{found[0][1:]}", content)
