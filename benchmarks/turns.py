"""Contenders in processes of their own warm up at the same time, and are then timed one at a time."""

import fcntl
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean

import psutil

LOCK = Path(tempfile.gettempdir(), "mcore-rl-benchmark.lock")


class Turn:
    def __init__(self) -> None:
        """Nobody is timed until this process asks for its own turn, or ends."""
        self._file = LOCK.open("a")
        fcntl.flock(self._file, fcntl.LOCK_SH)

    def wait(self) -> None:
        """From its return to the end of this process, the others are idle."""
        fcntl.flock(self._file, fcntl.LOCK_UN)
        fcntl.flock(self._file, fcntl.LOCK_EX)


def run_all(module: str, contenders: Iterable[str], together: bool = True) -> None:
    command = [sys.executable, "-m", module, *sys.argv[1:], "--only"]
    processes = (subprocess.Popen([*command, name]) for name in contenders)
    sys.exit(max(abs(process.wait()) for process in (list(processes) if together else processes)))


@contextmanager
def busy_share(results: dict[str, float]) -> Iterator[None]:
    """Adds the share of the block's time in which a kernel ran, and the most memory in use, as the driver has them."""
    if not shutil.which("nvidia-smi"):
        yield
        return
    query = ["nvidia-smi", "--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield
        finally:
            watcher.terminate()
        readings = list(map(int, watcher.communicate()[0].replace(",", "").split())) or [0, 0]
        results |= {"gpu_busy": fmean(readings[::2]) / 100, "card_gib": max(readings[1::2]) / 1024}


def watching_steps(results: dict[str, float], steps: int) -> Callable[[int], None]:
    """Returns a run's `after_step`. The run takes its turn after the first step, and the card is watched from there."""
    watching, turn = ExitStack(), Turn()

    def after_step(number: int) -> None:
        if number == 1:
            results["first_step_ends"] = time.time() - psutil.Process().create_time()
            turn.wait()
            watching.enter_context(busy_share(results))
        if number == steps:
            watching.close()

    return after_step
