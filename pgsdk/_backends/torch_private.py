"""Makes and calls torch's own backends, which takes some of its private API."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import Backend as C10dBackend
from torch._C._distributed_c10d import Store

__all__ = ["C10dBackend", "make_gloo", "make_nccl", "reduce_scatter_single"]


def make_gloo(store: Store, rank: int, size: int, timeout: timedelta, host: str | None) -> Any:
    """Gloo, listening on `host`, or else where its own environment variables say."""
    gloo: Any = torch._C._distributed_c10d.ProcessGroupGloo  # PGSDK_REPLACE_GLOO leaves this name.
    if host is None:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._timeout, options._devices = timeout, [gloo.create_device(hostname=host)]
    return gloo(store, rank, size, options)


def make_nccl(store: Store, rank: int, ranks: Sequence[int], timeout: timedelta, name: str) -> Any:
    nccl: Any = torch.distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout, options.group_name = timeout, name
    options.global_ranks_in_group = list(ranks)
    # In the other mode, torch polls a new communicator under a lock that abort() needs.
    options.config.blocking = 1
    return nccl(store, rank, len(ranks), options)


def reduce_scatter_single(group: Any) -> Any:
    """The one-tensor reduce_scatter of one of torch's groups, which was private at first."""
    return getattr(group, "reduce_scatter_single", None) or group._reduce_scatter_base
