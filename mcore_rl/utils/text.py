"""Text from users and models: reading it, and showing it so that it stays text."""

import json
from pathlib import Path


def printable(text: str, keep: str = "") -> str:
    """Escapes everything that a terminal might obey, but for the characters in `keep`."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def read_text(path: Path) -> str:
    """Reads a file in UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ending."""
    return path.read_text(json.detect_encoding(path.read_bytes()[:4]))
