"""Keeps a store alive while only torch's C++ refers to it.

torch's `PrefixStore`, Gloo and `init_process_group` hold the C++ half of a store that is written in
Python, but not the Python half, and fail with an internal assert once that is collected. So a dying
store looks at the C++ reference count, and is parked here until C++ has let go too.
"""

import ctypes
import functools
import sys

from pgsdk.stores import _torch

_parked: dict[int, _torch.Store] = {}
# The cycle collector finalizes all that a dying store refers to before it sees that the store was
# parked. What must not be finalized early is therefore referred to from here as well.
_anchors: dict[int, tuple[object, ...]] = {}


def _cpp_references(store: _torch.Store) -> int:
    # A pybind11 instance starts with its C++ pointer, and a c10 target's count follows its vtable.
    address = ctypes.c_void_p.from_address(id(store) + object.__basicsize__).value
    if not address:
        return 0
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


@functools.cache
def _count_is_readable() -> bool:
    probe = _torch.HashStore()
    alone = _cpp_references(probe)
    _holder = _torch.PrefixStore("probe", probe)
    return (alone, _cpp_references(probe)) == (1, 2)


def _held_by_cpp(store: _torch.Store) -> bool:
    # Under an unknown layout, leaking is the safe answer.
    return not _count_is_readable() or _cpp_references(store) > 1


def anchor(store: _torch.Store, *parts: object) -> None:
    """Keeps `parts`, which must not refer back to `store`, for as long as `store` is usable."""
    _anchors[id(store)] = parts


def park_or_release(store: _torch.Store) -> None:
    """For `__del__`."""
    if _held_by_cpp(store):
        _parked[id(store)] = store
    else:
        _anchors.pop(id(store), None)


def sweep() -> None:
    """Lets go of the parked stores that nothing refers to any more."""
    for key in list(_parked):
        store = _parked.get(key)
        # `__del__` runs only once, so a store that Python has picked up again stays parked.
        if store is not None and sys.getrefcount(store) <= 3 and not _held_by_cpp(store):
            _parked.pop(key, None)
            _anchors.pop(key, None)
