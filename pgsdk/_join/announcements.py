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
from pgsdk._group.process_group import ProcessGroup
from pgsdk._native.work import Work


class Kind(enum.IntEnum):
    """Each comment says what the text is."""

    JOINED = 0  # none; from a rank that has joined, or as an announcement, from all
    JOINED_LAST = 1  # none; from such a rank that has heard of nothing since
    ITERATION = 2  # the allreduce that is the first joinable's notice
    OWN = 3  # none; a joinable's collective, which its hook makes too
    ALLREDUCE = 4  # the call
    BARRIER = 5  # none
    STEP = 6  # which ZeRO steps
    OTHER = 7  # the name of a collective that cannot be shadowed


class _Row(NamedTuple):
    kind: int
    length: int
    checksum: int
    throws: int


class Heard(NamedTuple):
    kind: Kind
    text: str
    ranks: tuple[int, ...]  # those that are active, or once all have joined, that joined last


class _Inside(threading.local):
    ungated = False


class Announcements:
    def __init__(self, group: ProcessGroup, throws: bool) -> None:
        self.group, self._throws = group, throws
        self._membership = group._membership
        self._thread = _Inside()
        # An error that every rank raises at the same call, which leaves the group usable.
        self._agreed: Error | None = None

    @property
    def is_ungated(self) -> bool:
        return self._thread.ungated

    @contextlib.contextmanager
    def ungated(self) -> Iterator[None]:
        """Inside it, this thread's collectives are the Join's own."""
        before, self._thread.ungated = self._thread.ungated, True
        try:
            yield
        finally:
            self._thread.ungated = before

    def tell(
        self, kind: Kind, text: str = "", *, ask: bool = False, timeout: float | None = None
    ) -> tuple[int, ...] | None:
        """With `ask`, gives the active ranks, unless that is all of them or the group has failed.

        On a failed group, the caller goes on to its collective, which then says why.
        """
        data = text.encode()
        row = _Row(kind, len(data), zlib.crc32(data), self._throws)
        with self.ungated():
            work, table = self._gather(row, timeout)
            if data:
                self.group.allreduce(
                    torch.tensor(list(data), dtype=torch.uint8, device="cpu"), "max", timeout
                )
        if not ask and (kind is Kind.OWN or not self._throws):
            return None
        try:
            work.wait()
        except Error:
            return None
        active = self._active_in([_Row(*each) for each in table.tolist()])
        if len(active) == self.group.size():
            return None
        self._end_if_due(Heard(kind, text, active))
        return active

    def hear(self, *, joined_last: bool) -> Heard:
        own = _Row(Kind.JOINED_LAST if joined_last else Kind.JOINED, 0, 0, self._throws)
        with self.ungated():
            work, table = self._gather(own, None)
            work.wait()
            rows = [_Row(*each) for each in table.tolist()]
            if not (active := self._active_in(rows)):
                last = (rank for rank, row in enumerate(rows) if row.kind == Kind.JOINED_LAST)
                return Heard(Kind.JOINED, "", tuple(last))
            data = torch.zeros(rows[active[0]].length, dtype=torch.uint8, device="cpu")
            if len(data):
                self.group.allreduce(data, "max").wait()
        heard = Heard(Kind(rows[active[0]].kind), bytes(data.tolist()).decode(), active)
        self._end_if_due(heard)
        return heard

    def _gather(self, row: _Row, timeout: float | None) -> tuple[Work, torch.Tensor]:
        if self._agreed is not None:
            raise self._agreed
        if self.group._membership is not self._membership:
            # The ranks that had joined have left their blocks with an error.
            self._agreed = UsageError(
                "The group has changed its members since this Join was entered. Call shrink or "
                "reconfigure outside the block, and enter a new one."
            )
            raise self._agreed
        table = torch.empty(self.group.size(), len(row), dtype=torch.int64, device="cpu")
        return self.group.allgather(table, torch.tensor(row, device="cpu"), timeout), table

    def _active_in(self, rows: list[_Row]) -> tuple[int, ...]:
        if len({row.throws for row in rows}) > 1:
            self.fail("the ranks differ in throw_on_early_termination")
        active = tuple(rank for rank, row in enumerate(rows) if row.kind > Kind.JOINED_LAST)
        if others := [rank for rank in active if rows[rank] != rows[active[0]]]:
            self.fail(f"active ranks {active[0]} and {others[0]} made different calls")
        return active

    def _end_if_due(self, heard: Heard) -> None:
        joined = [rank for rank in range(self.group.size()) if rank not in heard.ranks]
        who = name_ranks(joined)
        if self._throws and heard.kind is not Kind.OWN:
            message = f"Join: {who} ran out of inputs, and throw_on_early_termination is set."
            self._agreed = UnevenInputsError(message, joined)
        elif heard.kind is Kind.OTHER:
            self._agreed = UsageError(
                f"Join: the active ranks called {heard.text} after {who} had joined, and only "
                "allreduce and barrier are shadowed without a hook. Move the call out of the "
                "block, or into a method of a Joinable whose main hook makes it too."
            )
        if self._agreed is not None:
            raise self._agreed

    def fail(self, why: str) -> NoReturn:
        """For what not every rank can see."""
        self._abort(f"left a Join, as {why}")
        raise MismatchError(f"Join: {why}. The group has been aborted.")

    @contextlib.contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._agreed is None:
                self._abort(f"raised {type(error).__name__} in a Join")
            raise

    def _abort(self, how: str) -> None:
        if self.group.errored() is None:
            self.group._abort(how)
