"""Process groups for PyTorch as plain objects, with no global world."""

import importlib
from typing import TYPE_CHECKING

from pgsdk._common import platform  # noqa: F401  (refuses other platforms, so it comes first)
from pgsdk._common.errors import (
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
    from pgsdk._backends.registry import register_backend
    from pgsdk._elastic import Elastic, ElasticSampler, Step
    from pgsdk._group.instrumentation import HookHandle
    from pgsdk._join import Join, Joinable, JoinHook
    from pgsdk._native.work import PreparedCall, Work
    from pgsdk._reshard import TensorSlice
    from pgsdk._torch_compat.process_group import ProcessGroup
    from pgsdk._torch_compat.registration import register_with_torch
    from pgsdk._trace.records import Record, Stats, Totals
else:
    # These load on first use: they need the core, which may have to be built, and stores do not.
    _LAZY = {
        "_backends.api": ("Backend", "BackendContext", "get_include"),
        "_backends.registry": ("register_backend",),
        "_elastic": ("Elastic", "ElasticSampler", "Step"),
        "_torch_compat.registration": ("register_with_torch",),
        "_torch_compat.process_group": ("ProcessGroup",),
        "_trace.records": ("Record", "Stats", "Totals"),
        "_group.instrumentation": ("HookHandle",),
        "_join": ("Join", "Joinable", "JoinHook"),
        "_native.work": ("PreparedCall", "Work"),
        "_reshard": ("TensorSlice",),
    }

    def __getattr__(name: str) -> object:
        if name in ("testing", "torchft", "vllm"):
            return importlib.import_module(f"pgsdk.{name}")
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"pgsdk.{module}"), name)
        raise AttributeError(f"module 'pgsdk' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AbortedError",
    "Backend",
    "BackendContext",
    "ClosedError",
    "DeadlineError",
    "Elastic",
    "ElasticSampler",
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
    "PreparedCall",
    "ProcessGroup",
    "Record",
    "RedisStore",
    "RendezvousError",
    "Stats",
    "Step",
    "Store",
    "StoreError",
    "TCPStore",
    "TensorSlice",
    "Totals",
    "UnevenInputsError",
    "UsageError",
    "Work",
    "get_include",
    "open_store",
    "register_backend",
    "register_with_torch",
]
