"""A rank at the end of a Join's block: it answers the active ranks until they are there too."""

import contextlib
import threading
from collections.abc import Sequence

from torch.distributed.algorithms.join import JoinHook

from pgsdk._join import allreduce
from pgsdk._join.announcements import Announcement, Announcements, Kind
from pgsdk._join.joinables import Joinables
from pgsdk._join.zero import received_gradients

_ADVICE = (
    "Each iteration must start with the first joinable's notify_join_context, and a main hook "
    "must make just the collectives that its joinable's methods make"
)


class Joined:
    def __init__(
        self, joinables: Joinables, hooks: Sequence[JoinHook], announcements: Announcements
    ) -> None:
        self._joinables, self._announcements = joinables, announcements
        self._hooks = list(zip(joinables.all, hooks, strict=True))
        self._joined_last = True
        self._unanswered: Announcement | None = None
        self._lock = threading.RLock()  # A hook's callbacks make collectives on another thread.

    def shadow(self) -> tuple[int, ...]:
        """Returns once all ranks have joined, with those that joined last."""
        while (announcement := self._catch_up()).kind is not Kind.JOINED:
            if announcement.kind is not Kind.ITERATION:
                self._announcements.fail(
                    f"a joinable made a collective that no hook did. {_ADVICE}"
                )
            self._unanswered = None
            with self._announcements.internal():
                allreduce.shadow(self._joinables.group, announcement.text)
            for joinable, hook in self._hooks:
                if joinable in self._joinables.zeros:
                    self._catch_up()  # It steps if the active ranks do.
                else:
                    hook.main_hook()
        return announcement.ranks

    def intercept(self, name: str, *_: object) -> None:
        """Holds a hook's collective back until the active ranks make theirs."""
        if self._announcements.is_internal:
            return
        with self._lock:
            if self._catch_up().kind is not Kind.OWN:
                self._announcements.fail(
                    f"a main hook called {name}, which its joinable did not. {_ADVICE}"
                )
            self._unanswered = None

    def _catch_up(self) -> Announcement:
        """Answers announcements until one needs the main hooks, and returns that one."""
        with self._lock:
            while self._unanswered is None:
                announcement = self._announcements.receive(joined_last=self._joined_last)
                self._joined_last = False
                if announcement.kind is Kind.STEP:
                    self._step(self._joinables.zeros[int(announcement.text)], announcement.ranks)
                elif announcement.kind is Kind.ALLREDUCE:
                    with self._announcements.internal():
                        allreduce.shadow(self._joinables.group, announcement.text)
                elif announcement.kind is Kind.BARRIER:
                    with self._announcements.internal():
                        self._joinables.group.barrier().wait()
                else:
                    self._unanswered = announcement
            return self._unanswered

    def _step(self, zero: object, active: Sequence[int]) -> None:
        with contextlib.ExitStack() as stack:
            with self._announcements.internal():
                stack.enter_context(received_gradients(self._joinables.group, zero, active))
            next(hook for joinable, hook in self._hooks if joinable is zero).main_hook()
