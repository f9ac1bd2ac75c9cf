"""Threads for calls that ignore time and Ctrl-C, such as name lookups and torch's stores."""

import _thread
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from pgsdk._deadline import Deadline
from pgsdk._errors import DeadlineError

T = TypeVar("T")

# A call that begins as the time runs out gets this long, or it would take the blame for the delay.
_GRACE_SECONDS = 0.5


def start(function: Callable[[], None]) -> None:
    # Not `Thread.start`: Ctrl-C inside it can come out as a RuntimeError, with the thread running.
    try:
        _thread.start_new_thread(function, ())
    except RuntimeError:  # Some versions of Python start no threads while exiting.
        function()


class Errand(Generic[T]):
    """A call on a thread of its own, which one caller waits for, or leaves behind."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._values: list[T] = []
        self._errors: list[BaseException] = []
        self._finished = threading.Lock()
        self._finished.acquire()
        start(lambda: self._run(function))

    def wait(self, seconds: float) -> bool:
        """Whether the call has ended. Once it has, only `result` is left to call."""
        return self._finished.acquire(timeout=seconds)

    def result(self) -> T:
        if self._errors:
            raise self._errors.pop()  # Its traceback refers to this object.
        return self._values.pop()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self._values.append(function())
        except BaseException as error:
            self._errors.append(error)
        self._finished.release()


def within(deadline: Deadline, what: str, function: Callable[[], T]) -> T:
    """Calls `function`, and gives up on it at the deadline."""
    deadline = deadline.with_grace(min(_GRACE_SECONDS, deadline.seconds))
    errand = Errand(function)
    while not errand.wait(deadline.next_wait()):
        if deadline.expired():
            raise DeadlineError(f"{what} did not answer within {deadline.seconds:g} s.")
    return errand.result()
