"""Closes a group cleanly: on `close`, when it is collected, or when the process exits."""

import atexit
import functools
import os
import time
import weakref
from collections.abc import Iterable

import torch.distributed as dist

from pgsdk._common.closing import close_each, close_wholly
from pgsdk._common.errors import Error
from pgsdk._common.threads import BackgroundCall, start
from pgsdk._group.context import GroupContext
from pgsdk._group.dispatch import Dispatchers
from pgsdk._group.handles import ReconfigureHandles
from pgsdk._group.membership import Membership
from pgsdk.stores._introspect import surely_apart

# How long an exiting process lets pending work go on, such as a send that nobody waited for.
_EXIT_LINGER_SECONDS = 2.0
# How much longer it waits for the groups to tell their peers, and to stop their threads.
_EXIT_GRACE_SECONDS = 0.5

# The groups to close when the process exits. They share nothing but the deadline for that.
_open: set["Lifetime"] = set()


class Lifetime:
    """Holds what must be closed. It does not refer to the group, and so can outlive it."""

    def __init__(
        self, membership: Membership, handles: ReconfigureHandles, dispatchers: Dispatchers
    ) -> None:
        self.membership = membership
        self.closed = False
        self.pid = os.getpid()
        self._abandoned: list[GroupContext] = []
        self._handles = handles
        self._dispatchers = dispatchers
        self._finalizer: weakref.finalize[[], object] | None = None

    @property
    def context(self) -> GroupContext:
        return self.membership.context

    def end_with(self, owner: object) -> None:
        """From now on it closes when `owner` is collected, or at exit."""
        _close_all_at_exit()
        if self._finalizer is None:
            self._finalizer = weakref.finalize(owner, self._collected)
        self._finalizer.atexit = False
        _open.add(self)

    def retire(self) -> None:
        """Fails the group for good, ahead of a `reconfigure`."""
        if self._dispatchers.has_pending():  # The core sees only its own work.
            self.context.communicator.abort("called reconfigure()")
        self.context.communicator.retire("called reconfigure()")

    def abandon(self, next_store: dist.Store) -> None:
        """Closes the retired context.

        Its store may be frozen, so its prefix is freed in the background, unless it may be the
        same prefix as that of `next_store`.
        """
        self._abandoned = [old for old in (*self._abandoned, self.context) if not old.released]
        if surely_apart(self.context.store, next_store):
            start(self.context.release)
        for old in self._abandoned:
            if not surely_apart(old.store, next_store):
                old.release()
        self.context.communicator.close(0)

    def close(self, linger: float | None) -> None:
        if os.getpid() == self.pid:
            close_wholly([self._close], linger)

    def _close(self, linger: float | None) -> None:
        self.closed = True
        close_each([self._dispatchers.close, self.context.close], linger)
        for old in self._abandoned:
            old.release()
        self.membership.subgroup_calls.discard()
        self._handles.close()
        if self._finalizer is not None:
            self._finalizer.detach()
        _open.discard(self)

    def _collected(self) -> None:
        if os.getpid() != self.pid:
            return
        # The prefix is free when `del` returns, but the collector must not wait for peers.
        self.context.release()
        try:
            start(lambda: self.close(None))
        except Error:
            self.close(0)


@functools.cache
def _close_all_at_exit() -> None:
    """Registered with the first group, so that the program's later handlers can use any group."""
    atexit.register(_close_all)


def _close_all() -> None:
    """Closes the groups concurrently, as each may wait for a peer, a store or a callback."""
    lifetimes = [each for each in _open.copy() if each.pid == os.getpid()]
    end = time.monotonic() + _EXIT_LINGER_SECONDS

    def close(lifetime: Lifetime) -> None:
        lifetime.close(max(0.0, end - time.monotonic()))

    closing: list[BackgroundCall[None]] = []
    try:
        for lifetime in lifetimes:
            try:
                closing.append(BackgroundCall(functools.partial(close, lifetime)))
            except Error:  # No thread is left for it.
                close(lifetime)
        _wait_for(closing, end + _EXIT_GRACE_SECONDS)
    except BaseException:
        for lifetime in lifetimes:
            lifetime.context.communicator.abort("was interrupted while exiting")
        _wait_for(closing, time.monotonic() + _EXIT_GRACE_SECONDS)
        raise


def _wait_for(calls: Iterable[BackgroundCall[None]], end: float) -> None:
    for call in calls:
        call.wait(max(0.0, end - time.monotonic()))
