"""What stores need of torch's private API. It checks what it relies on, so it runs on any torch."""

import ctypes
import functools

from torch.distributed import HashStore, PrefixStore, Store


def cpp_references(store: Store) -> int | None:
    """How many C++ pointers own `store`, Python's included, or None under an unknown layout.

    torch has no call for this, and stores must work without our extension, so it reads memory.
    """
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
