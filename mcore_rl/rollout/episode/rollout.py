"""One episode in progress: what is the same whether an environment answers the model, or an agent asks it."""

import asyncio
import time
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from mcore_rl.data.encoding.marks import HARMONY
from mcore_rl.data.episode import Episode
from mcore_rl.data.formats.messages import Message
from mcore_rl.data.images import ImageReader
from mcore_rl.data.renderer import Renderer
from mcore_rl.errors import RunError
from mcore_rl.inference.engine import Completion, Sampling
from mcore_rl.inference.pool import Engines
from mcore_rl.inference.stops import StopTexts
from mcore_rl.recipe import RolloutConfig
from mcore_rl.rewards.scorer import Response
from mcore_rl.rollout.episode import harmony
from mcore_rl.rollout.episode.template import Template, opens_reasoning
from mcore_rl.rollout.episode.transcript import Transcript
from mcore_rl.rollout.failures import Failed, is_outage
from mcore_rl.rollout.records import thumbnails
from mcore_rl.utils.calls import CallFailed, TimedOut, call
from mcore_rl.utils.event_loop import in_thread
from mcore_rl.utils.watchdog import Overdue


@dataclass
class RolloutContext:
    """What all episodes of a worker have in common."""

    pool: Engines
    renderer: Renderer
    image_reader: ImageReader
    max_prompt: int
    keeps_rows: bool
    """Whether each episode is recorded as a row for SFT."""
    is_only_reward: Callable[[str], bool] = lambda source: False
    """Whether, for a data source, an agent's own return value is all that there is to learn from."""


