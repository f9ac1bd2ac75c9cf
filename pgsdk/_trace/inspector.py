"""Asks the processes that hold claims whether they are alive, and what they are doing."""

import contextlib
import enum
import errno
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import DeadlineError, PeerError
from pgsdk._common.fields import Fields, Malformed, load_json
from pgsdk._common.text import printable
from pgsdk._native import Purpose
from pgsdk._rendezvous.addresses import is_loopback
from pgsdk._rendezvous.channel import BROKEN, Channel, connect, send, wait
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.label import Label
from pgsdk._rendezvous.records import FORMING, LIVE, Claim, Member
from pgsdk._trace.records import Status, read_status
from pgsdk._trace.stacks import Stack, parse_stacks

_ASKED_AT_ONCE = 256
_MAX_ANSWER_BYTES = 64 << 20
# A process waits 1 s for its GIL before it answers a request for its stacks.
_SECONDS_FOR_GIL = 1.0


class Health(enum.Enum):
    ALIVE = "is alive"
    FROZEN = "is frozen: its process is there, but does not answer"
    GONE = "is gone: it died, or closed its groups"
    UNREACHABLE = "cannot be reached from here"


@dataclass(frozen=True)
class FoundClaim:
    prefix: str
    claim: Claim
    secret: bytes | None = field(repr=False)  # None if the claim was written with another one.

    @classmethod
    def decode(cls, prefix: str, record: bytes, secret: bytes) -> "FoundClaim":
        claim, trusted = Claim.decode(record, secret)
        return cls(prefix, claim, secret if trusted else None)


@dataclass(frozen=True)
class Arrivals:
    """Who has come to a rendezvous so far, as its leader tells."""

    label: Label
    members: list[Member]

    def missing(self) -> list[int] | None:
        """The ranks that have not come, or None if ranks are given out on arrival."""
        present = {member.rank for member in self.members}
        ranks = range(self.members[0].size)
        return None if None in present else [rank for rank in ranks if rank not in present]

    def job_rank(self, rank: int) -> int:
        return rank if self.label.job_ranks is None else self.label.job_ranks[rank]


@dataclass(frozen=True)
class Holder:
    member: Member
    health: Health
    statuses: list[Status] = field(default_factory=list)
    trouble: str | None = None  # Why a holder that is alive gave no answer.
    arrivals: Arrivals | None = None  # Only the leader of a forming claim has them.


@dataclass(frozen=True)
class Survey:
    """A claim, and the answers of its holders."""

    found: FoundClaim
    holders: list[Holder]

    @property
    def arrivals(self) -> Arrivals | None:
        return self.holders[0].arrivals

    @property
    def members(self) -> Sequence[Member]:
        return self.arrivals.members if self.arrivals else self.found.claim.members


class Inspector:
    """Each process gets `timeout` seconds to answer."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.endpoint = Endpoint(None, 1, "inspector", ["127.0.0.1"], False)

    def close(self) -> None:
        self.endpoint.close()

    def survey(self, claims: Sequence[FoundClaim]) -> list[Survey]:
        """Asks all holders at once, so that their answers are of nearly the same moment."""
        with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
            asked = [[pool.submit(self._ask, c, m) for m in c.claim.members] for c in claims]
        answers = ([future.result() for future in futures] for futures in asked)
        return list(map(Survey, claims, answers))

    def stacks(self, found: FoundClaim, member: Member) -> list[Stack]:
        """The Python stack of each thread of `member`, or none if it cannot tell."""
        if found.secret is None:
            return []
        deadline = Deadline(self.timeout + _SECONDS_FOR_GIL)
        try:
            texts = _ask_core(found.claim, member, found.secret, Purpose.STACKS, deadline)
        except (DeadlineError, PeerError):
            return []
        return parse_stacks(b"".join(texts), self.endpoint.is_local(member))

    def _ask(self, found: FoundClaim, member: Member) -> Holder:
        claim, secret = found.claim, found.secret
        code = self.endpoint.check(member, trusted=secret is not None)
        if code == errno.ECONNREFUSED:
            return Holder(member, Health.GONE)
        listens = code == 0 or (code == errno.EAGAIN and self.endpoint.is_local(member))
        answers = claim.state == LIVE or (claim.state == FORMING and not claim.lobby_port)
        if secret is None or not answers or (not listens and is_loopback(member.address)):
            return Holder(member, Health.ALIVE if listens else Health.UNREACHABLE)
        deadline = Deadline(self.timeout)
        try:
            if claim.state == FORMING:
                return Holder(member, Health.ALIVE, arrivals=_ask_leader(claim, secret, deadline))
            texts = ask_status(claim, member, secret, deadline)
            return Holder(member, Health.ALIVE, [read_status(text) for text in texts])
        except Malformed as error:
            return Holder(member, Health.ALIVE, trouble=f"its status cannot be read: {error}")
        except DeadlineError:
            return Holder(member, Health.FROZEN if listens else Health.UNREACHABLE)
        except PeerError as error:
            # On another host, some other program may have taken a dead member's port.
            local = listens and self.endpoint.is_local(member)
            health = Health.ALIVE if local else Health.UNREACHABLE
            return Holder(member, health, trouble=printable(error))


def ask_status(claim: Claim, member: Member, secret: bytes, deadline: Deadline) -> list[bytes]:
    """Asks `member` for the state of its groups.

    It gives one text for the claim's group, unless `member` has closed it, and one for each
    subgroup, without taking its GIL. If it does not answer, the error is a `DeadlineError`. If it
    is gone, or is not of this claim and secret, the error is a `PeerError`.
    """
    return _ask_core(claim, member, secret, Purpose.STATUS, deadline)


def _ask_core(
    claim: Claim, member: Member, secret: bytes, purpose: Purpose, deadline: Deadline
) -> list[bytes]:
    with contextlib.closing(connect(member, claim.key(secret), purpose)) as channel:
        # An empty message ends the answer.
        return list(iter(_messages(channel, member, deadline).__next__, b""))


def _ask_leader(claim: Claim, secret: bytes, deadline: Deadline) -> Arrivals:
    leader = claim.members[0]
    with contextlib.closing(connect(leader, claim.key(secret))) as channel:
        send(channel, {"inspect": True})
        fields = Fields(load_json(next(_messages(channel, leader, deadline))))
    members = [Member.parse(value, path) for path, value in fields.items("members")]
    job_ranks = fields.counts("job_ranks") if fields.has_value("job_ranks") else None
    sizes = {member.size for member in members}
    if sizes != {leader.size} or (job_ranks is not None and len(job_ranks) != leader.size):
        raise Malformed(f"it does not describe a group of {leader.size} ranks")
    return Arrivals(Label(fields.text("name"), job_ranks), members)


def _messages(channel: Channel, member: Member, deadline: Deadline) -> Iterator[bytes]:
    room = _MAX_ANSWER_BYTES
    while not deadline.expired():
        wait([channel], deadline.next_wait())
        try:
            text = channel.receive(room)
        except BROKEN as error:
            reason = f"{member} gave no status at {member.where}: {error}."
            raise PeerError(reason, member.ranks) from None
        if text is not None:
            room -= len(text)
            yield text
    raise DeadlineError(f"{member} did not answer within {deadline.seconds:g} s.", member.ranks)
