"""Who waits for whom, over all the groups of a job, and where those waits lead."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pgsdk._rendezvous.records import Member
from pgsdk._trace.inspector import Arrivals, FoundClaim, Health, Holder, Survey
from pgsdk._trace.records import Record, Status

# Ranks answer at slightly different moments, so a shorter wait says nothing.
STUCK_SECONDS = 0.5


@dataclass(frozen=True)
class Rank:
    """A rank of the job. It is equal in all the groups that its process is in."""

    key: Hashable
    number: int = field(compare=False)  # Its rank in the job.
    found: FoundClaim = field(compare=False)
    holder: Holder | None = field(compare=False)  # It is None if no group tells its process.

    def __str__(self) -> str:
        where = f" ({self.holder.member.process})" if self.holder else ""
        return f"rank {self.number}{where}"


@dataclass(frozen=True)
class Group:
    """One membership of one group. Both its collections are indexed by rank in the group."""

    statuses: Mapping[int, Status]  # Of the ranks that gave one.
    ranks: Sequence[Rank]

    @property
    def status(self) -> Status:
        """Any one rank's, for what all have in common."""
        return next(iter(self.statuses.values()))

    def name(self, record: Record) -> str:
        """The operation in words, with its peer as a rank of the job."""
        if record.peer is not None and record.peer < len(self.ranks):
            record = dataclasses.replace(record, peer=self.ranks[record.peer].number)
        return str(record) if record.sequence is None else f"operation {record.sequence}, {record}"


@dataclass(frozen=True)
class Wait:
    waiter: Rank
    target: Rank | None  # It is None if every rank has done its part.
    goal: str  # What the target has not reached.
    blocks: bool  # Whether the waiter's program waits, and has not only issued the operation.


@dataclass(frozen=True)
class Culprit:
    """A rank that others wait for, and that waits for no other rank."""

    wait: Wait  # One of those that end at it.
    rank: Rank
    held_up: list[Rank]  # All that wait for it, directly or not.
    own_wait: Wait | None


def process_of(member: Member) -> Hashable:
    return member.boot, member.network, member.hostname, member.pid


class Job:
    """The groups that the surveys tell of, with their ranks matched from group to group."""

    def __init__(self, surveys: Sequence[Survey]) -> None:
        self.surveys = surveys
        counts = (Counter(map(process_of, survey.members)) for survey in surveys)
        # Ranks that are threads of one process can be told apart only by their numbers.
        self._threaded = {process for count in counts for process, n in count.items() if n > 1}
        self.groups = [self._groups_of(survey) for survey in surveys]  # For each survey.

    def _rank(self, number: int, found: FoundClaim, holder: Holder | None) -> Rank:
        if holder is None:
            return Rank((found.claim.nonce, number), number, found, None)
        process = process_of(holder.member)
        return Rank((process, number if process in self._threaded else None), number, found, holder)

    def _groups_of(self, survey: Survey) -> list[Group]:
        statuses: dict[Hashable, dict[int, Status]] = defaultdict(dict)
        for holder in survey.holders:
            for status in holder.statuses:
                statuses[status.identity, status.epoch, status.size][status.rank] = status
        holders = {holder.member.rank: holder for holder in survey.holders}
        groups = []
        for by_rank in statuses.values():
            first = next(iter(by_rank.values()))
            numbers = zip(first.job_ranks, first.root_ranks, strict=True)
            ranks = [self._rank(job, survey.found, holders.get(root)) for job, root in numbers]
            groups.append(Group(by_rank, ranks))
        return sorted(groups, key=lambda group: group.status.group)

    def waits(self) -> Iterator[Wait]:
        for survey, groups in zip(self.surveys, self.groups, strict=True):
            if survey.arrivals is not None:
                yield from self._waits_to_form(survey.found, survey.arrivals)
            for group in groups:
                for rank, status in sorted(group.statuses.items()):
                    for record in stuck_records(status):
                        yield from _waits_in(group, rank, record)

    def _waits_to_form(self, found: FoundClaim, arrivals: Arrivals) -> Iterator[Wait]:
        present = [
            self._rank(arrivals.job_rank(member.rank), found, Holder(member, Health.ALIVE))
            for member in arrivals.members
            if member.rank is not None
        ]
        # The members of a group within a larger job are known from that job's other groups.
        known = self._ranks_beside(present) if arrivals.label.job_ranks else {}
        goal = f'the forming of group "{arrivals.label.name}"'
        for number in map(arrivals.job_rank, arrivals.missing() or ()):
            target = known.get(number) or self._rank(number, found, None)
            yield from (Wait(waiter, target, goal, blocks=True) for waiter in present)

    def _ranks_beside(self, ranks: Iterable[Rank]) -> dict[int, Rank]:
        """The members of the groups that know any of `ranks` by the same number."""
        numbered = {(rank, rank.number) for rank in ranks}
        return {
            rank.number: rank
            for groups in self.groups
            for group in groups
            if any((each, each.number) in numbered for each in group.ranks)
            for rank in group.ranks
        }


