"""What the stores on a server of their own, Redis and etcd, have in common."""

from collections.abc import Callable
from typing import Any

from pgsdk.stores import _keepalive
from pgsdk.stores._base import Store
from pgsdk.stores._channel import Channel
from pgsdk.stores._pool import Pool
from pgsdk.stores._url import Url


class HostedStore(Store):
    """A subclass sets `_url`, checks what else it needs, and then calls `_connect`."""

    _url: Url

    def _connect(self, greet: Callable[[Channel], Any]) -> None:
        """Waits for the server. `greet` makes a client of each new connection."""
        url = self._url
        self.host, self.port = url.host, url.port
        self._pool = Pool(url.host, url.port, greet, tls=url.tls(), secrets=[url.password])
        _keepalive.anchor(self, self._pool)
        self._pool.await_server(self._call("connecting"))

    def _close(self) -> None:
        self._pool.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._url})"
