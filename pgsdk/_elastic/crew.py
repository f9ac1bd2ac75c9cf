"""Who works on an elastic job: joining it, taking others in, and going on after a failure.

Newcomers and members form a second group beside the first, and the state is sent over it. The
members then agree, in the first, whether to move. A newcomer counts only once a barrier in the
second has shown that all of them did; until then it leaves at any failure, and never votes.
"""

import contextlib
import logging
import secrets
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from pgsdk._connection import Connection
from pgsdk._deadline import Deadline
from pgsdk._elastic.door import Door, Knock
from pgsdk._elastic.roster import Roster
from pgsdk._elastic.state import State
from pgsdk._errors import (
    AbortedError,
    DeadlineError,
    Error,
    PeerError,
    PrefixInUseError,
    RendezvousError,
    StoreError,
)
from pgsdk._fields import checked, dump_json, load_json
from pgsdk._group import ProcessGroup
from pgsdk._native import MAX_RANKS, Group, Session
from pgsdk._rendezvous import own_address
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import RUNNING, Claim, Member
from pgsdk._settings import Settings
from pgsdk.stores import MemoryStore
from pgsdk.stores._introspect import prefix_name

log = logging.getLogger("pgsdk.elastic")

# What the loss of a worker can look like. Anything else is a mistake, and is raised.
LOSSES = (PeerError, DeadlineError, AbortedError)
_FAILED_ADMISSION = (*LOSSES, RendezvousError, PrefixInUseError, StoreError)

_MEMBER_BYTES = 4096
_IDLE_SECONDS = 0.05
# The job goes on without its store, so it waits only briefly for it, and tries again later.
_STORE_SECONDS = 1.0
_STORE_RETRY_SECONDS = 5.0
# A backend's exception is a PeerError too. A passing one is worth another try, and a lasting not.
_MAX_FAULTS_IN_A_ROW = 3


def lone_store(job: dist.Store) -> dist.Store:
    """Where a worker forms a group of one, which has the job's name and none of its keys."""
    name = prefix_name(job)
    return MemoryStore().prefix(name) if name else MemoryStore()


