"""A rank at the end of a Join's block: it answers the active ranks until they are there too."""

import contextlib
import threading
from collections.abc import Sequence

from torch.distributed.algorithms.join import JoinHook

from pgsdk._join.announcements import Announcements, Heard, Kind
from pgsdk._join.mirror import mirror
from pgsdk._join.parts import Parts
from pgsdk._join.zero import borrowed_gradients

_ADVICE = (
    "Each iteration must start with the first joinable's notify_join_context, and a main hook "
    "must make just the collectives that its joinable's methods make"
)


class Joined:
    def __init__(
        self, parts: Parts, hooks: Sequence[JoinHook], announcements: Announcements
    ) -> None:
        self._parts, self._announcements = parts, announcements
        self._hooks = list(zip(parts.joinables, hooks, strict=True))
        self._joined_last = True
        self._unanswered: Heard | None = None
        self._lock = threading.RLock()  # A hook's callbacks make collectives on another thread.

    def shadow(self) -> tuple[int, ...]:
        """Returns once all ranks have joined, with those that joined last."""
        while (heard := self._catch_up()).kind is not Kind.JOINED:
            if heard.kind is not Kind.ITERATION:
                self._announcements.fail(
                    f"a joinable made a collective that no hook did. {_ADVICE}"
                )
            self._unanswered = None
            with self._announcements.ungated():
                mirror(self._parts.group, heard.text)
            for joinable, hook in self._hooks:
                if joinable in self._parts.zeros:
                    self._catch_up()  # It steps if the active ranks do.
                else:
                    hook.main_hook()
        return heard.ranks

    def gate(self, name: str, *_: object) -> None:
        """Holds a hook's collective back until the active ranks make theirs."""
        if self._announcements.is_ungated:
            return
        with self._lock:
            if self._catch_up().kind is not Kind.OWN:
                self._announcements.fail(
                    f"a main hook called {name}, which its joinable did not. {_ADVICE}"
                )
            self._unanswered = None

    def _catch_up(self) -> Heard:
        """Answers whatever needs no iteration's hooks, and gives the announcement after that."""
        with self._lock:
            while self._unanswered is None:
                heard = self._announcements.hear(joined_last=self._joined_last)
                self._joined_last = False
                if heard.kind is Kind.STEP:
                    self._step(self._parts.zeros[int(heard.text)], heard.ranks)
                elif heard.kind is Kind.ALLREDUCE:
                    with self._announcements.ungated():
                        mirror(self._parts.group, heard.text)
                elif heard.kind is Kind.BARRIER:
                    with self._announcements.ungated():
                        self._parts.group.barrier().wait()
                else:
                    self._unanswered = heard
            return self._unanswered

    def _step(self, zero: object, active: Sequence[int]) -> None:
        with contextlib.ExitStack() as stack:
            with self._announcements.ungated():
                stack.enter_context(borrowed_gradients(self._parts.group, zero, active))
            next(hook for joinable, hook in self._hooks if joinable is zero).main_hook()
