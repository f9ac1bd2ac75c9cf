"""Process groups for PyTorch as plain objects, with no global world."""

import importlib
from typing import TYPE_CHECKING

from pgsdk import _platform  # noqa: F401  (refuses other platforms, so it comes first)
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
    UnevenInputsError,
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
    from pgsdk._backends.api import Backend, BackendContext, get_include
    from pgsdk._backends.for_torch import register_with_torch
    from pgsdk._backends.registry import register_backend
    from pgsdk._elastic import Elastic, Step
    from pgsdk._group import ProcessGroup
    from pgsdk._inside.records import Record, Stats, Totals
    from pgsdk._inside.watch import HookHandle
    from pgsdk._join import Join, Joinable, JoinHook
    from pgsdk._work import Work
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, as it may have to be built, and the stores do not need it.
        if name in ("testing", "torchft", "vllm"):
            return importlib.import_module(f"pgsdk.{name}")
        module = {
            "ProcessGroup": "pgsdk._group",
            "Work": "pgsdk._work",
            "HookHandle": "pgsdk._inside.watch",
            **dict.fromkeys(("Record", "Stats", "Totals"), "pgsdk._inside.records"),
            **dict.fromkeys(("Join", "Joinable", "JoinHook"), "pgsdk._join"),
            "Backend": "pgsdk._backends.api",
            "BackendContext": "pgsdk._backends.api",
            "get_include": "pgsdk._backends.api",
            "register_backend": "pgsdk._backends.registry",
            "register_with_torch": "pgsdk._backends.for_torch",
            "Elastic": "pgsdk._elastic",
            "Step": "pgsdk._elastic",
        }.get(name)
        if module is None:
            raise AttributeError(f"module 'pgsdk' has no attribute {name!r}")
        return getattr(importlib.import_module(module), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AbortedError",
    "Backend",
    "BackendContext",
    "ClosedError",
    "DeadlineError",
    "Elastic",
    "Error",
    "EtcdStore",
    "FileStore",
    "HookHandle",
    "Join",
    "JoinHook",
    "Joinable",
    "MemoryStore",
    "MismatchError",
    "PeerError",
    "PrefixInUseError",
    "PrefixStore",
    "ProcessGroup",
    "Record",
    "RedisStore",
    "RendezvousError",
    "Stats",
    "Step",
    "Store",
    "StoreError",
    "TCPStore",
    "Totals",
    "UnevenInputsError",
    "UsageError",
    "Work",
    "get_include",
    "open_store",
    "register_backend",
    "register_with_torch",
]
