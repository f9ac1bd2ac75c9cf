"""The store, as a worker outside the job uses it: to find the job, start one, or end it."""

import contextlib
import re
import secrets
import time
from typing import NamedTuple

import torch.distributed as dist

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import RendezvousError
from pgsdk._common.fields import Fields, Malformed, dump_json, load_json
from pgsdk._common.threads import within
from pgsdk._elastic.record import JobRecord, read_record
from pgsdk._elastic.record_keeper import CHECK_SECONDS, RESTORE_SECONDS, RecordKeeper
from pgsdk._rendezvous import in_use
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.records import GATHERING, RELEASING, RUNNING, Member
from pgsdk.stores._external import ExternalStore
from pgsdk.stores._store import CLAIM_KEY, layers

_ADMISSION = "pgsdk-admission-"
_CLEAN_UP_SECONDS = 1.0
_FINISHED = "pgsdk-finished/"


class Finish(NamedTuple):
    """How a named run ended. It is stored as JSON, so the names of its fields stay."""

    step: int
    early: bool  # It was ended by `finish`, and not by reaching the end of its steps.


class JobRegistry:
    def __init__(self, store: dist.Store, secret: bytes, name: str | None) -> None:
        self.name = name
        self._store = store
        self._key = ClaimKey(store, secret)
        self._secret = secret

    def find_job(
        self, endpoint: Endpoint, deadline: Deadline
    ) -> tuple[bytes, tuple[JobRecord, Member] | None]:
        """What the store holds, and the job with its first member that may be alive, if any."""
        record = self._key.read(deadline)
        while record:
            claim, trusted = read_record(record, self._secret)
            leader = next((m for m in claim.members if not endpoint.sees_gone(m, trusted)), None)
            if leader is not None and claim.state == RELEASING and not deadline.expired():
                time.sleep(0.001)
                record = self._key.read(deadline)
                continue
            if leader is not None:
                if not trusted or claim.state not in (GATHERING, RUNNING):
                    raise in_use(claim, trusted)
                _check_same_job(leader, endpoint.member)
                return record, (claim, leader)
            # The members may have been replaced while they were being probed.
            probed, record = record, self._key.read(deadline)
            if record == probed:
                break
        return record, None

    def await_job(
        self, endpoint: Endpoint, deadline: Deadline
    ) -> tuple[bytes, tuple[JobRecord, Member] | None]:
        """Like `find_job`, but gives a live job time to restore a record that its server lost."""
        found = self.find_job(endpoint, deadline)
        if any(isinstance(layer, ExternalStore) for layer in layers(self._store)):
            patience = Deadline(min(RESTORE_SECONDS, deadline.seconds / 2))
            while found[1] is None and not patience.expired():
                time.sleep(CHECK_SECONDS / 2)
                found = self.find_job(endpoint, deadline)
        return found

    def start_job(
        self, stale: bytes, own: Member, running: bool, deadline: Deadline
    ) -> JobRecord | None:
        """Starts a job in place of the `stale` record. None if another worker was faster."""
        # The last job's former members must not take this one for an intruder.
        absent = read_record(stale, self._secret)[0].absent if stale else ()
        state, nonce = RUNNING if running else GATHERING, secrets.token_hex(16)
        claim = JobRecord(state, nonce, (own,), founded=time.time_ns(), absent=absent)
        record = claim.encode(self._secret)
        return claim if self._key.swap(stale, record, deadline) == record else None

    def read_finish(self, deadline: Deadline) -> Finish | None:
        """None unless the run has a name, and has finished."""
        store, key = self._store, f"{_FINISHED}{self.name}"
        if self.name is None or not within(deadline, "the store", lambda: store.check([key])):
            return None
        try:
            fields = Fields(load_json(within(deadline, "the store", lambda: store.get(key))))
            return Finish(fields.count("step"), fields.get("early", bool))
        except Malformed as error:
            raise RendezvousError(
                f"the store's key {key!r} should say how this run finished, but {error}. Delete "
                "it, or give the run another name."
            ) from None

    def write_finish(self, finish: Finish, deadline: Deadline) -> None:
        key, value = f"{_FINISHED}{self.name}", dump_json(finish._asdict()).decode()
        within(deadline, "the store", lambda: self._store.set(key, value))

    def keeper(self, endpoint: Endpoint, record: JobRecord) -> RecordKeeper:
        return RecordKeeper(self._key, self._secret, endpoint, record)

    def clean_up(self, own: Member) -> None:
        """For a worker that has closed its endpoint: the last to leave deletes the job's keys."""
        with contextlib.suppress(RuntimeError, OSError):
            # Whoever deletes a claim must listen meanwhile, as `ClaimKey` explains.
            endpoint = Endpoint(None, own.size, own.backend, [own.address], False)
            try:
                deadline = Deadline(_CLEAN_UP_SECONDS)
                record, job = self.find_job(endpoint, deadline)
                if record and job is None:
                    with contextlib.suppress(RuntimeError):  # Not every store lists its keys.
                        within(deadline, "the store", self._delete_admissions)
                    claim, trusted = read_record(record, self._secret)
                    # A former member that wakes up later must learn that the job went on.
                    if all(endpoint.sees_gone(member, trusted) for member in claim.absent):
                        self._key.release([claim], endpoint.member)
            finally:
                self._key.retire(endpoint.close)

    def admission_store(self, admission_id: int) -> dist.Store:
        """Where the group that takes newcomers in is formed."""
        # torch's PrefixStore adds nothing to a group's name, so the group keeps the job's.
        return dist.PrefixStore(f"{_ADMISSION}{admission_id:x}", self._store)

    def _delete_admissions(self) -> None:
        """Deletes the claims of workers that were killed during an admission."""
        for key in self._store.list_keys():
            if re.fullmatch(f"{_ADMISSION}[0-9a-f]+/{re.escape(CLAIM_KEY)}", key):
                self._store.delete_key(key)


def _check_same_job(leader: Member, own: Member) -> None:
    if (leader.backend, leader.protocol) != (own.backend, own.protocol):
        raise RendezvousError(
            f"the job is {leader.backend} with protocol {leader.protocol}, but this worker is "
            f"{own.backend} with protocol {own.protocol}. Every worker must pass the same sizes, "
            "backend, copies and name, and have the same version of pgsdk."
        )
