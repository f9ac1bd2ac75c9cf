"""Makes a forked child give up the descriptors that it inherited."""

import os
import weakref
from typing import Protocol

from torch.futures import Future


class Inherited(Protocol):
    def _after_fork(self) -> None:
        """Runs in the child. It must have no effect that the parent can see."""


_live: "weakref.WeakSet[Inherited]" = weakref.WeakSet()


def track(resource: Inherited) -> None:
    _live.add(resource)


def disarm(fd: int) -> None:
    """Drops what `fd` refers to but keeps the number taken, in case its owner closes it later."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, fd, inheritable=False)
    os.close(null)


def leak(value: object) -> None:
    """Keeps the destructor of `value` from ever running, even when the interpreter exits."""
    # A future holds its result in C++, where the garbage collector cannot see this cycle.
    holder: Future[object] = Future()
    holder.set_result((holder, value))


def _in_child() -> None:
    for resource in list(_live):
        resource._after_fork()


os.register_at_fork(after_in_child=_in_child)
