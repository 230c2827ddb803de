"""Anthropic's content parts, as OpenAI's messages. There, calls and their results are parts of a turn's content."""

from typing import Any

CALL, RESULT, HIDDEN = "tool_use", "tool_result", "redacted_thinking"


def unfolded(item: Any) -> list[Any]:
    """Returns the messages that one stands for: a turn's results come first, each as a message of its own."""
    parts = item.get("content") if isinstance(item, dict) else None
    if not isinstance(parts, list) or not any(_kind(part) in (CALL, RESULT, HIDDEN) for part in parts):
        return [item]
    results = [
        {"role": "tool", "content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
        for part in parts
        if _kind(part) == RESULT
    ]
    calls = [part for part in parts if _kind(part) == CALL]
    rest = [part for part in parts if _kind(part) not in (CALL, RESULT, HIDDEN)]
    turn = item | {"content": rest} | ({"tool_calls": calls} if calls else {})
    return results + [turn] * bool(rest or calls or not results)


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None
