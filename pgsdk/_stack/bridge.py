"""What torch has been told about one group, and what it has built on it."""

import itertools
import threading
import weakref
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeGuard

from pgsdk import _torch_private as private
from pgsdk._closing import close_each
from pgsdk._errors import ClosedError
from pgsdk._subgroups import Selection

if TYPE_CHECKING:
    from pgsdk._group import ProcessGroup

# By the id of each one's weak reference. No entry keeps its group alive.
living: dict[int, "Bridge"] = {}

_NAME_PREFIX = "pgsdk-"
_serial_numbers = itertools.count()


class Bridge:
    def __init__(self, reference: "weakref.ref[ProcessGroup]") -> None:
        self.reference = reference
        self.is_fixed = False
        # Whose replicas are the newest: those that had been through the most resyncs at the last
        # change of members, and then those from the largest group. A newcomer has seen no change.
        self.seniority = 0, 0
        self.resyncs: int | None = 0  # None while this membership's replicas are not in step
        self._name: str | None = None
        self._naming = threading.Lock()
        # Groups of one family descend from one rendezvous. Members are given as its ranks.
        self._family = object()
        self._members: Sequence[int] | None = None
        self._fixed: dict[tuple[int, ...], ProcessGroup] = {}

    @property
    def group(self) -> "ProcessGroup":
        if (group := self.reference()) is None:
            raise ClosedError("the group has been closed.")
        return group

    @cached_property
    def followers(self) -> "weakref.WeakKeyDictionary[Any, Callable[[Any], None]]":
        """Objects that remember the group's rank or size, each with what to do when they change."""
        return weakref.WeakKeyDictionary()

    @cached_property
    def _lent(self) -> "weakref.WeakSet[ProcessGroup]":
        return weakref.WeakSet()

    def name(self) -> str:
        """The name of this membership in torch's registry. No other ever has it in this process.

        It is the same in each run of a program, as the compiler's caches are keyed on it.
        """
        with self._naming:
            if self._name is None:
                group = self.group
                given = private.name_of(group)
                if (given and not given.startswith(_NAME_PREFIX)) or not private.is_known_torch():
                    return given  # `init_process_group` has named it.
                name = f"{_NAME_PREFIX}{next(_serial_numbers)}-{zlib.crc32(repr(group).encode()):x}"
                private.register_name(name, group)
                self._name = name
            return self._name

    def restore_name(self) -> None:
        if self._name is not None and (group := self.reference()) is not None:
            private.register_name(self._name, group)

    def drop_name(self) -> None:
        name, self._name = self._name, None
        if name is not None:
            private.unregister_name(name)

    def descend_from(self, parent: "Bridge", ranks: Sequence[int]) -> None:
        members = parent._members
        self._family = parent._family
        self._members = tuple(ranks) if members is None else [members[rank] for rank in ranks]

    def ranks_in(self, outer: "Bridge") -> list[int] | None:
        """This group's members as ranks of `outer`, or None unless it has them all."""
        if self._family is not outer._family:
            return None
        places = {member: rank for rank, member in enumerate(outer._listed())}
        ranks = [places[member] for member in self._listed() if member in places]
        return ranks if len(ranks) == len(self._listed()) else None

    def _listed(self) -> Sequence[int]:
        return range(self.group.size()) if self._members is None else self._members

    def subgroup(self, ranks: Sequence[int], purpose: str) -> "ProcessGroup":
        """Counted apart from the user's own, so that neither can be taken for the other."""
        group = self.group
        return group._derive(Selection(tuple(ranks), purpose, purpose), group._inherit(None, None))

    def lend(self, ranks: Sequence[int], purpose: str) -> "ProcessGroup":
        """A subgroup for torch. It ends with this membership, as torch's end with the world."""
        subgroup = self.subgroup(ranks, purpose)
        self._lent.add(subgroup)
        return subgroup

    def fixed(self, ranks: Sequence[int] | None = None) -> "ProcessGroup":
        """The subgroup that meshes use for `ranks`. They never use the group itself: FSDP would
        go on after a change of membership, with each shard in the wrong place."""
        if ranks is None and self.is_fixed:
            return self.group
        key = tuple(range(self.group.size()) if ranks is None else ranks)
        if key not in self._fixed:
            self._fixed[key] = self.lend(key, "mesh")
            self._fixed[key]._bridge.is_fixed = True
        return self._fixed[key]

    def abort_lent(self) -> None:
        """Wakes the ranks that wait in a mesh's groups, so that they learn of a failure too."""
        for subgroup in list(vars(self).get("_lent", ())):
            subgroup.abort()

    def close_lent(self, patience: float | None) -> None:
        if self.reference() is None:
            return  # The group was only dropped, and they may still be in use.
        lent = list(vars(self).pop("_lent", ()))  # First, as `_fixed` may be all that holds one.
        self._fixed.clear()
        close_each([subgroup._close for subgroup in lent], patience)

    def membership_changes(self, old_size: int, survivors: Sequence[int] | None = None) -> None:
        """After a shrink to `survivors`, or just before a new membership takes over."""
        if survivors is None:
            self._family, self._members = object(), None
        else:
            self.descend_from(self, survivors)
        if self.resyncs is not None:
            self.seniority, self.resyncs = (self.resyncs, old_size), None
        self.drop_name()
        for follower, outdate in list(vars(self).get("followers", {}).items()):
            outdate(follower)
        self.close_lent(0)


def bridge_of(value: object) -> Bridge | None:
    """Of one of our groups, or of a wrapper that shares its group's."""
    bridge = getattr(value, "_bridge", None)
    return bridge if isinstance(bridge, Bridge) else None


def is_ours(value: object) -> TypeGuard["ProcessGroup"]:
    """Whether `value` is one of our groups, and not one that torch made and keeps track of."""
    bridge = bridge_of(value)
    return bool(bridge and bridge.reference() is value and not private.is_in_torch_tables(value))
