"""What torch has been told about one group, and what it has built on it."""

import itertools
import weakref
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeGuard

from pgsdk._common import torch_private as private
from pgsdk._common.closing import close_each
from pgsdk._common.errors import ClosedError, UsageError
from pgsdk._group.membership import Membership, Selection

if TYPE_CHECKING:
    from pgsdk._group.process_group import ProcessGroup

# By the id of each one's weak reference. No entry keeps its group alive.
living: dict[int, "Bridge"] = {}

_NAME_PREFIX = "pgsdk-"
_serial_numbers = itertools.count()

_Outdate = Callable[[Any], None]


class Bridge:
    """It listens to its group, and ends what was built on a membership along with that."""

    def __init__(self, reference: "weakref.ref[ProcessGroup]") -> None:
        self.reference = reference
        self.is_fixed = False
        # Whose replicas are the newest: those that had been through the most resyncs at the last
        # change of members, and then those from the largest group. A newcomer has seen no change.
        self.seniority = 0, 0
        self.resyncs: int | None = 0  # None while this membership's replicas are not in step
        self._name: str | None = None
        self._fixed: dict[tuple[int, ...], ProcessGroup] = {}
        # Both go by identity, as meshes can be equal.
        self._followers = weakref.WeakValueDictionary[tuple[int, _Outdate], Any]()
        self._lent = weakref.WeakValueDictionary[int, Any]()

    @property
    def group(self) -> "ProcessGroup":
        if (group := self.reference()) is None:
            raise ClosedError("the group has been closed.")
        return group

    def follow(self, follower: object, outdate: _Outdate) -> None:
        """`follower` remembers the group's rank or size. `outdate` stops it when they change."""
        self._followers[id(follower), outdate] = follower

    def followers(self) -> list[Any]:
        return list(_alive(self._followers).values())

    def name(self) -> str:
        """The name of this membership in torch's registry. No other ever has it in this process.

        It is the same in each run of a program, as the compiler's caches are keyed on it.
        """
        if (name := self._name) is not None:
            return name
        group = self.group
        with group._lock:
            if self._name is None:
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
        if (name := self._name) is not None:
            private.unregister_name(name)
            self._name = None

    def ranks_in(self, outer: "Bridge") -> list[int] | None:
        """This group's members as ranks of `outer`, or None unless it has them all."""
        return self.group._membership.ranks_in(outer.group._membership)

    def subgroup(
        self,
        ranks: Sequence[int],
        purpose: str,
        keep: Callable[["ProcessGroup"], None] = lambda _: None,
    ) -> "ProcessGroup":
        """Counted apart from the user's own, so that neither can be taken for the other."""
        group, selections = self.group, {"": Selection(tuple(ranks), purpose, purpose)}
        return group._derive(group._membership, selections, group._inherit(None, None), keep)[""]

    def lend(self, ranks: Sequence[int], purpose: str) -> "ProcessGroup":
        """A subgroup for torch. It ends with this membership, as torch's end with the world."""
        return self.subgroup(ranks, purpose, partial(self._keep_lent, self.group._membership))

    def _keep_lent(self, membership: Membership, subgroup: "ProcessGroup") -> None:
        with self.group._lock:
            if self.group._membership is not membership:
                refuse("subgroup")
            self._lent[id(subgroup)] = subgroup

    def fixed(self, ranks: Sequence[int] | None = None) -> "ProcessGroup":
        """The subgroup that meshes use for `ranks`. They never use the group itself: FSDP would
        go on after a change of membership, with each shard in the wrong place."""
        group = self.group
        if ranks is None and self.is_fixed:
            return group
        key = tuple(range(group.size()) if ranks is None else ranks)

        def keep(subgroup: "ProcessGroup") -> None:
            subgroup._bridge.is_fixed = True
            self._keep_lent(group._membership, subgroup)
            self._fixed[key] = subgroup

        with group._lock:
            return self._fixed[key] if key in self._fixed else self.subgroup(key, "mesh", keep)

    def on_abort(self) -> None:
        """Wakes the ranks that wait in a mesh's groups, so that they learn of a failure too."""
        for subgroup in _alive(self._lent).values():
            subgroup.abort()

    def on_leave(self, old: Membership) -> None:
        if self.resyncs is not None:
            self.seniority, self.resyncs = (self.resyncs, old.size), None
        self._outdate()
        self.on_close(0)

    def _outdate(self) -> None:
        self.drop_name()
        for (_, outdate), follower in _alive(self._followers).items():
            outdate(follower)
        for subgroup in _alive(self._lent).values():
            subgroup._bridge._outdate()
            # Code that finds a size of one makes no call that could fail.
            disable(subgroup, ("rank", "size"), "subgroup")

    def on_close(self, patience: float | None) -> None:
        close_each([subgroup._close for subgroup in _alive(self._lent).values()], patience)
        self._lent.clear()
        self._fixed.clear()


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


def bridge_of(value: object) -> Bridge | None:
    """Of one of our groups, or of a wrapper that shares its group's."""
    bridge = getattr(value, "_bridge", None)
    return bridge if isinstance(bridge, Bridge) else None


def is_ours(value: object) -> TypeGuard["ProcessGroup"]:
    """Whether `value` is one of our groups, and not one that torch made and keeps track of."""
    bridge = bridge_of(value)
    return bool(bridge and bridge.reference() is value and not private.is_in_torch_tables(value))
