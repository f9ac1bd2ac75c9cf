"""Closes several things in turn, under one time limit.

`linger` is how many seconds pending work may go on before it is aborted. None sets no limit.
"""

import time
from collections.abc import Callable, Sequence

Closer = Callable[[float | None], None]


def close_each(closers: Sequence[Closer], linger: float | None) -> None:
    """Calls each with what is left of `linger`."""
    end = None if linger is None else time.monotonic() + linger
    for close in closers:
        close(None if end is None else max(0.0, end - time.monotonic()))


def close_wholly(closers: Sequence[Closer], linger: float | None) -> None:
    """Like `close_each`. If interrupted, it calls all again, and waits for no pending work."""
    try:
        close_each(closers, linger)
    except BaseException:
        close_each(closers, 0)
        raise
