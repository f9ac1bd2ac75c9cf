"""One call on a store: its deadline, and the stores whose `close()` ends it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import ClosedError, DeadlineError
from pgsdk._common.text import printable
from pgsdk._common.threads import is_abandoned

if TYPE_CHECKING:
    from pgsdk.stores._base import BaseStore

# No single wait lasts longer than this, so that a call notices `close()`, and also a Ctrl-C that
# the kernel delivered to another thread.
_SLICE_SECONDS = 0.1

# torch's methods have no argument for a deadline, so a view passes its own on through this.
_enclosing: ContextVar["Call | None"] = ContextVar("pgsdk_store_call", default=None)


class Call(Deadline):
    """The deadline that a store's primitives are given. Only one thread uses it."""

    def __init__(
        self, store: "BaseStore", seconds: float, action: str, key: str | None = None
    ) -> None:
        super().__init__(seconds)
        self.action = action
        self.key = key
        self._stores: tuple[BaseStore, ...] = (store,)
        self._backoff = 50e-6
        outer = _enclosing.get()
        if outer is not None:
            self.seconds, self._end = outer.seconds, outer._end
            self._stores += outer._stores
        self.refuse_if_closed()

    def step(self) -> float:
        """How long the caller may block before asking again. Raises once the call must end."""
        self.refuse_if_closed()
        remaining = self.remaining()
        if remaining <= 0 or is_abandoned():
            raise DeadlineError(f"{self} did not finish within {self.seconds:g} s, its timeout.")
        return min(remaining, _SLICE_SECONDS)

    def pause(self, longest: float = 0.01) -> None:
        """Sleeps between two polls, a little longer each time."""
        self._backoff = min(self._backoff * 2, longest)
        time.sleep(min(self._backoff, self.step()))

    @contextmanager
    def inherited(self) -> Iterator[None]:
        """Inside this, calls on other stores share this deadline."""
        token = _enclosing.set(self)
        try:
            yield
        finally:
            _enclosing.reset(token)

    def refuse_if_closed(self) -> None:
        if any(store.closed for store in self._stores):
            raise ClosedError(f"{self} failed: the store is closed.")

    def __str__(self) -> str:
        key = "" if self.key is None else f' "{printable(self.key)}"'
        return f"{self._stores[0]!r}: {self.action}{key}"
