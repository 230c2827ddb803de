"""What answers the model between its turns."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mcore_rl.data.prompt import Prompt


@dataclass
class Start:
    """A chat to begin with, in place of the prompt's own."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


@dataclass
class Step:
    messages: list[dict[str, Any]] = field(default_factory=list)
    """The replies, with role `user` or `tool`. Without any, the episode is over."""
    reward: float = 0.0
    """For the turn just taken. It adds to the reward function's."""
    counts: dict[str, float] = field(default_factory=dict)
    """Summed over a step's episodes, and logged under `environment/`."""


class Environment:
    """One is made, without arguments, for each episode. This one ends it after the first turn."""

    async def reset(self, prompt: Prompt) -> Start | None:
        return None

    async def step(self, text: str) -> Step:
        """Answers the model's turn, which comes without its reasoning.

        A turn that the token limit cut short comes here too. A `step` that has an argument `truncated` is told which.
        """
        return Step()

    async def out_of_tokens(self) -> float:
        """Returns a further reward for an episode that the token limit ends, in a turn or before the next."""
        return 0.0

    async def close(self) -> None:
        """Called however the episode ends."""


def telling_truncated(step: Callable[..., Any], truncated: bool) -> Callable[..., Any]:
    return partial(step, truncated=truncated) if "truncated" in inspect.signature(step).parameters else step
