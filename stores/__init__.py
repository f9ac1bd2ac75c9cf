"""Key-value stores that ranks meet through. Each is a `torch.distributed.Store`."""

from pgsdk.stores._base import Store
from pgsdk.stores._etcd import EtcdStore
from pgsdk.stores._file import FileStore
from pgsdk.stores._memory import MemoryStore
from pgsdk.stores._open import open_store
from pgsdk.stores._prefix import PrefixStore
from pgsdk.stores._redis import RedisStore
from pgsdk.stores._tcp import TCPStore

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
