"""The environment that answers tool calls."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mcore_rl.data.prompt import Prompt
from mcore_rl.errors import UserError
from mcore_rl.recipe.schema import RolloutConfig
from mcore_rl.rollout.environment import Environment, Start, Step
from mcore_rl.rollout.parser import Call, Malformed, TurnParser
from mcore_rl.rollout.tools.calculator import calculator
from mcore_rl.rollout.tools.tool import FunctionTool, Result, Tool
from mcore_rl.rollout.tools.verl import read_verl_tools
from mcore_rl.utils.calls import CallFailed, TimedOut
from mcore_rl.utils.user_code import resolve

COUNTS = ("tool_calls", "malformed_calls", "unknown_tools", "tool_errors", "tool_timeouts", "cut_outputs")


def load_tools(setting: str) -> list[Tool]:
    if setting.endswith((".yaml", ".yml")):
        tools = read_verl_tools(setting)
    else:
        given = resolve("rollout.tools", setting, {"calculator": [calculator]})
        listed = given if isinstance(given, list | tuple) else [given]
        tools = [one if isinstance(one, Tool) else FunctionTool(one) for one in listed]
    names = [tool.name for tool in tools]
    if not names or len(set(names)) < len(names):
        raise UserError(f"rollout.tools needs at least one tool, each with a name of its own, but has {names}.")
    return tools


class Toolbox(Environment):
    """Whatever goes wrong with a call, the model is told, and the episode goes on."""

    def __init__(self, tools: Sequence[Tool], config: RolloutConfig, parser: TurnParser) -> None:
        self._tools, self._config, self._parser = {tool.name: tool for tool in tools}, config, parser

    async def reset(self, prompt: Prompt) -> Start | None:
        self._prompt = prompt  # it was rendered with the tools' schemas when the data was read
        return None

    async def step(self, text: str, truncated: bool = False) -> Step:
        calls = [] if truncated else self._parser.calls(text)[1]  # a call that was cut short is not run
        counts: Counter[str] = Counter(dict.fromkeys(COUNTS, 0) | {"tool_calls": len(calls)})
        results = await asyncio.gather(*map(self._answer, calls))
        limit = self._config.tool_output_chars

        def cut(content: Any) -> Any:
            if isinstance(content, list):
                return [part | {"text": cut(part["text"])} if "text" in part else part for part in content]
            if len(content) <= limit:
                return content
            counts["cut_outputs"] += 1
            return f"{content[:limit]}\n[cut after {limit} of {len(content)} characters]"

        for result in results:
            counts.update(result.counts)
        messages = [{"role": "tool", "content": cut(result.content)} for result in results]
        for message, call in zip(messages, calls, strict=True):
            if isinstance(call, Call) and call.id:
                message["tool_call_id"] = call.id
        return Step(messages, sum(result.reward for result in results), dict(counts))

    async def _answer(self, call: Call | Malformed) -> Result:
        if isinstance(call, Malformed):
            return Result(f"Error: malformed call: {call.reason}.", counts={"malformed_calls": 1})
        if call.name not in self._tools:
            known = ", ".join(self._tools)
            return Result(f"Error: there is no tool {call.name}. The tools are: {known}.", counts={"unknown_tools": 1})
        try:
            return await self._tools[call.name].run(call.arguments, self._prompt, self._config.tool_timeout)
        except CallFailed as failure:
            kind = "tool_timeouts" if isinstance(failure, TimedOut) else "tool_errors"
            return Result(f"Error: {call.name} {failure}", counts={kind: 1})


def tool_schemas(config: RolloutConfig) -> list[dict] | None:
    """Returns the schemas that an RL run offers in every prompt, and that count towards its length."""
    return [tool.schema for tool in load_tools(config.tools)] if config.tools else None
