"""Readies an elastic job's group for each step, commits the step, and recovers from losses."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import (
    AbortedError,
    DeadlineError,
    Error,
    MismatchError,
    PeerError,
    RendezvousError,
    UsageError,
)
from pgsdk._common.limits import shortage
from pgsdk._common.text import printable
from pgsdk._elastic.admission import LOSSES
from pgsdk._elastic.admitting import Decision, admit, decide, dismiss
from pgsdk._elastic.joining import join
from pgsdk._elastic.record_keeper import log
from pgsdk._elastic.sampler import Batches
from pgsdk._elastic.worker import Worker
from pgsdk._torch_compat.mesh import failure_in_meshes

# A step that times out, or whose backend raises, is worth a few more tries, but not endless ones.
_MAX_FAULTS_IN_A_ROW = 3
# An abort is a worker's own choice, and the worker may be trying something else each time.
_MAX_ABORTS_IN_A_ROW = 10


class _Plans(NamedTuple):
    """What the members have told each other before a step."""

    decision: Decision
    leaving: list[int]  # The ranks that want to leave the job.
    stops: list[int | None]  # Where each rank's loop ends.


class ElasticMembership:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.batches = worker, Batches()
        self.in_step = False  # From the start of a try at a step, until all know how it ended.

    def assemble(self, stop: int | None) -> bool:
        """Returns True once this worker can begin a step, or False if its loop ends instead."""
        worker, sizes = self.worker, self.worker.sizes
        deadline, admitting = Deadline(worker.settings.timeout), True
        while True:
            with self.giving_up_on_error():
                if worker.deciding:
                    worker.settle()
                if not worker.members:
                    join(worker, deadline, stop)
                    deadline = Deadline(worker.settings.timeout)
                if (size := len(worker.members)) == 0:
                    return False
                if size != worker.group.size():
                    raise UsageError("Only Elastic may shrink or reconfigure job.group.")
                newcomers, proposed = decide(worker, admitting or size not in sizes)
                if (plans := self._synchronize(proposed, stop)) is None:
                    dismiss(worker, newcomers)
                elif plans.decision.excluded:
                    worker.drop_out("the store's record of the job does not list its workers.")
                elif worker.state.is_lost:
                    self._raise_loss()
                elif 0 < len(plans.leaving) < size:
                    self._part_with(plans.leaving)
                elif plans.decision.newcomers:
                    admit(worker, newcomers, plans.decision)
                    # A newcomer that keeps failing must not keep the job from its steps.
                    admitting = len(worker.members) > size
                elif size in sizes:
                    if (stepping := self._begin(plans)) is not None:
                        return stepping
                elif plans.leaving:
                    worker.drop_out(None)
                else:
                    self._secure([], only_if_needed=True)  # The wait for workers may be long.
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

    def end_step(self, error: BaseException | None) -> bool | None:
        """Whether the step is committed, or None if `error` must be raised."""
        worker = self.worker
        with self.giving_up_on_error():
            if error is not None:
                if not self._recovers_from(error):
                    worker.group.abort()  # The others must not wait for a step that was given up.
                    return None
                committed = False
            else:
                with contextlib.suppress(*LOSSES):
                    worker.group.barrier().wait()  # This also ends work that nobody waited for.
                    worker.state.finish_copying()
                if (failure := self._failure()) is not None:
                    self.recover(cause=failure)  # Those who did finish count this as a no.
                committed = failure is None and self._commit()
            self.in_step = False
            return committed

    def _commit(self) -> bool:
        worker, state = self.worker, self.worker.state
        if not self._agree(in_step=True):
            return False
        worker.faults = 0
        state.rely_on_copies()
        # A shrink would end the mesh, on which a sharded state is yet to be updated.
        if not state.is_sharded and worker.group.errored() is not None:
            self.recover()
        state.in_doubt = True
        state.step += 1
        return True

    def _agree(self, in_step: bool = False) -> bool:
        """Whether all survivors have come this far. If not, it has recovered, or dropped out."""
        worker = self.worker
        try:
            agreed = bool(worker.vote(lambda: worker.group.agree(True).result()))
        except PeerError as error:
            worker.drop_out(error)
            return False
        worker.deciding = False
        if not agreed and worker.group.errored() is not None:
            self.recover(in_step)
        return agreed

    def _failure(self) -> Error | None:
        """A mesh may learn of a failure before the group does."""
        return self.worker.group.errored() or failure_in_meshes(self.worker.group)

    def _recovers_from(self, error: BaseException) -> bool:
        """Recovers, if `error` may have come of the loss of a worker."""
        if (failure := self._failure()) is None:
            return isinstance(error, LOSSES) and self._finds_a_loss()  # A subgroup saw it first.
        # torch passes our errors on as plain RuntimeErrors at times, as from DDP's backward.
        mistake = isinstance(error, UsageError | MismatchError)
        if mistake or not (isinstance(error, RuntimeError) and isinstance(failure, LOSSES)):
            return False
        self.recover(cause=failure)
        return True

    def recover(
        self, in_step: bool = True, cause: Error | None = None, leaving: Sequence[int] = ()
    ) -> None:
        """Goes on with the survivors of a failure, or drops out if it is not among them.

        The ranks in `leaving` have agreed to go, so their absence is no fault.
        """
        worker = self.worker
        cause, before = cause or worker.group.errored(), worker.members
        try:
            survivors = [before[rank] for rank in worker.vote(worker.group.shrink)]
        except PeerError as error:
            return worker.drop_out(error)
        # A minority gets here if the others seem dead, but they may only have moved to a new group
        # without it. The job's record in the store decides which side goes on.
        lost = set(before) - set(survivors) - {before[rank] for rank in leaving}
        deadline = Deadline(worker.settings.timeout)
        if len(lost) >= len(survivors) and not worker.keeper.remove(lost, deadline):
            return worker.drop_out(cause or "the job went on without it.")
        worker.go_on_with(survivors)
        if leaving and not lost:
            step = worker.state.step
            return log.info(
                "%d workers left at step %d, making %d.", len(leaving), step, len(survivors)
            )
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

    def _finds_a_loss(self) -> bool:
        """Gives the step up, and tells whether a worker, maybe this one, is missing afterwards."""
        size = len(self.worker.members)
        self.worker.group.abort()
        self.recover(in_step=False)
        return len(self.worker.members) < size

    def _synchronize(self, proposed: Decision, stop: int | None) -> _Plans | None:
        """Makes the members begin a step alike. Returns None if something had to be mended."""
        worker, group, state = self.worker, self.worker.group, self.worker.state
        samplers, self.batches.samplers = sorted(self.batches.samplers), set()
        own = (
            state.report(group),
            worker.faults,
            (*proposed,),
            worker.wants_to_leave,
            stop,
            samplers,
        )
        try:
            # An object goes over the group's own links, whatever its backends are.
            answers = group.allgather_object(own).result()
            reports, faults, decisions, wishes, stops, used = zip(*answers, strict=True)
            in_step = state.reconcile(group, reports)
        except LOSSES:
            self.recover(in_step=False)
            return None
        if len(different := {", ".join(each) for each in used if each}) > 1:
            first, second = map(printable, sorted(different)[:2])
            raise MismatchError(
                f"one worker took its batch from {first}, and another from {second}, so samples "
                "were missed. Every worker must pass the same dataset, batch_size and seed."
            )
        worker.faults = max(faults)
        leaving = [rank for rank, wish in enumerate(wishes) if wish]
        return _Plans(Decision(*decisions[0]), leaving, [*stops]) if in_step else None

    def _begin(self, plans: _Plans) -> bool | None:
        """What `assemble` returns, or None if the members must synchronize again first."""
        worker, state = self.worker, self.worker.state
        if not state.is_ready:
            # A worker that did not get this far would leave the others waiting in their new meshes.
            if self._agree():
                self._restore()
            return None
        worker.job_has_run, worker.job_nonce = True, worker.keeper.record.nonce
        ending = plans.leaving or [
            rank for rank, stop in enumerate(plans.stops) if stop is not None and stop <= state.step
        ]
        if ending or not state.has_copies:
            secured = self._secure(ending if len(ending) < len(plans.stops) else [])
            return False if secured and worker.group.rank() in ending else None
        try:
            state.start_copying(worker.group, worker.members, [])
        except LOSSES:
            self.recover(in_step=False)
            return None
        return True

    def _restore(self) -> None:
        try:
            self.worker.state.restore(self.worker.group)
        except Exception as error:
            if not self._recovers_from(error):
                raise

    def _secure(self, leaving: list[int], only_if_needed: bool = False) -> bool:
        """Copies the state as it is now to the ranks that stay. Returns whether all finished."""
        worker, state = self.worker, self.worker.state
        try:
            if not state.start_copying(worker.group, worker.members, leaving) and only_if_needed:
                return True
            state.finish_copying()
        except LOSSES:
            self.recover(in_step=False)
            return False
        if agreed := self._agree():
            state.rely_on_copies()
        return agreed

    def _part_with(self, leaving: list[int]) -> None:
        if not self._secure(leaving):
            return
        if self.worker.group.rank() in leaving:
            log.info("Left at step %d.", self.worker.state.step)
            self.worker.drop_out(None)
        else:
            self.recover(in_step=False, leaving=leaving)

    def _raise_loss(self) -> None:
        """The vote makes sure that all members know of it, before one of them gives up."""
        state = self.worker.state
        if self._agree():
            raise PeerError(
                f"every copy of some of the job's state was lost with the workers that are gone, "
                f"so it cannot go on from step {state.step}. It had copies={state.copies}. Start "
                "it again from a checkpoint."
            )
