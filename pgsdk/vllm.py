"""vLLM's stateless groups, with the same calls and arguments, over pgsdk. It needs no vLLM.

Replace `from vllm.distributed.utils import ...` with `from pgsdk.vllm import ...`.
"""

import os
import socket
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pgsdk._common.deadline import Timeout, to_seconds
from pgsdk._common.errors import UsageError
from pgsdk._native import pack_object
from pgsdk._native.objects import Allowance, AllowPickle, checked_allowance
from pgsdk._settings import checked_integer, checked_place
from pgsdk._torch_compat.process_group import ProcessGroup
from pgsdk._torch_compat.torch_private import groups as private
from pgsdk._torch_compat.torch_private import versions
from pgsdk.stores import PrefixStore, TCPStore

__all__ = [
    "StatelessProcessGroup",
    "stateless_destroy_torch_distributed_process_group",
    "stateless_init_torch_distributed_process_group",
]

# The records that vLLM's own code sends. ctypes rebuilds the last through that function.
_VLLM_RECORDS = frozenset(
    {
        "vllm.distributed.parallel_state.TensorMetadata",
        "vllm.distributed.device_communicators.shm_broadcast.Handle",
        "vllm.distributed.device_communicators.pynccl_wrapper.ncclUniqueId",
        "_ctypes._unpickle",
        "torch.Size",
        "torch.device",
        *(str(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)),
    }
)
_SEND_TAG, _BROADCAST_TAG = 0, 1
_TORCH_TIMEOUT = 1800


class StatelessProcessGroup:
    """Blocking calls that return values. As in vLLM, a sender never waits for its receivers.

    Plain data, tensors and vLLM's own records always arrive. Other classes need `allow_pickle`, as
    in `ProcessGroup.broadcast_object`, or vLLM's `VLLM_ALLOW_INSECURE_SERIALIZATION=1`. `group` is
    the `ProcessGroup` beneath.
    """

    def __init__(
        self,
        rank: int,
        world_size: int,
        store: dist.Store,
        data_expiration_seconds: Timeout = 3600,
        *,
        allow_pickle: AllowPickle = False,
    ) -> None:
        allowed = checked_allowance(allow_pickle)
        insecure = os.environ.get("VLLM_ALLOW_INSECURE_SERIALIZATION", "").strip() == "1"
        self._allowed: AllowPickle = (
            True if allowed is True or insecure else Allowance(_VLLM_RECORDS.union(allowed or ()))
        )
        self.rank, self.world_size, self.store = rank, world_size, store
        self.data_expiration_seconds = to_seconds(data_expiration_seconds)
        self._owned_store: TCPStore | None = None
        timeout = store.timeout  # type: ignore[attr-defined]
        self.group = ProcessGroup(
            PrefixStore("stateless", store), rank, world_size, timeout=timeout
        )

    @staticmethod
    def create(
        host: str,
        port: int,
        rank: int,
        world_size: int,
        data_expiration_seconds: Timeout = 3600,
        store_timeout: Timeout = 300,
        listen_socket: socket.socket | None = None,
        *,
        allow_pickle: AllowPickle = False,
    ) -> "StatelessProcessGroup":
        """Meets the other ranks at rank 0's `host` and `port`. `store_timeout` bounds each wait."""
        checked_place(rank, world_size)
        store = TCPStore(
            host, port, is_server=rank == 0, timeout=store_timeout, listen_socket=listen_socket
        )
        try:
            made = StatelessProcessGroup(
                rank, world_size, store, data_expiration_seconds, allow_pickle=allow_pickle
            )
        except BaseException:
            store.close()
            raise
        made._owned_store = store
        return made

    # vLLM's PyNcclCommunicator tells its groups apart with isinstance, which asks this too.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        theirs = getattr(sys.modules.get("vllm.distributed.utils"), "StatelessProcessGroup", None)
        return theirs if isinstance(theirs, type) else type(self)

    def send_obj(self, obj: Any, dst: int) -> None:
        """Sends a copy of `obj`, and returns at once."""
        self.group.send_object(pack_object(obj), dst, _SEND_TAG, self.data_expiration_seconds)

    def recv_obj(self, src: int) -> Any:
        """The next object that `src` sent to this rank."""
        return self._receive(src, _SEND_TAG)

    def broadcast_obj(self, obj: Any, src: int) -> Any:
        """The `obj` of `src`, which itself returns at once."""
        if src != self.rank:
            return self._receive(src, _BROADCAST_TAG)
        packed = pack_object(obj)
        for dst in range(self.world_size):
            if dst != src:
                self.group.send_object(packed, dst, _BROADCAST_TAG, self.data_expiration_seconds)
        return obj

    def all_gather_obj(self, obj: Any) -> list[Any]:
        """Every rank's `obj`."""
        return list(self.group.allgather_object(obj, None, self._allowed).result())

    def broadcast(self, tensor: torch.Tensor, src: int) -> torch.Tensor:
        """The `tensor` of `src`. The other ranks get a new one, and theirs stays unchanged."""
        return _checked_tensor(self.broadcast_obj(tensor, src), src)

    def send(self, tensor: torch.Tensor, dst: int) -> None:
        """Sends a copy of `tensor`, and returns at once."""
        self.send_obj(tensor, dst)

    def recv(self, tensor: torch.Tensor, src: int) -> torch.Tensor:
        """Copies the next tensor from `src` into `tensor`, and returns it."""
        return tensor.copy_(_checked_tensor(self.recv_obj(src), src))

    def all_reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        """The reduction over all ranks, as a new tensor."""
        result = tensor.detach().to("cpu", copy=True)
        self.group.allreduce(result, op).wait()
        return result.to(tensor.device)

    def barrier(self, timeout: Timeout = 30.0) -> None:
        """Returns once every rank has called it."""
        self.group.barrier(timeout).wait()

    def expire_data(self) -> None:
        """Does nothing: no message is kept once it has been received."""

    def close(self) -> None:
        """Waits until what was sent is on its way, and frees everything. vLLM has no such call."""
        self.group.close()
        if self._owned_store is not None:
            self._owned_store.close()

    def _receive(self, src: int, tag: int) -> Any:
        work = self.group.recv_object(checked_integer("src", src), tag, None, self._allowed)
        return work.result()


