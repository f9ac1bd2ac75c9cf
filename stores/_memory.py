"""A store inside one process."""

import os
import threading

from pgsdk._common.deadline import Timeout
from pgsdk._common.errors import UsageError
from pgsdk.stores._call import Call
from pgsdk.stores._store import Store


class MemoryStore(Store):
    """A store for ranks that are threads of one process."""

    def __init__(self, *, timeout: Timeout = 300) -> None:
        super().__init__(timeout=timeout)
        self._data: dict[str, bytes] = {}
        self._created = threading.Condition()
        self._pid = os.getpid()

    def _locked(self) -> threading.Condition:
        if os.getpid() != self._pid:
            raise UsageError(
                "A MemoryStore cannot be used in a forked child, which has only a copy of it. "
                "Use a TCPStore or a FileStore between processes."
            )
        return self._created

    def _read(self, key: str, call: Call) -> bytes | None:
        with self._locked():
            return self._data.get(key)

    def _swap(self, key: str, old: bytes | None, new: bytes | None, call: Call) -> bool:
        with self._locked():
            if self._data.get(key) != old:
                return False
            if new is None:
                self._data.pop(key, None)
            else:
                self._data[key] = new
                if old is None:
                    self._created.notify_all()
            return True

    def _keys(self, call: Call) -> list[str]:
        with self._locked():
            return list(self._data)

    def _watch(self, key: str, call: Call) -> None:
        with self._locked():
            if key not in self._data:
                self._created.wait(call.step())
