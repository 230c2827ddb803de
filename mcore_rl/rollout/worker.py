"""The rollout worker: from a prompt to a group of scored episodes."""

import asyncio
import inspect
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mcore_rl.data.episode import Episode, Group
from mcore_rl.data.images import ImageReader
from mcore_rl.data.problems import BadRow
from mcore_rl.data.prompt import Prompt
from mcore_rl.data.renderer import Renderer
from mcore_rl.data.sample import Sample
from mcore_rl.errors import RunError
from mcore_rl.inference.engine import Completion, Sampling
from mcore_rl.inference.pool import Engines
from mcore_rl.rewards.scorer import Response, Scorer
from mcore_rl.rollout.conversation import Conversation
from mcore_rl.rollout.environment import Environment, Start, Step
from mcore_rl.rollout.parser import TurnParser
from mcore_rl.utils.calls import CallFailed, TimedOut, call
from mcore_rl.utils.event_loop import cancel
from mcore_rl.utils.logs import log
from mcore_rl.utils.watchdog import Overdue, Watchdog

PROBES, PROBE_TOKENS = 4, 32


class _Failed(Exception):
    """The environment has done something that ends its episode. The message is a sentence without its full stop."""


@dataclass
class RolloutWorker:
    pool: Engines
    renderer: Renderer
    image_reader: ImageReader
    parser: TurnParser | None
    scorer: Scorer
    make_environment: Callable[[], Environment]
    watchdog: Watchdog
    max_prompt: int
    keeps_chats: bool = False
    _warned: bool = False

    def __post_init__(self) -> None:
        self.config = self.pool.spec.config

    async def group(self, prompt: Prompt, n: int, sampling: Sampling, key: Sequence[int]) -> Group:
        """Plays and scores `n` episodes. `key` tells this group from all others of the run, and seeds it on a CPU."""
        self.watchdog.working_on(prompt.origin)
        episodes = [Episode(prompt, self.pool.version) for _ in range(n)]
        sampling = replace(sampling, stop_tokens=self.renderer.stop_tokens)
        with self.pool.least_busy() as engine:
            plays = [_Play(self, one, engine, sampling, [*key, index]) for index, one in enumerate(episodes)]
            tasks = [asyncio.create_task(self._attempt(play)) for play in plays]
            try:
                scores = await self.scorer.score_group(prompt, tasks)
            finally:
                await cancel(tasks)
        for episode, score in zip(episodes, scores, strict=True):
            episode.score = score
            episode.dropped = bool(episode.failure or (score.failure and self.scorer.drops_failures))
        return episodes

    async def probe(self, prompt: Prompt, key: Sequence[int]) -> list[Sample]:
        """Samples a few short responses, in which sampler and trainer can be compared at the same weights."""
        sampling = Sampling(min(PROBE_TOKENS, self.config.max_new_tokens), self.config.temperature)

        async def one(index: int) -> Sample:
            conversation = Conversation(self.renderer, self.image_reader, None, prompt)
            tokens, images = conversation.request()
            own = self.pool.seeded(replace(sampling, stop_tokens=self.renderer.stop_tokens), [*key, index])
            conversation.add_turn(await self.pool.generate(engine, tokens, own, images))
            return conversation.samples()[0]

        with self.pool.least_busy() as engine:
            return await asyncio.gather(*map(one, range(PROBES)))

    async def _attempt(self, play: "_Play") -> Response | None:
        """Returns None for an episode that has failed, if `rollout.on_error` lets the run go on."""
        episode, limit = play.episode, self.config.episode_timeout
        try:
            return await self.watchdog.limited(play.run(), limit)
        except Overdue:
            episode.timed_out = True
            episode.failure = f"The episode passed rollout.episode_timeout={limit} while it waited for {play.doing}"
        except _Failed as failure:
            episode.failure = str(failure)
        except BadRow as error:
            episode.failure = f"The environment's messages cannot be used: {error.detail.rstrip('.')}"
        if self.pool.loop.interrupted:
            return None
        said = f"{episode.failure}, on {episode.prompt.origin}."
        if self.config.on_error == "error":
            raise RunError(f"{said} Mend it, or set rollout.on_error=drop.")
        if not self._warned:
            self._warned = True
            log.warning(f"{said} Further failures are counted in rollout/episode_failures, and named in the records.")
        return None


