"""`shrink` and `reconfigure`. Each is atomic, whatever raises and whichever thread calls it."""

import threading
import weakref
from collections.abc import Sequence
from functools import partial

import torch.distributed as dist

from pgsdk._common.atomic import Step, atomically, repeat_if_interrupted
from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import AbortedError, ClosedError, UsageError
from pgsdk._group.context import GroupContext, making
from pgsdk._group.dispatch import Dispatchers
from pgsdk._group.instrumentation import Instrumentation
from pgsdk._group.lifetime import Lifetime
from pgsdk._group.membership import Listener, Membership
from pgsdk._native import Group, Session
from pgsdk._settings import Settings


class Changes:
    """Changes one group's membership, while holding `lock`.

    Each call is passed the group, because keeping it here would make a reference cycle.
    """

    def __init__(
        self,
        lock: threading.RLock,
        lifetime: Lifetime,
        session: Session,
        dispatchers: Dispatchers,
        instrumentation: Instrumentation,
        listeners: Sequence[Listener],
    ) -> None:
        self._lock, self._lifetime, self._session = lock, lifetime, session
        self._dispatchers, self._instrumentation = dispatchers, instrumentation
        self._listeners = listeners
        self._reconfiguring = threading.RLock()
        self._latest_request = object()  # Replacing it cancels a reconfigure that is under way.
        # For each membership, a token of the one call that may shrink it.
        self._shrinking = weakref.WeakKeyDictionary[Membership, object]()
        # The membership of a shrink that was interrupted after its switch, before it could return.
        self._unreturned: Membership | None = None

    def abort(self, how: str) -> None:
        def abort() -> None:
            self._latest_request = object()
            self._lifetime.context.communicator.abort(how)
            self._announce_abort()

        repeat_if_interrupted(abort)

    def shrink(self, group: Group, minimum: int, seconds: float) -> list[int]:
        self._ask_listeners()
        lifetime, call = self._lifetime, object()
        old = lifetime.membership
        communicator = old.context.communicator
        # An interrupt can come after the switch. The retry must not start another vote then.
        new = old if self._unreturned is old and not communicator.issued() else None
        try:
            if new is None:
                if self._shrinking.setdefault(old, call) is not call:
                    raise UsageError("a shrink is under way, and must end first.")
                self._announce_abort()
                new = old.shrunk(communicator.vote_to_shrink(minimum, seconds))
                old.context.renew_claim(new.root_ranks)
                with self._lock:
                    if lifetime.membership is not old:
                        raise AbortedError("reconfigure() cut this shrink short.")
                    self._switch(group, new, communicator.enter_shrunk)
            self._unreturned = None
            return [*new.old_ranks]
        except BaseException:
            if lifetime.membership is new:
                self._unreturned = new
            elif self._shrinking.get(old) is call:
                del self._shrinking[old]
            raise

    def reconfigure(
        self,
        group: Group,
        store: dist.Store,
        place: tuple[int | None, int],
        settings: Settings,
        seconds: float,
    ) -> None:
        """If joining fails, the group is left failed, and does not hold the new prefix."""
        self._ask_listeners()
        self._latest_request = request = object()

        def check() -> None:
            if self._lifetime.closed:
                raise ClosedError("the group has been closed.")
            if self._latest_request is not request:
                raise AbortedError("abort() or another reconfigure() cut this reconfigure short.")

        deadline = Deadline(seconds, check)
        with self._reconfiguring:
            check()
            context = None
            try:
                self._retire()
                self._lifetime.abandon(store)
                context = GroupContext.join(store, *place, settings, deadline)
                self.adopt(group, context)
                if self._latest_request is not request:
                    context.communicator.abort("called abort()")
            except BaseException:
                self._retire()
                if context is not None:
                    context.close(0)
                raise

    def _ask_listeners(self) -> None:
        for listener in self._listeners:
            listener.check_change()

    def _announce_abort(self) -> None:
        for listener in self._listeners:
            listener.on_abort()

    def _retire(self) -> None:
        self._lifetime.retire()
        self._announce_abort()

    def adopt(self, group: Group, context: GroupContext) -> GroupContext:
        """Switches to `context`, and returns the previous one."""
        self._ask_listeners()
        with self._lock, making(context.name):
            old, new = self._lifetime.context, Membership.first_of(context)
            replace = partial(self._session.replace, context.communicator)
            self._switch(group, new, replace, self._instrumentation.prepare(context))
        return old

    def _switch(self, group: Group, new: Membership, *steps: Step) -> None:
        """Swaps `new` in, together with the core's `steps`. The caller holds the lock.

        Whatever can fail comes first, and only invalidates what was built on the old membership.
        """
        old = self._lifetime.membership
        for listener in self._listeners:
            listener.on_leave(old)
        old.subgroup_calls.discard()
        atomically(
            *steps,
            partial(group._follow_membership, new.context.store),
            self._dispatchers.prepare(new),
            partial(setattr, self._lifetime, "membership", new),
        )
        if self._lifetime.closed:  # A concurrent `close` may have closed only the old one.
            self._lifetime.close(0)
            raise ClosedError("the group has been closed.")
