"""One reward function, called as verl calls `compute_score`."""

import asyncio
import copy
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mcore_rl.calls import CallFailed, Processes, call
from mcore_rl.errors import UserError
from mcore_rl.recipe.schema import RewardConfig
from mcore_rl.rewards.built_in import BUILT_IN
from mcore_rl.user_code import resolve

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info", "prompt_str")
"""A function takes any of these or, to score a whole group in one call, lists under the same names with an s."""


@dataclass
class Score:
    value: float = 0.0
    details: dict[str, float] = field(default_factory=dict)
    failure: str | None = None


class RewardFunction:
    def __init__(self, key: str, name: str, config: RewardConfig) -> None:
        self.name, self._timeout = name, config.timeout
        load: Callable[[], Any] = partial(resolve, key, name, BUILT_IN, "compute_score")
        self._function = load()
        if not callable(self._function):
            raise UserError(f"{key}: {name} is not a function.")
        parameters = inspect.signature(self._function).parameters
        self.batched = "solution_strs" in parameters
        offered = {argument + "s" * self.batched: argument for argument in ARGUMENTS}
        try:
            takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            self._arguments = {given: own for given, own in offered.items() if takes_any or given in parameters}
            inspect.signature(self._function).bind(**self._arguments)
        except TypeError as error:
            raise UserError(f"{key}: {name} is called by keyword with {', '.join(offered)}, but: {error}.") from None

        # math-verify bounds its work with SIGALRM, which only a main thread may use.
        apart = (config.processes or name == "math") and not inspect.iscoroutinefunction(self._function)
        self._processes = Processes(load) if apart else None
        cores = len(os.sched_getaffinity(0))
        self._slots = asyncio.Semaphore(min(config.concurrency, cores) if apart else config.concurrency)

    async def __call__(self, responses: Sequence[Mapping[str, Any]]) -> list[Score]:
        """Each response has all of ARGUMENTS. Unless the function is `batched`, there is only one."""
        columns = {given: [copy.deepcopy(one[own]) for one in responses] for given, own in self._arguments.items()}
        arguments = columns if self.batched else {name: column[0] for name, column in columns.items()}
        try:
            async with self._slots:
                if self._processes:
                    result = await self._processes.call(arguments, self._timeout)
                else:
                    result = await call(self._function, arguments, self._timeout)
            if not self.batched:
                return [_read(result)]
            if not hasattr(result, "__len__") or isinstance(result, Mapping) or len(result) != len(responses):
                raise CallFailed(f"returned {result!r:.80}, not a list of {len(responses)} scores")
            return [_read(one) for one in result]
        except CallFailed as error:
            return [Score(failure=f"The reward function {self.name} {error}") for _ in responses]

    def close(self) -> None:
        if self._processes:
            self._processes.close()


def _read(result: Any) -> Score:
    fields = result if isinstance(result, Mapping) else {"score": result}
    numbers = {str(name): number for name, value in fields.items() if (number := _as_number(value)) is not None}
    if "score" not in numbers:
        raise CallFailed(f"returned {result!r:.80}, not a finite number or a dict with one under 'score'")
    return Score(numbers.pop("score"), numbers)


def _as_number(value: Any) -> float | None:
    try:
        return float(value) if hasattr(value, "__float__") and math.isfinite(value) else None
    except (TypeError, ValueError, RuntimeError, OverflowError):  # an array or tensor of several
        return None
