"""Runs coroutines that wait on sockets, on the caller's thread.

asyncio will not do: it refuses to run inside a running loop, as in a notebook or an async actor,
and cannot pass descriptors.
"""

import math
import select
import socket
import time
import types
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass

from pgsdk._deadline import Deadline


@dataclass(frozen=True)
class _Wish:
    sock: socket.socket | None
    events: int = 0
    until: float = math.inf


Task = Coroutine[_Wish, None, None]


@types.coroutine
def readable(sock: socket.socket) -> Generator[_Wish, None, None]:
    yield _Wish(sock, select.POLLIN)


@types.coroutine
def writable(sock: socket.socket) -> Generator[_Wish, None, None]:
    yield _Wish(sock, select.POLLOUT)


@types.coroutine
def pause(seconds: float) -> Generator[_Wish, None, None]:
    yield _Wish(None, until=time.monotonic() + seconds)


class Loop:
    """An exception in any task comes out of `run`."""

    def __init__(self) -> None:
        self._tasks: dict[Task, _Wish] = {}

    def spawn(self, task: Task) -> Task:
        self._tasks[task] = _Wish(None, until=0)
        return task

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
        wanted: dict[int, int] = {}
        wake = time.monotonic() + seconds
        for wish in self._tasks.values():
            if wish.sock is None or wish.sock.fileno() < 0:
                wake = min(wake, wish.until if wish.sock is None else 0)
            else:
                wanted[wish.sock.fileno()] = wanted.get(wish.sock.fileno(), 0) | wish.events
        poller = select.poll()
        for fd, events in wanted.items():
            poller.register(fd, events)
        happened = dict(poller.poll(max(0, wake - time.monotonic()) * 1000))
        happened[-1] = select.POLLNVAL
        trouble = select.POLLERR | select.POLLHUP | select.POLLNVAL
        now = time.monotonic()
        return [
            task
            for task, wish in self._tasks.items()
            if wish.until <= now
            or (wish.sock and happened.get(wish.sock.fileno(), 0) & (wish.events | trouble))
        ]
