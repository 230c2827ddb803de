"""The calls in a model's turn: Qwen3.5's XML, or the JSON of earlier models."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_BLOCK = re.compile(r"<tool_call>(.*?)(</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""The template writes values with Python's `str`, so that is how a model has learnt them."""


@dataclass
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass
class Malformed:
    reason: str


def parse_calls(text: str, schemas: Mapping[str, dict[str, Any]]) -> list[Call | Malformed]:
    calls: list[Call | Malformed] = []
    for body, closing in _BLOCK.findall(text):
        try:
            if not closing:
                raise ValueError("</tool_call> is missing")
            calls.append(_from_json(body) if body.lstrip().startswith("{") else _from_xml(body.strip(), schemas))
        except (ValueError, RecursionError) as error:
            calls.append(Malformed(str(error)))
    return calls


def _from_json(body: str) -> Call:
    call = json.loads(body)
    arguments = call.get("arguments", {})
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(call.get("name"), str) or not isinstance(arguments, dict):
        raise ValueError('it needs a "name" and an object of "arguments"')
    return Call(call["name"], arguments)


def _from_xml(body: str, schemas: Mapping[str, dict[str, Any]]) -> Call:
    if not (function := _FUNCTION.fullmatch(body)) or _PARAMETER.sub("", function[2]).strip():
        raise ValueError("expected <function=NAME><parameter=KEY>VALUE</parameter></function>")
    name, pairs = function[1].strip(), [(key.strip(), text) for key, text in _PARAMETER.findall(function[2])]
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a parameter is given twice")
    properties = schemas.get(name, {}).get("function", {}).get("parameters", {}).get("properties", {})
    return Call(name, {key: _typed(key, text, properties.get(key, {})) for key, text in pairs})


def _typed(key: str, text: str, schema: dict[str, Any]) -> Any:
    """XML has only text. It stays text where the schema allows nothing else."""
    kinds = {"null"} if schema.get("nullable") else set()
    for option in (schema, *schema.get("anyOf", ())):
        kind = option.get("type", "object" if "$ref" in option else [])
        kinds |= {kind} if isinstance(kind, str) else set(kind)
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        value = text
    found = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
    if (kind := found.get(type(value))) in kinds or (kind == "integer" and "number" in kinds):
        return value
    if kinds and "string" not in kinds:
        raise ValueError(f"{key} must be of type {' or '.join(sorted(kinds))}")
    return text
