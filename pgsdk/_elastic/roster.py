"""The job's one record in the store: who may hold the state, and where newcomers should knock.

It always lists every member. Only a worker that it lists may change it, so it also fences off a
worker that was voted out without hearing of it.
"""

import contextlib
import re
import secrets
import time
from collections.abc import Callable, Sequence, Set

import torch.distributed as dist

from pgsdk._deadline import Deadline
from pgsdk._errors import RendezvousError
from pgsdk._rendezvous import in_use, read_claim
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import GATHERING, RELEASING, RUNNING, Claim, Member
from pgsdk._threads import within
from pgsdk.stores._prefix import CLAIM_KEY

_ADMISSION = "pgsdk-admission-"
_TIDY_SECONDS = 1.0


class Roster:
    def __init__(self, store: dist.Store, secret: bytes) -> None:
        self._store = store
        self._key = ClaimKey(store, secret)
        self._secret = secret

    def find_host(
        self, presence: Presence, deadline: Deadline
    ) -> tuple[bytes, tuple[Claim, Member] | None]:
        """The record, and the job in it with its first member that may be alive, if any."""
        record = self._key.read(deadline)
        while record:
            claim, trusted = read_claim(record, self._secret)
            host = next((m for m in claim.members if not presence.sees_gone(m, trusted)), None)
            if host is not None and claim.state == RELEASING and not deadline.expired():
                time.sleep(0.001)
                record = self._key.read(deadline)
                continue
            if host is not None:
                if not trusted or claim.state not in (GATHERING, RUNNING):
                    raise in_use(claim, trusted)
                _check_same_job(host, presence.member)
                return record, (claim, host)
            # The members may have been replaced while they were being probed.
            probed, record = record, self._key.read(deadline)
            if record == probed:
                break
        return record, None

    def found(self, stale: bytes, own: Member, running: bool, deadline: Deadline) -> Claim | None:
        """Starts a job in place of the `stale` record. None if another worker was faster."""
        claim = Claim(RUNNING if running else GATHERING, secrets.token_hex(16), (own,))
        record = claim.encode(self._secret)
        return claim if self._key.swap(stale, record, deadline) == record else None

    def write(
        self, own: Member, members: Sequence[Member], running: bool, deadline: Deadline
    ) -> bool:
        """False if `own` is not listed."""

        def change(claim: Claim) -> Claim:
            return Claim(RUNNING if running else claim.state, claim.nonce, tuple(members))

        return self._update(own, change, deadline)

    def strike(self, own: Member, lost: Set[Member], deadline: Deadline) -> bool:
        """Of two sides that each strike the other off, only the first succeeds."""

        def change(claim: Claim) -> Claim:
            return Claim(claim.state, claim.nonce, tuple(m for m in claim.members if m not in lost))

        return self._update(own, change, deadline)

    def _update(self, own: Member, change: Callable[[Claim], Claim], deadline: Deadline) -> bool:
        held = self._key.read(deadline)
        while claim := self._listing(held, own):
            record = change(claim).encode(self._secret)
            before, held = held, self._key.swap(held, record, deadline)
            if record in (before, held):
                return True
        return False

    def tidy(self, own: Member) -> None:
        """For a worker that has closed its presence: the last to leave deletes the job's keys."""
        with contextlib.suppress(RuntimeError, OSError):
            # It must show that it is alive while it deletes, or it might delete the next job's.
            presence = Presence(None, own.size, own.backend, own.address, False)
            try:
                deadline = Deadline(_TIDY_SECONDS)
                record, job = self.find_host(presence, deadline)
                if record and job is None:
                    with contextlib.suppress(RuntimeError):  # Not every store lists its keys.
                        within(deadline, "the store", self._delete_admissions)
                    self._key.release([read_claim(record, self._secret)[0]], presence.member)
            finally:
                self._key.retire(presence.close)

    def admission(self, ticket: int) -> dist.Store:
        """Where the group that takes newcomers in is formed."""
        # torch's class does not tell its name, so the group is named after the job alone.
        return dist.PrefixStore(f"{_ADMISSION}{ticket:x}", self._store)

    def _delete_admissions(self) -> None:
        """A worker that wakes up late may claim one that is over, and then be killed."""
        for key in self._store.list_keys():
            if re.fullmatch(f"{_ADMISSION}[0-9a-f]+/{re.escape(CLAIM_KEY)}", key):
                self._store.delete_key(key)

    def _listing(self, record: bytes, own: Member) -> Claim | None:
        if not record:
            return None
        claim, trusted = read_claim(record, self._secret)
        return claim if trusted and own.nonce in (m.nonce for m in claim.members) else None


def _check_same_job(host: Member, own: Member) -> None:
    if (host.backend, host.protocol) != (own.backend, own.protocol):
        raise RendezvousError(
            f"the job is {host.backend} with protocol {host.protocol}, but this worker is "
            f"{own.backend} with protocol {own.protocol}. Every worker must pass the same sizes "
            "and backend, and have the same version of pgsdk."
        )
