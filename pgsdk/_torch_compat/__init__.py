"""Lets torch's training stack run on our groups, with no default group.

While any group exists, `world` answers torch's questions about groups, and a few of torch's
functions are wrapped. All of it passes torch's own groups through, and is undone with the last.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from pgsdk._common import torch_private as private
from pgsdk._common.torch_private import Site
from pgsdk._native import Group
from pgsdk._torch_compat import bridge, checkpoint, mesh, replicas, world
from pgsdk._torch_compat.bridge import Bridge
from pgsdk._torch_compat.mesh import device_mesh
from pgsdk._torch_compat.replicas import restart_outdated_ddps
from pgsdk._torch_compat.resync import is_zero, resync
from pgsdk._torch_compat.scopes import scope
from pgsdk._torch_compat.world import backend_name

if TYPE_CHECKING:
    from pgsdk._group.process_group import ProcessGroup

__all__ = [
    "Bridge",
    "attach",
    "backend_name",
    "device_mesh",
    "is_zero",
    "restart_outdated_ddps",
    "resync",
    "scope",
]

_WRAPPERS: dict[Site, Callable[..., Any]] = {
    Site.SET_TIMEOUT: world.set_timeout,
    Site.NEW_GROUP: world.new_group,
    Site.MESH_INIT: mesh.init,
    Site.MESH_AXIS: mesh.axis_group,
    Site.MESH_FROM_GROUP: mesh.from_group,
    Site.MESH_RESTORE: mesh.restore,
    Site.DDP_REDUCER: replicas.make_reducer,
    Site.DDP_HOOK: replicas.register_comm_hook,
    Site.SAVE_ON_THREAD: checkpoint.save_on_thread,
}

_undo: dict[Site | None, private.Undo] = {}
_lock = threading.RLock()  # The collector may drop a group while this thread holds it.


def attach(group: "ProcessGroup") -> Bridge:
    """Makes `group` known to torch, for as long as the object exists."""
    made = Bridge(weakref.ref(group, _detach))
    with _lock:
        bridge.living[id(made.reference)] = made
        if None not in _undo:
            _install()
        _wrap_what_is_imported()
    return made


def _install() -> None:
    if not private.is_known_torch():
        warnings.warn(
            f"pgsdk does not know torch {torch.__version__}, only "
            f"{' and '.join(private.KNOWN_VERSIONS)}. A group's own methods work, but nothing "
            "keeps torch's tools from going wrong on it: wrap DDP anew after a change of size, "
            "and do not use distributed checkpoints or SyncBatchNorm.",
            RuntimeWarning,
            stacklevel=1,
        )
        return
    private.recompile_for_each_name(Group)
    _undo[None] = private.stand_in_for_world(_VIEW)


def _wrap_what_is_imported() -> None:
    with _lock:
        for site, wrapper in _WRAPPERS.items():
            if _undo and site not in _undo and (undo := private.wrap(site, wrapper)):
                _undo[site] = undo


def _detach(reference: "weakref.ref[ProcessGroup]") -> None:
    with _lock:
        if (gone := bridge.living.pop(id(reference), None)) is not None:
            gone.drop_name()
        while _undo and not bridge.living:
            _undo.popitem()[1]()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_VIEW = world.view(before_async_save=_wrap_what_is_imported)
os.register_at_fork(after_in_child=_renew_lock)
