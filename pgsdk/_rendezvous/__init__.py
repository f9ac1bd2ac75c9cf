"""Forms a group: claims its prefix, gathers its ranks and connects them.

The store holds one key. The first rank to arrive writes its lobby's address there, and the others
read it with the same compare-and-set. All else passes over sockets, so a rank makes one or two
store calls whatever the group's size.
"""

import secrets
import time

import torch.distributed as dist

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import PrefixInUseError, RendezvousError
from pgsdk._common.fields import Malformed
from pgsdk._rendezvous.addresses import REACH_ADVICE, is_loopback, own_address
from pgsdk._rendezvous.attempt import Applicant, Formed, explained
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.guest import Guest, HostLost
from pgsdk._rendezvous.host import Host
from pgsdk._rendezvous.membership import Membership
from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import FORMING, LIVE, RELEASING, Claim
from pgsdk._rendezvous.restarts import SupervisedStore, is_superseded
from pgsdk._rendezvous.sockets import listen_at
from pgsdk._settings import Settings
from pgsdk.stores._introspect import in_rendezvous
from pgsdk.stores._prefix import CLAIM_KEY

__all__ = ["in_use", "join_group", "own_address", "read_claim"]

# How long a claim may stand unchanged while its holder is halfway through giving it up.
_HANDOVER_SECONDS = 0.5
# A failed rendezvous waits this long for its claim to be deleted, and that goes on for longer.
_WITHDRAWAL_WAIT_SECONDS = 0.25
# How long a claim that may be an earlier run's is left to the rank that can take it over.
_SUCCESSOR_SECONDS = 30.0
_WAY_OUT = (
    "Use another prefix, or close that group first. If its job is dead, free the prefix with "
    f'`python -m pgsdk release STORE_URL`, or with store.delete_key("{CLAIM_KEY}").'
)


def join_group(
    store: dist.Store, rank: int | None, size: int, settings: Settings, deadline: Deadline
) -> Membership:
    try:
        return _join(store, rank, size, settings, deadline)
    except (OSError, RuntimeError) as error:
        if (ours := explained(error)) is error:
            raise
        raise ours from error


def _join(
    store: dist.Store, rank: int | None, size: int, settings: Settings, deadline: Deadline
) -> Membership:
    key, addresses = ClaimKey(store, settings.secret), own_address(store, settings, deadline)
    supervised = isinstance(store, SupervisedStore)
    presence = Presence(rank, size, settings.backend_in_words, addresses, settings.shares_memory)
    applicant = Applicant(key, settings.secret, presence, deadline, supervised)
    try:
        with in_rendezvous(store):
            return Membership(_claim_or_join(applicant), key, presence)
    except BaseException:
        key.withdraw(applicant.claims, presence, _WITHDRAWAL_WAIT_SECONDS)
        raise


def _claim_or_join(applicant: Applicant) -> Formed:
    own = applicant.presence.member
    applicant.seen.update(() if own.rank is None else [own.rank])
    stale = b""
    last_held, since = b"", 0.0
    while True:
        with listen_at(own.addresses) as lobby:
            claim = Claim(FORMING, secrets.token_hex(16), (own,), lobby.getsockname()[1])
            record = claim.encode(applicant.secret)
            applicant.claims.append(claim)
            held = applicant.key.swap(stale, record, applicant.deadline)
            if held == record:
                return Host(applicant, claim, lobby).run()
            applicant.claims.clear()
        stale = b""
        if held != last_held:
            last_held, since = held, time.monotonic()
        if held:
            holder, trusted = read_claim(held, applicant.secret)
            lost = None
            if holder.state == FORMING and trusted:
                try:
                    return Guest(applicant, holder).run()
                except HostLost as error:
                    lost = error
            age = time.monotonic() - since
            if _is_stale(applicant, holder, trusted, age):
                stale = held
            else:
                _wait_or_fail(applicant, holder, trusted, lost, age)
        if applicant.deadline.expired():
            raise applicant.overdue([own.rank])


def _is_stale(applicant: Applicant, holder: Claim, trusted: bool, age: float) -> bool:
    settled = holder.state == LIVE or (
        holder.state in (FORMING, RELEASING) and age > _HANDOVER_SECONDS
    )
    if applicant.supervised and trusted and settled and is_superseded(holder, applicant.presence):
        return True
    return all(applicant.presence.sees_gone(member, trusted) for member in holder.members)


def _wait_or_fail(
    applicant: Applicant, holder: Claim, trusted: bool, lost: HostLost | None, age: float
) -> None:
    deadline, pause = applicant.deadline, 0.001
    if lost and not lost.reached and age > _HANDOVER_SECONDS:
        host, pause = holder.members[0], _HANDOVER_SECONDS / 2
        hopeful = applicant.supervised and not is_loopback(host.address)
        if not hopeful or age > _SUCCESSOR_SECONDS or deadline.remaining() < 2 * pause:
            raise RendezvousError(
                f"{host} gathers the ranks, but cannot be reached at {holder.lobby}: {lost}. "
                f"{REACH_ADVICE} {_WAY_OUT}",
                [] if host.rank is None else [host.rank],
            )
    elif not lost and (holder.state != RELEASING or deadline.expired()):
        raise in_use(holder, trusted)
    time.sleep(min(pause, deadline.next_wait()))


def read_claim(record: bytes, secret: bytes) -> tuple[Claim, bool]:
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
    return PrefixInUseError(f"the prefix is held by {whose}:\n{shown}{more}{_WAY_OUT}")
