"""`Elastic` and its steps."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from typing_extensions import Self

from pgsdk._backends.api import Choice
from pgsdk._common.deadline import Deadline, Timeout
from pgsdk._common.errors import ClosedError, UsageError
from pgsdk._elastic.membership import ElasticMembership
from pgsdk._elastic.record_keeper import log
from pgsdk._elastic.registry import Finish
from pgsdk._elastic.replicated_state import ReplicatedState
from pgsdk._elastic.sharded_state import ShardedState
from pgsdk._elastic.state import Build, State
from pgsdk._elastic.worker import Worker, lone_store
from pgsdk._native import MAX_RANKS
from pgsdk._settings import checked_integer, checked_store
from pgsdk._torch_compat.process_group import ProcessGroup
from pgsdk._torch_compat.replicas import restart_outdated_ddps

_MAX_NAME = 200
# A worker that is closing must not hang on a store that is gone.
_FINISH_SECONDS = 10.0


class Step:
    """One try at a step. Compute and communicate inside `with step:`; change the state after it,
    and only if `step.committed`, which is the same on all survivors.

    The block swallows the error that a lost worker causes, and the step is then tried again.
    If it keeps failing with no worker lost, the block raises the last error.

    `members_changed` is the same on all workers. It is true at the first step, and whenever the
    group has been formed anew since the last try, which outdates what was built on it.
    """

    def __init__(self, membership: ElasticMembership, members_changed: bool) -> None:
        self.number = membership.worker.state.step
        self.rank = membership.worker.group.rank()
        self.size = membership.worker.group.size()
        self.members_changed = members_changed
        self.committed = False
        self._membership = membership
        self._entered = False

    def batch(self, loader: DataLoader[Any]) -> Any:
        """This worker's batch for this step, from a loader with an `ElasticSampler`."""
        return self._membership.batches.take(loader, self)

    def __enter__(self) -> Self:
        if self._entered:
            raise UsageError("A step can be entered only once.")
        self._entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        committed = self._membership.end_step(error)
        self.committed = bool(committed)
        return committed is not None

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

    For state that is sharded, as with FSDP2 or ZeRO, pass `build`. It takes the group and returns
    more state, and is called at the start and after each change of members. Each shard is then held
    by `copies` workers, from which the new state is filled. The job goes back by one step at most.

    With a `name`, the store remembers that the run has finished, and a worker that comes after
    that gets no steps.
    """

    def __init__(
        self,
        store: dist.Store,
        *,
        min_size: int = 1,
        max_size: int = MAX_RANKS,
        state: Mapping[str, Any] | None = None,
        build: Build | None = None,
        copies: int = 2,
        step: int = 0,
        name: str | None = None,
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
        if name is not None and not (isinstance(name, str) and 0 < len(name.strip()) <= _MAX_NAME):
            raise UsageError(f"name must be text of 1 to {_MAX_NAME} characters, not {name!r}.")
        self._state = _new_state(state, checked_integer("step", step), build, copies)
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
        self._worker = Worker(self._group, store, sizes, self._state, name and name.strip())
        self._membership = ElasticMembership(self._worker)
        self._last_membership = ""  # The id of that in which the latest step was tried.
        self._finish: Finish | None = None
        self._closed = False

    @property
    def group(self) -> ProcessGroup:
        """The current workers. It is always the same object, and is for use inside steps."""
        return self._group

    @property
    def state(self) -> Mapping[str, Any]:
        """`state`, and what `build` has last returned. Read it anew in each step."""
        return MappingProxyType(self._state.parts)

    @property
    def step(self) -> int:
        """How many steps the job has committed."""
        finished_at = self._worker.finished_at
        return self._state.step if finished_at is None else finished_at

    @property
    def is_member(self) -> bool:
        """Whether this worker is in the job. After the loop it is not, if it has left others
        behind or came after the run had finished. Its state is then not the job's."""
        return bool(self._worker.members)

    def steps(self, stop: int | None = None) -> Iterator[Step]:
        """Joins the job, then gives tries at steps until `stop` of them are committed."""
        membership, state = self._membership, self._state
        self._finish = None
        # The workers of a sharded state end together, once they have copies of the last update.
        while state.is_sharded or stop is None or self.step < stop:
            if self._closed:
                raise ClosedError("This Elastic has been closed.")
            if membership.in_step:
                self._group.abort()  # The others may be in a step that this worker never finished.
            membership.in_step = True
            if not membership.assemble(stop):
                membership.in_step = False
                break
            if not state.is_sharded:
                restart_outdated_ddps(self._group)
            current = self._group._membership.unique_id
            step = Step(membership, current != self._last_membership)
            self._last_membership = current
            yield step
            state.in_doubt = False  # The loop's body has run to its end.
            if not step._entered:
                raise UsageError("Each step's work must be inside `with step:`.")
        if stop is not None and self.step >= stop:
            self._finish = Finish(self.step, early=False)

    def leave(self) -> None:
        """Ends this worker's loop before its next step, at no cost of a step to the others.

        It only sets a flag, so a signal handler or another thread may call it. If all workers
        leave at once, they stay members until they close, and can save a checkpoint together.
        """
        self._worker.wants_to_leave = True

    def finish(self) -> None:
        """Says that a named run has finished, although its loop ended short of `stop`."""
        self._finish = Finish(self.step, early=True)

    def close(self) -> None:
        """Leaves the job, which goes on if other workers are left."""
        self._closed = True
        try:
            self._membership.batches.close()
            self._note_finish()
        finally:
            try:
                self._group._close(0)
            finally:
                self._worker.close()

    def _note_finish(self) -> None:
        """A newcomer waits while this worker is a member, and then finds the note."""
        registry = self._worker.registry
        if self._finish is not None and self.is_member and registry.name is not None:
            try:
                registry.write_finish(self._finish, Deadline(_FINISH_SECONDS))
            except (RuntimeError, OSError) as error:
                log.warning("The store could not be told that the run has finished: %s", error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self._finish = None  # What follows the loop, such as saving the model, has failed.
        self.close()


def _new_state(parts: Mapping[str, Any] | None, step: int, build: object, copies: object) -> State:
    if not 1 <= (count := checked_integer("copies", copies)) <= MAX_RANKS:
        raise UsageError(f"copies is {count}, but must be from 1 to {MAX_RANKS}.")
    if build is None:
        return ReplicatedState(parts, step)
    if not callable(build) or isinstance(build, torch.nn.Module):
        raise UsageError(f"build must be a function of the group, not a {type(build).__name__}.")
    return ShardedState(parts, step, build, count)
