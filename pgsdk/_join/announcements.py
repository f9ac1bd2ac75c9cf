"""How active ranks tell those that have joined what they are about to do.

An announcement is an allgather of a row from each rank, then an allreduce of the active ranks' text
if there is any. It goes just before its collective, so an active rank need not wait for it.
"""

import contextlib
import enum
import threading
import zlib
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import torch

from pgsdk._common.errors import Error, MismatchError, UnevenInputsError, UsageError
from pgsdk._common.text import name_ranks
from pgsdk._native.work import Work
from pgsdk._torch_compat.process_group import ProcessGroup


class Kind(enum.IntEnum):
    """What an announcement is about. Each comment says what text comes with it."""

    JOINED = 0  # none; this rank has joined, or in an `Announcement`, all ranks have
    JOINED_LAST = 1  # none; this rank has joined, and nothing has been announced since
    ITERATION = 2  # the allreduce in the first joinable's `notify_join_context`
    OWN = 3  # none; a joinable's collective, which its hook makes too
    ALLREDUCE = 4  # the call
    BARRIER = 5  # none
    STEP = 6  # the index of the ZeRO optimizer that steps
    OTHER = 7  # the name of a collective that cannot be shadowed


class _Row(NamedTuple):
    kind: int
    length: int
    checksum: int
    throws: int


class Announcement(NamedTuple):
    kind: Kind
    text: str
    ranks: tuple[int, ...]  # those that are active, or once all have joined, that joined last


class _ThreadState(threading.local):
    internal = False


class Announcements:
    def __init__(self, group: ProcessGroup, throws: bool) -> None:
        self.group, self._throws = group, throws
        self._membership = group._membership
        self._thread = _ThreadState()
        # An error that every rank raises at the same call, which leaves the group usable.
        self._common_error: Error | None = None

    @property
    def is_internal(self) -> bool:
        return self._thread.internal

    @contextlib.contextmanager
    def internal(self) -> Iterator[None]:
        """Inside it, this thread's collectives are the Join's own, and are not intercepted."""
        before, self._thread.internal = self._thread.internal, True
        try:
            yield
        finally:
            self._thread.internal = before

    def announce(
        self, kind: Kind, text: str = "", *, wait: bool = False, timeout: float | None = None
    ) -> tuple[int, ...] | None:
        """With `wait`, returns the active ranks, or None if all are active or the group has failed.

        On a failed group, the caller goes on to its collective, which then says why.
        """
        data = text.encode()
        row = _Row(kind, len(data), zlib.crc32(data), self._throws)
        with self.internal():
            work, table = self._gather(row, timeout)
            if data:
                self.group.allreduce(
                    torch.tensor(list(data), dtype=torch.uint8, device="cpu"), "max", timeout
                )
        if not wait and (kind is Kind.OWN or not self._throws):
            return None
        try:
            work.wait()
        except Error:
            return None
        active = self._active_in([_Row(*each) for each in table.tolist()])
        if len(active) == self.group.size():
            return None
        self._end_if_due(Announcement(kind, text, active))
        return active

    def receive(self, *, joined_last: bool) -> Announcement:
        own = _Row(Kind.JOINED_LAST if joined_last else Kind.JOINED, 0, 0, self._throws)
        with self.internal():
            work, table = self._gather(own, None)
            work.wait()
            rows = [_Row(*each) for each in table.tolist()]
            if not (active := self._active_in(rows)):
                last = (rank for rank, row in enumerate(rows) if row.kind == Kind.JOINED_LAST)
                return Announcement(Kind.JOINED, "", tuple(last))
            data = torch.zeros(rows[active[0]].length, dtype=torch.uint8, device="cpu")
            if len(data):
                self.group.allreduce(data, "max").wait()
        announcement = Announcement(
            Kind(rows[active[0]].kind), bytes(data.tolist()).decode(), active
        )
        self._end_if_due(announcement)
        return announcement

    def _gather(self, row: _Row, timeout: float | None) -> tuple[Work, torch.Tensor]:
        if self._common_error is not None:
            raise self._common_error
        if self.group._membership is not self._membership:
            # The ranks that had joined have left their blocks with an error.
            self._common_error = UsageError(
                "The group has changed its members since this Join was entered. Call shrink or "
                "reconfigure outside the block, and enter a new one."
            )
            raise self._common_error
        table = torch.empty(self.group.size(), len(row), dtype=torch.int64, device="cpu")
        return self.group.allgather(table, torch.tensor(row, device="cpu"), timeout), table

    def _active_in(self, rows: list[_Row]) -> tuple[int, ...]:
        if len({row.throws for row in rows}) > 1:
            self.fail("the ranks differ in throw_on_early_termination")
        active = tuple(rank for rank, row in enumerate(rows) if row.kind > Kind.JOINED_LAST)
        if others := [rank for rank in active if rows[rank] != rows[active[0]]]:
            self.fail(f"active ranks {active[0]} and {others[0]} made different calls")
        return active

    def _end_if_due(self, announcement: Announcement) -> None:
        joined = [rank for rank in range(self.group.size()) if rank not in announcement.ranks]
        who = name_ranks(joined)
        if self._throws and announcement.kind is not Kind.OWN:
            message = f"Join: {who} ran out of inputs, and throw_on_early_termination is set."
            message += self._membership.legend(joined)
            self._common_error = UnevenInputsError(message, joined)
        elif announcement.kind is Kind.OTHER:
            self._common_error = UsageError(
                f"Join: the active ranks called {announcement.text} after {who} had joined, and "
                "only allreduce and barrier are shadowed without a hook. Move the call out of the "
                "block, or into a method of a Joinable whose main hook makes it too."
            )
        if self._common_error is not None:
            raise self._common_error

    def fail(self, why: str) -> NoReturn:
        """Aborts the group, for a mistake that not every rank can see."""
        self._abort(f"left a Join, as {why}")
        raise MismatchError(f"Join: {why}. The group has been aborted.")

    @contextlib.contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._common_error is None:
                self._abort(f"raised {type(error).__name__} in a Join")
            raise

    def _abort(self, how: str) -> None:
        if self.group.errored() is None:
            self.group._abort(how)
