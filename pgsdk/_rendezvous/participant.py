"""What the leader and the followers of a rendezvous have in common: their state and errors."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import DeadlineError, Error, RendezvousError
from pgsdk._common.fields import Fields
from pgsdk._common.limits import explain, shortage
from pgsdk._common.text import name_ranks, printable
from pgsdk._rendezvous.addresses import REACH_ADVICE
from pgsdk._rendezvous.channel import Message
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.label import Label
from pgsdk._rendezvous.records import Claim, Member


@dataclass
class Participant:
    """One rank's state, which outlasts a change of leader."""

    key: ClaimKey
    secret: bytes
    endpoint: Endpoint
    deadline: Deadline
    # Whether a claim may be from an earlier run of this job, as `restarts` explains.
    supervised: bool
    label: Label
    # The ranks that have ever arrived, so that one that gave up first is not blamed for being late.
    seen: set[int] = field(default_factory=set)
    # Each claim of this rank's that the store may hold.
    claims: list[Claim] = field(default_factory=list)

    def overdue(self, present: Sequence[int | None], leader: Member | None = None) -> DeadlineError:
        size = self.endpoint.member.size
        waited = f"within the timeout of {self.deadline.seconds:g} s"
        advice = "Check that each was started, with this store, prefix and secret."
        if leader is not None:
            advice += f" Each must also reach the gathering rank at {leader.where}. {REACH_ADVICE}"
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
        tried = "; ".join(
            f"{members[rank]} is at {members[rank].where}" for rank in sorted(ranks)[:4]
        )
        return DeadlineError(
            f"all ranks arrived, but {name_ranks(sorted(ranks))} did not connect within the "
            f"timeout of {self.deadline.seconds:g} s ({tried}). Look for a frozen process or a "
            f"firewall. {REACH_ADVICE}",
            sorted(ranks),
        )


def conflict(members: Sequence[Member], new: Member) -> RendezvousError | None:
    """Why `new` cannot be in one group with `members`, if it cannot."""

    def between(old: Member, what: str, detail: str, advice: str) -> RendezvousError:
        sides = [f"  {member}{detail.format(member)}\n" for member in (old, new)]
        ranks = sorted({*old.ranks, *new.ranks})
        return RendezvousError(f"{what}.\n{''.join(sides)}{advice}", ranks)

    first = members[0]
    if new.protocol != first.protocol:
        advice = "Install the same version of pgsdk everywhere."
        return between(first, "the ranks differ in protocol", ": version {0.protocol}", advice)
    if new.size != first.size:
        return between(first, "the ranks differ in size", "", "Every rank must pass the same size.")
    if new.backend != first.backend:
        advice = "Every rank must pass the same backend."
        return between(first, "the ranks differ in backend", ": {0.backend}", advice)
    for old in members:
        if new.rank is not None and old.rank == new.rank:
            advice = "Give each process its own rank, and each job its own prefix."
            return between(old, f"two processes claim rank {new.rank}", "", advice)
    return None


def explained(error: OSError | RuntimeError) -> Error:
    """`error` as a pgsdk error that names the limit that it ran into, if any."""
    if not isinstance(error, Error):
        return RendezvousError(explain(error))
    if (advice := shortage(error)) and advice not in str(error):
        error.args = (explain(error),)
    return error


def error_message(error: OSError | RuntimeError, own: Member) -> Message:
    if not isinstance(error, Error):
        error = RendezvousError(f"{own} failed: {explained(error)}", own.ranks)
    return {"error": str(error), "ranks": error.ranks, "late": isinstance(error, DeadlineError)}


def raise_if_error(message: Message) -> None:
    """Raises the error that a peer has sent, as text that is short and safe to print."""
    if "error" in message:
        lines = Fields(message).get("error", str).split("\n")[:20]
        text = "\n".join(printable(line[:200]) + printable(line[200:]) for line in lines)
        kind = DeadlineError if message.get("late") else RendezvousError
        raise kind(text, Fields(message).ranks("ranks"))
