"""Connects one group to torch: its name there, and the objects that torch has built on it."""

import itertools
import warnings
import weakref
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeGuard

import torch
import torch.distributed as dist

from pgsdk._common.closing import close_each
from pgsdk._common.errors import ClosedError, UsageError
from pgsdk._group.base import BaseProcessGroup
from pgsdk._group.membership import Membership, Selection
from pgsdk._native import Group, use_count
from pgsdk._torch_compat import patches
from pgsdk._torch_compat.torch_private import groups, versions

# The adapters of all groups that exist. None of them keeps its group alive.
living: set["TorchAdapter"] = set()

_NAME_PREFIX = "pgsdk-"
_serial_numbers = itertools.count()

_Outdate = Callable[[Any], None]


class TorchAdapter:
    """Listens to a group, and invalidates what was built on its membership when that changes."""

    def __init__(self, group: BaseProcessGroup, patches_torch: bool) -> None:
        self.reference = weakref.ref(group)
        self.patches_torch = patches_torch
        self.is_mesh_group = False
        # `resync` copies from the ranks for which this is highest. It holds the number of resyncs
        # and the group's size, as of the last change of membership. A new rank has seen no change.
        self.freshness = 0, 0
        self.resyncs: int | None = 0  # It is None from a change until the next resync.
        self._name: str | None = None
        self._mesh_groups: dict[tuple[int, ...], BaseProcessGroup] = {}
        # Both are keyed by identity, as different meshes can compare equal.
        self._dependents = weakref.WeakValueDictionary[tuple[int, _Outdate], Any]()
        self._owned = weakref.WeakValueDictionary[int, Any]()
        # Unlike a weak reference's callback, this never runs while modules are being torn down.
        weakref.finalize(group, self._detach).atexit = False
        living.add(self)
        self._attach()

    def _attach(self) -> None:
        if not versions.is_known_torch():
            _warn(
                f"pgsdk does not know torch {torch.__version__}, only "
                f"{versions.KNOWN_IN_WORDS}. A group's own methods work, but nothing "
                "keeps torch's tools from going wrong on it: wrap DDP anew after a change of size, "
                "and do not use distributed checkpoints or SyncBatchNorm."
            )
            return
        with patches.lock:
            groups.recompile_for_each_name(Group)
        if self.patches_torch:
            patches.acquire(self)
        elif self.group.size() > 1 and not (dist.is_initialized() or groups.group_being_made()):
            # These make no call to the group that could refuse them.
            _warn(
                "PGSDK_PATCH_TORCH is off, so do not give this group to SyncBatchNorm or to "
                "distributed checkpoints, which would ignore it, nor to PowerSGD, whose "
                "collectives could be reordered."
            )

    def _detach(self) -> None:
        living.discard(self)
        self.drop_name()
        patches.release(self)

    def require_patches(self, feature: str) -> None:
        versions.require_known_torch(feature)
        if not self.patches_torch:
            raise UsageError(
                f"{feature} needs pgsdk to patch torch, but PGSDK_PATCH_TORCH was off when this "
                "group was made. Unset it, or use only the group's own methods."
            )

    @property
    def group(self) -> BaseProcessGroup:
        if (group := self.reference()) is None:
            raise ClosedError("the group has been closed.")
        return group

    def track(self, dependent: object, outdate: _Outdate) -> None:
        """Calls `outdate(dependent)` when the membership changes, if `dependent` still exists."""
        self._dependents[id(dependent), outdate] = dependent

    def dependents(self) -> list[Any]:
        return list(_alive(self._dependents).values())

    def name(self) -> str:
        """The name of this membership in torch's registry. No other ever has it in this process.

        It is the same in each run of a program, as the compiler's caches are keyed on it.
        """
        if (name := self._name) is not None:
            return name
        group = self.group
        with group._lock:
            if self._name is None:
                given = groups.name_of(group)
                if (given and not given.startswith(_NAME_PREFIX)) or not versions.is_known_torch():
                    return given  # `init_process_group` has named it.
                name = f"{_NAME_PREFIX}{next(_serial_numbers)}-{zlib.crc32(repr(group).encode()):x}"
                groups.register_name(name, group)
                self._name = name
            return self._name

    def restore_name(self) -> None:
        if self._name is not None and (group := self.reference()) is not None:
            groups.register_name(self._name, group)

    def drop_name(self) -> None:
        if (name := self._name) is not None:
            groups.unregister_name(name)
            self._name = None

    def ranks_in(self, outer: "TorchAdapter") -> list[int] | None:
        """This group's members as ranks of `outer`, or None unless it has them all."""
        return self.group._membership.ranks_in(outer.group._membership)

    def subgroup(
        self,
        ranks: Sequence[int],
        purpose: str,
        keep: Callable[[BaseProcessGroup], None] = lambda _: None,
        name: str = "",
    ) -> BaseProcessGroup:
        """A subgroup that is counted apart from the user's, so that the two are never matched."""
        group, selections = self.group, {"": Selection(tuple(ranks), purpose, purpose, name)}
        return group._derive(group._membership, selections, group._inherit(None, None), keep)[""]

    def owned_subgroup(
        self, ranks: Sequence[int], purpose: str, name: str = ""
    ) -> BaseProcessGroup:
        """A subgroup that closes with this membership, as torch's do with its default group."""
        return self.subgroup(ranks, purpose, partial(self._own, self.group._membership), name)

    def _own(self, membership: Membership, subgroup: BaseProcessGroup) -> None:
        with self.group._lock:
            if self.group._membership is not membership:
                refuse("subgroup")
            self._owned[id(subgroup)] = subgroup

    def mesh_group(self, ranks: Sequence[int] | None = None) -> BaseProcessGroup:
        """The subgroup that meshes use for `ranks`. Meshes never use the group itself, or FSDP
        would go on after a change of membership, with each shard in the wrong place."""
        group = self.group
        if ranks is None and self.is_mesh_group:
            return group
        key = tuple(range(group.size()) if ranks is None else ranks)

        def keep(subgroup: BaseProcessGroup) -> None:
            adapter_of(subgroup).is_mesh_group = True
            self._own(group._membership, subgroup)
            self._mesh_groups[key] = subgroup

        with group._lock:
            return (
                self._mesh_groups[key]
                if key in self._mesh_groups
                else self.subgroup(key, "mesh", keep)
            )

    def check_change(self, wrapper: dist.ProcessGroup | None = None) -> None:
        """Without patches nothing is tracked, so a group that torch may depend on cannot change.

        DDP's reducer holds its group in C++. Meshes, ZeRO and pipeline stages accept only a group
        that is in torch's tables. `wrapper` is another object that torch may know the group by.
        """
        if self.patches_torch:
            return
        group = wrapper or self.group
        if use_count(group) > 1 or groups.is_in_torch_tables(group):
            raise UsageError(
                "This group cannot change its members, because DDP or init_process_group uses it "
                "and PGSDK_PATCH_TORCH is off, so torch would go on with the old size. Unset it, "
                "or delete the DDP model and call gc.collect() first."
            )

    def on_abort(self) -> None:
        """Wakes the ranks that wait in a mesh's groups, so that they learn of a failure too."""
        for subgroup in _alive(self._owned).values():
            subgroup.abort()

    def on_leave(self, old: Membership) -> None:
        if self.resyncs is not None:
            self.freshness, self.resyncs = (self.resyncs, old.size), None
        self._outdate()
        self.on_close(0)

    def _outdate(self) -> None:
        self.drop_name()
        for (_, outdate), dependent in _alive(self._dependents).items():
            outdate(dependent)
        for subgroup in _alive(self._owned).values():
            adapter_of(subgroup)._outdate()
            # Code that finds a size of one makes no call that could fail.
            disable(subgroup, ("rank", "size"), "subgroup")

    def on_close(self, linger: float | None) -> None:
        close_each([subgroup._close for subgroup in _alive(self._owned).values()], linger)
        self._owned.clear()
        self._mesh_groups.clear()


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _alive(objects: "weakref.WeakValueDictionary[Any, Any]") -> dict[Any, Any]:
    """A copy, which another thread cannot change during the loop that makes it."""
    references: list[Any] = objects.valuerefs()
    return {each.key: found for each in references if (found := each()) is not None}


def disable(outdated: object, methods: Sequence[str], what: str) -> None:
    """Makes `methods` raise, on this object alone."""
    vars(outdated).update(dict.fromkeys(methods, partial(refuse, what)))


def refuse(what: str, /, *_: object, **__: object) -> NoReturn:
    raise UsageError(
        f"This {what} is closed, as its group has changed its members since it was made. Make a "
        "new one, shard the model anew, and load a checkpoint."
    )


def find_adapter(value: object) -> TorchAdapter | None:
    """The adapter of one of our groups, or of a wrapper around one, if it has patched torch."""
    adapter = getattr(value, "_adapter", None)
    return adapter if isinstance(adapter, TorchAdapter) and adapter.patches_torch else None


def adapter_of(group: BaseProcessGroup) -> TorchAdapter:
    adapter: TorchAdapter = vars(group)["_adapter"]
    return adapter


def is_ours(value: object) -> TypeGuard[BaseProcessGroup]:
    """Whether `value` is one of our groups, and not one that torch made and keeps track of."""
    adapter = find_adapter(value)
    return bool(adapter and adapter.reference() is value and not groups.is_in_torch_tables(value))
