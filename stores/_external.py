"""The base of the stores whose server runs outside the job: Redis and etcd."""

from collections.abc import Callable
from typing import Any

from pgsdk.stores import _keepalive
from pgsdk.stores._base import Store
from pgsdk.stores._connection import Connection
from pgsdk.stores._pool import Pool
from pgsdk.stores._url import Url


class ExternalStore(Store):
    """A subclass sets `_url`, checks what else it needs, and then calls `_connect`."""

    _url: Url

    def _connect(self, handshake: Callable[[Connection], Any]) -> None:
        """Waits for the server. `handshake` sets up the protocol on each new connection."""
        url = self._url
        self.host, self.port = url.host, url.port
        self._pool = Pool(url.host, url.port, handshake, tls=url.tls(), secrets=[url.password])
        _keepalive.add_dependencies(self, self._pool)
        self._pool.await_server(self._call("connecting"))

    def _close(self) -> None:
        self._pool.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._url})"
