"""What a Join was given: its group and its joinables."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from pgsdk._common.errors import UsageError
from pgsdk._torch_compat.process_group import ProcessGroup
from pgsdk._torch_compat.replicas import is_zero
from pgsdk._torch_compat.torch_private import training as private
from pgsdk._torch_compat.torch_private import versions
from pgsdk._torch_compat.torch_private.groups import is_in_torch_tables

_DIVIDE = "divide_by_initial_world_size"


class Joinables:
    def __init__(self, given: object, kwargs: Mapping[str, Any]) -> None:
        alone = isinstance(given, Joinable) or not isinstance(given, Iterable)
        self.all: list[Any] = []
        self._kwargs: list[Mapping[str, Any]] = []
        groups: list[tuple[object, object]] = []
        for each in [given] if alone else list(given):  # type: ignore[call-overload]
            own: Mapping[str, Any] = {}
            if isinstance(each, tuple) and len(each) == 2 and isinstance(each[1], Mapping):
                each, own = each
            if isinstance(each, Joinable):
                self._add(each, {**kwargs, **own})
                groups.append((each, each.join_process_group))
            elif isinstance(each, torch.distributed.ProcessGroup):
                groups.append((each, each))
            else:
                raise UsageError(f"Join takes joinables and groups, not {type(each).__name__}.")
        self.group = _one_group(groups)
        self.ddps = [each for each in self.all if isinstance(each, DistributedDataParallel)]
        if self.ddps and not is_in_torch_tables(self.group):
            self.group._adapter.require_patches("Join with DDP")  # Its hook calls `get_rank`.
        self.zeros = [each for each in self.all if is_zero(each)]
        # Its `notify_join_context` starts an iteration. ZeRO's cannot, as a loop may skip steps.
        self.first = next((each for each in self.all if not is_zero(each)), None)

    def _add(self, joinable: Joinable, kwargs: Mapping[str, Any]) -> None:
        versions.require_known_torch("A joinable")
        name = type(joinable).__name__
        if not private.is_initialized_joinable(joinable):
            raise UsageError(f"{name}.__init__ must call Joinable.__init__(self).")
        if any(joinable is each for each in self.all):
            raise UsageError(f"Join was given the same {name} twice.")
        if is_zero(joinable) and private.zero_overlaps_with_ddp(joinable):
            raise UsageError("Join cannot shadow a ZeroRedundancyOptimizer with overlap_with_ddp.")
        self.all.append(joinable)
        self._kwargs.append(kwargs)

    @property
    def has_comm_hook(self) -> bool:
        return any(map(private.comm_hook_states, self.ddps))

    def make_hooks(self) -> list[JoinHook]:
        pairs = list(zip(self.all, self._kwargs, strict=True))
        for joinable, kwargs in pairs:
            if joinable in self.ddps:
                _check_ddp(joinable, kwargs)
        return [joinable.join_hook(**kwargs) for joinable, kwargs in pairs]

    def enable(self, *, notifying: bool) -> None:
        for each in self.all:
            # DDP needs the call too, to learn how many ranks are active.
            notifies = notifying and (each is self.first or each in self.ddps)
            private.configure_joinable(each, enable=True, notifies=notifies)

    def disable(self) -> None:
        for each in self.all:
            private.configure_joinable(each, enable=False, notifies=False)
        for ddp in self.ddps:
            private.divide_by_whole_group(ddp)


def _one_group(groups: list[tuple[object, object]]) -> ProcessGroup:
    if not groups:
        raise UsageError("Join needs a joinable, or the group itself: Join(pg).")
    (first, group), *others = groups
    for each, other in others:
        if other is not group:
            raise UsageError(
                f"All of a Join must be on one group, but {type(first).__name__} is on {group!r} "
                f"and {type(each).__name__} is on {other!r}."
            )
    if not isinstance(group, ProcessGroup):
        raise UsageError(
            f"Join needs a pgsdk.ProcessGroup, but {type(first).__name__} is on "
            f"{type(group).__name__}. For torch's own groups, use torch's Join."
        )
    return group


def _check_ddp(ddp: DistributedDataParallel, kwargs: Mapping[str, Any]) -> None:
    """Refuses at once what DDP's hook would get wrong when the first rank joins."""
    if private.has_python_reducer(ddp):
        raise UsageError("Join cannot shadow DDP's Python reducer.")
    if private.has_sparse_gradients(ddp):
        raise UsageError("DDP's join hook cannot shadow sparse gradients. Pass sparse=False.")
    if private.comm_hook_states(ddp) and not kwargs.get(_DIVIDE, True):
        raise UsageError(
            f"{_DIVIDE}=False would have no effect, as this DDP's comm hook does the dividing. "
            "Drop one of the two."
        )
