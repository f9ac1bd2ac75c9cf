"""Makes the backends of one membership. The C++ dispatcher calls this from its own threads."""

import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pgsdk import _native
from pgsdk._backends import nccl, torch_private
from pgsdk._backends.api import Backend, BackendContext
from pgsdk._backends.specs import BackendSpec, refuse_other_abi
from pgsdk._common.errors import AbortedError, UsageError
from pgsdk._group.dispatch.backend_store import BackendStore
from pgsdk._group.membership import Membership
from pgsdk._settings import Settings
from pgsdk.stores import PrefixStore
from pgsdk.stores._introspect import prefix_name

_log = logging.getLogger("pgsdk")


class BackendInstance:
    """A backend, with what the dispatcher needs to know of it."""

    def __init__(
        self,
        backend: Any,
        spec: BackendSpec,
        context: BackendContext,
        keys: BackendStore,
        device: torch.device,
    ) -> None:
        self.backend = backend
        self.rank, self.size, self.device = context.rank, context.size, device
        self._context = context
        self._name, self._keys, self._aborted = spec.name, keys, False
        from_torch = isinstance(backend, dist.ProcessGroup | torch_private.C10dBackend)
        if from_torch:
            _check_place(backend, spec, context)
        elif not isinstance(backend, Backend):
            _check_capsule(backend, spec)
        own = isinstance(backend, _native.Group)
        takes_devices = getattr(backend, "on_device", from_torch and not own)
        self.on_device = bool(takes_devices) and spec.device != "cpu" and spec.name != "gloo"
        self.is_nccl = spec.name == "nccl" and not own
        self.averages = own or self.is_nccl

    def perform(self, method: str, *arguments: object) -> bool:
        return getattr(self.backend, method)(*arguments) is not NotImplemented

    def abort(self) -> None:
        self._aborted = True
        self._quietly("abort")

    def close(self) -> None:
        if isinstance(self.backend, Backend | _native.Group):
            self._quietly("close")
        elif self.is_nccl and not self._aborted:
            self._aborted = not nccl.wait_for_peers(self._context)
            self._quietly("abort")
        elif not self._aborted:  # c10d's shutdown would wait for what was aborted.
            self._quietly("shutdown")
        self.backend = None
        self._keys.close(failed=self._aborted)

    def _quietly(self, method: str) -> None:
        try:
            getattr(self.backend, method, lambda: None)()
        except BaseException:
            _log.exception('The backend "%s" failed in %s().', self._name, method)


class BackendBuilder:
    def __init__(
        self, membership: Membership, settings: Settings, new_group: Callable[..., _native.Group]
    ) -> None:
        self._new_group = new_group
        self._store, self._host = membership.context.store, membership.context.root.address
        self._membership, self._settings = membership, settings
        self._lock = threading.Lock()
        self._keys: list[BackendStore] = []
        self._aborted = False

    def make(self, device: torch.device, pair: Sequence[int], timeout: float) -> BackendInstance:
        """Makes the backend for collectives, or with a `pair`, for transfers between two ranks."""
        own = self._membership
        (spec,) = (each for each in self._settings.backend if each.device == device.type)
        name = ".".join(map(str, ["pgsdk.backend", own.unique_id, spec.device, *pair]))
        rank = pair.index(own.rank) if pair else own.rank
        ranks = list(pair or own.parent_ranks or range(own.size))
        timeout = max(timeout, self._settings.timeout)
        keys = BackendStore(PrefixStore(name, self._store), len(ranks), timeout)
        with self._lock:
            if self._aborted:
                raise AbortedError("the group has failed.")
            self._keys.append(keys)
        options = self._settings.backend_options
        context = BackendContext(
            keys.store, rank, len(ranks), timeout, options, ranks, spec.device, self._host
        )
        built_in: dict[str, Callable[[BackendContext], object]] = {
            "native": self._native,
            "gloo": _gloo,
            "nccl": lambda context: nccl.connect(context, device, name),
        }
        if pair and spec.is_checked(self._settings.check_devices):
            # Tags let ranks match transfers in different orders, in which NCCL would deadlock.
            built_in["nccl"] = self._native
        backend = (spec.factory or built_in[spec.name])(context)
        return BackendInstance(backend, spec, context, keys, device)

    def abort(self) -> None:
        with self._lock:
            self._aborted = True
        for keys in self._keys:
            keys.close(failed=True)

    def _native(self, context: BackendContext) -> object:
        """A second group, so that the wait for a device's data holds up no other collective."""
        settings = self._settings
        return self._new_group(
            context.store.prefix(f"{prefix_name(self._store)[-200:]} on {context.device}"),
            context.rank,
            context.size,
            timeout=context.timeout,
            secret=settings.secret or None,
            options={
                "transport": "auto" if settings.shares_memory else "tcp",
                "host": self._host,
                "compression": settings.compression,
            },
        )


def _gloo(context: BackendContext) -> object:
    if not dist.is_gloo_available():
        raise UsageError("this torch was built without Gloo.")
    host = None if os.environ.get("GLOO_SOCKET_IFNAME") else context.host
    timeout = timedelta(seconds=context.timeout)
    return torch_private.make_gloo(context.store, context.rank, context.size, timeout, host)


def _check_place(backend: Any, spec: BackendSpec, context: BackendContext) -> None:
    if (backend.rank(), backend.size()) != (context.rank, context.size):
        raise UsageError(
            f'The factory of "{spec.name}" was asked for rank {context.rank} of {context.size}, '
            f"but returned rank {backend.rank()} of {backend.size()}. It must make a new backend "
            "from its context at each call."
        )


def _check_capsule(backend: object, spec: BackendSpec) -> None:
    is_capsule = type(backend).__name__ == "PyCapsule"
    named = re.search(r'"pgsdk\.backend/([0-9]+)"', repr(backend)) if is_capsule else None
    if named is None:
        raise UsageError(
            f'The factory of "{spec.name}" returned {type(backend).__name__}. It must return a '
            "pgsdk.Backend, a backend made with pgsdk's C++ headers, or one of c10d's."
        )
    refuse_other_abi(spec.name, int(named[1]))
