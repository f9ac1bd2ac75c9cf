"""Starts a group's reshards, and ends them when the group fails, changes or closes."""

import contextlib
import dataclasses
import os
import traceback
import weakref
from collections.abc import Callable
from functools import partial

from pgsdk._backends.specs import parse_backend
from pgsdk._common.atomic import appending
from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import (
    AbortedError,
    DeadlineError,
    Error,
    MismatchError,
    PeerError,
    UsageError,
)
from pgsdk._common.text import printable
from pgsdk._common.threads import start
from pgsdk._group.base import BaseProcessGroup
from pgsdk._group.context import GroupContext
from pgsdk._group.membership import Membership, Selection
from pgsdk._native import Work
from pgsdk._reshard.entries import read_entries
from pgsdk._reshard.protocol import Plans, Reshard
from pgsdk._reshard.work import Outcome, ReshardWork, wait_for_end

# The numbers of `Cause` in csrc/core/common/failure.h.
_CAUSES: dict[type, int] = {MismatchError: 1, PeerError: 2, DeadlineError: 3, AbortedError: 4}
# At exit the groups have been closed by then, so a thread has only its errors left to pass on.
_EXIT_SECONDS = 1.0


class _Channel:
    """The subgroup that carries one membership's reshards, and what is kept between them.

    Its traffic cannot mix with the user's sends or votes, and it is native whatever the group's
    backends are.
    """

    def __init__(self, parent: GroupContext, subgroup: BaseProcessGroup) -> None:
        self.subgroup, self.plans = subgroup, Plans()
        self.pending: set[Outcome] = set()
        self._parent, self.pid = parent, os.getpid()

    def fail(self, error: BaseException) -> None:
        """Fails both groups with the cause of `error`. Unlike `abort`, that lets a vote go on."""
        groups = self.subgroup._membership.context, self._parent
        text, ranks = str(error), getattr(error, "ranks", ())
        for context in groups:
            text = text.removeprefix(f'group "{context.name}"').lstrip(",: ")
        if not isinstance(error, Error) or isinstance(error, UsageError):
            ranks = [self.subgroup.rank()]
            text = f"rank {ranks[0]} raised {type(error).__name__} in reshard: {printable(text)}"
        for context in groups:
            context.communicator.fail(_CAUSES.get(type(error), _CAUSES[PeerError]), text, ranks)

    def cut_short(self, how: str) -> None:
        if self._unfinished():
            rank = self.subgroup.rank()
            own = AbortedError(f"rank {rank} {how} during a reshard.", [rank])
            self.fail(self._parent.communicator.failure() or own)

    def join(self, seconds: float | None = None) -> bool:
        """Whether all reshards have ended in time."""
        return all(wait_for_end(each, seconds) for each in self._unfinished())

    def _unfinished(self) -> list[Outcome]:
        own = self.pending.copy() if os.getpid() == self.pid else ()
        return [each for each in own if not each.done()]


class Resharder:
    """A `Listener` of one group, which it does not keep alive."""

    def __init__(self) -> None:
        self._channel: _Channel | None = None
        self._at_exit: Callable[[], object] = lambda: None

    def start(
        self, group: BaseProcessGroup, source: object, target: object, atomic: bool, seconds: float
    ) -> ReshardWork:
        if not isinstance(atomic, bool):
            raise UsageError(f"reshard: atomic must be True or False, not {atomic!r}.")
        if group._session.call_hook is not None:
            raise UsageError("reshard cannot be called inside a Join, as it needs every rank.")
        deadline = Deadline(seconds)
        has, wants = read_entries(source, target)
        if (failure := group.errored()) is not None:
            raise failure
        outcome, issued = Outcome(), list[tuple[Work, Work]]()
        with group._lock:
            channel = self._channel or self._open(group)
            fail = channel.fail
            reshard = Reshard(channel.subgroup, channel.plans, has, wants, atomic, deadline, fail)
            earlier, memory = [*channel.pending], (wants.memory(), has.memory())
            outcome.add_done_callback(channel.pending.discard)
            try:
                channel.pending.add(outcome)
                appending(issued, group._reserve_for_reshard, *memory, atomic, seconds)()
                start(partial(_run, reshard, *issued[0], earlier, outcome, target, group))
            except BaseException as error:
                # If the thread has begun, the reshard goes on, as it would after Ctrl-C in a wait.
                if outcome.cancel() and issued:
                    fail(error)
                raise
        return ReshardWork(outcome, lambda error: None if outcome.done() else fail(error))

    def _open(self, group: BaseProcessGroup) -> _Channel:
        parent = group._membership
        settings = dataclasses.replace(group._inherit(None, None), backend=parse_backend("native"))
        everyone = Selection(tuple(range(parent.size)), "reshard", "reshard")

        def keep(subgroup: BaseProcessGroup) -> None:
            channel = _Channel(parent.context, subgroup)
            self._at_exit = weakref.finalize(group, channel.join, _EXIT_SECONDS).detach
            self._channel = channel

        group._derive(parent, {"": everyone}, settings, keep)
        assert self._channel is not None
        return self._channel

    def check_change(self) -> None:
        """A vote that is under way must end first, or this rank would not learn its outcome."""
        if channel := self._channel:
            channel.cut_short("began to change the group's members")
            channel.join()

    def on_abort(self) -> None:
        if channel := self._channel:
            channel.cut_short("aborted the group")

    def on_leave(self, old: Membership) -> None:
        self.on_close(0)

    def on_close(self, linger: float | None) -> None:
        if (channel := self._channel) and channel.pid == os.getpid():
            if not channel.join(linger):
                channel.cut_short("closed the group")
                channel.join()
            # After a failure, a vote may be pending that no other rank will answer.
            channel.subgroup._close(linger if channel.subgroup.errored() is None else 0)
            self._at_exit()
            self._channel = None


def _run(
    reshard: Reshard,
    turn: Work,
    hold: Work,
    earlier: list[Outcome],
    outcome: Outcome,
    target: object,
    group: BaseProcessGroup,
) -> None:
    """`group` is only kept alive, as dropping it would close it."""
    if not outcome.set_running_or_notify_cancel():
        return
    try:
        try:
            while earlier:  # If the group has failed, their votes must still come first.
                wait_for_end(earlier.pop())
            reshard.run(turn)
        finally:
            hold._release()
            with contextlib.suppress(Error):
                hold.wait()
        # A failure of the group no longer matters, but a tensor that has lost its memory does.
        if isinstance(misuse := hold.exception(), UsageError):
            raise misuse
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They hold the buffers.
        outcome.set_exception(error)
    else:
        outcome.set_result(target)
