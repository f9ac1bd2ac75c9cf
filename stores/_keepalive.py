"""Keeps a store alive while only torch's C++ refers to it.

torch's `PrefixStore`, Gloo and `init_process_group` hold the C++ half of a store that is written in
Python, but not the Python half, and fail with an internal assert once that is collected. So a store
that is being collected looks at the C++ reference count, and is retained here while C++ uses it.
"""

import sys

import torch.distributed as dist

from pgsdk._common.torch_private import cpp_references

_retained: dict[int, dist.Store] = {}
# The cycle collector finalizes everything that a store refers to before it sees that the store was
# retained. So the objects that a store depends on, such as its connections, are kept here too.
_dependencies: dict[int, tuple[object, ...]] = {}


def _held_by_cpp(store: dist.Store) -> bool:
    count = cpp_references(store)
    return count is None or count > 1  # If the count cannot be read, leaking is safer.


def add_dependencies(store: dist.Store, *parts: object) -> None:
    """Keeps `parts`, which must not refer back to `store`, for as long as `store` is usable."""
    _dependencies[id(store)] = parts


def retain_if_used(store: dist.Store) -> None:
    """Retains a store that is being collected, if C++ still uses it."""
    if _held_by_cpp(store):
        _retained[id(store)] = store
    else:
        _dependencies.pop(id(store), None)


def sweep() -> None:
    """Releases the retained stores that nothing refers to any more."""
    for key in list(_retained):
        store = _retained.get(key)
        # `__del__` runs only once, so a store that Python has picked up again stays retained.
        if store is not None and sys.getrefcount(store) <= 3 and not _held_by_cpp(store):
            _retained.pop(key, None)
            _dependencies.pop(key, None)
