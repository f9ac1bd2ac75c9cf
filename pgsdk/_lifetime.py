"""Ends a group in good order: on `close`, when it is collected, or when the process exits."""

import _thread
import atexit
import os
import weakref

from pgsdk._connection import Connection
from pgsdk._errors import ClosedError
from pgsdk._handles import Handles

# How long an exiting process lets pending work go on, such as a send that nobody waited for.
_EXIT_PATIENCE_SECONDS = 2.0


class Lifetime:
    def __init__(self, owner: object, connection: Connection, handles: Handles) -> None:
        self.connection = connection
        self.closed = False
        self._handles = handles
        self._pid = os.getpid()
        self._finalizer = weakref.finalize(owner, self._collected)
        self._finalizer.atexit = False
        atexit.register(self._exiting)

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
            self.connection.close(patience)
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
        _thread.start_new_thread(self.close, (None,))
