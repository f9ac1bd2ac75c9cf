"""Puts into words what the ranks of a job are doing, and which of them is at fault.

Ranks are given by their numbers in the job throughout, also in subgroups.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from pgsdk._common.text import name_ranks, printable
from pgsdk._rendezvous.records import FORMING, LIVE, RELEASING
from pgsdk._trace.inspector import Health, Inspector, Survey
from pgsdk._trace.records import Status
from pgsdk._trace.stacks import Stack, outline, position
from pgsdk._trace.waits import (
    STUCK_SECONDS,
    Culprit,
    Group,
    Job,
    Rank,
    Wait,
    root_causes,
    stuck_records,
)

_CULPRITS_SHOWN = 4
_WAITS_SHOWN = 8
_THREADS_SHOWN = 4

_Stacks = Callable[[Rank], list[Stack]]


def describe(surveys: Sequence[Survey], inspector: Inspector) -> Iterator[str]:
    """Lists each claim and its groups. The verdict comes last, where it stays on the screen."""

    @functools.cache
    def stacks(rank: Rank) -> list[Stack]:
        if rank.holder is None or rank.holder.health is not Health.ALIVE:
            return []
        return inspector.stacks(rank.found, rank.holder.member)

    job = Job(surveys)
    for survey, groups in zip(surveys, job.groups, strict=True):
        yield from _claim(survey, groups)
    culprits, cycles = root_causes(job.waits())
    yield from _culprits(culprits, stacks)
    for cycle in cycles:
        yield from _deadlock(cycle, stacks)


def name_prefix(prefix: str) -> str:
    return f'prefix "{printable(prefix)}"' if prefix else "the URL's own prefix"


def _claim(survey: Survey, groups: Sequence[Group]) -> Iterator[str]:
    prefix, is_live = name_prefix(survey.found.prefix), survey.found.claim.state == LIVE
    if all(holder.health is Health.GONE for holder in survey.holders):
        yield f"{prefix}: dead. All who held it are gone, so a new group can take it over."
        return
    yield f"{prefix}: {_headline(survey)}"
    if survey.found.secret is None:
        yield "  It has another secret. Set PGSDK_SECRET to the job's to see its operations."
    numbers = {r.holder.member: r.number for group in groups for r in group.ranks if r.holder}
    for holder in survey.holders:
        if holder.health is not Health.ALIVE or holder.trouble or not (is_live or holder.arrivals):
            member = holder.member
            who = f"rank {numbers.get(member, member.rank)}" if is_live else "the process"
            trouble = f" ({holder.trouble})" if holder.trouble else ""
            yield f"  {who} ({member.process}) {holder.health.value}{trouble}"
    if arrivals := survey.arrivals:
        for member in arrivals.members[:_WAITS_SHOWN]:
            who = "a process" if member.rank is None else f"rank {arrivals.job_rank(member.rank)}"
            yield f"  {who} ({member.process}) has arrived"
        if len(arrivals.members) > _WAITS_SHOWN:
            yield f"  and so have {len(arrivals.members) - _WAITS_SHOWN} more"
    for group in groups:
        status = group.status
        shrunk = f", after shrink {status.epoch}" if status.epoch else ""
        yield f'  group "{status.group}", {status.size} ranks{shrunk}'
        yield from _indented(_group(group), "    ")


def _headline(survey: Survey) -> str:
    claim, size = survey.found.claim, survey.found.claim.members[0].size
    if survey.arrivals:
        return f"forming, with {len(survey.arrivals.members)} of its {size} ranks"
    if claim.state == FORMING:
        return f"forming, and waits for some of its {size} ranks to arrive"
    if claim.state == LIVE:
        return f"formed with {len(claim.members)} ranks"
    if claim.state == RELEASING:
        return "being freed"
    return f"an elastic job of {len(claim.members)} workers, {claim.state}"


def _group(group: Group) -> Iterator[str]:
    alike: dict[str, list[tuple[Rank, float | None]]] = defaultdict(list)
    for rank, status in sorted(group.statuses.items()):
        for activity, seconds in _activities(group, status):
            alike[activity].append((group.ranks[rank], seconds))
    for activity, ranks in alike.items():
        times = [seconds for _, seconds in ranks if seconds is not None]
        duration = f", for {max(times):.1f} s" if times else ""
        text = f"{_numbers(rank for rank, _ in ranks)}: {activity}{duration}"
        yield from text.replace("\n", "\n  ").split("\n")
    if silent := [rank for index, rank in enumerate(group.ranks) if index not in group.statuses]:
        yield f"{_numbers(silent)}: silent, or without this group (not made yet, or closed)"


def _activities(group: Group, status: Status) -> Iterator[tuple[str, float | None]]:
    """Each with how long it has lasted."""
    stuck = stuck_records(status)
    for record in stuck:
        yield f"waiting in {group.name(record)}", status.now - record.start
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
        is_idle = idle > STUCK_SECONDS
        yield (f"idle since {group.name(last)}", idle) if is_idle else ("running", None)


def _culprits(culprits: Sequence[Culprit], stacks: _Stacks) -> Iterator[str]:
    known = [culprit for culprit in culprits if culprit.rank.holder]
    for culprit in known[:_CULPRITS_SHOWN]:
        yield f"=> {culprit.rank} {_finding(culprit)}"
        yield from _indented(_details(culprit, stacks), "   ")
    if others := known[_CULPRITS_SHOWN:]:
        yield f"=> Others also wait for {_numbers(culprit.rank for culprit in others)}."
    absent: dict[str, list[Rank]] = defaultdict(list)
    for culprit in culprits:
        if culprit.rank.holder is None:
            absent[culprit.wait.goal].append(culprit.rank)
    for goal, ranks in absent.items():
        yield f"=> {_numbers(ranks)} {'has' if len(ranks) == 1 else 'have'} not reached {goal}."
        yield "   Check that each was started, with this store and secret, and read its log."


def _finding(culprit: Culprit) -> str:
    holder, goal = culprit.rank.holder, culprit.wait.goal
    if holder and holder.health is not Health.ALIVE:
        return f"{holder.health.value}. Others wait for it to reach {goal}."
    if holder and holder.trouble:
        return f"gave no status. Others may be waiting for it to reach {goal}."
    return f"has not reached {goal}."


def _details(culprit: Culprit, stacks: _Stacks) -> Iterator[str]:
    threads, holder = stacks(culprit.rank), culprit.rank.holder
    if threads:
        yield f"It is at {position(threads[0]).with_source()}"
    elif holder and holder.health is Health.ALIVE:
        yield "It gave no Python stack. Native code may be holding its GIL."
    if culprit.own_wait:
        yield f"It is itself in {culprit.own_wait.goal}, for which no rank is late."
        yield "That may be a large transfer, or a slow or broken network."
    yield f"It holds up {_numbers(culprit.held_up)}."
    # The mistake may as well be a call that only the waiter makes.
    if waiting := stacks(waiter := culprit.wait.waiter):
        yield f"Rank {waiter.number} is at {position(waiting[0]).with_source()}"
    for index, stack in enumerate(threads[:_THREADS_SHOWN]):
        whose = "Another thread's stack" if index else f"The stack of rank {culprit.rank.number}"
        yield f"{whose}, with the most recent call last:"
        yield from _indented(outline(stack), "  ")


def _deadlock(cycle: Sequence[Wait], stacks: _Stacks) -> Iterator[str]:
    yield f"=> deadlock: {_numbers(wait.waiter for wait in cycle)} wait for each other."
    for wait, following in list(zip(cycle, [*cycle[1:], cycle[0]], strict=True))[:_WAITS_SHOWN]:
        yield f"   {wait.waiter} waits for rank {following.waiter.number} to reach {wait.goal}."
        for stack in stacks(wait.waiter)[:_THREADS_SHOWN]:
            yield f"     It is at {position(stack).with_source()}"
    if len(cycle) > _WAITS_SHOWN:
        yield f"   The cycle has {len(cycle) - _WAITS_SHOWN} more ranks."


def _numbers(ranks: Iterable[Rank]) -> str:
    return name_ranks(sorted({rank.number for rank in ranks}))


def _indented(lines: Iterable[str], indent: str) -> Iterator[str]:
    return (indent + line for line in lines)
