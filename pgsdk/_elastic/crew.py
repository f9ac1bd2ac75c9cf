"""Who works on an elastic job: joining it, taking others in, and going on after a failure.

Newcomers and members form a second group beside the first, and the state is sent over it. The
members then agree, in the first, whether to move. A newcomer counts only once a barrier in the
second has shown that all of them did; until then it leaves at any failure, and never votes.
"""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch.distributed as dist

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import (
    AbortedError,
    DeadlineError,
    Error,
    PeerError,
    PrefixInUseError,
    RendezvousError,
    StoreError,
    UsageError,
)
from pgsdk._common.fields import checked
from pgsdk._common.limits import shortage
from pgsdk._elastic.admission import connect, exchange_members
from pgsdk._elastic.door import Door, Knock
from pgsdk._elastic.listing import Listing, log
from pgsdk._elastic.record import JobRecord
from pgsdk._elastic.roll_call import News, call_roll
from pgsdk._elastic.roster import Roster
from pgsdk._elastic.state import State
from pgsdk._group.connection import Connection
from pgsdk._native import MAX_RANKS
from pgsdk._rendezvous import own_address
from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import RUNNING, Member
from pgsdk._settings import Settings
from pgsdk._torch_compat.process_group import ProcessGroup
from pgsdk.stores import MemoryStore
from pgsdk.stores._introspect import prefix_name

T = TypeVar("T")

# What the loss of a worker can look like. Anything else is a mistake, and is raised.
LOSSES = (PeerError, DeadlineError, AbortedError)
_FAILED_ADMISSION = (*LOSSES, RendezvousError, PrefixInUseError, StoreError)

_IDLE_SECONDS = 0.05
# The job goes on without its store, so it waits only briefly for it, and tries again later.
_STORE_SECONDS = 1.0
_STORE_RETRY_SECONDS = 5.0
# A slow step or a backend's exception that passes is worth another try, and a lasting one is not.
_MAX_FAULTS_IN_A_ROW = 3
# An abort is a worker's own doing, and it may be trying something else each time.
_MAX_ABORTS_IN_A_ROW = 10
# Of what workers tell each other. Newcomers with another are refused at the door.
_VERSION = 2


def lone_store(job: dist.Store) -> dist.Store:
    """Where a worker forms a group of one, which has the job's name and none of its keys."""
    name = prefix_name(job)
    return MemoryStore().prefix(name) if name else MemoryStore()


