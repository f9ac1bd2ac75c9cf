"""The public `ProcessGroup`, which adds what torch's training stack needs to the base class."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from typing_extensions import Self

from pgsdk._common.deadline import Timeout
from pgsdk._group.base import BaseProcessGroup
from pgsdk._group.membership import Membership
from pgsdk._reshard import Resharder, ReshardWork
from pgsdk._settings import Settings
from pgsdk._torch_compat.adapter import TorchAdapter
from pgsdk._torch_compat.mesh import device_mesh
from pgsdk._torch_compat.resync import resync
from pgsdk._torch_compat.scopes import scope
from pgsdk._torch_compat.world import backend_name


class ProcessGroup(BaseProcessGroup):
    """A group of `size` ranks that meet through `store`. Every method is safe from any thread.

    It returns once all ranks are connected. The store's prefix names this group alone until it is
    closed. With `rank=None`, ranks are given out on arrival. `timeout` bounds the rendezvous, and
    each operation that has none of its own. With a `secret`, or `PGSDK_SECRET`, only ranks that
    know it can join. `options` takes `transport` ("auto" or "tcp"), `host` or `interface`
    (where to listen), `heartbeat_timeout` (after which a silent peer fails pending work) and
    `compression` ("bf16" or "int8", for large float32 sums between hosts).

    `backend` is a name, a factory, or a dict from device type to either. A single one serves the
    CPU, beside NCCL for CUDA. Factories get `options["backend"]`, and `options["check"]` says
    whether ranks compare their calls on devices other than the CPU.
    """

    def _set_up(self, membership: Membership, settings: Settings) -> Self:
        super()._set_up(membership, settings)
        self._adapter = TorchAdapter(self, settings.patches_torch)
        self._resharder = Resharder()
        self._listeners += [self._adapter, self._resharder]
        return self

    @classmethod
    def _public_class(cls) -> type["ProcessGroup"]:
        return ProcessGroup

    def reshard(
        self,
        source: Mapping[Any, Any] | None,
        target: Mapping[Any, Any] | None,
        *,
        atomic: bool = False,
        timeout: Timeout | None = None,
    ) -> ReshardWork:
        """Fills each rank's `target` in place, from the `source` of whichever ranks hold its parts.

        All ranks call it. Each side is None, or a state dict of whole tensors, DTensors on any
        mesh, `TensorSlice`s and plain values. With `atomic=True`, a failure leaves the targets of
        all survivors wholly old, or else all are wholly new and the work succeeds on each.
        """
        return self._resharder.start(self, source, target, atomic, self._seconds(timeout))

    def resync(self, *parts: object, root: int | None = None) -> None:
        """Brings DDP, ZeRO and other `parts` in step after `shrink` or `reconfigure`.

        All ranks call it, and take `root`'s weights and state. By default that is the first rank
        that was there before the change. Until then, DDP and ZeRO raise `UsageError`. If it is
        cut short, the group fails, and the survivors have all taken the state or none has.
        """
        self._adapter.require_patches("resync()")
        resync(self, parts, root)

    def scope(self) -> AbstractContextManager[Self]:
        """Inside it, on this thread, torch code that asks for the default group gets this one."""
        self._adapter.require_patches("scope()")
        return scope(self)

    def device_mesh(self, device_type: str = "cpu", /, **axes: int) -> dist.DeviceMesh:
        """A mesh of all ranks for DTensor and FSDP2, as in `device_mesh(dp=-1, tp=2)`.

        All ranks call it alike. One size may be -1, and no axes give a mesh of one. It needs no
        `scope`, and ends when this group is closed or changes its members.
        """
        self._adapter.require_patches("device_mesh()")
        return device_mesh(self, device_type, axes)

    @property
    def group_name(self) -> str:  # type: ignore[override]
        """What torch's functional collectives know this membership by, in this process."""
        return self._adapter.name()

    def _get_backend_name(self) -> str:
        return backend_name("pgsdk")
