"""The base of the stores whose server runs outside the job: Redis and etcd.

A write must be safe to send again after its reply was lost, so each carries a random request id.
The server applies the write only if it has not stored that id, and stores the id and the result in
the same atomic step. So of several copies of a write, in any order, one is applied and the others
get its result.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from pgsdk._common.deadline import Timeout
from pgsdk.stores import _keepalive
from pgsdk.stores._call import Call
from pgsdk.stores._connection import Connection
from pgsdk.stores._pool import Pool
from pgsdk.stores._store import Store
from pgsdk.stores._url import parse_server

T = TypeVar("T")

# How long a copy of a write may still be in the network after its call has ended.
_TRANSIT_SECONDS = 120


class RequestId(NamedTuple):
    name: bytes
    seconds: int  # The server keeps it for at least this long, and then lets it expire.
    obsolete: bytes  # The id of a finished write, which this write deletes from the server.


class ExternalStore(Store):
    """A subclass checks what it needs of `_url`, and then calls `_connect`."""

    def __init__(self, url: str, kind: str, timeout: Timeout) -> None:
        super().__init__(timeout=timeout)
        self._url = parse_server(url, kind)
        self.host, self.port = self._url.host, self._url.port
        self._obsolete_ids: list[bytes] = []  # It needs no lock, and a forked child may use it.

    def _connect(self, handshake: Callable[[Connection], Any]) -> None:
        """Waits for the server. `handshake` sets up the protocol on each new connection."""
        url = self._url
        self._pool = Pool(url.host, url.port, handshake, tls=url.tls(), secrets=[url.password])
        _keepalive.add_dependencies(self, self._pool)
        self._pool.await_server(self._call("connecting"))

    def _write_once(self, call: Call, send: Callable[[Any, RequestId], T]) -> T:
        """Calls `send` with a new id, and again with the same id if the connection is lost."""
        obsolete, copies = b"none", 0
        with suppress(IndexError):
            obsolete = self._obsolete_ids.pop()
        seconds = math.ceil(call.remaining()) + _TRANSIT_SECONDS
        request_id = RequestId(os.urandom(16).hex().encode(), seconds, obsolete)

        def request(wire: Any) -> T:
            nonlocal copies
            copies += 1
            return send(wire, request_id)

        result = self._pool.run(call, request)
        if copies == 1:  # Otherwise an earlier copy may still arrive, so the id must stay.
            self._obsolete_ids.append(request_id.name)
        return result

    def _close(self) -> None:
        self._pool.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._url})"