def _checked_tensor(value: object, src: int) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise UsageError(f"expected a tensor from rank {src}, but got a {type(value).__name__}.")
    return value


class _StatelessTorchGroup(ProcessGroup):
    _owned_store: TCPStore | None = None
    _drop_name: Callable[[], object] | None = None

    def _close(self, linger: float | None) -> None:
        super()._close(linger)
        if self._drop_name is not None:
            self._drop_name()
        if self._owned_store is not None:
            self._owned_store.close()


def stateless_init_torch_distributed_process_group(
    host: str,
    port: int,
    rank: int,
    world_size: int,
    backend: str,
    group_name: str | None = None,
    return_store: bool = False,
    listen_socket: socket.socket | None = None,
    timeout: Timeout | None = None,
) -> Any:
    """A `ProcessGroup` that meets at `host` and `port`; with `return_store`, it and its store.

    "gloo", vLLM's name for a CPU group, gives pgsdk's own backend. Rank 0 serves the store, as does
    a rank that passes `listen_socket`. `group_name` is a name that torch can find the group by.
    """
    checked_place(rank, world_size)
    if group_name is not None:
        versions.require_known_torch("group_name")
        if private.group_named(group_name) is not None:
            raise UsageError(f"another group of this process has the name {group_name!r}.")
    seconds = _TORCH_TIMEOUT if timeout is None else to_seconds(timeout)
    serves = rank == 0 or listen_socket is not None
    store = TCPStore(host, port, is_server=serves, timeout=seconds, listen_socket=listen_socket)
    ours = "native" if str(backend).strip().lower() == "gloo" else backend
    try:
        group = _StatelessTorchGroup(
            store.prefix("stateless-torch"), rank, world_size, backend=ours, timeout=seconds
        )
    except BaseException:
        store.close()
        raise
    if group_name is not None:
        private.register_name(group_name, group)
        group._drop_name = weakref.finalize(group, private.unregister_name, group_name)
    if return_store:
        return group, store
    group._owned_store = store
    return group


def stateless_destroy_torch_distributed_process_group(pg: dist.ProcessGroup) -> None:
    """Closes the group, and its store unless that was returned."""
    pg.shutdown()
