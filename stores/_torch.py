"""torch's store classes, kept apart from ours of the same names."""

from pgsdk._common.torch_private import HashStore, PrefixStore, Store, TCPStore

__all__ = ["HashStore", "PrefixStore", "Store", "TCPStore"]
