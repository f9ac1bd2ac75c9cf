"""Threads for calls that ignore time and Ctrl-C, such as name lookups and torch's stores."""

import _thread
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Generic, TypeVar

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import DeadlineError, Error
from pgsdk._common.limits import explain

T = TypeVar("T")

# A call that begins as the time runs out gets this long, or it would be blamed for the delay.
_GRACE_SECONDS = 0.5
# On a thread of `within`, its one item is when the call should stop.
_stop_at: ContextVar[Sequence[float]] = ContextVar("pgsdk_stop_at", default=(math.inf,))


def start(function: Callable[[], None]) -> None:
    """Runs `function` on a new thread, or raises `Error` if the system has none to give."""
    # Not `Thread.start`: Ctrl-C inside it can come out as a RuntimeError, with the thread running.
    try:
        _thread.start_new_thread(function, ())
    except (RuntimeError, MemoryError) as error:
        if "interpreter shutdown" not in str(error):
            raise Error(explain(error)) from error
    else:
        return
    function()  # Some versions of Python start no threads while exiting.


class BackgroundCall(Generic[T]):
    """A call on a thread of its own. One caller may wait for it, or abandon it."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._values: list[T] = []
        self._errors: list[BaseException] = []
        self._ended = False
        self._finished = threading.Lock()
        self._finished.acquire()
        start(lambda: self._run(function))

    def wait(self, seconds: float) -> bool:
        """Whether the call has ended."""
        return self._ended or self._finished.acquire(timeout=seconds)

    def result(self) -> T:
        if self._errors:
            raise self._errors.pop()  # Its traceback refers to this object.
        return self._values.pop()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self._values.append(function())
        except BaseException as error:
            self._errors.append(error)
        self._ended = True
        self._finished.release()


def is_abandoned() -> bool:
    """Whether this thread runs a call of `within` that should stop, as nobody waits for it."""
    return time.monotonic() >= _stop_at.get()[0]


def within(deadline: Deadline, what: str, function: Callable[[], T], linger: float = math.inf) -> T:
    """Calls `function`, and gives up on it at the deadline or at Ctrl-C.

    `linger` seconds after that, a call on one of pgsdk's own stores is ended, and with it the
    thread. Nothing can end a call on one of torch's.
    """
    deadline, stop_at = deadline.with_grace(min(_GRACE_SECONDS, deadline.seconds)), [math.inf]

    def run() -> T:
        _stop_at.set(stop_at)
        return function()

    try:
        call = BackgroundCall(run)
        while not call.wait(deadline.next_wait()):
            if deadline.expired():
                raise DeadlineError(f"{what} did not answer within {deadline.seconds:g} s.")
    finally:
        stop_at[0] = time.monotonic() + linger
    return call.result()
