"""Forms a group: claims its prefix in the store, gathers its ranks and links them.

The store holds one key. Each rank tries to write its own address there with a compare-and-set. The
one that succeeds is the leader, and the others, its followers, get its address from the same call.
Everything else passes over the core's channels, so a rank makes one or two store calls whatever the
group's size.
"""

import secrets
import time

import torch.distributed as dist

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import PrefixInUseError, RendezvousError
from pgsdk._common.fields import Malformed
from pgsdk._rendezvous.addresses import REACH_ADVICE, is_loopback, own_addresses, parallel_addresses
from pgsdk._rendezvous.claims import ClaimKey, HeldClaim, is_this_process
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.follower import Follower, LeaderLost
from pgsdk._rendezvous.label import UNNAMED, Label
from pgsdk._rendezvous.leader import Leader
from pgsdk._rendezvous.participant import Participant, conflict, explained
from pgsdk._rendezvous.records import FORMING, LIVE, RELEASING, Claim
from pgsdk._rendezvous.restarts import SupervisedStore, is_superseded
from pgsdk._settings import Settings
from pgsdk.stores._introspect import in_rendezvous
from pgsdk.stores._store import CLAIM_KEY

__all__ = ["in_use", "join_group", "own_addresses", "read_claim"]

# How long a claim may stay unchanged while its holder is in the middle of releasing it.
_HANDOVER_SECONDS = 0.5
# A failed rendezvous waits this long for its claim to be deleted. Deleting goes on after that.
_WITHDRAWAL_WAIT_SECONDS = 0.25
# How long a claim that may be an earlier run's is left to the one rank that may take it over.
_SUCCESSOR_SECONDS = 30.0
_WAY_OUT = (
    "Use another prefix, or close that group first. If its job is dead, free the prefix with "
    f'`python -m pgsdk release STORE_URL`, or with store.delete_key("{CLAIM_KEY}").'
)


def join_group(
    store: dist.Store,
    rank: int | None,
    size: int,
    settings: Settings,
    deadline: Deadline,
    label: Label = UNNAMED,
) -> HeldClaim:
    """Returns once all ranks have arrived and are linked. A `rank` of None takes any free one."""
    try:
        return _join(store, rank, size, settings, deadline, label)
    except (OSError, RuntimeError) as error:
        if (ours := explained(error)) is error:
            raise
        raise ours from error


def _join(
    store: dist.Store,
    rank: int | None,
    size: int,
    settings: Settings,
    deadline: Deadline,
    label: Label,
) -> HeldClaim:
    key, addresses = ClaimKey(store, settings.secret), own_addresses(store, settings, deadline)
    supervised = isinstance(store, SupervisedStore)
    endpoint = Endpoint(
        rank,
        size,
        settings.backend_in_words,
        addresses,
        settings.shares_memory,
        parallel_addresses(settings),
        settings.streams,
    )
    participant = Participant(key, settings.secret, endpoint, deadline, supervised, label)
    try:
        with in_rendezvous(store):
            return _lead_or_follow(participant)
    except BaseException:
        key.withdraw(participant.claims, endpoint, _WITHDRAWAL_WAIT_SECONDS)
        raise


def _lead_or_follow(participant: Participant) -> HeldClaim:
    own = participant.endpoint.member
    participant.seen.update(own.ranks)
    stale = b""  # The record to replace. It is empty unless its holders are gone.
    last_held, since = b"", 0.0
    while True:
        claim = Claim(FORMING, secrets.token_hex(16), (own,))
        record = claim.encode(participant.secret)
        participant.claims.append(claim)
        held = participant.key.swap(stale, record, participant.deadline)
        if held == record:
            return Leader(participant, claim).run()
        participant.claims.clear()
        stale = b""
        if held != last_held:
            last_held, since = held, time.monotonic()
        if held:
            holder, trusted = read_claim(held, participant.secret)
            lost = None
            if holder.state == FORMING and trusted:
                try:
                    return Follower(participant, holder).run()
                except LeaderLost as error:
                    lost = error
            age = time.monotonic() - since
            if _is_stale(participant, holder, trusted, age):
                stale = held
            else:
                _wait_or_fail(participant, holder, trusted, lost, age)
        if participant.deadline.expired():
            raise participant.overdue([own.rank])


def _is_stale(participant: Participant, holder: Claim, trusted: bool, age: float) -> bool:
    """Whether this rank may take over a claim that it has seen unchanged for `age` seconds."""
    endpoint = participant.endpoint
    settled = holder.state == LIVE or (
        holder.state in (FORMING, RELEASING) and age > _HANDOVER_SECONDS
    )
    if participant.supervised and trusted and settled and is_superseded(holder, endpoint):
        return True
    return all(endpoint.sees_gone(member, trusted) for member in holder.members)


def _wait_or_fail(
    participant: Participant, holder: Claim, trusted: bool, lost: LeaderLost | None, age: float
) -> None:
    """Pauses if another's claim may soon change, and raises if it will not."""
    deadline, pause, leader = participant.deadline, 0.001, holder.members[0]
    if lost and not lost.reached and age > _HANDOVER_SECONDS:
        pause = _HANDOVER_SECONDS / 2
        has_successor = participant.supervised and not is_loopback(leader.address)
        if not has_successor or age > _SUCCESSOR_SECONDS or deadline.remaining() < 2 * pause:
            if holder.lobby_port and (error := conflict([leader], participant.endpoint.member)):
                raise RendezvousError(f"{error} {_WAY_OUT}", error.ranks)
            raise RendezvousError(
                f"{leader} gathers the ranks, but cannot be reached at {leader.where}: {lost}. "
                f"{REACH_ADVICE} {_WAY_OUT}",
                leader.ranks,
            )
    elif not lost and (holder.state != RELEASING or deadline.expired()):
        raise in_use(holder, trusted)
    time.sleep(min(pause, deadline.next_wait()))


def read_claim(record: bytes, secret: bytes) -> tuple[Claim, bool]:
    """The claim, and whether it was written with this secret."""
    try:
        return Claim.decode(record, secret)
    except Malformed as error:
        raise PrefixInUseError(
            f"the prefix holds a record that cannot be read: {error}. {_WAY_OUT}"
        ) from None


def in_use(holder: Claim, trusted: bool) -> PrefixInUseError:
    shown = "".join(f"  {member}\n" for member in holder.members[:4])
    more = f"  and {len(holder.members) - 4} more\n" if len(holder.members) > 4 else ""
    whose = "another group" if trusted else "a group with a different secret"
    if any(map(is_this_process, holder.members)):
        return PrefixInUseError(
            f"the prefix is held by {whose} of this same process, as happens when a notebook cell "
            f"is run again:\n{shown}{more}Use another prefix, or close that group first."
        )
    return PrefixInUseError(f"the prefix is held by {whose}:\n{shown}{more}{_WAY_OUT}")
