"""Who is in a group. A change of members makes a new `Membership`, and swaps it in at once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pgsdk._common.text import printable
from pgsdk._group.context import GroupContext
from pgsdk._group.progress import CallCounter, Progress
from pgsdk._settings import Settings

_RANKS_NAMED = 8


class Selection(NamedTuple):
    """The ranks of a subgroup. Each member's n-th call with an equal selection gives one group."""

    ranks: tuple[int, ...]  # in the parent, in their new order
    origin: str  # the kind of call that chose them
    label: str = ""  # for the group's name
    name: str = ""  # the whole name instead, on which the members need not agree

    def key(self, settings: Settings) -> tuple[object, ...]:
        """What members match their calls by. It must be plain data: its repr is hashed, and an
        interrupt inside the repr of a dataclass makes every later repr of it "..."."""
        return (
            self.ranks,
            self.origin,
            self.label,
            *((spec.device, spec.name) for spec in settings.backend),
        )


@dataclass(frozen=True, eq=False)
class Membership:
    """The only place in Python that holds a group's rank and size."""

    context: GroupContext
    rank: int
    root_ranks: Sequence[int]  # the members' ranks in the root group, when that was formed
    unique_id: str  # equal on all members, and on no other membership
    parent_ranks: tuple[int, ...] | None = None
    old_ranks: tuple[int, ...] = ()  # the members' ranks before the shrink that made it
    subgroup_calls: CallCounter = field(default_factory=CallCounter)

    @classmethod
    def first_of(cls, context: GroupContext) -> "Membership":
        """The membership of a group that has just finished its rendezvous."""
        rank, size = context.communicator.rank_and_size()
        return cls(context, rank, range(size), context.unique_id)

    @property
    def size(self) -> int:
        return len(self.root_ranks)

    def shrunk(self, survivors: Sequence[int]) -> "Membership":
        return Membership(
            self.context,
            survivors.index(self.rank),
            [self.root_ranks[rank] for rank in survivors],
            _digest(self.unique_id, "shrunk"),
            self.parent_ranks and tuple(self.parent_ranks[rank] for rank in survivors),
            tuple(survivors),
        )

    def derive(self, progress: Progress, selection: Selection, settings: Settings) -> "Membership":
        """The membership of a subgroup."""
        unique_id = _digest(self.unique_id, selection.key(settings), progress.serial)
        root_ranks = [self.root_ranks[rank] for rank in selection.ranks]
        name = self.name_for(selection)
        context = self.context.derive(progress, name, unique_id, root_ranks, settings)
        rank = selection.ranks.index(self.rank)
        return Membership(context, rank, root_ranks, unique_id, selection.ranks)

    def name_for(self, selection: Selection) -> str:
        if selection.name:
            return printable(selection.name)
        ranks = [str(rank) for rank in selection.ranks]
        if len(ranks) > _RANKS_NAMED:
            ranks[3:-1] = ["..."]
        label = f".{selection.label}" if selection.label else ""
        return printable(f"{self.context.name}{label}[{','.join(ranks)}]")

    def legend(self, ranks: Sequence[int]) -> str:
        """The lines that end an error, and say which process each of the blamed `ranks` is."""
        return self.context.root.roster(self.context.name, self.root_ranks).legend(ranks)

    def ranks_in(self, outer: "Membership") -> list[int] | None:
        """These members as ranks of `outer`, or None unless it has them all."""
        if self.context.root is not outer.context.root:
            return None
        places = {root_rank: rank for rank, root_rank in enumerate(outer.root_ranks)}
        ranks = [places[root_rank] for root_rank in self.root_ranks if root_rank in places]
        return ranks if len(ranks) == self.size else None


class Listener(Protocol):
    """Is told of a group's changes. After an interrupt, it may be told the same thing again."""

    def check_change(self) -> None:
        """Called before a change of membership begins. It may raise to refuse the change."""

    def on_abort(self) -> None:
        """The group's pending work is being aborted."""

    def on_leave(self, old: Membership) -> None:
        """Another membership is about to replace `old`. The group's lock is held until it has."""

    def on_close(self, linger: float | None) -> None:
        """The group is closing, and gives pending work `linger` seconds."""


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()