class Crew:
    def __init__(
        self,
        group: ProcessGroup,
        store: dist.Store,
        sizes: range,
        state: State,
        step: int,
        settings: Settings,
    ) -> None:
        self.step = step
        self._store = store
        self._group = group
        self._sizes = sizes
        self._state = state
        self._settings = settings
        self._roster = Roster(store, settings.secret)
        self._presence: Presence | None = None
        self._door: Door | None = None
        self._members: list[Member] = []  # by rank; empty while this worker is not one
        self._job_has_run = False
        self._faults = 0  # PeerErrors that lost no worker, since the last commit or loss
        self._next_roster_write: float | None = None
        # Kept open until no straggler in them can take their end for the death of all others.
        self._former: list[Connection] = []

    def assemble(self) -> None:
        """Returns once this worker is in a group that is large enough for a step."""
        deadline = Deadline(self._settings.timeout)
        while True:
            if not self._members:
                self._join(deadline)
                deadline = Deadline(self._settings.timeout)
            newcomers = self._newcomers() if self._group.rank() == 0 else []
            news = len(newcomers), secrets.randbits(63) if newcomers else 0
            try:
                # An object goes over the group's own links, whatever its backends are.
                count, ticket = self._group.broadcast_object(news, 0).result()
            except LOSSES:
                self._dismiss(newcomers)
                self.recover()
                continue
            if count:
                self._admit(newcomers, count, ticket)
            elif len(self._members) in self._sizes:
                self._job_has_run = True
                return
            if deadline.expired() and len(self._members) < self._sizes.start:
                raise DeadlineError(
                    f"the job has {len(self._members)} workers, and no more came within "
                    f"{deadline.seconds:g} s to reach min_size={self._sizes.start}."
                )

    def commit(self) -> bool:
        """Whether all finished the step. Afterwards the group is sound, or this worker is out."""
        try:
            agreed = bool(self._group.agree(True).result())
        except PeerError as error:
            return self._drop_out(error)
        if agreed:
            self._faults = 0
        return (self._group.errored() is None or self.recover()) and agreed

    def recover(self) -> bool:
        """Goes on with the survivors of a failure. False if this worker is not among them."""
        cause, before = self._group.errored(), self._members
        try:
            self._members = [before[rank] for rank in self._group.shrink()]
        except PeerError as error:
            return self._drop_out(error)
        # A minority goes on because the others seem dead. They may only have moved on without it.
        lost, deadline = set(before) - set(self._members), Deadline(self._settings.timeout)
        if len(lost) >= len(self._members) and not self._roster.strike(self._own, lost, deadline):
            return self._drop_out(cause)
        self._faults = 0 if lost else self._faults + isinstance(cause, PeerError)
        if isinstance(cause, PeerError) and self._faults >= _MAX_FAULTS_IN_A_ROW:
            self._group.abort()  # The others must not wait for this worker.
            raise cause
        log.warning(
            "Going on with %d of %d workers after: %s", len(self._members), len(before), cause
        )
        self._next_roster_write = 0
        return True

    def finds_a_loss(self) -> bool:
        """Gives the step up, and tells whether a worker, maybe this one, is missing afterwards."""
        size = len(self._members)
        self._group.abort()
        self.recover()
        return len(self._members) < size

    def close(self) -> None:
        presence = self._presence
        self._leave()
        if presence is not None:
            self._roster.tidy(presence.member)

    @property
    def _own(self) -> Member:
        assert self._presence is not None
        return self._presence.member

    def _leave(self) -> None:
        self._members = []
        self._close_former()
        for part in (self._door, self._presence):
            if part is not None:
                part.close()
        self._door = self._presence = None

    def _close_former(self) -> None:
        while self._former:
            self._former.pop().close(0)

    def _drop_out(self, cause: Error | None) -> bool:
        log.warning("This worker is out, and will join again, after: %s", cause)
        self._group.reconfigure(lone_store(self._store), 0, 1)
        self._leave()
        return False

    def _newcomers(self) -> list[Member]:
        """Rank 0's look at the door. Those whom it returns are on the roster already."""
        assert self._door is not None
        size = len(self._members)
        waiting = self._door.waiting(0 if size in self._sizes else _IDLE_SECONDS)
        newcomers = waiting[: self._sizes[-1] - size]
        due = self._next_roster_write
        if (due is None and not newcomers) or time.monotonic() < (due or 0):
            return []
        members = self._members + newcomers
        self._next_roster_write = time.monotonic() + _STORE_RETRY_SECONDS
        try:
            running = len(members) in self._sizes
            if not self._roster.write(self._own, members, running, Deadline(_STORE_SECONDS)):
                raise StoreError("the job's record no longer lists this worker.")
        except Error as error:
            log.warning("No worker can join for now: %s", error)
            return []
        self._next_roster_write = 0 if newcomers else None
        if self._group.errored() is None:
            self._close_former()
        return newcomers

    def _dismiss(self, newcomers: list[Member]) -> None:
        for newcomer in newcomers:
            if self._door is not None:
                self._door.dismiss(newcomer)

    def _admit(self, newcomers: list[Member], count: int, ticket: int) -> None:
        """The members' side. Only rank 0 knows the `newcomers`."""
        door, rank, old_size = self._door, self._group.rank(), len(self._members)
        assert door is not None
        size = old_size + count

        def check() -> None:
            if newcomers and not set(newcomers) <= set(door.waiting()):
                self._group.abort()  # The other members would wait for the newcomer in vain.
            if error := self._group.errored():
                raise error

        for index, newcomer in enumerate(newcomers):
            door.tell(newcomer, {"ticket": ticket, "rank": old_size + index, "size": size})
        connection, members = None, None
        try:
            with contextlib.suppress(*_FAILED_ADMISSION):
                connection, group = self._connect(ticket, rank, size, check)
                if rank == 0:
                    self._state.send(group, range(old_size, size), {"step": self.step})
                members = self._exchange_members(group)
            self._dismiss(newcomers)
            try:
                moving = self._group.agree(members is not None).result()
            except PeerError as error:
                self._drop_out(error)
                return
            if moving:
                assert connection is not None and members is not None
                self._former.append(self._group._adopt(connection))
                connection, self._members = None, members
        finally:
            if connection is not None:
                connection.close(0)
        if moving:
            with contextlib.suppress(*LOSSES):  # The next broadcast meets the same failure.
                self._group.barrier().wait()
                self._close_former()
                log.info("%d workers joined at step %d, making %d.", count, self.step, size)

    def _connect(
        self, ticket: int, rank: int, size: int, check: Callable[[], None]
    ) -> tuple[Connection, Group]:
        store = self._roster.admission(ticket)
        silence = self._settings.heartbeat_timeout or self._settings.timeout
        try:
            deadline = Deadline(2 * silence, check)
            connection = Connection.join(store, rank, size, self._settings, deadline)
        finally:
            ClaimKey(store, self._settings.secret).delete()
        assert connection.membership is not None
        connection.membership.disown_prefix()
        session = Session(connection.communicator, self._settings.timeout, None)
        return connection, Group(store, session, lambda name, arguments: None)

    def _exchange_members(self, group: Group) -> list[Member]:
        own = dump_json(self._own.fields()).ljust(_MEMBER_BYTES)
        everyone = bytearray(_MEMBER_BYTES * group.size())
        wide, narrow = (torch.frombuffer(b, dtype=torch.uint8) for b in (everyone, bytearray(own)))
        group.allgather(wide, narrow).wait()
        starts = range(0, len(everyone), _MEMBER_BYTES)
        return [Member.parse(load_json(bytes(everyone[i : i + _MEMBER_BYTES]))) for i in starts]

    def _join(self, deadline: Deadline) -> None:
        """Becomes a member: of the live job, or else of a new one."""
        address = own_address(self._store, self._settings, deadline)
        sizes = f"min_size={self._sizes.start}, max_size={self._sizes[-1]}"
        kind = f"Elastic({sizes}, backend: {self._settings.backend_in_words[:150]})"
        while not self._members:
            if deadline.expired():
                raise DeadlineError(
                    f"the job did not take this worker in within {deadline.seconds:g} s. It may "
                    f"have its max_size of {self._sizes[-1]}, or its workers cannot be reached."
                )
            # A new presence each time, so that the roster cannot take an old attempt for a member.
            self._leave()
            self._presence = Presence(None, self._sizes[-1], kind, address, True)
            record, job = self._roster.find_host(self._presence, deadline)
            if job is not None:
                claim: Claim | None = job[0]
                self._job_has_run |= job[0].state == RUNNING
                self._apply(*job, deadline)
            elif self._job_has_run:
                raise PeerError(
                    "the job ended, or all workers with its state died, before this one could "
                    "join. To start it again, make a new Elastic."
                )
            elif claim := self._roster.found(record, self._own, 1 in self._sizes, deadline):
                self._members = [self._own]
        assert self._presence is not None and claim is not None
        self._door = Door(self._presence, claim.key(self._settings.secret))

    def _apply(self, claim: Claim, host: Member, deadline: Deadline) -> None:
        """The newcomer's side of an admission, which may come to nothing."""
        presence = self._presence
        assert presence is not None

        def still_right() -> bool:
            job = None if deadline.expired() else self._roster.find_host(presence, deadline)[1]
            return job is not None and job[1] == host

        def check() -> None:
            if knock.ended():
                raise AbortedError("the job withdrew its invitation.")

        with contextlib.closing(Knock(self._own, host, claim.key(self._settings.secret))) as knock:
            invitation = knock.wait(still_right)
            if invitation is None:
                return time.sleep(_IDLE_SECONDS)
            size = checked(invitation.get("size"), int, range(2, MAX_RANKS + 1))
            rank = checked(invitation.get("rank"), int, range(1, size))
            ticket = checked(invitation.get("ticket"), int)
            connection = None
            try:
                connection, group = self._connect(ticket, rank, size, check)
                step = checked(self._state.receive(group).get("step"), int)
                members = self._exchange_members(group)
                group.barrier().wait()
                connection = self._group._adopt(connection)
                self.step, self._members = step, members
                log.info("Joined at step %d, as rank %d of %d.", step, rank, size)
            except _FAILED_ADMISSION as error:
                log.info("Joining failed, and will be tried again: %s", error)
            finally:
                if connection is not None:
                    connection.close(0)
