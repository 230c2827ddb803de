"""What each process of a job has sent, received and held, read from Linux and from a hook in Ray's serialiser."""

import os
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

FOLDER = "MCORE_RL_COUNTERS"
OWN = ("object bytes", "objects", "gradient bytes", "gradient segments")
"""What a process counts for itself, in a file that is named by its id."""


def _own(pid: int, mode: Any = "r+") -> np.ndarray:
    return np.memmap(Path(os.environ[FOLDER], str(pid)), np.int64, mode, shape=len(OWN))


def count_objects() -> None:
    """Counts what this process writes into Ray's objects and reads from them. Shared memory passes no socket."""
    from ray._private.serialization import SerializationContext as Context

    counts, serialize, deserialize = _own(os.getpid(), "w+"), Context.serialize, Context.deserialize_objects

    def writing(context: Any, value: Any) -> Any:
        counts[:2] += (written := serialize(context, value)).total_bytes, 1
        return written

    def reading(context: Any, objects: Any, *rest: Any, **options: Any) -> Any:
        counts[:2] += sum(len(data) for data, *_ in objects if data is not None), len(objects)
        return deserialize(context, objects, *rest, **options)

    Context.serialize, Context.deserialize_objects = writing, reading


def set_gradients_aside(_: object) -> None:
    """Counts what a rank sends in DDP's own collectives. It receives as much. They must not overlap with other work."""
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Buckets

    counts = _own(pid := os.getpid())

    def counted(collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> None:
            before = sockets()[pid]
            collective(*arguments, **options)
            sent = sockets()[pid] - before
            counts[2:] += 2 * sent["bytes_sent"], 2 * sent["data_segs_out"]

        return call

    for name in ("start_grad_sync", "start_param_sync"):
        setattr(Buckets, name, counted(getattr(Buckets, name)))


def sockets() -> dict[int, Counter[str]]:
    """The kernel's counts for each process's TCP connections. An inherited one counts for its first owner."""
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    for line in subprocess.run(["ss", "-tinpHO"], capture_output=True, text=True, check=True).stdout.splitlines():
        if owners := re.findall(r"pid=(\d+)", line):
            found = re.findall(r"(bytes_sent|bytes_received|data_segs_out|data_segs_in):(\d+)", line)
            counts[min(map(int, owners))].update({name: int(count) for name, count in found})
    return counts


def read(processes: list[psutil.Process]) -> dict[int, dict[str, int]]:
    """Returns each process's bytes and messages so far, and its peak of memory since the last call."""
    tcp, counts = sockets(), {}
    for process in processes:
        with suppress(psutil.Error, OSError, TypeError):  # it has ended
            pid, own = process.pid, Counter[str]()
            if Path(os.environ[FOLDER], str(pid)).exists():
                own.update(dict(zip(OWN, _own(pid).tolist(), strict=True)))
            moved = tcp[pid]["bytes_sent"] + tcp[pid]["bytes_received"] - own["gradient bytes"] + own["object bytes"]
            counts[pid] = {
                "bytes": moved + process.io_counters().write_bytes,
                "messages": tcp[pid]["data_segs_out"] + tcp[pid]["data_segs_in"] - own["gradient segments"],
                "memory": 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]),
            }
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    return counts
