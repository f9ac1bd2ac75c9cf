"""Keeps a store alive while only torch's C++ refers to it.

torch's `PrefixStore`, Gloo and `init_process_group` hold the C++ half of a store that is written in
Python, but not the Python half, and fail with an internal assert once that is collected. So a dying
store looks at the C++ reference count, and is parked here until C++ has let go too.
"""

import sys

from pgsdk._common.torch_private import cpp_references
from pgsdk.stores import _torch

_parked: dict[int, _torch.Store] = {}
# The cycle collector finalizes all that a dying store refers to before it sees that the store was
# parked. What must not be finalized early is therefore referred to from here as well.
_anchors: dict[int, tuple[object, ...]] = {}


def _held_by_cpp(store: _torch.Store) -> bool:
    count = cpp_references(store)
    return count is None or count > 1  # Under an unknown layout, leaking is the safe answer.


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
