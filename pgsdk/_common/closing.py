"""Closes the parts of a group in turn, with one patience and one Ctrl-C for them all."""

import time
from collections.abc import Callable, Sequence

Closer = Callable[[float | None], None]


def close_each(closers: Sequence[Closer], patience: float | None) -> None:
    """Calls each with what is left of `patience`."""
    end = None if patience is None else time.monotonic() + patience
    for close in closers:
        close(None if end is None else max(0.0, end - time.monotonic()))


def close_wholly(closers: Sequence[Closer], patience: float | None) -> None:
    """Like `close_each`. If interrupted, it calls all again, and waits for no pending work."""
    try:
        close_each(closers, patience)
    except BaseException:
        close_each(closers, 0)
        raise
