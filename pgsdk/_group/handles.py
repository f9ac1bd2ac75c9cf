"""Serves torch 2.14's reconfigure, where ranks pass each other handles instead of a store.

A handle is the address of a small store that its rank serves. The ranks meet in the store of the
new rank 0.
"""

import re
import secrets
from typing import Any

from pgsdk._common.errors import UsageError
from pgsdk.stores import Store, TCPStore

_HANDLE = re.compile(r"pgsdk/1 [0-9a-f]{16} ([0-9a-f.:]+) ([0-9]{1,5})")


class ReconfigureHandles:
    def __init__(self) -> None:
        self._own: str | None = None
        self._server: TCPStore | None = None

    def own(self, address: str) -> str:
        if self._own is None:
            self._server = TCPStore(address, 0, is_server=True)
            self._own = f"pgsdk/1 {secrets.token_hex(8)} {address} {self._server.port}"
        return self._own

    def meet(self, options: Any, timeout: float) -> tuple[Store, int, int]:
        """The store, rank and size that a `ReconfigureOptions` stands for."""
        handles = options.handles if isinstance(options.handles, list) else sorted(options.handles)
        if handles.count(self._own) != 1 or len(set(handles)) != len(handles):
            raise UsageError("handles must hold this rank's own handle, and none twice.")
        first = _HANDLE.fullmatch(handles[0])
        if first is None or not all(map(_HANDLE.fullmatch, handles)):
            raise UsageError("Each handle must come from a pgsdk group's get_reconfigure_handle().")
        store = TCPStore(first[1], int(first[2]), timeout=timeout)
        return store.prefix(f"reconfigure-{options.uuid}"), handles.index(self._own), len(handles)

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