@dataclass
class Rollout(ABC):
    shared: RolloutContext
    config: RolloutConfig
    """As the episode's data source has it."""
    episode: Episode
    engine: int
    sampling: Sampling
    key: list[int]

    def __post_init__(self) -> None:
        self.doing, self._began = "", time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @abstractmethod
    async def run(self) -> None:
        """Takes the episode's turns. `rollout.episode_timeout` limits this part."""

    @abstractmethod
    async def result(self) -> Response:
        """Fills the episode in, as far as it got, and returns what the reward function is told of it."""

    @abstractmethod
    def so_far(self) -> tuple[Sequence[Transcript], list[Message]]:
        """The transcripts that have a turn, and the messages."""

    async def close(self) -> None:  # noqa: B027
        """Called after all else, however the episode has ended."""

    async def conclude_group(self, rollouts: Sequence[Self]) -> None:  # noqa: B027
        """Called on the first of a group's finished episodes, with all of those."""

    async def generate(
        self, context: Transcript, most: int, turn: int, stop: Sequence[str] = (), constraint: dict | None = None
    ) -> Completion:
        """A `constraint` holds for what follows the reasoning."""
        pool, renderer, episode = self.shared.pool, self.shared.renderer, self.episode
        if context.images and not pool.spec.vision:
            raise RunError(f"An image came in the episode of {episode.prompt.origin}. Set rollout.images=true.")
        texts, most = (*stop, *self.config.stop), min(most, self.config.max_turn_tokens or most)
        stops = StopTexts(texts, renderer.folder, renderer.trusts_remote_code) if texts else None
        tokens, images = context.request()

        async def sample(prompt: list[int], most: int, stops: StopTexts | None, **options: Any) -> Completion:
            sampling, began = replace(self.sampling, max_tokens=most, stop=stops, **options), time.perf_counter()
            completion = await pool.generate(self.engine, prompt, pool.seeded(sampling, [turn, *self.key]), images)
            episode.generation_seconds += time.perf_counter() - began
            episode.cached_tokens += completion.cached_tokens
            decode = partial(renderer.decode, keep_special=True)
            found = stops and stops.first(completion.content.tolist(), decode)
            return completion.ending_at(*found) if found else completion

        async def until(text: str, before: list[int], most: int) -> Completion:
            return await sample(tokens + before, most, StopTexts((text,), renderer.folder, renderer.trusts_remote_code))

        marks, opening = renderer.dialect.marks, None
        if constraint and marks is HARMONY:  # gpt-oss opens its reasoning itself, if it has any
            header = await until(harmony.BODY, [], min(most, len(marks.opening)))
            if renderer.decode(header.tokens, keep_special=True) == marks.opening and len(header.tokens) < most:
                opening, constraint = header, harmony.after_reasoning(constraint)
        if not (constraint and (opening or opens_reasoning(renderer, tokens))):
            return await sample(tokens, most, stops, constraint=constraint)
        opened = opening.tokens.tolist() if opening else []
        thought = await until(marks.closing, opened, most - len(opened))
        thought = opening.followed_by(thought) if opening else thought
        if not thought.stop_text or len(thought.tokens) == most:  # it has ended without an answer
            return replace(thought, truncated=True, stop_text=None)
        left = most - len(thought.tokens)
        return thought.followed_by(await sample(tokens + thought.tokens.tolist(), left, stops, constraint=constraint))

    async def call_user(self, who: str, function: Callable[[], Any], threaded: bool = False) -> Any:
        try:
            return await call(function, {}, None if threaded else self.config.episode_timeout, self.doing, threaded)
        except TimedOut:
            raise Overdue from None
        except CallFailed as failure:
            raise Failed(f"{who} {failure}", by_policy=not is_outage(failure)) from failure
        except asyncio.CancelledError:
            if self.shared.pool.loop.interrupted or getattr(asyncio.current_task(), "cancelling", int)():
                raise
            raise Failed(f"{who} raised CancelledError") from None

    async def finish(
        self, transcripts: Sequence[Transcript], template: Template, messages: list[Message], sampled: Container[int]
    ) -> Response:
        """`messages` are those of the last transcript, and `sampled` has the places of the model's own."""
        episode, prompt, decode, last = self.episode, self.episode.prompt, self.shared.renderer.decode, transcripts[-1]
        episode.samples = [one.sample() for one in transcripts if any(map(len, one.logprobs))]
        episode.turn_lengths = [len(logprobs) for one in transcripts for logprobs in one.logprobs]
        sampled_tokens = sum(len(turn) for one in transcripts for turn in one.turns)
        episode.constrained_tokens = sampled_tokens - sum(episode.turn_lengths)
        episode.chat = {"messages": messages}
        if self.shared.keeps_rows:
            episode.chat = _as_row(messages, sampled, template, last)
        elif last.images:
            episode.chat["thumbnails"] = await in_thread(partial(thumbnails, last.images))
        turn = last.turns[-1]
        said = last.tokens[turn.start : turn.stop - (last.tokens[turn.stop - 1] in self.sampling.stop_tokens)]
        return {
            "data_source": prompt.data_source,
            "solution_str": episode.text,
            "ground_truth": prompt.ground_truth,
            "extra_info": prompt.extra_info | {"num_turns": len(episode.turn_lengths)},
            "prompt_str": decode(transcripts[0].tokens[: transcripts[0].turns[0].start]),
            "messages": messages,
            "truncated": episode.truncated,
            "failure": episode.failure,
            "last_response": {
                "solution_str": decode(said),
                "prompt_str": decode(last.tokens[max(0, turn.start - 16) : turn.start]),
            },
        }


def _as_row(messages: list[Message], sampled: Container[int], template: Template, last: Transcript) -> dict[str, Any]:
    """Returns a row on which SFT trains the sampled turns, and no others."""
    weighted = [
        one | {"weight": 0} if one["role"] == "assistant" and place not in sampled else one
        for place, one in enumerate(messages)
    ]
    sources = [image.source for image in last.images]
    images = [one if isinstance(one, str) else "data:;base64," + b64encode(one).decode() for one in sources]
    row = {
        "messages": weighted,
        "tools": template.tools,
        "enable_thinking": template.thinking,
        "chat_template_kwargs": template.renderer.options or None,
        "images": images or None,
    }
    return {name: value for name, value in row.items() if value is not None}
