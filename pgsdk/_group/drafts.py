"""Numbers the subgroups of a membership, and lets a call that failed be taken up again.

Members match their subgroups by counting calls, so a failed call must not count. But peers may have
linked to the half-made subgroup already, so it cannot be thrown away either. It stays a draft, and
the next equal call goes on where the failed one stopped.
"""

import threading
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, TypeVar

from pgsdk._common.atomic import appending, at_once

T = TypeVar("T")


class Draft:
    """The steps that the `serial`-th call with `key` has done so far."""

    def __init__(self, key: Hashable, serial: int) -> None:
        self.key, self.serial = key, serial
        self._results: dict[str, list[Any]] = {}

    def once(self, step: str, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function`, unless an earlier try got a result for `step`."""
        results: list[T] = self._results.setdefault(step, [])
        if not results:
            appending(results, function, *arguments)()
        return results[0]

    def has(self, step: str) -> bool:
        return bool(self._results.get(step))

    def forget(self, step: str) -> None:
        self._results.pop(step, None)


class Drafts:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._counts: dict[Hashable, int] = {}
        self._unfinished: set[Draft] = set()

    def finish(
        self, keys: Mapping[str, Hashable], build: Callable[[str, Draft], T]
    ) -> dict[str, T]:
        """Builds the next draft of each key. If anything raises, none of them has counted."""
        taken: dict[str, Draft] = {}
        try:
            with self._lock:
                for name, key in keys.items():
                    self._take(key, partial(taken.__setitem__, name))
            return {name: build(name, draft) for name, draft in taken.items()}
        except BaseException:
            self._unfinished.update(taken.values())
            raise

    def _take(self, key: Hashable, into: Callable[[Draft], None]) -> None:
        count = self._counts.get(key, 0)
        earlier = [draft for draft in self._unfinished.copy() if draft.key == key]
        draft = min(earlier, key=lambda each: each.serial, default=Draft(key, count))
        at_once(
            partial(self._counts.__setitem__, key, max(count, draft.serial + 1)),
            partial(self._unfinished.discard, draft),
            partial(into, draft),
        )

    def discard(self) -> None:
        """Lets go of what no call came back for, which then closes itself."""
        self._unfinished.clear()