@dataclass
class _Play:
    """One episode in progress."""

    worker: RolloutWorker
    episode: Episode
    engine: int
    sampling: Sampling
    key: list[int]
    doing: str = ""

    async def run(self) -> Response:
        worker, episode, prompt = self.worker, self.episode, self.episode.prompt
        self.environment = await self._ask("constructor", worker.make_environment)
        try:
            await self._begin()
            prompt_text = worker.renderer.decode(self.conversation.context)
            await self._take_turns()
        except BaseException:
            waited_for = self.doing
            with suppress(_Failed, Overdue):  # the first failure is the one to report
                await self._ask("close", self.environment.close)
            self.doing = waited_for
            raise
        await self._ask("close", self.environment.close)
        conversation = self.conversation
        episode.samples, episode.length = conversation.samples(), conversation.length
        if worker.keeps_chats:
            episode.chat = conversation.as_row()
        return {
            "data_source": prompt.data_source,
            "solution_str": episode.text,
            "ground_truth": prompt.ground_truth,
            "extra_info": prompt.extra_info | {"num_turns": len(episode.turn_lengths)},
            "prompt_str": prompt_text,
            "messages": conversation.chat() if worker.parser else None,
            "last_turn": conversation.last_answer,
            "truncated": episode.truncated,
            "last_response": self._last_response,
        }

    async def _begin(self) -> None:
        worker = self.worker
        start = await self._ask("reset", self.environment.reset, self.episode.prompt)
        if not isinstance(start, Start | None):
            raise _Failed(f"The environment's reset has to return a Start or None, not {start!r:.200}")
        self.conversation = Conversation(
            worker.renderer, worker.image_reader, worker.parser, self.episode.prompt, start
        )
        if (length := len(self.conversation.context)) > worker.max_prompt:
            raise BadRow("overlong", f"they come to {length} tokens. Raise data.max_length.")

    async def _take_turns(self) -> None:
        episode, conversation, config = self.episode, self.conversation, self.worker.config
        for turn in range(1, config.max_turns + 1):
            completion = await self._generate(turn)
            step = await self._step(conversation.add_turn(completion), completion.truncated)
            episode.turn_lengths.append(len(completion.tokens))
            episode.turn_rewards.append(float(step.reward))
            episode.counts.update(step.counts)
            episode.truncated = completion.truncated or bool(step.messages)
            if not episode.truncated or (turn == config.max_turns and not completion.truncated):
                return
            limits = config.max_new_tokens, self.worker.pool.spec.context
            if completion.truncated or not conversation.add_replies(step.messages, *limits):
                episode.turn_rewards[-1] += await self._out_of_tokens()
                return
            replies = conversation.messages[-len(step.messages) :]
            episode.text += "".join(f"\n{reply['role']}\n{reply['content']}" for reply in replies) + "\nassistant\n"

    async def _generate(self, turn: int) -> Completion:
        worker, episode, conversation, pool = self.worker, self.episode, self.conversation, self.worker.pool
        room = min(worker.config.max_new_tokens - conversation.length, pool.spec.context - len(conversation.context))
        sampling = pool.seeded(replace(self.sampling, max_tokens=room), [turn, *self.key])
        tokens, images = conversation.request()
        if images and not pool.spec.vision:
            raise RunError(f"An image came in the episode of {episode.prompt.origin}. Set rollout.images=true.")
        self.doing, began = "the engine", time.perf_counter()
        completion = await pool.generate(self.engine, tokens, sampling, images)
        episode.generation_seconds += time.perf_counter() - began
        episode.cached_tokens += completion.cached_tokens
        text = worker.renderer.decode(completion.tokens[: None if completion.truncated else -1])
        episode.text += text
        self._last_response = {"solution_str": text, "prompt_str": worker.renderer.decode(tokens[-16:])}
        return completion

    async def _step(self, text: str, truncated: bool) -> Step:
        step = self.environment.step
        told = "truncated" in inspect.signature(step).parameters
        answer = await self._ask("step", partial(step, truncated=truncated) if told else step, text)
        if not isinstance(answer, Step) or not _is_finite(answer.reward):
            raise _Failed(f"The environment's step has to return a Step with a finite reward, not {answer!r:.200}")
        return answer

    async def _out_of_tokens(self) -> float:
        reward = await self._ask("out_of_tokens", getattr(self.environment, "out_of_tokens", float))
        if not _is_finite(reward):
            raise _Failed(f"The environment's out_of_tokens has to return a finite number, not {reward!r:.200}")
        return float(reward)

    async def _ask(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        self.doing, began = f"the environment's {name}", time.perf_counter()
        try:
            limit = self.worker.config.episode_timeout
            return await call(partial(function, *arguments), {}, limit, self.doing, threaded=False)
        except TimedOut:
            raise Overdue from None
        except CallFailed as failure:
            raise _Failed(f"The environment {failure}") from None
        finally:
            self.episode.environment_seconds += time.perf_counter() - began


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError):
        return False
