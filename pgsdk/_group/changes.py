"""Changes a group's members, wholly or not at all, whatever raises and whichever thread calls."""

import threading
import weakref
from functools import partial

import torch.distributed as dist

from pgsdk._common.atomic import Step, at_once, to_the_end
from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import AbortedError, ClosedError, UsageError
from pgsdk._group.connection import Connection, making
from pgsdk._group.dispatch import Dispatch
from pgsdk._group.lifetime import Lifetime
from pgsdk._group.membership import Listener, Membership
from pgsdk._group.watch import Watch
from pgsdk._native import Group, Session
from pgsdk._settings import Settings


class Changes:
    """Its group holds it, so each call is handed the group. `lock` is held for each switch."""

    def __init__(
        self,
        lock: threading.RLock,
        lifetime: Lifetime,
        session: Session,
        dispatch: Dispatch,
        watch: Watch,
        listener: Listener,
    ) -> None:
        self._lock, self._lifetime, self._session = lock, lifetime, session
        self._dispatch, self._watch, self._listener = dispatch, watch, listener
        self._reconfiguring = threading.RLock()
        self._latest_request = object()  # Replacing it cancels a reconfigure that is under way.
        # The one call that may shrink each membership.
        self._shrinking = weakref.WeakKeyDictionary[Membership, object]()
        # What a shrink had switched to when it raised.
        self._unreturned: Membership | None = None

    def abort(self, how: str) -> None:
        def abort() -> None:
            self._latest_request = object()
            self._lifetime.connection.communicator.abort(how)
            self._listener.on_abort()

        to_the_end(abort)

    def shrink(self, group: Group, minimum: int, seconds: float) -> list[int]:
        lifetime, call = self._lifetime, object()
        old = lifetime.membership
        communicator = old.connection.communicator
        # An interrupt can come after the switch. The retry must not start another vote then.
        new = old if self._unreturned is old and not communicator.issued() else None
        try:
            if new is None:
                if self._shrinking.setdefault(old, call) is not call:
                    raise UsageError("a shrink is under way, and must end first.")
                self._listener.on_abort()
                new = old.shrunk(communicator.vote_to_shrink(minimum, seconds))
                old.connection.renew_claim(new.seats)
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
        """If it raises, the group has failed and holds no prefix but perhaps its old one."""
        self._latest_request = request = object()

        def check() -> None:
            if self._lifetime.closed:
                raise ClosedError("the group has been closed.")
            if self._latest_request is not request:
                raise AbortedError("abort() or another reconfigure() cut this reconfigure short.")

        deadline = Deadline(seconds, check)
        with self._reconfiguring:
            check()
            connection = None
            try:
                self._retire()
                self._lifetime.abandon(store)
                connection = Connection.join(store, *place, settings, deadline)
                self.adopt(group, connection)
                if self._latest_request is not request:
                    connection.communicator.abort("called abort()")
            except BaseException:
                self._retire()
                if connection is not None:
                    connection.close(0)
                raise

    def _retire(self) -> None:
        self._lifetime.retire()
        self._listener.on_abort()

    def adopt(self, group: Group, connection: Connection) -> Connection:
        """Carries on over `connection`, and returns the one before it."""
        with self._lock, making(connection.name):
            old, new = self._lifetime.connection, Membership.first_of(connection)
            replace = partial(self._session.replace, connection.communicator)
            self._switch(group, new, replace, self._watch.prepare(connection))
        return old

    def _switch(self, group: Group, new: Membership, *steps: Step) -> None:
        """Swaps `new` in, together with the core's `steps`. The caller holds the lock.

        All that can fail comes first, and ends only what was built on the old membership.
        """
        old = self._lifetime.membership
        self._listener.on_leave(old)
        old.drafts.discard()
        at_once(
            *steps,
            partial(group._follow_membership, new.connection.store),
            self._dispatch.prepare(new),
            partial(setattr, self._lifetime, "membership", new),
        )
        if self._lifetime.closed:  # `close` may have seen either.
            self._lifetime.close(0)
            raise ClosedError("the group has been closed.")
