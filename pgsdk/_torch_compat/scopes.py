"""The group that `scope` has made the default one."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

import torch.distributed as dist

from pgsdk._common import torch_private as private
from pgsdk._torch_compat.bridge import is_ours

if TYPE_CHECKING:
    from pgsdk._group.process_group import ProcessGroup

_Scoped = TypeVar("_Scoped", bound="ProcessGroup | None")

# Each thread has its own, and so has each asyncio task.
_scoped: ContextVar["ProcessGroup | None"] = ContextVar("pgsdk.scope", default=None)


@contextlib.contextmanager
def scope(group: _Scoped) -> Iterator[_Scoped]:
    """With None, torch's own default group counts again."""
    private.require_known_torch("scope()")
    token = _scoped.set(group)
    try:
        yield group
    finally:
        _scoped.reset(token)


def scoped() -> "ProcessGroup | None":
    return _scoped.get()


def our_default() -> "ProcessGroup | None":
    """The default group as the calling torch code sees it, if that is one of ours."""
    group = dist.group.WORLD
    return group if is_ours(group) else None
