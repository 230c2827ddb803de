"""How an engine's actor holds the processes that run its model: they end with it, and wait for their GPU."""

import fcntl
import os
from pathlib import Path
from typing import IO

from mcore_rl.utils.processes import exit_with

OWNER = "MCORE_RL_ENGINE_PID"
"""The variable that names the process with which they end."""
GATE = "MCORE_RL_ENGINE_GATE"
"""The one that names a file, which is locked until they may take GPU memory."""


def own_children() -> None:
    """Prepares the environment that they will inherit."""
    os.environ[OWNER] = str(os.getpid())
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):  # expandable segments break sleep
        os.environ.pop(name, None)


def exit_with_owner() -> None:
    """A killed actor cannot stop its children, which would keep the GPU."""
    exit_with(int(os.environ[OWNER]))


def lock_gate(folder: Path) -> IO[str]:
    """Children wait at the gate until the returned file is closed."""
    gate = (folder / "gate").open("w")
    fcntl.flock(gate, fcntl.LOCK_EX)
    os.environ[GATE] = gate.name
    return gate


def wait_at_gate() -> None:
    with open(os.environ.get(GATE, os.devnull)) as gate:
        fcntl.flock(gate, fcntl.LOCK_SH)
