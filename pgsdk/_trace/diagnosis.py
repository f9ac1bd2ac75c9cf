"""Puts into words what the ranks of a job are doing, and who keeps whom waiting."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from pgsdk._common.text import name_ranks
from pgsdk._rendezvous.records import FORMING, LIVE, RELEASING, Claim, Member
from pgsdk._trace.inspector import Health, Holder
from pgsdk._trace.records import Record, Status

# Ranks answer at slightly different moments, so a shorter wait says nothing.
_STUCK_SECONDS = 0.5


def describe(prefix: str, claim: Claim, trusted: bool, holders: Sequence[Holder]) -> Iterator[str]:
    if all(holder.health is Health.GONE for holder in holders):
        yield f"{prefix}: dead. All who held it are gone, so a new group can take it over."
        return
    yield f"{prefix}: {_headline(claim)}"
    if not trusted:
        yield "  It has another secret. Set PGSDK_SECRET to the job's to see its operations."
    for rank, holder in enumerate(holders):
        if holder.health is not Health.ALIVE or holder.trouble or claim.state != LIVE:
            who = f"rank {rank}" if claim.state == LIVE else "the process"
            trouble = f" ({holder.trouble})" if holder.trouble else ""
            yield f"  {who} {_where(holder.member)} {holder.health.value}{trouble}"
    groups: dict[tuple[str, int], list[tuple[Status, Member]]] = defaultdict(list)
    for holder in holders:
        for status in holder.statuses:
            groups[status.identity, status.epoch].append((status, holder.member))
    for answers in sorted(groups.values(), key=lambda answers: answers[0][0].group):
        first = answers[0][0]
        shrunk = f", after shrink {first.epoch}" if first.epoch else ""
        yield f'  group "{first.group}", {first.size} ranks{shrunk}'
        yield from (f"    {line}" for line in _group(answers))


def _headline(claim: Claim) -> str:
    if claim.state == FORMING:
        return f"forming, and waits for some of its {claim.members[0].size} ranks to arrive"
    if claim.state == LIVE:
        return f"formed with {len(claim.members)} ranks"
    if claim.state == RELEASING:
        return "being freed"
    return f"an elastic job of {len(claim.members)} workers, {claim.state}"


def _where(member: Member) -> str:
    return f"(pid {member.pid} on {member.hostname})"


def _group(answers: Sequence[tuple[Status, Member]]) -> Iterator[str]:
    statuses = {status.rank: status for status, _ in answers}
    alike: dict[str, list[tuple[int, float | None]]] = defaultdict(list)
    for rank, status in sorted(statuses.items()):
        for activity, seconds in _activities(status):
            alike[activity].append((rank, seconds))
    for activity, ranks in alike.items():
        times = [seconds for _, seconds in ranks if seconds is not None]
        duration = f", for {max(times):.1f} s" if times else ""
        text = f"{name_ranks([rank for rank, _ in ranks])}: {activity}{duration}"
        yield from text.replace("\n", "\n  ").split("\n")
    if silent := [rank for rank in range(answers[0][0].size) if rank not in statuses]:
        yield f"{name_ranks(silent)}: silent, or without this group (not made yet, or closed)"
    members = {status.rank: member for status, member in answers}
    for rank, missing in _laggards(statuses).items():
        yield f"=> rank {rank} {_where(members[rank])} has not reached {missing}"


def _activities(status: Status) -> Iterator[tuple[str, float | None]]:
    """Each with how long it has lasted."""
    stuck = _stuck(status)
    for record in stuck:
        yield f"waiting in {_operation(record)}", status.now - record.start
    ended = [(record.end, record) for record in status.records if record.end is not None]
    if status.failure is not None:
        yield f"failed: {status.failure}", None
    elif stuck:
        return
    elif status.stats.pending:
        yield "running", None
    elif not ended:
        yield "no operation yet", None
    else:
        end, last = max(ended, key=lambda pair: pair[0])
        idle = status.now - end
        yield (
            (f"idle since {_operation(last)}", idle) if idle > _STUCK_SECONDS else ("running", None)
        )


def _stuck(status: Status) -> list[Record]:
    """The oldest collective, which holds up the later ones, and the other operations."""
    old = [r for r in status.records if r.end is None and status.now - r.start > _STUCK_SECONDS]
    collectives = [record for record in old if record.sequence is not None]
    return collectives[:1] + [record for record in old if record.sequence is None]


def _laggards(statuses: Mapping[int, Status]) -> dict[int, str]:
    missing: dict[int, str] = {}
    stuck = [(rank, record) for rank, status in statuses.items() for record in _stuck(status)]
    collectives = {record.sequence: record for _, record in stuck if record.sequence is not None}
    for sequence, record in sorted(collectives.items()):
        for rank, status in statuses.items():
            if status.issued <= sequence:
                missing.setdefault(rank, _operation(record))
    for rank, record in stuck:
        peer = None if record.peer is None else statuses.get(record.peer)
        if peer is not None and not _may_match(peer, rank, record):
            call = "recv" if record.name.startswith("send") else "send"
            missing.setdefault(peer.rank, f"the {call} for rank {rank}'s {record}")
    return dict(sorted(missing.items()))


def _may_match(status: Status, peer: int, transfer: Record) -> bool:
    pending = [record for record in status.records if record.end is None]
    return len(pending) < status.stats.pending or any(
        record.name[:4] == ("recv" if transfer.name.startswith("send") else "send")
        and record.tag == transfer.tag
        and record.peer in (peer, None)
        for record in pending
    )


def _operation(record: Record) -> str:
    return str(record) if record.sequence is None else f"operation {record.sequence}, {record}"
