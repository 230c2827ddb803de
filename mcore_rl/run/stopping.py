"""SIGTERM and Ctrl-C. A scheduler sends the first to every process of a job, and kills what is left some 30 s later."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from mcore_rl.errors import Hung, Interrupted, RunError, Stopped
from mcore_rl.utils.processes import STOP_SIGNALS


class Halt(KeyboardInterrupt):
    """Libraries let a KeyboardInterrupt through, and clean up behind it."""


class Stop:
    def __init__(self) -> None:
        self.signal: int | None = None
        self.at_once = True
        """While no finished step is unsaved, a signal ends the run wherever it is."""
        self.began = time.monotonic()
        self.out_of_time = False
        self.save_seconds: float | None = None
        """How long saving would take now, once that is known. The time limit leaves room for it."""
        self._listeners: list[Callable[[], None]] = []

    @property
    def requested(self) -> bool:
        return self.signal is not None or self.out_of_time

    @property
    def hears_sigterm(self) -> bool:
        return signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, signal.SIG_IGN)

    def tell(self, listener: Callable[[], None]) -> None:
        """Has the signal handler call `listener`, which should make long work raise Interrupted."""
        self._listeners.append(listener)
        if self.requested:
            listener()

    def run_out_of_time(self) -> None:
        """Asks the work to end, as a signal does, but breaks into nothing. Any thread may call it."""
        self.out_of_time = True
        for listener in self._listeners:
            listener()

    def _handle(self, number: int, _: Any) -> None:
        if self.signal:  # SIGTERM often comes twice: from the scheduler, and from a launcher that passes it on
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            return
        self.signal = number
        for listener in self._listeners:
            listener()
        if self.at_once:
            raise Halt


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
        except (Halt, Interrupted, Stopped) as end:
            message = str(end) if isinstance(end, Stopped) else "Stopped. Run the same command to go on."
            kind = type(end) if isinstance(end, Stopped) else Stopped
            raise (KeyboardInterrupt if stop.signal == signal.SIGINT else kind)(message) from None
        except Hung as hang:
            raise RunError(str(hang)) from None
        except Exception:
            if not (stop.signal and stop.at_once):
                raise
            # The signal has hit other processes too, or a library has turned Halt into an error of its own.
            raise Stopped("Stopped. Run the same command to go on.") from None
