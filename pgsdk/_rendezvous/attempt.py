"""What the host and the guests of one attempt to form a group have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import DeadlineError, Error, RendezvousError
from pgsdk._common.fields import checked, checked_ranks
from pgsdk._common.limits import shortage
from pgsdk._common.text import name_ranks, printable
from pgsdk._common.threads import explain
from pgsdk._native import GroupBootstrap
from pgsdk._rendezvous.addresses import REACH_ADVICE
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import Claim, Member
from pgsdk._rendezvous.sockets import Endpoint


@dataclass
class Applicant:
    """One rank's state across attempts."""

    key: ClaimKey
    secret: bytes
    presence: Presence
    deadline: Deadline
    # Whether claims may be from an earlier run of this job: see `restarts`.
    supervised: bool
    # The ranks that were ever seen, so that one who gave up first is not blamed for being late.
    seen: set[int] = field(default_factory=set)
    # Each claim of this rank's that may stand in the store.
    claims: list[Claim] = field(default_factory=list)

    def overdue(
        self, present: Sequence[int | None], lobby: Endpoint | None = None
    ) -> DeadlineError:
        size = self.presence.member.size
        waited = f"within the timeout of {self.deadline.seconds:g} s"
        advice = "Check that each was started, with this store, prefix and secret."
        if lobby is not None:
            advice += f" Each must also reach the gathering rank at {lobby}. {REACH_ADVICE}"
        if None in present:
            return DeadlineError(f"only {len(present)} of {size} ranks arrived {waited}. {advice}")
        absent = [rank for rank in range(size) if rank not in present]
        if never := [rank for rank in absent if rank not in self.seen]:
            return DeadlineError(f"{name_ranks(never)} did not arrive {waited}. {advice}", never)
        return DeadlineError(
            f"the group did not form {waited}: {name_ranks(absent)} arrived, but left again.",
            absent,
        )

    def unconnected(self, ranks: set[int], members: Sequence[Member]) -> DeadlineError:
        tried = "; ".join(f"rank {rank} is at {members[rank].where}" for rank in sorted(ranks)[:4])
        return DeadlineError(
            f"all ranks arrived, but {name_ranks(sorted(ranks))} did not connect within the "
            f"timeout of {self.deadline.seconds:g} s ({tried}). Look for a frozen process or a "
            f"firewall. {REACH_ADVICE}",
            sorted(ranks),
        )


@dataclass(frozen=True)
class Formed:
    claim: Claim
    mesh: GroupBootstrap


def explained(error: OSError | RuntimeError) -> Error:
    """`error` as one of ours that names any limit. The core's system errors are RuntimeErrors."""
    if not isinstance(error, Error):
        return RendezvousError(explain(error))
    if (advice := shortage(error)) and advice not in str(error):
        error.args = (explain(error),)
    return error


def error_message(error: OSError | RuntimeError, own: Member) -> dict[str, Any]:
    if not isinstance(error, Error):
        ranks = [] if own.rank is None else [own.rank]
        error = RendezvousError(f"{own} failed: {explained(error)}", ranks)
    return {"error": str(error), "ranks": error.ranks, "late": isinstance(error, DeadlineError)}


def raise_if_error(message: dict[str, Any]) -> None:
    if "error" in message:
        lines = checked(message["error"], str).split("\n")[:20]
        text = "\n".join(printable(line[:200]) + printable(line[200:]) for line in lines)
        kind = DeadlineError if message.get("late") else RendezvousError
        raise kind(text, checked_ranks(message.get("ranks")))
