"""Starting ranks on this machine. They meet through a file, so that no port is opened for it."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from mcore_rl.bridges.errors import BridgeError
from mcore_rl.errors import RunError, UserError

PRELOAD = ["mcore_rl.trainer.trainer", "megatron.core.models.hybrid.hybrid_layer_specs"]


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def run_ranks[T](ranks: int, function: Callable[..., T], *args: Any) -> T:
    """Call `function(*args)` in `ranks` new processes that have joined torch.distributed. Returns rank 0's result.

    The first rank to fail ends the others, and its error is raised here. SIGTERM is passed on to all.
    """
    context: Any
    if gpu_count():
        context = multiprocessing.get_context("spawn")
    else:  # a process that has touched CUDA cannot fork, but on a CPU one import of Megatron serves all ranks
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOAD)
    running: dict[Any, tuple[int, BaseProcess]] = {}
    processes: list[BaseProcess] = []

    def pass_on(*_: Any) -> None:
        for process in processes:
            process.terminate()

    previous = signal.signal(signal.SIGTERM, pass_on)
    with tempfile.TemporaryDirectory(prefix="mcore-rl-") as meeting:
        try:
            for rank in range(ranks):
                reader, writer = context.Pipe(duplex=False)
                arguments = (rank, ranks, meeting, dict(os.environ), writer, function, args)
                process = context.Process(target=_rank_main, args=arguments)
                process.start()
                writer.close()
                processes.append(process)
                running[reader] = (rank, process)
            results: dict[int, T] = {}
            while running:
                reports = {running[reader][0]: _report(reader, *running.pop(reader)) for reader in wait(list(running))}
                if failures := [report for report in reports.values() if isinstance(report, _Failure)]:
                    raise min(failures, key=lambda failure: failure.priority).error
                results |= reports
            return results[0]
        finally:
            signal.signal(signal.SIGTERM, previous)
            for process in processes:
                process.kill()
                process.join()


class _Failure:
    """A rank's death makes its peers' collectives fail too, so `priority` puts causes before their echoes."""

    def __init__(self, error: Exception, priority: int) -> None:
        self.error, self.priority = error, priority


def _report(reader: Any, rank: int, process: BaseProcess) -> Any:
    try:
        return reader.recv()
    except EOFError:
        process.join()
        code = process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
        return _Failure(RunError(f"Rank {rank} {how}.{hint}"), 0)


def _rank_main(
    rank: int, ranks: int, meeting: str, environment: dict[str, str], pipe: Connection, function: Any, args: Any
) -> None:
    gc.freeze()  # collecting would copy the pages shared with the other ranks
    threading.Thread(target=_die_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher handles Ctrl-C
    os.environ.update(environment)
    try:
        _join(rank, ranks, meeting)
        report = function(*args)
    except (UserError, BridgeError, RunError) as error:
        report = _Failure(error, 1)
    except Exception:
        report = _Failure(RunError(f"Rank {rank} failed:\n{traceback.format_exc()}"), 2)
    sys.stdout.flush()
    pipe.send(report)
    threading.Event().wait()  # leaving now would break a peer's last collective; the launcher ends all together


def _join(rank: int, ranks: int, meeting: str) -> None:
    import torch

    from mcore_rl.logs import start_logging
    from mcore_rl.trainer import world

    start_logging(main=rank == 0)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    if ranks > gpu_count() > 0:  # NCCL refuses two ranks on one card unless it takes them for two hosts
        os.environ |= {"NCCL_HOSTID": f"mcore-rl-{rank}", "NCCL_IB_DISABLE": "1"}
    world.stay_on_loopback()
    world.join(rank, ranks, rank, torch.distributed.FileStore(os.path.join(meeting, "store"), ranks))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
