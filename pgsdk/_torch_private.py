"""Every use of torch's private Python API, as thin accessors. Policy belongs to the callers.

Stores and a group's own methods need only the first part, which checks what it relies on, and so
runs on any torch. The rest starts with `require_known_torch`.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import GradBucket, HashStore, PrefixStore, Store, TCPStore

from pgsdk._errors import UsageError

# The classes are public in `torch.distributed`, but a type checker finds them only here.
__all__ = ["GradBucket", "HashStore", "PrefixStore", "Store", "TCPStore"]

KNOWN_VERSIONS = ("2.13", "2.14")


def is_known_torch() -> bool:
    return ".".join(torch.__version__.split(".")[:2]) in KNOWN_VERSIONS


def require_known_torch(feature: str) -> None:
    if not is_known_torch():
        raise UsageError(
            f"{feature} relies on torch's internals, which pgsdk knows for torch "
            f"{' and '.join(KNOWN_VERSIONS)}, but this is torch {torch.__version__}. "
            "Install one of those, or a newer pgsdk. A group's own methods work without it."
        )


def cpp_references(store: Store) -> int | None:
    """How many C++ pointers own `store`, Python's included, or None under an unknown layout."""
    return _read_count(store) if _count_is_readable() else None


def _read_count(store: Store) -> int:
    # A pybind11 instance starts with its C++ pointer, and a c10 target's count follows its vtable.
    address = ctypes.c_void_p.from_address(id(store) + object.__basicsize__).value
    if not address:
        return 0
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


@functools.cache
def _count_is_readable() -> bool:
    probe = HashStore()
    alone = _read_count(probe)
    _holder = PrefixStore("probe", probe)
    return (alone, _read_count(probe)) == (1, 2)


def reduce_scatter_single(group: Any) -> Callable[[torch.Tensor, torch.Tensor], Any]:
    """The one-tensor reduce_scatter of one of torch's groups, which was private at first."""
    method: Callable[[torch.Tensor, torch.Tensor], Any]
    method = getattr(group, "reduce_scatter_single", None) or group._reduce_scatter_base
    return method
