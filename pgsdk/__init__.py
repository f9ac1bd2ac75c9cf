"""Process groups for PyTorch as plain objects, with no global world."""

import importlib
from typing import TYPE_CHECKING

from pgsdk._errors import (
    AbortedError,
    ClosedError,
    DeadlineError,
    Error,
    MismatchError,
    PeerError,
    PrefixInUseError,
    RendezvousError,
    StoreError,
    UsageError,
)
from pgsdk.stores import (
    EtcdStore,
    FileStore,
    MemoryStore,
    PrefixStore,
    RedisStore,
    Store,
    TCPStore,
    open_store,
)

if TYPE_CHECKING:
    from pgsdk import testing as testing
    from pgsdk._group import ProcessGroup
    from pgsdk._work import Work
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, as it may have to be built, and the stores do not need it.
        if name == "testing":
            return importlib.import_module("pgsdk.testing")
        module = {"ProcessGroup": "pgsdk._group", "Work": "pgsdk._work"}.get(name)
        if module is None:
            raise AttributeError(f"module 'pgsdk' has no attribute {name!r}")
        return getattr(importlib.import_module(module), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AbortedError",
    "ClosedError",
    "DeadlineError",
    "Error",
    "EtcdStore",
    "FileStore",
    "MemoryStore",
    "MismatchError",
    "PeerError",
    "PrefixInUseError",
    "PrefixStore",
    "ProcessGroup",
    "RedisStore",
    "RendezvousError",
    "Store",
    "StoreError",
    "TCPStore",
    "UsageError",
    "Work",
    "open_store",
]
