"""Makes torch's ProcessGroupNCCL, so that a peer's death neither hangs nor ends this process."""

import contextlib
import os
import threading
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from pgsdk._backends import torch_private
from pgsdk._backends.api import BackendContext
from pgsdk._common.deadline import MAX_SECONDS
from pgsdk._common.errors import Error, UsageError

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
_environment_lock = threading.Lock()


def connect(context: BackendContext, device: torch.device, name: str) -> object:
    """Returns the backend once its one communicator exists."""
    if not dist.is_nccl_available():
        raise UsageError('this torch was built without NCCL. Pass backend={"cuda": "native"}.')
    # Nothing can interrupt NCCL while it connects, so the wait for a late rank happens before.
    _meet(context, "arrived")
    never = timedelta(seconds=MAX_SECONDS + 60)  # The group keeps the deadlines.
    with _without_torchs_watchdog():
        backend = torch_private.make_nccl(
            context.store, context.rank, context.parent_ranks, never, name
        )
    backend.eager_connect_single_device(device)
    return backend


def wait_for_peers(context: BackendContext) -> bool:
    """Returns True once every rank is closing, or False if the group or its store has failed.

    NCCL's own shutdown is collective, and would wait for a dead rank for good. An abort is local,
    but may cut off a peer that is still receiving. So a backend waits here, and is then aborted.
    """
    try:
        _meet(context, "closing")
    except Error:
        return False
    return True


def _meet(context: BackendContext, name: str) -> None:
    if context.store.add(name, 1) == context.size:
        context.store.set(f"all {name}", "")
    context.store.wait([f"all {name}"])


@contextlib.contextmanager
def _without_torchs_watchdog() -> Iterator[None]:
    """After an error, torch's watchdog or its heartbeat monitor ends the process, even one that
    has recovered. Only this variable turns both off, and a backend reads it as it is made."""
    with _environment_lock:
        os.putenv(_BLOCKING_WAIT, "1")
        try:
            yield
        finally:
            if (before := os.environ.get(_BLOCKING_WAIT)) is None:
                os.unsetenv(_BLOCKING_WAIT)
            else:
                os.putenv(_BLOCKING_WAIT, before)
