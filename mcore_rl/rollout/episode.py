"""From a prompt to a group of scored episodes."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mcore_rl.calls import CallFailed, call
from mcore_rl.data.images import Pictures
from mcore_rl.data.problems import BadRow
from mcore_rl.data.prompt import Prompt
from mcore_rl.data.renderer import Renderer
from mcore_rl.data.sample import Sample
from mcore_rl.errors import RunError
from mcore_rl.recipe import Recipe
from mcore_rl.rewards.function import Score
from mcore_rl.rewards.scorer import Scorer
from mcore_rl.rollout.conversation import Conversation
from mcore_rl.rollout.environment import Environment, Step
from mcore_rl.rollout.pool import Engines


@dataclass
class Episode:
    prompt: Prompt
    version: int
    """Of the weights at its start."""
    samples: list[Sample] = field(default_factory=list)
    text: str = ""
    """All that follows the prompt."""
    length: int = 0
    """Its tokens, replies included."""
    turn_lengths: list[int] = field(default_factory=list)
    turn_rewards: list[float] = field(default_factory=list)
    truncated: bool = False
    cached_tokens: int = 0
    generation_seconds: float = 0.0
    environment_seconds: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    score: Score = field(default_factory=Score)

    @property
    def reward(self) -> float:
        return self.score.value + sum(self.turn_rewards)


@dataclass
class Player:
    recipe: Recipe
    renderer: Renderer
    pictures: Pictures
    engines: Engines
    scorer: Scorer
    make_environment: Callable[[], Environment]
    context: int
    """The most tokens that an engine takes."""

    async def group(self, prompt: Prompt, n: int, sampling: dict[str, Any], key: Sequence[int]) -> list[Episode]:
        """`key` tells this group from all others of the run, and seeds it where seeds cost no speed: on CPU."""
        episodes = [Episode(prompt, self.engines.version) for _ in range(n)]
        with self.engines.least_busy() as engine:
            plays = [self._play(episode, engine, sampling, [*key, index]) for index, episode in enumerate(episodes)]
            tasks = [asyncio.create_task(play) for play in plays]
            try:
                scores = await self.scorer.score_group(prompt, tasks)
            finally:
                await cancel(tasks)
        for episode, score in zip(episodes, scores, strict=True):
            episode.score = score
        return episodes

    async def _play(self, episode: Episode, engine: int, sampling: dict[str, Any], key: list[int]) -> dict[str, Any]:
        """Returns the reward function's arguments."""
        prompt = episode.prompt
        environment = await self._ask(episode, self.make_environment)
        try:
            conversation = await self._begin(episode, environment)
            prompt_text = self.renderer.decode(conversation.context)
            await self._take_turns(episode, conversation, environment, engine, sampling, key)
        except BadRow as error:
            raise RunError(f"The environment's messages for {prompt.origin} cannot be used: {error.detail}") from None
        finally:
            await self._ask(episode, environment.close)
        episode.samples, episode.length = conversation.samples(), conversation.length
        return {
            "data_source": prompt.data_source,
            "solution_str": episode.text,
            "ground_truth": prompt.ground_truth,
            "extra_info": prompt.extra_info | {"num_turns": len(episode.turn_lengths)},
            "prompt_str": prompt_text,
        }

    async def _begin(self, episode: Episode, environment: Environment) -> Conversation:
        start = await self._ask(episode, environment.reset, episode.prompt)
        conversation = Conversation(self.renderer, self.pictures, episode.prompt, start)
        if len(conversation.context) > self.recipe.data.max_length:
            raise BadRow("overlong", f"they come to {len(conversation.context)} tokens. Raise data.max_length.")
        return conversation

    async def _take_turns(
        self,
        episode: Episode,
        conversation: Conversation,
        environment: Environment,
        engine: int,
        sampling: dict[str, Any],
        key: list[int],
    ) -> None:
        config = self.recipe.rollout
        for turn in range(1, config.max_turns + 1):
            room = min(config.max_new_tokens - conversation.length, self.context - len(conversation.context))
            request = sampling | {"max_tokens": room, "stop_token_ids": self.renderer.stop_tokens}
            if not self.engines.on_gpu:
                request["seed"] = int(np.random.SeedSequence([self.recipe.train.seed, turn, *key]).generate_state(1)[0])
            began = time.perf_counter()
            tokens, images = conversation.request()
            if images and not self.engines.sees:
                raise RunError(f"An image came in the episode of {episode.prompt.origin}. Set rollout.images=true.")
            completion = await self.engines.generate(engine, tokens, request, images)
            episode.generation_seconds += time.perf_counter() - began
            episode.cached_tokens += completion.cached_tokens
            episode.truncated = completion.truncated
            episode.text += self.renderer.decode(completion.tokens[: None if completion.truncated else -1])
            answer = conversation.add_turn(completion)

            step = Step() if completion.truncated else await self._ask(episode, environment.step, answer)
            if not isinstance(step, Step) or not math.isfinite(step.reward):
                raise RunError(f"The environment's step has to return a Step with a finite reward, not {step!r:.200}.")
            episode.turn_lengths.append(len(completion.tokens))
            episode.turn_rewards.append(float(step.reward))
            episode.counts.update(step.counts)
            if not step.messages:
                return
            if turn == config.max_turns or not conversation.add_replies(
                step.messages, config.max_new_tokens, self.context
            ):
                episode.truncated = True
                return
            replies = conversation.messages[-len(step.messages) :]
            episode.text += "".join(f"\n{reply['role']}\n{reply['content']}" for reply in replies) + "\nassistant\n"

    async def _ask(self, episode: Episode, function: Callable[..., Any], *arguments: Any) -> Any:
        async def invoke() -> Any:
            answer = function(*arguments)
            return await answer if asyncio.iscoroutine(answer) else answer

        began = time.perf_counter()
        try:
            return await call(invoke, {}, None)
        except CallFailed as failure:
            raise RunError(f"The environment {failure}, on {episode.prompt.origin}.") from None
        finally:
            episode.environment_seconds += time.perf_counter() - began


async def cancel(tasks: Sequence[asyncio.Task[Any]]) -> None:
    """Returns once all have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
