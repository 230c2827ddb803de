"""Defect: vLLM's newer parsers are made for streams, and take quadratic time over a whole turn, in two ways.

They convert a call's arguments again after each piece, though the result does not use that. And their lexer copies the
rest of its input after each tag, so here it gets a long turn in pieces.
"""

from typing import Any

PIECE = 4096


def apply(parser: Any) -> None:
    """Takes one of vLLM's tool or reasoning parsers, which can then no longer stream."""
    engine: Any = getattr(parser, "_parser_engine", None)
    if not hasattr(engine, "_stream_arg_deltas"):
        return
    engine._stream_arg_deltas = False
    feed = engine._engine._lexer.feed

    def in_pieces(text: str) -> list[Any]:
        return [token for start in range(0, len(text), PIECE) for token in feed(text[start : start + PIECE])]

    engine._engine._lexer.feed = in_pieces
