"""The methods that make, change and close a group. Its operations are in C++."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, overload

import torch
import torch.distributed as dist
from typing_extensions import Self

from pgsdk._backends.api import Choice
from pgsdk._backends.specs import parse_backend
from pgsdk._common.atomic import atomically
from pgsdk._common.closing import close_wholly
from pgsdk._common.deadline import Deadline, Timeout, to_seconds
from pgsdk._common.errors import AbortedError, ClosedError, Error, UsageError
from pgsdk._group import subgroups
from pgsdk._group.changes import Changes
from pgsdk._group.context import GroupContext, making
from pgsdk._group.dispatch import Dispatchers
from pgsdk._group.handles import ReconfigureHandles
from pgsdk._group.instrumentation import Instrumentation
from pgsdk._group.introspection import IntrospectionMixin
from pgsdk._group.lifetime import Lifetime
from pgsdk._group.membership import Listener, Membership, Selection
from pgsdk._group.progress import Progress
from pgsdk._native import (
    Group,
    Session,
    work,  # noqa: F401  (it makes Work awaitable)
)
from pgsdk._rendezvous.label import Label
from pgsdk._rendezvous.launchers import find_launch
from pgsdk._settings import Settings, checked_integer, checked_place, checked_store


class BaseProcessGroup(IntrospectionMixin, Group):
    """`pgsdk.ProcessGroup`, without the methods that serve torch's training stack.

    The subclass that has those learns of changes by adding a `Listener` to `_listeners`.
    """

    _label: Label | None = None  # A subclass may set it before it calls `__init__`.

    def __init__(
        self,
        store: dist.Store,
        rank: int | None = None,
        size: int | None = None,
        *,
        backend: Choice = "native",
        timeout: Timeout = 300,
        secret: str | bytes | None = None,
        options: Mapping[str, object] | None = None,
    ) -> None:
        place = checked_place(rank, size)
        settings = Settings.check(backend, timeout, secret, options)
        deadline = Deadline(settings.timeout)
        context = None
        try:
            context = GroupContext.join(
                checked_store(store), *place, settings, deadline, self._label
            )
            with making(context.name):
                self._set_up(Membership.first_of(context), settings)._start()
        except BaseException:
            if context is not None:
                getattr(self, "_lifetime", context).close(0)
            raise

    def _set_up(self, membership: Membership, settings: Settings) -> Self:
        """Initializes a new object. Until `_start` is called, it can simply be dropped."""
        context, owner = membership.context, weakref.ref(self)
        self._settings = settings
        self._session = Session(context.communicator, settings.timeout, settings.compression)
        super().__init__(
            context.store, self._session, lambda name, args: _call(owner(), name, args)
        )
        # Held while the membership changes, and while building anything that depends on it.
        self._lock = threading.RLock()
        self._handles = ReconfigureHandles()
        self._dispatchers = Dispatchers(self, self._session, settings, self._public_class())
        atomically(self._dispatchers.prepare(membership))
        self._lifetime = Lifetime(membership, self._handles, self._dispatchers)
        self._instrumentation = Instrumentation(context, self._lock)
        self._listeners: list[Listener] = []
        self._changes = Changes(
            self._lock,
            self._lifetime,
            self._session,
            self._dispatchers,
            self._instrumentation,
            self._listeners,
        )
        return self

    @classmethod
    def _public_class(cls) -> type[Self]:
        """The class of the groups that this one makes, which is never a user's subclass."""
        raise NotImplementedError

    def _start(self) -> None:
        """Finishes making the group. It is idempotent."""
        self._lifetime.end_with(self)
        self._instrumentation.start()

    @property
    def _membership(self) -> Membership:
        return self._lifetime.membership

    @classmethod
    def from_env(
        cls,
        prefix: str = "default",
        *,
        backend: Choice = "native",
        timeout: Timeout = 300,
        secret: str | bytes | None = None,
        options: Mapping[str, object] | None = None,
    ) -> Self:
        """The group of all processes that torchrun, mpirun or Slurm started.

        Give each such group that is open at the same time its own `prefix`.
        """
        launch = find_launch()
        rank, size = checked_place(launch.rank, launch.size)
        store = launch.open_store(prefix, timeout)
        return cls(
            store, rank, size, backend=backend, timeout=timeout, secret=secret, options=options
        )

    def subgroup(
        self,
        ranks: Iterable[int],
        *,
        backend: Choice | None = None,
        timeout: Timeout | None = None,
    ) -> Self:
        """The group of these `ranks`, numbered in the order given. Only they call it.

        It waits for nobody and needs no store, so subgroups may be made in any order. Each member's
        n-th call with the same `ranks` gives the same group. It has this group's settings, unless
        given its own, and lives on whatever happens to this group and its other ranks.
        """
        parent = self._membership
        selection = subgroups.by_ranks(parent, ranks)
        return self._derive(parent, {"": selection}, self._inherit(backend, timeout))[""]

    def split(
        self,
        color: int | None,
        key: int | None = None,
        *,
        backend: Choice | None = None,
        timeout: Timeout | None = None,
    ) -> Self | None:
        """The `subgroup` of the ranks that pass this integer or bool `color`. None gives None.

        All ranks call it, as a collective. Members are ordered by `key`, then by their ranks here.
        """
        parent, settings = self._membership, self._inherit(backend, timeout)

        def build(_: str, progress: Progress) -> Any:
            selection = subgroups.by_color(self, parent, progress, color, key, settings)
            if self._membership is not parent:
                raise AbortedError("the group changed its members during this split().")
            if selection is None:
                return None
            return self._build_subgroup(parent, progress, selection, settings)

        # No statement may follow, as an interrupt there would lose a call that has been counted.
        return parent.subgroup_calls.finish({"": "split"}, build)[""]  # type: ignore[no-any-return]

    def grid(
        self,
        *,
        backend: Choice | None = None,
        timeout: Timeout | None = None,
        **axes: int,
    ) -> dict[str, Self]:
        """This rank's `subgroup` along each axis, as in `grid(dp=-1, tp=2)["tp"]`.

        All ranks call it alike. One size may be -1. Ranks are adjacent along the last axis.
        """
        parent, settings = self._membership, self._inherit(backend, timeout)
        return self._derive(parent, subgroups.by_axes(parent, axes), settings)

    @property
    def parent_ranks(self) -> list[int] | None:
        """A subgroup's members, as the ranks that they had in its parent. None on other groups."""
        ranks = self._membership.parent_ranks
        return None if ranks is None else list(ranks)

    def _inherit(self, backend: object, timeout: Timeout | None) -> Settings:
        self.errored()  # This raises in a forked child.
        if self._lifetime.closed:
            raise ClosedError(f'group "{self._lifetime.context.name}" has been closed.')
        settings = dataclasses.replace(self._settings, timeout=self._seconds(timeout))
        if backend is None:
            return settings
        return dataclasses.replace(settings, backend=parse_backend(backend))

    def _derive(
        self,
        parent: Membership,
        selections: Mapping[str, Selection],
        settings: Settings,
        keep: Callable[[Self], None] = lambda _: None,
    ) -> dict[str, Self]:
        """Makes a subgroup for each selection, and passes each to `keep`. A failed call is not
        counted, so it can be repeated."""

        def build(name: str, progress: Progress) -> Any:
            keep(group := self._build_subgroup(parent, progress, selections[name], settings))
            return group

        keys = {name: each.key(settings) for name, each in selections.items()}
        return parent.subgroup_calls.finish(keys, build)

    def _build_subgroup(
        self, parent: Membership, progress: Progress, selection: Selection, settings: Settings
    ) -> Self:
        kind = self._public_class()
        with making(parent.name_for(selection)):
            membership = progress.once("membership", parent.derive, progress, selection, settings)
            group = progress.once("group", kind.__new__(kind)._set_up, membership, settings)
            # An earlier attempt may have had another timeout.
            group._settings, group._session.timeout = settings, settings.timeout
            group._start()
        return group

    def empty(self, *shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """Like `torch.empty`, in memory that peers on this host read without a copy.

        It works with any group, and outlives this one. A forked child shares it.
        """
        try:
            model = torch.empty(*shape or [()], dtype=dtype, device="meta")
        except (TypeError, RuntimeError) as error:
            raise UsageError(
                f"empty: no tensor has the shape {shape} and dtype {dtype}."
            ) from error
        return self._lifetime.context.communicator.empty_like(model)

    def shared_allocations(self) -> AbstractContextManager[None]:
        """Inside this `with` block, the thread's new CPU tensors are as from `empty`."""
        return self._lifetime.context.communicator.shared_allocations()

    def errored(self) -> Error | None:
        """The failure that ended this group's work, or None if it has not failed."""
        return self._lifetime.context.communicator.failure()

    def set_timeout(self, timeout: Timeout) -> None:
        """Sets the timeout of later operations that have none of their own."""
        self._session.timeout = to_seconds(timeout)

    def abort(self) -> None:
        """Fails the group, which wakes every waiter on every rank."""
        self._abort("called abort()")

    def _abort(self, how: str) -> None:
        """`how` tells the other ranks what this one did."""
        self._changes.abort(how)

    def shrink(self, *, min_size: int | None = None, timeout: Timeout | None = None) -> list[int]:
        """Goes on with the ranks that call it too, in their order, and returns their old ranks.

        It needs a majority, unless all others are known to be dead. `min_size` replaces that rule:
        at half the size or less, both sides of a partition may go on. If it times out or is
        interrupted, call it again.
        """
        minimum = 0 if min_size is None else checked_integer("min_size", min_size)
        if min_size is not None and not 1 <= minimum <= self.size():
            raise UsageError(f"min_size is {minimum}, but must be from 1 to {self.size()}.")
        return self._changes.shrink(self, minimum, self._seconds(timeout))

    @overload
    def reconfigure(
        self, store: dist.Store, rank: int | None, size: int, *, timeout: Timeout | None = None
    ) -> None: ...
    @overload
    def reconfigure(self, store: Any, /) -> dist.Work: ...

    def reconfigure(
        self,
        store: Any,
        rank: int | None = None,
        size: int | None = None,
        *,
        timeout: Timeout | None = None,
    ) -> dist.Work | None:
        """Leaves the present ranks, aborting pending work, and forms anew as the constructor does.

        If that fails, the group stays failed until the next `reconfigure`. It also takes the
        `ReconfigureOptions` of torch 2.14.
        """
        if type(store).__name__ == "ReconfigureOptions":
            seconds = self._seconds(store.timeout)
            self.reconfigure(*self._handles.meet(store, seconds), timeout=seconds)
            return self.barrier(seconds)
        arguments = checked_store(store), checked_place(rank, size), self._settings
        self.errored()  # This raises in a forked child.
        self._changes.reconfigure(self, *arguments, self._seconds(timeout))
        return None

    def _adopt(self, context: GroupContext) -> GroupContext:
        """Switches to `context`, and returns the previous one."""
        return self._changes.adopt(self, context)

    def _reconfigure_handle(self) -> str:
        return self._handles.own(self._lifetime.context.root.address)

    def _seconds(self, timeout: Timeout | None) -> float:
        return self._session.timeout if timeout is None else to_seconds(timeout)

    def close(self) -> None:
        """Frees the prefix, lets issued work end, then frees everything else."""
        self._close(None)

    def _close(self, linger: float | None) -> None:
        """Pending work is aborted after `linger` seconds. With None it runs to its deadline."""
        close_wholly([*(each.on_close for each in self._listeners), self._lifetime.close], linger)

    def shutdown(self) -> None:
        """torch's name for `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an exception the peers may never join in, so pending work is aborted.
        self._close(None if kind is None else 0)

    def __deepcopy__(self, _: object) -> Self:
        return self  # A copy of a model or of a hook's state shares its group.

    def __reduce__(self) -> NoReturn:
        raise UsageError("A ProcessGroup cannot be copied or pickled. Make one in each process.")

    def __repr__(self) -> str:
        own = self._membership
        return f'<pgsdk.ProcessGroup "{own.context.name}", rank {own.rank} of {own.size}>'


def _call(group: BaseProcessGroup | None, method: str, arguments: tuple[Any, ...]) -> object:
    """Calls a method for the C++ half of the group, which may outlive the Python object."""
    if group is None and method not in ("abort", "close"):
        raise ClosedError("the group has been closed.")
    return None if group is None else getattr(group, method)(*arguments)
