"""Timeouts as users give them, and the deadlines made from them."""

import copy
import numbers
import time
from collections.abc import Callable
from datetime import timedelta

from pgsdk._common.errors import UsageError

Timeout = float | timedelta

# Longer timeouts, infinity included, are cut to this, which every system call can take.
MAX_SECONDS = 20 * 24 * 3600.0
_CHECK_SECONDS = 0.02


def to_seconds(timeout: object) -> float:
    """Checks a timeout given as seconds or as a `timedelta`."""
    if isinstance(timeout, timedelta):
        seconds = timeout.total_seconds()
    elif isinstance(timeout, (float, numbers.Real)) and not isinstance(timeout, bool):
        seconds = float(timeout)
    else:
        raise UsageError(f"timeout must be seconds or a timedelta, not {timeout!r}.")
    if not seconds > 0:
        raise UsageError(f"timeout must be above zero, not {timeout!r}.")
    return min(seconds, MAX_SECONDS)


class Deadline:
    """A moment `seconds` after this object was made. `check` may raise to cut a wait short."""

    def __init__(self, timeout: Timeout, check: Callable[[], None] | None = None) -> None:
        self._check = check
        self.seconds = to_seconds(timeout)
        self._end = time.monotonic() + self.seconds

    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def next_wait(self) -> float:
        """How long to block before calling this again."""
        if self._check is None:
            return self.remaining()
        self._check()
        return min(self.remaining(), _CHECK_SECONDS)

    def expired(self) -> bool:
        return time.monotonic() >= self._end

    def with_grace(self, seconds: float) -> "Deadline":
        """A copy that is extended by at most `seconds`, so that up to that much time is left."""
        later = copy.copy(self)
        later._end = max(self._end, min(self._end, time.monotonic()) + seconds)
        return later
