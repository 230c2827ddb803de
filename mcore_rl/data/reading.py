"""The state of reading one row: under which rules, and what the user should hear of."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Reading:
    legacy: bool = False
    """Read as release 0.1.0 did, faults included, so that a run which it began goes on with the same tokens."""
    notes: set[str] = field(default_factory=set)
    """Keys of report.NOTES."""
    unread_keys: list[str] = field(default_factory=list)
    """Of messages."""
    from_table: bool = False
    """Whether the row shows signs of having been a table, which gives each object the keys of all others, as nulls."""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """The functions called whose arguments were given as an object, and so may have gained such nulls."""
