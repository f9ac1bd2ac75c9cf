"""Installs the patches of torch when they are first needed, and removes them with the last group.

Importing a module of this package only registers its patches here, and changes nothing in torch.
"""

import enum
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from pgsdk._torch_compat.torch_private.patching import Target, Undo, wrap

_Install = Callable[[], Undo | None]  # It returns None if its part of torch is not imported yet.
_Wrapper = TypeVar("_Wrapper", bound=Callable[..., Any])


class Need(enum.IntEnum):
    """When a patch is needed. Each value includes those before it."""

    GROUP_EXISTS = enum.auto()
    GROUP_IS_DEFAULT = enum.auto()  # One of our groups acts as torch's default group.


_registered: dict[_Install, Need] = {}
_installed: dict[_Install, Undo] = {}
_users: set[object] = set()

# Held while torch is changed, so that no other thread or forked child sees half of a change. It is
# reentrant, as the garbage collector may drop a group meanwhile.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def register(need: Need, install: _Install) -> None:
    _registered[install] = need


def wraps(need: Need, *targets: Target) -> Callable[[_Wrapper], _Wrapper]:
    """Registers the decorated function as the wrapper of `targets`. It gets the original first."""

    def decorate(wrapper: _Wrapper) -> _Wrapper:
        for target in targets:
            register(need, functools.partial(wrap, target, wrapper))
        return wrapper

    return decorate


def install(need: Need) -> None:
    """Installs the missing patches for `need`, in those parts of torch that have been imported."""
    with lock:
        for patch, when in _registered.items():
            if when <= need and patch not in _installed and _users and (undo := patch()):
                _installed[patch] = undo


def acquire(user: object) -> None:
    """Keeps torch patched until `user` is released."""
    with lock:
        _users.add(user)
        install(Need.GROUP_EXISTS)


def release(user: object) -> None:
    with lock:
        _users.discard(user)
        while _installed and not _users:
            _installed.popitem()[1]()
