"""Counts the calls that make subgroups, and lets a call that failed be resumed.

Members match their subgroups by counting calls, so a failed call must not count. But peers may
already have connected to the half-made subgroup, so it cannot be thrown away either. Its progress
is kept, and the next equal call continues where the failed one stopped.
"""

import threading
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, TypeVar

from pgsdk._common.atomic import appending, atomically

T = TypeVar("T")


class Progress:
    """The steps that the `serial`-th call with `key` has done so far."""

    def __init__(self, key: Hashable, serial: int) -> None:
        self.key, self.serial = key, serial
        self._results: dict[str, list[Any]] = {}

    def once(self, step: str, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function`, unless an earlier attempt got a result for `step`."""
        results: list[T] = self._results.setdefault(step, [])
        if not results:
            appending(results, function, *arguments)()
        return results[0]

    def has(self, step: str) -> bool:
        return bool(self._results.get(step))

    def forget(self, step: str) -> None:
        self._results.pop(step, None)


class CallCounter:
    """Numbers one membership's calls, separately for each key. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._counts: dict[Hashable, int] = {}
        self._unfinished: set[Progress] = set()

    def finish(
        self, keys: Mapping[str, Hashable], build: Callable[[str, Progress], T]
    ) -> dict[str, T]:
        """Calls `build` for the next call of each key. If anything raises, none is counted."""
        taken: dict[str, Progress] = {}
        try:
            with self._lock:
                for name, key in keys.items():
                    self._take(key, partial(taken.__setitem__, name))
            return {name: build(name, progress) for name, progress in taken.items()}
        except BaseException:
            self._unfinished.update(taken.values())
            raise

    def _take(self, key: Hashable, into: Callable[[Progress], None]) -> None:
        count = self._counts.get(key, 0)
        earlier = [progress for progress in self._unfinished.copy() if progress.key == key]
        progress = min(earlier, key=lambda each: each.serial, default=Progress(key, count))
        atomically(
            partial(self._counts.__setitem__, key, max(count, progress.serial + 1)),
            partial(self._unfinished.discard, progress),
            partial(into, progress),
        )

    def discard(self) -> None:
        """Drops the calls that were never resumed. Their subgroups close when collected."""
        self._unfinished.clear()
