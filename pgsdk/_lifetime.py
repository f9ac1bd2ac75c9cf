"""Ends a group in good order: on `close`, when it is collected, or when the process exits."""

import _thread
import atexit
import os
import threading
import weakref

from pgsdk._native import Session
from pgsdk._rendezvous import Membership

# How long an exiting process lets pending work go on, such as a send that nobody waited for.
_EXIT_PATIENCE_SECONDS = 2.0


class Lifetime:
    def __init__(self, owner: object, session: Session, membership: Membership) -> None:
        self._session = session
        self._membership: Membership | None = membership
        self._pid = os.getpid()
        self._releasing = threading.RLock()
        self._finalizer = weakref.finalize(owner, self._collected)
        self._finalizer.atexit = False
        atexit.register(self._exiting)

    def close(self, patience: float | None) -> None:
        """Pending work is aborted after `patience` seconds, or else runs to its own deadline."""
        if os.getpid() != self._pid:
            return
        self._finalizer.detach()
        try:
            self._release()
        finally:
            self._session.close(patience)
            atexit.unregister(self._exiting)

    def _release(self) -> None:
        with self._releasing:
            membership, self._membership = self._membership, None
            if membership is not None:
                membership.release()

    def _exiting(self) -> None:
        self.close(_EXIT_PATIENCE_SECONDS)

    def _collected(self) -> None:
        if os.getpid() != self._pid:
            return
        # The prefix is free when `del` returns, but the collector must not wait for peers.
        self._release()
        _thread.start_new_thread(self.close, (None,))