def stuck_records(status: Status) -> list[Record]:
    """The oldest collective, which holds up the later ones, and the other operations."""
    old = [r for r in status.records if r.end is None and status.now - r.start > STUCK_SECONDS]
    collectives = [record for record in old if record.sequence is not None]
    return collectives[:1] + [record for record in old if record.sequence is None]


def _waits_in(group: Group, rank: int, record: Record) -> Iterator[Wait]:
    status, waiter = group.statuses[rank], group.ranks[rank]
    peers = [p for p in range(status.size) if p != rank and record.peer in (p, None)]
    if record.sequence is None:
        call = "recv" if record.name.startswith("send") else "send"
        goal = f"the {call} for rank {waiter.number}'s {group.name(record)}"
        blocks = record in status.blocking
    else:
        goal = group.name(record)
        blocks = any(each.sequence is not None for each in status.blocking)
    late = [p for p in peers if _is_late(group, p, rank, record)]
    # A rank that cannot be asked may be late too, and is the best guess if no other is.
    suspects = [group.ranks[p] for p in late or peers if late or p not in group.statuses]
    targets: list[Rank | None] = [*suspects] or [None]
    for target in targets:
        yield Wait(waiter, target, f'{goal}, in group "{status.group}"', blocks)


def _is_late(group: Group, peer: int, rank: int, record: Record) -> bool:
    """Whether `peer` is known not to have done its part of `rank`'s operation."""
    if (status := group.statuses.get(peer)) is None:
        holder = group.ranks[peer].holder
        return holder is None or (holder.health is not Health.UNREACHABLE and not holder.trouble)
    if record.sequence is not None:
        return status.issued <= record.sequence
    pending = [each for each in status.records if each.end is None]
    return len(pending) >= status.stats.pending and not any(
        each.name[:4] == ("recv" if record.name.startswith("send") else "send")
        and each.tag == record.tag
        and each.peer in (rank, None)
        for each in pending
    )


def root_causes(all_waits: Iterable[Wait]) -> tuple[list[Culprit], list[list[Wait]]]:
    """The ranks at which the waits end, and the cycles of the waits that end nowhere."""
    waits = list(all_waits)
    # A rank that has only issued an operation goes on running, so that is not why it is late.
    blocking = [wait for wait in waits if wait.blocks]
    incoming: dict[Rank, list[Wait]] = defaultdict(list)
    outgoing: dict[Rank, Wait] = {}
    for wait in blocking or waits:
        if wait.target is not None:
            incoming[wait.target].append(wait)
            outgoing.setdefault(wait.waiter, wait)
    aimless = {wait.waiter: wait for wait in blocking if wait.target is None}
    culprits = [
        Culprit(ending[0], rank, _behind(rank, incoming), aimless.get(rank))
        for rank, ending in incoming.items()
        if rank not in outgoing
    ]
    explained = {rank for culprit in culprits for rank in culprit.held_up}
    cycles = []
    for start in outgoing if blocking else ():
        if start not in explained:
            cycles.append(cycle := _cycle_from(start, outgoing))
            explained.update(_behind(cycle[0].waiter, incoming))
    return sorted(culprits, key=lambda culprit: culprit.rank.number), cycles


def _behind(rank: Rank, incoming: Mapping[Rank, Sequence[Wait]]) -> list[Rank]:
    """The ranks whose waits lead to `rank`."""
    found: dict[Rank, None] = {}
    unvisited = [rank]
    while unvisited:
        for wait in incoming.get(unvisited.pop(), ()):
            if wait.waiter not in found:
                found[wait.waiter] = None
                unvisited.append(wait.waiter)
    return list(found)


def _cycle_from(start: Rank, outgoing: Mapping[Rank, Wait]) -> list[Wait]:
    """No wait from `start` on may end at a culprit."""
    path: dict[Rank, Wait] = {}
    rank: Rank | None = start
    while rank is not None and rank not in path:
        path[rank] = outgoing[rank]
        rank = path[rank].target
    waits = list(path.values())
    return waits[[wait.waiter for wait in waits].index(rank) :]  # type: ignore[arg-type]
