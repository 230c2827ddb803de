"""SIGTERM and Ctrl-C. A scheduler sends the first to every process of a job, and kills what is left some 30 s later."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from mcore_rl.errors import Interrupted, Stopped
from mcore_rl.utils.processes import STOP_SIGNALS


class _Halt(KeyboardInterrupt):
    """Libraries let a KeyboardInterrupt through, and clean up behind it."""


class Stop:
    def __init__(self) -> None:
        self.signal: int | None = None
        self.at_once = True
        """While no finished step is unsaved, a signal ends the run wherever it is."""
        self._listeners: list[Callable[[], None]] = []

    @property
    def requested(self) -> bool:
        return self.signal is not None

    def tell(self, listener: Callable[[], None]) -> None:
        """Has the signal handler call `listener`, which should make long work raise Interrupted."""
        self._listeners.append(listener)
        if self.requested:
            listener()

    def _handle(self, number: int, _: Any) -> None:
        if self.requested:  # SIGTERM often comes twice: from the scheduler, and from a launcher that passes it on
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            return
        self.signal = number
        for listener in self._listeners:
            listener()
        if self.at_once:
            raise _Halt


_current: ContextVar[Stop | None] = ContextVar("stop", default=None)


@contextmanager
def stopping() -> Iterator[Stop]:
    """Handles the signals inside. A block that they end raises Stopped or, after Ctrl-C, KeyboardInterrupt."""
    if outer := _current.get():
        yield outer
        return
    stop = Stop()
    with ExitStack() as stack:
        stack.callback(_current.reset, _current.set(stop))
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, stop._handle))
        try:
            yield stop
        except (_Halt, Interrupted, Stopped) as end:
            message = str(end) if isinstance(end, Stopped) else "Stopped. Run the same command to go on."
            raise (KeyboardInterrupt if stop.signal == signal.SIGINT else Stopped)(message) from None
        except Exception:
            if not (stop.requested and stop.at_once):
                raise
            # The signal has hit other processes too, or a library has turned _Halt into an error of its own.
            raise Stopped("Stopped. Run the same command to go on.") from None
