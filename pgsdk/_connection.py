"""One membership of a group, won in a rendezvous or derived from a parent, and its core."""

import hashlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch.distributed as dist

from pgsdk._closing import close_each
from pgsdk._deadline import Deadline
from pgsdk._errors import Error, RendezvousError
from pgsdk._native import Mesh
from pgsdk._rendezvous import join_group
from pgsdk._rendezvous.membership import Membership
from pgsdk._settings import Settings
from pgsdk._subgroups import Selection
from pgsdk._text import printable
from pgsdk.stores._introspect import prefix_name

_RANKS_NAMED = 8


@dataclass(frozen=True)
class _Family:
    """What a root group passes on to all its subgroups."""

    store: dist.Store
    address: str
    crowded: bool


@dataclass(frozen=True)
class _Lineup:
    """What a shrink replaces."""

    unique_id: str
    seats: Sequence[int]  # the members' ranks in the root group, when that was formed
    parent_ranks: tuple[int, ...] | None
    serials: dict[Selection, Iterator[int]] = field(default_factory=dict)


class Connection:
    def __init__(
        self,
        store: dist.Store,
        name: str,
        family: _Family,
        lineup: _Lineup,
        mesh: Mesh,
        settings: Settings,
        membership: Membership | None = None,
    ) -> None:
        self.store = store
        self.name = name
        self.address = family.address
        self.membership = membership  # A subgroup holds no claim in the store.
        self.released = False
        self._family = family
        self._lineup = lineup
        self._mesh = mesh
        self._claiming = threading.RLock()
        try:
            self.communicator = mesh.start(name, family.crowded, settings.heartbeat_timeout)
        except BaseException as error:
            self.release()
            if type(error) is RuntimeError:
                raise _out_of_resources(name, error) from error
            raise

    @classmethod
    def join(
        cls, store: dist.Store, rank: int | None, size: int, settings: Settings, deadline: Deadline
    ) -> "Connection":
        name = printable(prefix_name(store)) or "unnamed"
        try:
            membership = join_group(store, rank, size, settings, deadline)
        except Error as error:
            error.args = (f'group "{name}": {error}',)
            raise
        family = _Family(store, membership.presence.member.address, membership.crowded)
        lineup = _Lineup(membership.nonce, range(size), None)
        return cls(store, name, family, lineup, membership.mesh, settings, membership)

    def derive(self, selection: Selection, settings: Settings) -> "Connection":
        """A subgroup's. It waits for no peer, and makes no store call."""
        lineup, serial = self._lineup, 0
        if not selection.once:
            serial = next(lineup.serials.setdefault(selection, itertools.count()))
        unique_id = _digest(lineup.unique_id, tuple(selection), serial, settings.backend)
        name = _name(self.name, selection)
        # torch's class, which costs far less to make than ours, and takes a closed store too.
        store = dist.PrefixStore(f"pgsdk.subgroup.{unique_id}", self._family.store)
        seats = [lineup.seats[rank] for rank in selection.ranks]
        try:
            mesh = self._mesh.derive(bytes.fromhex(unique_id), seats)
        except Error:
            raise
        except RuntimeError as error:
            raise _out_of_resources(name, error) from error
        lineup = _Lineup(unique_id, seats, selection.ranks)
        return Connection(store, name, self._family, lineup, mesh, settings)

    @property
    def unique_id(self) -> str:
        """Equal on all members, and on no other group. A shrink changes it."""
        return self._lineup.unique_id

    @property
    def parent_ranks(self) -> tuple[int, ...] | None:
        return self._lineup.parent_ranks

    def shrink(self, minimum: int, timeout: float) -> list[int]:
        survivors = self.communicator.vote_to_shrink(minimum, timeout)
        self.communicator.enter_shrunk()
        old = self._lineup
        self._lineup = _Lineup(
            _digest(old.unique_id, "shrunk"),
            [old.seats[rank] for rank in survivors],
            old.parent_ranks and tuple(old.parent_ranks[rank] for rank in survivors),
        )
        with self._claiming:
            if self.membership is not None:
                self.membership.shrink(survivors)
        return survivors

    def release(self) -> None:
        with self._claiming:
            if self.membership is None:
                self._mesh.close()
            else:
                self.membership.release()
            self.released = True

    def close(self, patience: float | None) -> None:
        """Pending work is aborted after `patience` seconds, or else runs to its own deadline."""
        close_each([lambda _: self.release(), self.communicator.close], patience)


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def _name(parent: str, selection: Selection) -> str:
    ranks = [str(rank) for rank in selection.ranks]
    if len(ranks) > _RANKS_NAMED:
        ranks[3:-1] = ["..."]
    label = f".{selection.label}" if selection.label else ""
    return printable(f"{parent}{label}[{','.join(ranks)}]")


def _out_of_resources(name: str, error: BaseException) -> RendezvousError:
    """The core's system errors are RuntimeErrors: no descriptor or thread was left for it."""
    return RendezvousError(f'group "{name}": {error}.')
