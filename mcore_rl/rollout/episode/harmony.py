"""Reading and constraining a turn of gpt-oss, which is a list of messages, each in a channel.

vLLM's own reader takes only the ids of one vocabulary, which it downloads.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

START, BODY, END = "<|start|>assistant", "<|message|>", "<|end|>"


class Part(NamedTuple):
    channel: str
    recipient: str
    """The tool that it calls, if any."""
    body: str
    text: str


def parts_of(turn: str) -> Iterator[Part]:
    """Text without a header, as after a prefill, is in the final channel."""
    for text in filter(None, (one.removeprefix(START) for one in turn.split(END))):
        header, found, body = text.partition(BODY)
        if not found:  # a header that was cut off has no text
            header, body = (text, "") if re.match(r"<\|channel\|>| to=", text) else ("", text)
        channel, recipient = re.search(r"<\|channel\|>(\w*)", header), re.search(r"\bto=([^\s<]+)", header)
        yield Part(channel[1] if channel else "final", recipient[1] if recipient else "", body, text)


def split(turn: str) -> tuple[str, str]:
    """Returns the reasoning, and the rest, in which calls keep their headers."""
    parts = list(parts_of(turn))
    thoughts = [part.body for part in parts if part.channel == "analysis" and not part.recipient]
    others = [
        part.text if part.recipient else part.body for part in parts if part.recipient or part.channel != "analysis"
    ]
    return "\n".join(thoughts).strip(), (END if any(part.recipient for part in parts) else "\n").join(others)


def constraint_for(tools: list[dict[str, Any]], schema: dict[str, Any] | None) -> dict[str, str]:
    """For one message: a call of one of the tools or, with a schema, an answer that follows it."""
    forms = {
        f" to=functions.{tool['name']}<|channel|>commentary json": tool.get("parameters") or {"type": "object"}
        for tool in (one["function"] for one in tools)
    }
    if schema is not None:
        forms["<|channel|>final"] = schema
    choices = [_behind(header + BODY, {"type": "json_schema", "json_schema": form}) for header, form in forms.items()]
    return as_constraint({"type": "or", "elements": choices})


def after_reasoning(constraint: dict[str, str]) -> dict[str, str]:
    """The prompt has opened only a turn's first message."""
    return as_constraint(_behind(START, json.loads(constraint["structural_tag"])["format"]))


def _behind(text: str, rest: dict[str, Any]) -> dict[str, Any]:
    return {"type": "sequence", "elements": [{"type": "const_string", "value": text}, rest]}


def as_constraint(form: dict[str, Any]) -> dict[str, str]:
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": form})}
