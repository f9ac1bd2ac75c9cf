"""Which group torch should take for the default one, in this thread or asyncio task."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import torch.distributed as dist

from pgsdk._group.base import BaseProcessGroup
from pgsdk._torch_compat import patches
from pgsdk._torch_compat.adapter import is_ours
from pgsdk._torch_compat.patches import Need

T = TypeVar("T")
_Scoped = TypeVar("_Scoped", bound=BaseProcessGroup | None)

_scoped: ContextVar[BaseProcessGroup | None] = ContextVar("pgsdk.scope", default=None)
_given: ContextVar[object] = ContextVar("pgsdk.given", default=None)


@contextlib.contextmanager
def scope(group: _Scoped) -> Iterator[_Scoped]:
    """Makes `group` the default one. With None, torch's own default group counts again."""
    if group is not None:
        patches.install(Need.GROUP_IS_DEFAULT)
    token = _scoped.set(group)
    try:
        yield group
    finally:
        _scoped.reset(token)


def scoped() -> BaseProcessGroup | None:
    return _scoped.get()


def call_in_scope(
    group: BaseProcessGroup | None, function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    """Calls `function` as in `scope(group)`, but Ctrl-C cannot leave this scope open."""
    if group is not None:
        patches.install(Need.GROUP_IS_DEFAULT)
    context = copy_context()
    context.run(_scoped.set, group)
    return context.run(function, *args, **kwargs)


def call_on(group_or_mesh: object, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls a torch function that was given a group or a mesh, but asks for the default group."""
    context = copy_context()  # It is dropped afterwards, wherever Ctrl-C lands.
    context.run(_given.set, group_or_mesh)
    return context.run(function, *args, **kwargs)


def given_to_call() -> object:
    """The group or mesh of the innermost `call_on`, or None."""
    return _given.get()


def our_default() -> BaseProcessGroup | None:
    """The default group as the calling torch code sees it, if that is one of ours."""
    group = dist.group.WORLD
    return group if is_ours(group) else None
