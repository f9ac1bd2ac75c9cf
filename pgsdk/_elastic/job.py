"""`Elastic` and its steps."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist
from typing_extensions import Self

from pgsdk._backends.api import Choice
from pgsdk._common.deadline import Timeout
from pgsdk._common.errors import ClosedError, MismatchError, UsageError
from pgsdk._elastic.admission import LOSSES
from pgsdk._elastic.membership import ElasticMembership
from pgsdk._elastic.state import State
from pgsdk._elastic.worker import Worker, lone_store
from pgsdk._native import MAX_RANKS
from pgsdk._settings import checked_integer, checked_store
from pgsdk._torch_compat.process_group import ProcessGroup
from pgsdk._torch_compat.replicas import restart_outdated_ddps


def _may_come_of_a_loss(error: BaseException) -> bool:
    # torch passes our errors on as plain RuntimeErrors at times, as from DDP's backward.
    return isinstance(error, RuntimeError) and not isinstance(error, UsageError | MismatchError)


class Step:
    """One try at a step. Compute and communicate inside `with step:`; change the state after it,
    and only if `step.committed`, which is the same on all survivors.

    The block swallows the error that a lost worker causes, and the step is then tried again.
    If it keeps failing with no worker lost, the block raises the last error.
    """

    def __init__(self, membership: ElasticMembership, group: ProcessGroup, number: int) -> None:
        self.number = number
        self.rank = group.rank()
        self.size = group.size()
        self.committed = False
        self._membership = membership
        self._group = group
        self._entered = False

    def __enter__(self) -> Self:
        if self._entered:
            raise UsageError("A step can be entered only once.")
        self._entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        with self._membership.giving_up_on_error():
            if error is None:
                with contextlib.suppress(*LOSSES):
                    self._group.barrier().wait()  # This also ends work that nobody waited for.
            failure = self._group.errored()
            if failure is None and isinstance(error, LOSSES) and self._membership.finds_a_loss():
                self._membership.in_step = False
                return True  # A subgroup saw it first.
            if error is not None and not (
                _may_come_of_a_loss(error) and isinstance(failure, LOSSES)
            ):
                self._group.abort()  # The others must not wait for a step that this worker gave up.
                return False
            if failure is not None:
                self._membership.recover()  # Those who did finish count this as a no.
            else:
                self.committed = self._membership.commit()
            self._membership.in_step = False
            return True

    def __repr__(self) -> str:
        return f"<pgsdk.Step {self.number}, rank {self.rank} of {self.size}>"


class Elastic:
    """A job of `min_size` to `max_size` workers, which join and leave between steps.

    The first worker under the store's prefix starts the job with its own `state` and `step`. Each
    later one has its `state` overwritten with the job's: the values are tensors, or objects with
    `state_dict` and `load_state_dict`. A worker that answers no heartbeat for `heartbeat_timeout`
    is voted out, and joins again if it wakes up. `timeout` bounds each operation, and each wait
    for enough workers or to be admitted. `backend`, `secret` and `options` are those of
    `ProcessGroup`. Use it from one thread.
    """

    def __init__(
        self,
        store: dist.Store,
        *,
        min_size: int = 1,
        max_size: int = MAX_RANKS,
        state: Mapping[str, Any] | None = None,
        step: int = 0,
        backend: Choice = "native",
        timeout: Timeout = 300,
        heartbeat_timeout: Timeout = 10,
        secret: str | bytes | None = None,
        options: Mapping[str, object] | None = None,
    ) -> None:
        sizes = range(
            checked_integer("min_size", min_size), checked_integer("max_size", max_size) + 1
        )
        if not 1 <= min_size <= max_size <= MAX_RANKS:
            raise UsageError(
                f"min_size is {min_size} and max_size {max_size}, but they must rise from 1 to "
                f"the limit of {MAX_RANKS}."
            )
        if options is None or isinstance(options, Mapping):
            options = {"heartbeat_timeout": heartbeat_timeout, **(options or {})}
        checked_store(store)
        self._state = State(state, checked_integer("step", step))
        # It keeps these settings with every later membership, and passes them to its subgroups.
        self._group = ProcessGroup(
            lone_store(store),
            0,
            1,
            backend=backend,
            timeout=timeout,
            secret=secret,
            options=options,
        )
        self._membership = ElasticMembership(Worker(self._group, store, sizes, self._state))
        self._closed = False

    @property
    def group(self) -> ProcessGroup:
        """The current workers. It is always the same object, and is for use inside steps."""
        return self._group

    @property
    def step(self) -> int:
        """How many steps the job has committed."""
        return self._state.step

    def steps(self, stop: int | None = None) -> Iterator[Step]:
        """Joins the job, then gives tries at steps until `stop` of them are committed."""
        while stop is None or self.step < stop:
            if self._closed:
                raise ClosedError("This Elastic has been closed.")
            if self._membership.in_step:
                self._group.abort()  # The others may be in a step that this worker never finished.
            self._membership.in_step = True
            self._membership.assemble()
            if stop is not None and self.step >= stop:
                return  # It has just joined a job that is further on.
            restart_outdated_ddps(self._group)
            step = Step(self._membership, self._group, self.step)
            yield step
            self._state.in_doubt = False  # The loop's body has run to its end.
            if not step._entered:
                raise UsageError("Each step's work must be inside `with step:`.")

    def close(self) -> None:
        """Leaves the job, which goes on if other workers are left."""
        self._closed = True
        try:
            self._group._close(0)
        finally:
            self._membership.worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
