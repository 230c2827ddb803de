"""Only Python's main thread may set a signal handler, and math-verify sets one for its time limit on every call.

In another thread it raises. A reward that wraps it in `except Exception`, as most do, then scores 0 in silence.
This notes each such attempt, caught or not, so that the caller can run the function again on a main thread.
"""

import _signal
import functools
import signal
import threading
from contextvars import ContextVar
from typing import Any

attempts: ContextVar[list[int] | None] = ContextVar("attempts", default=None)
"""Set it to a list before a thread is started with a copy of the context."""


@functools.cache
def apply() -> None:
    stock = _signal.signal  # `signal.signal` looks this up at each call, however it was imported

    def noting(number: int, handler: Any) -> Any:
        noted = attempts.get()
        if noted is not None and number == signal.SIGALRM and threading.current_thread() is not threading.main_thread():
            noted.append(number)
        return stock(number, handler)

    _signal.signal = noting
