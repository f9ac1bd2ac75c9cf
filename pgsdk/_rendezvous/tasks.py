"""Runs coroutines that wait on sockets, on the caller's thread.

asyncio will not do: it refuses to run inside a running loop, as in a notebook or an async actor.
"""

import math
import select
import time
import types
from collections.abc import Callable, Coroutine, Generator
from typing import NamedTuple, Protocol

from pgsdk._common.deadline import Deadline

_TROUBLE = select.POLLERR | select.POLLHUP | select.POLLNVAL


class _Source(Protocol):
    def fileno(self) -> int: ...


class _Wish(NamedTuple):
    sock: _Source | None
    events: int = 0
    until: float = 0  # A task whose socket is closed does not wait for it.


Task = Coroutine[_Wish, None, None]


@types.coroutine
def readable(sock: _Source) -> Generator[_Wish, None, None]:
    yield _Wish(sock, select.POLLIN, math.inf)


@types.coroutine
def writable(sock: _Source, seconds: float = math.inf) -> Generator[_Wish, None, None]:
    """Also ends after `seconds`."""
    yield _Wish(sock, select.POLLOUT, time.monotonic() + seconds)


@types.coroutine
def pause(seconds: float) -> Generator[_Wish, None, None]:
    yield _Wish(None, until=time.monotonic() + seconds)


class Loop:
    """An exception in any task comes out of `run`."""

    def __init__(self) -> None:
        self._tasks: dict[Task, _Wish] = {}

    def spawn(self, task: Task) -> None:
        self._tasks[task] = _Wish(None)

    def running(self, task: Task) -> bool:
        return task in self._tasks

    def cancel(self, task: Task) -> None:
        self._tasks.pop(task, None)
        task.close()

    def close(self) -> None:
        for task in list(self._tasks):
            self.cancel(task)

    def run(self, done: Callable[[], object], deadline: Deadline) -> bool:
        """Runs the tasks until `done()` is true. False if the deadline comes first."""
        while not done():
            if deadline.expired():
                return False
            self.turn(deadline.next_wait(), done)
        return True

    def turn(self, seconds: float, done: Callable[[], object] = bool) -> bool:
        """Waits up to `seconds` for tasks to be ready, and runs them. False if none was."""
        ready = self._ready(seconds)
        for task in ready:
            if self._tasks.pop(task, None) is None:
                continue
            try:
                self._tasks[task] = task.send(None)
            except StopIteration:
                if done():
                    break
        return bool(ready)

    def _ready(self, seconds: float) -> list[Task]:
        now = time.monotonic()
        wake, wanted = now + seconds, dict[int, int]()
        waits = [(task, w.sock.fileno() if w.sock else -1, w) for task, w in self._tasks.items()]
        for _, fd, wish in waits:
            if fd >= 0:
                wanted[fd] = wanted.get(fd, 0) | wish.events
            wake = min(wake, now if wish.sock and fd < 0 else wish.until)
        poller = select.poll()
        for fd, events in wanted.items():
            poller.register(fd, events)
        happened = dict(poller.poll(max(0, wake - now) * 1000))
        now = time.monotonic()
        return [
            task
            for task, fd, wish in waits
            if wish.until <= now
            or (wish.sock and (fd < 0 or happened.get(fd, 0) & (wish.events | _TROUBLE)))
        ]
