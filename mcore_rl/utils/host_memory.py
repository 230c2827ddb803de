"""The memory that this job may use. Containers and schedulers limit it by control groups, which psutil does not see."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller, for versions 2 and 1."""


def total_bytes(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits(root))])


def available_bytes(root: Path = Path("/")) -> int:
    """The page cache counts as available."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _limits(root))])


def _limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yields the limit and the use of each group that contains this process and has a limit."""
    own = root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controller, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents) if controller in LIMIT_FILES else ():
            folder = root / "sys/fs/cgroup" / controller / group.relative_to("/")
            with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                limit = int((folder / LIMIT_FILES[controller]).read_text())
                used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield limit, sum(int(used.get(name, 0)) for name in ("anon", "shmem", "total_rss"))
