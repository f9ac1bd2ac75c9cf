"""A backend's prefix of the store. Its keys are deleted when the backend closes."""

import contextlib
import json

import torch.distributed as dist

from pgsdk._common.errors import Error
from pgsdk._rendezvous.quiet_client import quiet_client
from pgsdk.stores import Store
from pgsdk.stores._store import View

# If the store takes longer than this to answer, the keys are left in it.
_SWEEP_SECONDS = 2.0


class _Recording(View):
    """Remembers every key that is used through it."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, "keys")
        self.seen: set[str] = set()

    def _full(self, key: str) -> str:
        self.seen.add(key)
        return super()._full(key)


class BackendStore:
    """`prefix` must be new, and the same on all `size` ranks."""

    def __init__(self, prefix: Store, size: int, timeout: float) -> None:
        self._prefix, self._size = prefix, size
        self._recording = _Recording(prefix)
        self._recording.set_timeout(timeout)
        # Nested views are merged into one. torch's class in between keeps the recording in use.
        self.store: Store = View(dist.PrefixStore("", self._recording))
        self.store.set_timeout(timeout)

    def close(self, *, failed: bool) -> None:
        """Ends blocked calls. Others may still read this rank's keys, so the last rank to close
        deletes them all. But if the group has `failed`, each deletes those that it knows of."""
        if self.store.closed:
            return
        self.store.close()
        self._recording.close()
        known = set(self._recording.seen)
        with (
            contextlib.suppress(Error, OSError, ValueError, TypeError),
            quiet_client(self._prefix, _SWEEP_SECONDS) as store,
        ):
            if store is not None:
                self._sweep(View(store), known, failed)

    def _sweep(self, shared: Store, known: set[str], failed: bool) -> None:
        shared.set_timeout(_SWEEP_SECONDS)
        if not failed:
            shared.append("known", json.dumps(sorted(known)) + "\n")
            if shared.add("closed", 1) < self._size:
                return
        if shared.check(["known"]):
            known.update(*map(json.loads, shared.get("known").splitlines()))
        keys = shared.prefix("keys")
        for key in known:
            keys.delete_key(key)
        shared.delete_key("known")
        shared.delete_key("closed")
