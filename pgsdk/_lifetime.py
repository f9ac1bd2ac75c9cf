"""Ends a group in good order: on `close`, when it is collected, or when the process exits."""

import atexit
import os
import weakref

import torch.distributed as dist

from pgsdk._closing import close_each
from pgsdk._connection import Connection
from pgsdk._dispatch import Dispatch
from pgsdk._errors import ClosedError
from pgsdk._handles import Handles
from pgsdk._threads import start
from pgsdk.stores._introspect import surely_apart

# How long an exiting process lets pending work go on, such as a send that nobody waited for.
_EXIT_PATIENCE_SECONDS = 2.0


class Lifetime:
    def __init__(
        self, owner: object, connection: Connection, handles: Handles, dispatch: Dispatch
    ) -> None:
        self.connection = connection
        self.closed = False
        self._abandoned: list[Connection] = []
        self._handles = handles
        self._dispatch = dispatch
        self._pid = os.getpid()
        self._finalizer = weakref.finalize(owner, self._collected)
        self._finalizer.atexit = False
        atexit.register(self._exiting)

    def abandon(self, next_store: dist.Store) -> None:
        """Closes the connection at once. Its store may be frozen, so only a prefix that may be
        `next_store`'s is freed before this returns, and any other in the background."""
        if self._dispatch.has_pending():  # The core sees only its own work.
            self.connection.communicator.abort("called reconfigure()")
        self.connection.communicator.retire("called reconfigure()")
        self._abandoned = [old for old in (*self._abandoned, self.connection) if not old.released]
        if surely_apart(self.connection.store, next_store):
            start(self.connection.release)
        for old in self._abandoned:
            if not surely_apart(old.store, next_store):
                old.release()
        self.connection.communicator.close(0)

    def replace(self, connection: Connection) -> Connection:
        old, self.connection = self.connection, connection
        if self.closed:  # `close` may have seen either.
            connection.close(0)
            raise ClosedError("the group has been closed.")
        return old

    def close(self, patience: float | None) -> None:
        if os.getpid() != self._pid:
            return
        self.closed = True
        try:
            self._finalizer.detach()
            close_each([self._dispatch.close, self.connection.close], patience)
            for old in self._abandoned:
                old.release()
        finally:
            self._handles.close()
            atexit.unregister(self._exiting)

    def _exiting(self) -> None:
        self.close(_EXIT_PATIENCE_SECONDS)

    def _collected(self) -> None:
        if os.getpid() != self._pid:
            return
        # The prefix is free when `del` returns, but the collector must not wait for peers.
        self.connection.release()
        start(lambda: self.close(None))
