"""Readies an elastic job's group for each step, commits the step, and recovers from losses."""

import contextlib
from collections.abc import Iterator

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import (
    AbortedError,
    DeadlineError,
    Error,
    PeerError,
    RendezvousError,
    UsageError,
)
from pgsdk._common.limits import shortage
from pgsdk._elastic.admission import LOSSES
from pgsdk._elastic.admitting import Decision, admit, decide, dismiss
from pgsdk._elastic.joining import join
from pgsdk._elastic.record_keeper import log
from pgsdk._elastic.worker import Worker

# A step that times out, or whose backend raises, is worth a few more tries, but not endless ones.
_MAX_FAULTS_IN_A_ROW = 3
# An abort is a worker's own choice, and the worker may be trying something else each time.
_MAX_ABORTS_IN_A_ROW = 10


class ElasticMembership:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.in_step = False  # From the start of a try at a step, until all know how it ended.

    def assemble(self) -> None:
        """Returns once this worker is in a group that is large enough for a step."""
        worker, sizes = self.worker, self.worker.sizes
        deadline, admitting = Deadline(worker.settings.timeout), True
        while True:
            with self.giving_up_on_error():
                if worker.deciding:
                    worker.settle()
                if not worker.members:
                    join(worker, deadline)
                    deadline = Deadline(worker.settings.timeout)
                size = len(worker.members)
                if size != worker.group.size():
                    raise UsageError("Only Elastic may shrink or reconfigure job.group.")
                newcomers, proposed = decide(worker, admitting or size not in sizes)
                if (decision := self._synchronize(proposed)) is None:
                    dismiss(worker, newcomers)
                elif decision.excluded:
                    worker.drop_out("the store's record of the job does not list its workers.")
                elif decision.newcomers:
                    admit(worker, newcomers, decision)
                    # A newcomer that keeps failing must not keep the job from its steps.
                    admitting = len(worker.members) > size
                elif size in sizes:
                    worker.job_has_run, worker.job_nonce = True, worker.keeper.record.nonce
                    return
            if deadline.expired() and 0 < len(worker.members) < sizes.start:
                raise DeadlineError(
                    f"the job has {len(worker.members)} workers, and no more came within "
                    f"{deadline.seconds:g} s to reach min_size={sizes.start}."
                    f"{worker.admission_error}"
                )

    @contextlib.contextmanager
    def giving_up_on_error(self) -> Iterator[None]:
        """After an error or Ctrl-C inside it, nobody waits for this worker, and it can go on."""
        worker = self.worker
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(Error, OSError):  # The next `assemble` tries again.
                worker.close_server()  # A newcomer's message may have been read and then lost.
                worker.settle() if worker.deciding else worker.group.abort()
            if not isinstance(error, Error) and (limit := shortage(error)):
                raise RendezvousError(f"{error}. {limit}") from error
            raise

    def commit(self) -> bool:
        """Whether all finished the step. Afterwards the group is sound, or this worker is out."""
        worker = self.worker
        try:
            agreed = bool(worker.vote(lambda: worker.group.agree(True).result()))
        except PeerError as error:
            worker.drop_out(error)
            return False
        worker.deciding = False
        if agreed:
            worker.faults = 0
        if worker.group.errored() is not None:
            self.recover()
        if agreed:
            worker.state.in_doubt = True
            worker.state.step += 1
        return agreed

    def recover(self, in_step: bool = True) -> None:
        """Goes on with the survivors of a failure, or drops out if it is not among them."""
        worker = self.worker
        cause, before = worker.group.errored(), worker.members
        try:
            survivors = [before[rank] for rank in worker.vote(worker.group.shrink)]
        except PeerError as error:
            return worker.drop_out(error)
        # A minority gets here if the others seem dead, but they may only have moved to a new group
        # without it. The job's record in the store decides which side goes on.
        lost, deadline = set(before) - set(survivors), Deadline(worker.settings.timeout)
        if len(lost) >= len(survivors) and not worker.keeper.remove(lost, deadline):
            return worker.drop_out(cause)
        worker.go_on_with(survivors)
        log.warning("Going on with %d of %d workers after: %s", len(survivors), len(before), cause)
        # Between steps, an abort is how rank 0 gives up on a newcomer, and is no fault.
        aborted = isinstance(cause, AbortedError)
        worker.faults = 0 if lost else worker.faults + (in_step or not aborted)
        limit = _MAX_ABORTS_IN_A_ROW if aborted else _MAX_FAULTS_IN_A_ROW
        if cause is not None and worker.faults >= limit:
            tries, worker.faults = worker.faults, 0
            advice = " If it is only slow, raise `timeout`." * isinstance(cause, DeadlineError)
            raise type(cause)(
                f"step {worker.state.step} failed {tries} times in a row with no "
                f"worker lost.{advice} The last error: {cause}",
                cause.ranks,
            ) from cause

    def finds_a_loss(self) -> bool:
        """Gives the step up, and tells whether a worker, maybe this one, is missing afterwards."""
        size = len(self.worker.members)
        self.worker.group.abort()
        self.recover(in_step=False)
        return len(self.worker.members) < size

    def _synchronize(self, proposed: Decision) -> Decision | None:
        """Makes the members begin a step alike. Returns rank 0's decision, or None if something
        had to be mended first.

        A member that left its loop in the middle may lack the last step, and takes another's state.
        """
        worker, group, state = self.worker, self.worker.group, self.worker.state
        own = state.step, not state.in_doubt, worker.faults, *proposed
        try:
            # An object goes over the group's own links, whatever its backends are.
            answers = group.allgather_object(own).result()
            progress = [each[:2] for each in answers]
            source = progress.index(max(progress))
            whole = progress[source][0], True
            behind = [r for r, each in enumerate(progress) if each != whole and r != source]
            if group.rank() == source:
                state.in_doubt = False
                if behind:
                    state.send(group, behind)
            elif group.rank() in behind:
                state.receive(group, source, may_go_back=False)
        except LOSSES:
            self.recover(in_step=False)
            return None
        worker.faults = max(each[2] for each in answers)
        return None if behind else Decision(*answers[0][3:])
