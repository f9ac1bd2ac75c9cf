"""Key-value stores that ranks meet through. Each is a `torch.distributed.Store`."""

from pgsdk.stores._base import Store
from pgsdk.stores._memory import MemoryStore
from pgsdk.stores._prefix import PrefixStore
from pgsdk.stores._tcp import TCPStore

__all__ = ["MemoryStore", "PrefixStore", "Store", "TCPStore"]
