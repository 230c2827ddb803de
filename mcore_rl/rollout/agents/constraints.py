"""What a request demands of its answer's form, as a grammar for the engine."""

import json
from typing import Any

from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.structural_tag_registry import limit_to_single_tool_call
from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar

from mcore_rl.rollout.agents.exchange import Refusal, Request
from mcore_rl.rollout.episode import harmony
from mcore_rl.rollout.episode.parser import HarmonyParser, TurnParser


def constraint_of(request: Request, parser: TurnParser) -> dict[str, Any] | None:
    """Returns the arguments of vLLM's `StructuredOutputsParams`. A grammar that it cannot compile is refused."""
    if not request.forced_tool and request.schema is None:
        return None
    if isinstance(parser, HarmonyParser):
        constraint = harmony.constraint_for(_callable(request), None if request.forced_tool else request.schema)
    elif request.forced_tool:
        constraint = {"structural_tag": json.dumps(_calls(request, request.forced_tool, parser).model_dump())}
    elif request.tools and request.reads_calls:  # the model may still call a tool on the way to its answer
        answer = {"type": "json_schema", "json_schema": request.schema}
        either = {"type": "or", "elements": [_calls(request, "required", parser).model_dump()["format"], answer]}
        constraint = harmony.as_constraint(either)
    else:
        constraint = {"json": json.dumps(request.schema)}
    try:
        validate_xgrammar_grammar(SamplingParams(structured_outputs=StructuredOutputsParams(**constraint)))
    except Exception as error:
        raise Refusal(f"The engine cannot follow this schema: {str(error)[:500]}") from None
    return constraint


def _callable(request: Request) -> list[Any]:
    tools = request.tools if request.tools and request.reads_calls else []
    if not isinstance(request.forced_tool, dict):
        return tools
    return [tool for tool in tools if tool["function"]["name"] == request.forced_tool["function"]["name"]]


def _calls(request: Request, choice: Any, parser: TurnParser) -> Any:
    chat = ChatCompletionRequest(messages=[], tools=request.tools, tool_choice=choice)
    if (tag := parser.tool_parser.get_structural_tag(chat)) is None:
        raise Refusal("vLLM has no grammar for this model's tool calls. Set tool_choice to auto, and give no schema.")
    return tag if request.parallel_calls else limit_to_single_tool_call(tag)
