import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from itertools import count, takewhile
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import psutil

from mcore_rl.data.prompt import Prompt
from mcore_rl.recipe import load_recipe
from mcore_rl.rollout import cluster
from mcore_rl.rollout.setup import check_run

HERE = Path(__file__).parent


class Command:
    """`mcore-rl ...`, with all the processes that it starts, and the addresses on which they listen."""

    def __init__(self, *arguments, **environment):
        self.mark, self.listening = uuid4().hex, set()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "SPT_NOENV": "1", "TEST_MARK": self.mark} | environment
        command = [sys.executable, "-m", "mcore_rl", *map(str, arguments)]
        # A shell's background job ignores SIGINT, and would pass that on. A handler is not passed on.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.process = subprocess.Popen(command, env=environment, stdout=self._log, stderr=self._log)

    @property
    def output(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def processes(self):
        everyone = psutil.process_iter(["environ", "status"])
        marked = (one for one in everyone if (one.info["environ"] or {}).get("TEST_MARK") == self.mark)
        return [one for one in marked if one.info["status"] != psutil.STATUS_ZOMBIE]

    def until(self, condition):
        try:
            for tick in takewhile(lambda _: not condition(), count()):
                assert self.process.poll() is None or condition(), self.output
                for process in self.processes() if tick % 50 == 49 else ():
                    with suppress(psutil.Error):
                        self.listening |= {c.laddr.ip for c in process.net_connections("tcp") if c.status == "LISTEN"}
                time.sleep(0.2)
        except BaseException:
            self.process.kill()
            raise

    def finish(self, status=0):
        self.until(lambda: self.process.poll() is not None)
        assert self.process.returncode == status, self.output
        return self

    def survivors(self):
        return psutil.wait_procs(self.processes(), timeout=60)[1] and self.processes()


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def prompt(**fields):
    return Prompt(**{"row": 0, "origin": "rows.jsonl, line 1", "tokens": [1], "messages": []} | fields)


def running(settings, gpus=0):
    """For a fixture: a run's trainer and engines, started but not stepped."""
    setup = check_run(load_recipe(None, settings.split()), gpus)
    setup.job.resume()
    setup.job.folder.path.mkdir()
    stack = AsyncExitStack()
    with cluster.connected(None, gpus), asyncio.Runner() as runner:
        trainers, engines, player = runner.run(stack.enter_async_context(setup.started()))
        try:
            yield SimpleNamespace(run=runner.run, job=setup.job, trainers=trainers, engines=engines, player=player)
        finally:
            runner.run(stack.aclose())


def in_trainer(rig, function):
    import ray

    return ray.get(rig.trainers._ranks[0].__ray_call__.remote(function))
