"""Keeps the job's record up to date for a member, and restores it if the store loses it.

The record always lists every member. A worker that it no longer lists may not change it, so it also
fences off a worker that was voted out without hearing of it.
"""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence, Set
from dataclasses import replace

from pgsdk._common.deadline import MAX_SECONDS, Deadline
from pgsdk._common.errors import Error, StoreError
from pgsdk._common.threads import start
from pgsdk._elastic.record import JobRecord, read_record
from pgsdk._rendezvous import in_use
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.records import RUNNING, Member

log = logging.getLogger("pgsdk.elastic")

# Rank 0 checks the record this often.
CHECK_SECONDS = 0.2
# Others give rank 0 this long to restore a record that the store has lost.
RESTORE_SECONDS = 1.0


class _Excluded(Exception):
    """The job has gone on without this worker, or an older job has the prefix."""


class RecordKeeper:
    def __init__(self, key: ClaimKey, secret: bytes, endpoint: Endpoint, record: JobRecord) -> None:
        self.record = record  # The latest, as far as this worker knows.
        self.seems_excluded = False
        self._key, self._secret, self._endpoint = key, secret, endpoint
        self._first_generation = record.generation
        closed, keeper = threading.Event(), weakref.ref(self)
        self.close = weakref.finalize(self, closed.set)
        caller = threading.get_ident()  # While Python exits, `start` may run it on this thread.
        start(lambda: None if threading.get_ident() == caller else _keep(keeper, closed))

    def follow(self, members: Sequence[Member], generation: int = 0) -> None:
        """Notes a change of members. It makes no store call."""
        latest = max(self.record.generation, generation)
        self.record = replace(self.record.with_members(members), generation=latest)

    def write(self, members: Sequence[Member], running: bool, deadline: Deadline) -> bool:
        """Makes the record list `members`. Returns False if this worker is excluded."""

        def change(record: JobRecord) -> JobRecord:
            return replace(record.with_members(members), state=RUNNING if running else record.state)

        return self._update(change, deadline, None)

    def remove(self, lost: Set[Member], deadline: Deadline) -> bool:
        """Takes `lost` off the record. Of two sides that remove each other, the first succeeds."""

        def change(record: JobRecord) -> JobRecord:
            return record.with_members([m for m in record.members if m not in lost])

        while True:
            try:
                return self._update(change, deadline, RESTORE_SECONDS)
            except StoreError:
                if deadline.expired():
                    raise
                time.sleep(CHECK_SECONDS)

    def _update(
        self, change: Callable[[JobRecord], JobRecord], deadline: Deadline, patience: float | None
    ) -> bool:
        """`patience` is the time that others get to restore a lost record first."""
        held = self._key.read(deadline)
        waiting = None if patience is None else Deadline(patience)
        with contextlib.suppress(_Excluded):
            while True:
                current = self._current(held)
                if current is None and waiting is not None and not waiting.expired():
                    time.sleep(CHECK_SECONDS / 2)
                    held = self._key.read(deadline)
                    continue
                record = change(current or self.record)
                if record != current:
                    record = replace(record, generation=record.generation + 1)
                    desired = record.encode(self._secret)
                    if (held := self._key.swap(held, desired, deadline)) != desired:
                        continue
                self.record, self.seems_excluded = record, False
                return True
        return False

    def _current(self, held: bytes) -> JobRecord | None:
        """The job's record if the store holds that, or None if it must be restored."""
        if not held:
            return None
        known, own = self.record, self._endpoint.member
        record, trusted = read_record(held, self._secret)
        if own in record.absent:
            raise _Excluded
        if trusted and record.nonce == known.nonce:
            if own not in record.members and record.generation >= self._first_generation:
                raise _Excluded
            # A server that restarts from a snapshot brings an old record back.
            return record if record.generation >= known.generation else None
        if all(self._endpoint.sees_gone(member, trusted) for member in record.members):
            return None
        if not trusted or not record.founded:
            raise in_use(record, trusted)
        if (record.founded, record.nonce) < (known.founded, known.nonce):
            raise _Excluded
        return None

    def _restore(self, closed: threading.Event) -> None:
        if self.record.members[0] != self._endpoint.member:
            return
        deadline = Deadline(MAX_SECONDS)  # The store's own timeout ends each call.
        held = self._key.read(deadline)
        try:
            if self._current(held) is None and not closed.is_set():
                desired = self.record.encode(self._secret)
                if self._key.swap(held, desired, deadline) == desired:
                    log.warning("The store had lost the job's record, which is now back.")
        except _Excluded:
            self.seems_excluded = True


def _keep(keeper: Callable[[], RecordKeeper | None], closed: threading.Event) -> None:
    """Runs on a thread of its own, as a step may take longer than a store takes to restart."""
    while not closed.wait(CHECK_SECONDS):
        with contextlib.suppress(Error, OSError):
            if (own := keeper()) is not None:
                own._restore(closed)
        del own
