"""Forms a group: claims its prefix, gathers its ranks and connects them.

The store holds one key. The first rank to arrive writes its lobby's address there, and the others
read it with the same compare-and-set. All else passes over sockets, so a rank makes one or two
store calls whatever the group's size.
"""

import secrets
import time

import torch.distributed as dist

from pgsdk._deadline import Deadline
from pgsdk._errors import Error, PrefixInUseError, RendezvousError
from pgsdk._fields import Malformed
from pgsdk._rendezvous.attempt import Applicant, Formed
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.guest import Guest, HostLost
from pgsdk._rendezvous.host import Host
from pgsdk._rendezvous.membership import Membership
from pgsdk._rendezvous.mesh import REACH_ADVICE
from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import FORMING, RELEASING, Claim
from pgsdk._rendezvous.sockets import choose_address, listen
from pgsdk._settings import Settings
from pgsdk._threads import within
from pgsdk.stores._introspect import in_rendezvous, server_host
from pgsdk.stores._prefix import CLAIM_KEY

# How long a claim may stand unchanged while its holder is halfway through giving it up.
_HANDOVER_SECONDS = 0.5
_WAY_OUT = (
    "Use another prefix, or close that group first. If its job is dead, free the prefix with "
    f'`python -m pgsdk release STORE_URL`, or with store.delete_key("{CLAIM_KEY}").'
)


def join_group(
    store: dist.Store, rank: int | None, size: int, settings: Settings, deadline: Deadline
) -> Membership:
    key = ClaimKey(store, settings.secret)
    try:
        address = own_address(store, settings, deadline)
        with in_rendezvous(store):
            backend = settings.backend_in_words
            presence = Presence(rank, size, backend, address, settings.shares_memory)
            try:
                formed = _claim_or_join(Applicant(key, settings.secret, presence, deadline))
            except BaseException:
                key.retire(presence.close)
                raise
    except Error:
        raise
    except (OSError, RuntimeError) as error:  # The core's system errors are RuntimeErrors.
        raise RendezvousError(f"{error}. A rank needs two descriptors for each link.") from error
    return Membership(formed, key, presence)


def own_address(store: dist.Store, settings: Settings, deadline: Deadline) -> str:
    host, store_host = settings.host, server_host(store)
    if host is None and store_host == "127.0.0.1":
        return store_host
    return within(deadline, "the name service", lambda: choose_address(host, store_host))


def _claim_or_join(applicant: Applicant) -> Formed:
    own = applicant.presence.member
    applicant.seen.update(() if own.rank is None else [own.rank])
    stale = b""
    last_held, patience = b"", applicant.deadline
    while True:
        with listen((own.address, 0)) as lobby:
            claim = Claim(FORMING, secrets.token_hex(16), (own,), lobby.getsockname()[1])
            record = claim.encode(applicant.secret)
            held = applicant.key.swap(stale, record, applicant.deadline)
            if held == record:
                return Host(applicant, claim, lobby).run()
        stale = b""
        if not held:
            continue
        if held != last_held:
            last_held, patience = held, Deadline(_HANDOVER_SECONDS)
        holder, trusted = read_claim(held, applicant.secret)
        lost = None
        if holder.state == FORMING and trusted:
            try:
                return Guest(applicant, holder).run()
            except HostLost as error:
                lost = error
        if all(applicant.presence.sees_gone(member, trusted) for member in holder.members):
            stale = held
        elif lost and not lost.reached and patience.expired():
            host = holder.members[0]
            raise RendezvousError(
                f"{host} gathers the ranks, but cannot be reached at {host.address}: {lost}. "
                f"{REACH_ADVICE} {_WAY_OUT}",
                [] if host.rank is None else [host.rank],
            )
        elif not lost and (holder.state != RELEASING or applicant.deadline.expired()):
            raise in_use(holder, trusted)
        else:
            time.sleep(min(0.001, applicant.deadline.next_wait()))
        if applicant.deadline.expired():
            raise applicant.overdue([own.rank])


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
