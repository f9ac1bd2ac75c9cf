"""Key-value stores that ranks meet through. Each is a `torch.distributed.Store`."""

from pgsdk._common.deadline import Timeout
from pgsdk._common.errors import UsageError
from pgsdk.stores._etcd import EtcdStore
from pgsdk.stores._file import FileStore
from pgsdk.stores._memory import MemoryStore
from pgsdk.stores._redis import RedisStore
from pgsdk.stores._store import PrefixStore, Store, View
from pgsdk.stores._tcp import TCPStore
from pgsdk.stores._url import parse

__all__ = [
    "EtcdStore",
    "FileStore",
    "MemoryStore",
    "PrefixStore",
    "RedisStore",
    "Store",
    "TCPStore",
    "open_store",
]


def open_store(url: str, *, is_server: bool = False, timeout: Timeout = 300) -> Store:
    """The store at `url`, under the URL's prefix if it has one. Closing it frees everything.

    `tcp://host:port/a/b`, `file:///path?prefix=a/b`, `redis://user:password@host:port/0/a/b` or
    `etcd://user:password@host:port/a/b`; `rediss://` and `etcds://` use TLS.
    """
    parsed = parse(url)
    if is_server and parsed.scheme != "tcp":
        raise UsageError("is_server=True is for tcp:// URLs only.")
    store: Store
    if parsed.scheme == "tcp":
        store = TCPStore(parsed.host, parsed.port, is_server=is_server, timeout=timeout)
    elif parsed.scheme == "file":
        store = FileStore(parsed.path, timeout=timeout)
    elif parsed.scheme.startswith("redis"):
        store = RedisStore(parsed.unprefixed, timeout=timeout)
    else:
        store = EtcdStore(parsed.unprefixed, timeout=timeout)
    return View(store, *parsed.names, owns_store=True) if parsed.names else store
