"""A tool, and one made from a plain function."""

import inspect
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import pydantic
from PIL.Image import Image

from mcore_rl.calls import call
from mcore_rl.data.prompt import Prompt
from mcore_rl.errors import UserError


@dataclass
class Result:
    content: Any
    reward: float = 0.0
    counts: dict[str, float] = field(default_factory=dict)


class Tool:
    schema: dict[str, Any]
    """In OpenAI's form."""

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    async def run(self, arguments: dict[str, Any], prompt: Prompt, timeout: float) -> Result:
        """Raises CallFailed if the tool does."""
        raise NotImplementedError


class FunctionTool(Tool):
    def __init__(self, function: Callable[..., Any]) -> None:
        if not (inspect.isfunction(function) or inspect.ismethod(function)):
            raise UserError(f"rollout.tools: {function!r} is not a function.")
        try:
            self.schema = _schema(function)
            self._checked = pydantic.validate_call(function)
        except Exception as error:
            raise UserError(f"rollout.tools: cannot describe {function.__name__}: {error}") from None

    async def run(self, arguments: dict[str, Any], prompt: Prompt, timeout: float) -> Result:
        answer = await call(self._checked, arguments, timeout)
        if isinstance(answer, Result):
            return answer
        parts = answer if isinstance(answer, list | tuple) else [answer]
        if any(isinstance(part, Image) for part in parts):
            return Result(with_images(parts))
        return Result(answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=str))


def with_images(parts: Iterable[Any]) -> list[dict[str, Any]]:
    """A message's content, from images and texts."""
    return [
        {"type": "image", "image": one} if isinstance(one, Image) else {"type": "text", "text": str(one)}
        for one in parts
    ]


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    """The one that transformers derives, and so the one served, if the docstring has all that it asks for."""
    from transformers.utils.chat_template_utils import DocstringParsingException, get_json_schema

    try:
        schema = get_json_schema(function)
        schema["function"].pop("return", None)
        return schema
    except DocstringParsingException:
        parameters = inspect.signature(function).parameters
        if untyped := [name for name, parameter in parameters.items() if parameter.annotation is parameter.empty]:
            raise TypeError(f"its argument {untyped[0]} has no type.") from None
        derived = pydantic.TypeAdapter(function).json_schema()  # type: ignore[arg-type]
        derived.pop("additionalProperties", None)
        for described in derived["properties"].values():
            described.pop("title", None)
        summary = {"name": function.__name__, "description": inspect.getdoc(function) or "", "parameters": derived}
        return {"type": "function", "function": summary}