class Crew:
    def __init__(
        self, group: ProcessGroup, store: dist.Store, sizes: range, state: State, settings: Settings
    ) -> None:
        self.midway = False  # from the start of a try at a step until all know how it ended
        self._store = store
        self._group = group
        self._sizes = sizes
        self._state = state
        self._settings = settings
        self._roster = Roster(store, settings.secret)
        self._presence: Presence | None = None
        self._listing: Listing | None = None
        self._door: Door | None = None
        self._members: list[Member] = []  # by rank; empty while this worker is not one
        self._job_has_run = False
        self._job: str | None = None  # the nonce of the job in which this worker has taken steps
        # Set while the members are deciding something. Cut short, it leaves this worker's view in
        # doubt, and the worker must join anew.
        self._deciding = False
        self._faults = 0  # failures that lost no worker, since the last commit or loss
        self._trouble = ""  # why the last admission failed, as a sentence for a later error
        self._next_roster_write: float | None = None
        # Kept open until no straggler in them can take their end for the death of all others.
        self._former: list[Connection] = []

    def assemble(self) -> None:
        """Returns once this worker is in a group that is large enough for a step."""
        deadline, admitting = Deadline(self._settings.timeout), True
        while True:
            with self.giving_up_on_error():
                if self._deciding:
                    self._settle()
                if not self._members:
                    self._join(deadline)
                    deadline = Deadline(self._settings.timeout)
                size = len(self._members)
                if size != self._group.size():
                    raise UsageError("Only Elastic may shrink or reconfigure job.group.")
                newcomers, news = self._look_around(admitting or size not in self._sizes)
                if (told := self._call_roll(news)) is None:
                    self._dismiss(newcomers)
                elif told.excluded:
                    self._drop_out("the store's record of the job does not list its workers.")
                elif told.newcomers:
                    self._admit(newcomers, told)
                    # A newcomer that keeps failing must not keep the job from its steps.
                    admitting = len(self._members) > size
                elif size in self._sizes:
                    self._job_has_run, self._job = True, self._place.record.nonce
                    return
            if deadline.expired() and 0 < len(self._members) < self._sizes.start:
                raise DeadlineError(
                    f"the job has {len(self._members)} workers, and no more came within "
                    f"{deadline.seconds:g} s to reach min_size={self._sizes.start}.{self._trouble}"
                )

    @contextlib.contextmanager
    def giving_up_on_error(self) -> Iterator[None]:
        """After an error or Ctrl-C inside it, nobody waits for this worker, and it can go on."""
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(Error, OSError):  # The next `assemble` tries again.
                self._close_door()  # Its tasks may have been cut short.
                self._settle() if self._deciding else self._group.abort()
            if not isinstance(error, Error) and (limit := shortage(error)):
                raise RendezvousError(f"{error}. {limit}") from error
            raise

    def commit(self) -> bool:
        """Whether all finished the step. Afterwards the group is sound, or this worker is out."""
        try:
            agreed = bool(self._vote(lambda: self._group.agree(True).result()))
        except PeerError as error:
            self._drop_out(error)
            return False
        self._deciding = False
        if agreed:
            self._faults = 0
        if self._group.errored() is not None:
            self.recover()
        if agreed:
            self._state.in_doubt = True
            self._state.step += 1
        return agreed

    def recover(self, in_step: bool = True) -> None:
        """Goes on with the survivors of a failure, or drops out if it is not among them."""
        cause, before = self._group.errored(), self._members
        try:
            survivors = [before[rank] for rank in self._vote(self._group.shrink)]
        except PeerError as error:
            return self._drop_out(error)
        # A minority goes on because the others seem dead. They may only have moved on without it.
        lost, deadline = set(before) - set(survivors), Deadline(self._settings.timeout)
        if len(lost) >= len(survivors) and not self._place.strike(lost, deadline):
            return self._drop_out(cause)
        self._members = survivors
        self._place.follow(survivors)
        self._next_roster_write, self._deciding = 0, False
        log.warning("Going on with %d of %d workers after: %s", len(survivors), len(before), cause)
        # Between steps, an abort is how rank 0 gives up on a newcomer.
        aborted = isinstance(cause, AbortedError)
        self._faults = 0 if lost else self._faults + (in_step or not aborted)
        limit = _MAX_ABORTS_IN_A_ROW if aborted else _MAX_FAULTS_IN_A_ROW
        if cause is not None and self._faults >= limit:
            tries, self._faults = self._faults, 0
            advice = " If it is only slow, raise `timeout`." * isinstance(cause, DeadlineError)
            raise type(cause)(
                f"step {self._state.step} failed {tries} times in a row with no "
                f"worker lost.{advice} The last error: {cause}",
                cause.ranks,
            ) from cause

    def finds_a_loss(self) -> bool:
        """Gives the step up, and tells whether a worker, maybe this one, is missing afterwards."""
        size = len(self._members)
        self._group.abort()
        self.recover(in_step=False)
        return len(self._members) < size

    def close(self) -> None:
        self._leave()
        presence, self._presence = self._presence, None
        if presence is not None:
            self._roster.tidy(presence.member)

    @property
    def _own(self) -> Member:
        assert self._presence is not None
        return self._presence.member

    @property
    def _place(self) -> Listing:
        assert self._listing is not None
        return self._listing

    def _vote(self, vote: Callable[[], T]) -> T:
        """Begins a decision, which the caller ends once it has acted on the outcome."""
        self._deciding = True
        try:
            return vote()
        except DeadlineError:
            # Nothing has changed here. If others did decide, the next roll call or vote shows it.
            self._deciding = False
            raise

    def _settle(self) -> None:
        """After a decision that was cut short."""
        if len(self._members) != 1:
            return self._drop_out("a change of the job was cut short here.")
        self._group.reconfigure(lone_store(self._store), 0, 1)  # Nobody else has the state.
        self._place.follow(self._members)
        self._next_roster_write, self._deciding = 0, False

    def _drop_out(self, cause: object) -> None:
        self._deciding = True
        if self._members:
            log.warning("This worker is out, and must join again, after: %s", cause)
        self._leave()
        self._group.reconfigure(lone_store(self._store), 0, 1)
        self._deciding = False

    def _leave(self) -> None:
        self._members, self._faults = [], 0
        self._close_former()
        self._close_door()
        for part in (self._listing, self._presence):
            if part is not None:
                part.close()
        self._listing = None

    def _close_former(self) -> None:
        while self._former:
            self._former.pop().close(0)

    def _close_door(self) -> None:
        door, self._door = self._door, None
        if door is not None:
            door.close()

    def _call_roll(self, news: News) -> News | None:
        """Rank 0's news, or None if there was something to mend first."""
        try:
            self._faults, told = call_roll(self._group, self._state, self._faults, news)
        except LOSSES:
            self.recover(in_step=False)
            return None
        return told

    def _look_around(self, admitting: bool) -> tuple[list[Member], News]:
        """Rank 0's look at the door. Those whom it returns are on the roster already."""
        if self._group.rank() != 0:
            return [], News()
        if self._door is None:
            assert self._presence is not None
            self._door = Door(self._presence, self._place.record.key(self._settings.secret))
        size = len(self._members)
        waiting = self._door.waiting(0 if size in self._sizes else _IDLE_SECONDS)
        newcomers = waiting[: self._sizes[-1] - size] if admitting else []
        due = self._next_roster_write
        wanted = due is not None or newcomers or self._place.seems_excluded
        if not wanted or time.monotonic() < (due or 0):
            return [], News()
        members = self._members + newcomers
        self._next_roster_write = 0
        running = self._job_has_run or len(members) in self._sizes
        try:
            listed = self._place.write(members, running, Deadline(_STORE_SECONDS))
        except Error as error:
            self._next_roster_write = time.monotonic() + _STORE_RETRY_SECONDS
            self._note_trouble("No worker can join for now", error)
            return [], News()
        self._next_roster_write = 0 if newcomers or not listed else None
        if not listed:
            return [], News(excluded=True)
        if self._group.errored() is None:
            self._close_former()
        return newcomers, News(len(newcomers), secrets.randbits(63), self._place.record.generation)

    def _note_trouble(self, what: str, error: Error) -> None:
        self._trouble = f" {what}: {error}"
        log.warning("%s: %s", what, error)

    def _dismiss(self, newcomers: list[Member]) -> None:
        for newcomer in newcomers:
            if self._door is not None:
                self._door.dismiss(newcomer)

    def _admit(self, newcomers: list[Member], news: News) -> None:
        """The members' side. Only rank 0 knows the `newcomers`."""
        door, rank, old_size = self._door, self._group.rank(), len(self._members)
        size = old_size + news.newcomers

        def check() -> None:
            if door is not None and not set(newcomers) <= set(door.waiting()):
                self._group.abort()  # The other members would wait for the newcomer in vain.
            if error := self._group.errored():
                raise error

        for index, newcomer in enumerate(newcomers):
            assert door is not None
            place = {"rank": old_size + index, "size": size, "generation": news.generation}
            door.tell(newcomer, {"ticket": news.ticket, **place})
        connection, members = None, None
        try:
            try:
                store = self._roster.admission(news.ticket)
                connection, group = connect(store, rank, size, self._settings, check)
                if rank == 0:
                    self._state.send(group, range(old_size, size))
                members = exchange_members(group, self._own)
            except _FAILED_ADMISSION as error:
                self._note_trouble("A worker failed to join", error)
            self._dismiss(newcomers)
            try:
                moving = self._vote(lambda: self._group.agree(members is not None).result())
            except PeerError as error:
                return self._drop_out(error)
            if moving:
                assert connection is not None and members is not None
                self._former.append(self._group._adopt(connection))
                connection, self._members, self._trouble = None, members, ""
                self._place.follow(members, news.generation)
            self._deciding = False
        finally:
            if connection is not None:
                connection.close(0)
        if moving:
            with contextlib.suppress(*LOSSES):  # The next roll call meets the same failure.
                self._group.barrier().wait()
                self._close_former()
                step = self._state.step
                log.info("%d workers joined at step %d, making %d.", news.newcomers, step, size)

    def _join(self, deadline: Deadline) -> None:
        """Becomes a member: of the live job, or else of a new one."""
        self._deciding = True
        address = own_address(self._store, self._settings, deadline)
        sizes = f"min_size={self._sizes.start}, max_size={self._sizes[-1]}"
        kind = f"Elastic/{_VERSION}({sizes}, backend: {self._settings.backend_in_words[:140]})"
        while not self._members:
            if deadline.expired():
                raise DeadlineError(
                    f"the job did not take this worker in within {deadline.seconds:g} s. It may "
                    f"have its max_size of {self._sizes[-1]}, or its workers cannot be reached."
                    f"{self._trouble}"
                )
            # A new presence each time, so that the roster cannot take an old attempt for a member.
            self._leave()
            self._presence = Presence(None, self._sizes[-1], kind, address, True)
            record, job = self._roster.await_host(self._presence, deadline)
            if job is not None:
                if self._job not in (None, job[0].nonce):
                    raise PrefixInUseError(
                        f"another job has the prefix now, with {job[1]}. This worker keeps its "
                        f"state of step {self._state.step}. To give that up and join the other "
                        "job, make a new Elastic."
                    )
                self._job_has_run |= job[0].state == RUNNING
                self._apply(*job, deadline)
            elif self._job_has_run:
                raise PeerError(
                    "the job ended, or all workers with its state died, before this one could "
                    "join. To start it again, make a new Elastic."
                )
            elif claim := self._roster.found(record, self._own, 1 in self._sizes, deadline):
                self._listing = self._roster.listing(self._presence, claim)
                self._members = [self._own]
        self._deciding, self._trouble = False, ""

    def _apply(self, claim: JobRecord, host: Member, deadline: Deadline) -> None:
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
            store = self._roster.admission(checked(invitation.get("ticket"), int))
            claim = replace(claim, generation=checked(invitation.get("generation"), int))
            if size in self._sizes:
                claim = replace(claim, state=RUNNING)
            connection = None
            try:
                connection, group = connect(store, rank, size, self._settings, check)
                self._state.receive(group, 0, may_go_back=self._job is None)
                members = exchange_members(group, self._own)
                self._listing = self._roster.listing(presence, claim.with_members(members))
                group.barrier().wait()
                connection = self._group._adopt(connection)
                self._members = members
                log.info("Joined at step %d, as rank %d of %d.", self._state.step, rank, size)
            except _FAILED_ADMISSION as error:
                if shortage(error):
                    raise
                self._trouble = f" Its last try failed: {error}"
                log.info("Joining failed, and will be tried again: %s", error)
            finally:
                if connection is not None:
                    connection.close(0)
