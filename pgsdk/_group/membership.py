"""Who is in a group. A change of members makes a new `Membership`, and swaps it in at once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pgsdk._common.text import printable
from pgsdk._group.connection import Connection
from pgsdk._group.drafts import Draft, Drafts
from pgsdk._settings import Settings

_RANKS_NAMED = 8


class Selection(NamedTuple):
    """The members' n-th subgroups with equal selections are one group."""

    ranks: tuple[int, ...]  # in the parent, in their new order
    origin: str  # the kind of call that chose them
    label: str = ""  # for the group's name

    def key(self, settings: Settings) -> tuple[object, ...]:
        """What members match their calls by. It is plain data, since an interrupt inside the repr
        of a dataclass makes every later one "..."."""
        return *self, *((route.device, route.name) for route in settings.backend)


@dataclass(frozen=True, eq=False)
class Membership:
    connection: Connection
    rank: int
    seats: Sequence[int]  # the members' ranks in the root group, when that was formed
    unique_id: str  # equal on all members, and on no other membership
    parent_ranks: tuple[int, ...] | None = None
    old_ranks: tuple[int, ...] = ()  # the members' ranks before the shrink that made it
    drafts: Drafts = field(default_factory=Drafts)

    @classmethod
    def first_of(cls, connection: Connection) -> "Membership":
        """Of a group that has just come out of its rendezvous."""
        rank, size = connection.communicator.place()
        return cls(connection, rank, range(size), connection.unique_id)

    @property
    def size(self) -> int:
        return len(self.seats)

    def shrunk(self, survivors: Sequence[int]) -> "Membership":
        return Membership(
            self.connection,
            survivors.index(self.rank),
            [self.seats[rank] for rank in survivors],
            _digest(self.unique_id, "shrunk"),
            self.parent_ranks and tuple(self.parent_ranks[rank] for rank in survivors),
            tuple(survivors),
        )

    def derive(self, draft: Draft, selection: Selection, settings: Settings) -> "Membership":
        """A subgroup's."""
        unique_id = _digest(self.unique_id, selection.key(settings), draft.serial)
        seats = [self.seats[rank] for rank in selection.ranks]
        name = self.name_for(selection)
        connection = self.connection.derive(draft, name, unique_id, seats, settings)
        rank = selection.ranks.index(self.rank)
        return Membership(connection, rank, seats, unique_id, selection.ranks)

    def name_for(self, selection: Selection) -> str:
        ranks = [str(rank) for rank in selection.ranks]
        if len(ranks) > _RANKS_NAMED:
            ranks[3:-1] = ["..."]
        label = f".{selection.label}" if selection.label else ""
        return printable(f"{self.connection.name}{label}[{','.join(ranks)}]")

    def ranks_in(self, outer: "Membership") -> list[int] | None:
        """These members as ranks of `outer`, or None unless it has them all."""
        if self.connection.family is not outer.connection.family:
            return None
        places = {seat: rank for rank, seat in enumerate(outer.seats)}
        ranks = [places[seat] for seat in self.seats if seat in places]
        return ranks if len(ranks) == self.size else None


class Listener(Protocol):
    """What a group announces. After an interrupt it may announce the same thing again."""

    def on_abort(self) -> None:
        """Its pending work is being given up."""

    def on_leave(self, old: Membership) -> None:
        """Another membership is about to replace `old`. The group's lock is held until it has."""

    def on_close(self, patience: float | None) -> None: ...


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()
