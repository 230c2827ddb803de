"""vLLM's newer tool parsers convert a call's arguments again after each piece, to stream them, even in a whole turn.

That takes time quadratic in the call's length, and the result does not use it.
"""

from typing import Any


def apply(parser: Any) -> None:
    """Takes one of vLLM's tool parsers, which can then no longer stream."""
    if hasattr(engine := getattr(parser, "_parser_engine", None), "_stream_arg_deltas"):
        engine._stream_arg_deltas = False  # type: ignore[union-attr]
