"""The members' side of an admission, which `admission` describes."""

import contextlib
import secrets
import time
from typing import NamedTuple

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import Error, PeerError
from pgsdk._elastic.admission import (
    FAILED_ADMISSION,
    IDLE_SECONDS,
    LOSSES,
    AdmissionServer,
    exchange_members,
    form_second_group,
)
from pgsdk._elastic.record_keeper import log
from pgsdk._elastic.worker import Worker
from pgsdk._rendezvous.records import Member

# The job can go on without its store, so it waits only briefly for it, and tries again later.
_STORE_SECONDS = 1.0
_STORE_RETRY_SECONDS = 5.0


class Decision(NamedTuple):
    """What rank 0 has decided, from the waiting newcomers and the job's record."""

    newcomers: int = 0  # How many to admit now.
    admission_id: int = 0  # It names the prefix on which they meet the members.
    generation: int = 0  # That of the record that lists them.
    excluded: bool = False  # The record no longer lists these workers, so all must drop out.


def decide(worker: Worker, admitting: bool) -> tuple[list[Member], Decision]:
    """Rank 0 chooses whom to admit, and brings the job's record up to date, with them in it."""
    if worker.group.rank() != 0:
        return [], Decision()
    keeper, size = worker.keeper, len(worker.members)
    if worker.server is None:
        worker.server = AdmissionServer(worker.endpoint, keeper.record.key(worker.settings.secret))
    waiting = worker.server.waiting(0 if size in worker.sizes else IDLE_SECONDS)
    newcomers = waiting[: worker.sizes[-1] - size] if admitting else []
    must_write = worker.record_due is not None or newcomers or keeper.seems_excluded
    if not must_write or time.monotonic() < (worker.record_due or 0):
        return [], Decision()
    members = worker.members + newcomers
    worker.record_due = 0
    running = worker.job_has_run or len(members) in worker.sizes
    try:
        listed = keeper.write(members, running, Deadline(_STORE_SECONDS))
    except Error as error:
        worker.record_due = time.monotonic() + _STORE_RETRY_SECONDS
        _note_error(worker, "No worker can join for now", error)
        return [], Decision()
    worker.record_due = 0 if newcomers or not listed else None
    if not listed:
        return [], Decision(excluded=True)
    if worker.group.errored() is None:
        worker.close_former()
    return newcomers, Decision(len(newcomers), secrets.randbits(63), keeper.record.generation)


def dismiss(worker: Worker, newcomers: list[Member]) -> None:
    if worker.server is not None:
        worker.server.dismiss(newcomers)


def admit(worker: Worker, newcomers: list[Member], decision: Decision) -> None:
    """All members call this, but only rank 0 knows the `newcomers`."""
    server, first, old_size = worker.server, worker.group, len(worker.members)
    rank, size = first.rank(), old_size + decision.newcomers

    def check() -> None:
        if server is not None and not set(newcomers) <= set(server.waiting()):
            first.abort()  # The other members would wait for the newcomer in vain.
        if error := first.errored():
            raise error

    for new_rank, newcomer in enumerate(newcomers, old_size):
        assert server is not None
        server.invite(newcomer, {**decision._asdict(), "rank": new_rank, "size": size})
    context, members = None, None
    try:
        try:
            store = worker.registry.admission_store(decision.admission_id)
            context, second = form_second_group(store, rank, size, worker.settings, check)
            if rank == 0:
                worker.state.send(second, range(old_size, size))
            members = exchange_members(second, worker.endpoint.member)
        except FAILED_ADMISSION as error:
            _note_error(worker, "A worker failed to join", error)
        dismiss(worker, newcomers)
        try:
            moving = worker.vote(lambda: first.agree(members is not None).result())
        except PeerError as error:
            return worker.drop_out(error)
        if moving:
            assert context is not None and members is not None
            worker.former.append(worker.group._adopt(context))
            context, worker.members, worker.admission_error = None, members, ""
            worker.keeper.follow(members, decision.generation)
        worker.deciding = False
    finally:
        if context is not None:
            context.close(0)
    if moving:
        with contextlib.suppress(*LOSSES):  # The next operation meets the same failure.
            worker.group.barrier().wait()
            worker.close_former()
            step = worker.state.step
            log.info("%d workers joined at step %d, making %d.", decision.newcomers, step, size)


def _note_error(worker: Worker, what: str, error: Error) -> None:
    worker.admission_error = f" {what}: {error}"
    log.warning("%s: %s", what, error)
