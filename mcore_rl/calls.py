"""Calling users' functions, plain or async, from the event loop and within a time limit."""

import asyncio
import inspect
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from mcore_rl.user_code import describe


class CallFailed(Exception):
    """The message completes a sentence that begins with the function's name."""


async def call(function: Callable[..., Any], arguments: dict[str, Any], timeout: float | None) -> Any:
    """A plain function runs in a thread of its own. After a time-out that thread is left behind, and never awaited."""
    limit = asyncio.timeout(timeout)
    try:
        async with limit:
            if inspect.iscoroutinefunction(function):
                return await function(**arguments)
            result = await in_thread(lambda: function(**arguments))
            return await result if inspect.isawaitable(result) else result
    except (Exception, SystemExit) as error:
        if limit.expired():
            raise CallFailed(f"took more than {timeout:g} s") from None
        raise CallFailed(f"raised {describe(error)}") from error


def in_thread[T](function: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike `asyncio.to_thread`, it keeps neither the loop nor the process from ending."""
    future: Future[T] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except (StopIteration, SystemExit) as error:  # the first cannot pass a future; the second ends the loop
                future.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return asyncio.wrap_future(future)


class Processes:
    """Runs the function that `load` returns in the main thread of other processes, one call to a process at a time."""

    def __init__(self, load: Callable[[], Callable[..., Any]]) -> None:
        self._load = load
        self._idle: list[tuple[Any, Connection]] = []

    async def call(self, arguments: dict[str, Any], timeout: float) -> Any:
        process, pipe = self._idle.pop() if self._idle else self._start()
        try:
            await in_thread(pipe.recv)  # it is ready; its imports do not count against the limit
            pipe.send(arguments)
            failure, result = await asyncio.wait_for(in_thread(pipe.recv), timeout)
        except BaseException as error:
            process.kill()
            if isinstance(error, TimeoutError):
                raise CallFailed(f"took more than {timeout:g} s") from None
            if isinstance(error, EOFError | OSError):
                raise CallFailed("ended its process") from None
            raise
        self._idle.append((process, pipe))
        if failure:
            raise CallFailed(failure)
        return result

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].kill()

    def _start(self) -> tuple[Any, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self._load, theirs), daemon=True)
        process.start()
        theirs.close()
        return process, ours


def _serve(load: Callable[[], Callable[..., Any]], pipe: Connection) -> None:
    def follow_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    os.setsid()  # Ctrl-C is for the parent, which ends this process
    threading.Thread(target=follow_parent, daemon=True).start()
    function = load()
    while True:
        pipe.send(None)
        arguments = pipe.recv()
        try:
            pipe.send((None, function(**arguments)))
        except Exception as error:
            pipe.send((f"raised {describe(error)}", None))
