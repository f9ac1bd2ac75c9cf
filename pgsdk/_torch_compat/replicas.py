"""DDP and ZeRO remember their group's size. Once that is outdated, they raise until a resync."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from pgsdk._common.errors import UsageError
from pgsdk._group.base import BaseProcessGroup
from pgsdk._torch_compat import patches
from pgsdk._torch_compat.adapter import adapter_of, find_adapter, is_ours
from pgsdk._torch_compat.patches import Need
from pgsdk._torch_compat.scopes import call_on
from pgsdk._torch_compat.torch_private import training
from pgsdk._torch_compat.torch_private.patching import Target
from pgsdk._torch_compat.torch_private.training import GradBucket

_TORCH_HOOKS = "torch.distributed.algorithms."

# Each outdated object, with the hook that stops it.
_outdated: weakref.WeakKeyDictionary[Any, RemovableHandle] = weakref.WeakKeyDictionary()


def is_zero(value: object) -> bool:
    optimizers = sys.modules.get("torch.distributed.optim")  # Importing it is slow.
    return optimizers is not None and isinstance(value, optimizers.ZeroRedundancyOptimizer)


def _refuse(what: str) -> NoReturn:
    raise UsageError(
        f"The group's members have changed since this {what} was set up. Call "
        "pg.resync(ddp, optimizer) on every rank, or make it anew, and start the step again."
    )


class _Outdated(dist.ProcessGroup):
    """The group of an outdated reducer. It stops a DDP whose forward pass preceded the change."""

    def allreduce(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("DistributedDataParallel")

    broadcast = allreduce


_OUTDATED_GROUP = _Outdated(0, 1)  # type: ignore[call-arg]


@patches.wraps(Need.GROUP_EXISTS, Target.DDP_REDUCER)
def make_reducer(original: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
    original(ddp, *args, **kwargs)
    if (adapter := find_adapter(ddp.process_group)) is not None:
        adapter.track(ddp, _outdate_ddp)


def _outdate_ddp(ddp: DistributedDataParallel) -> None:
    if ddp not in _outdated:
        _outdated[ddp] = ddp.register_forward_pre_hook(_before_forward, prepend=True)
    # A comm hook does its own dividing, and may be running now, under the reducer's lock.
    if not training.comm_hook_states(ddp):
        training.point_reducer_at(ddp, _OUTDATED_GROUP)


def _before_forward(ddp: torch.nn.Module, _: object) -> None:
    if ddp in _outdated and torch.is_grad_enabled():
        _refuse("DistributedDataParallel")


def track_zero(zero: Any) -> object:
    """Called from ZeRO's constructor. It returns the optimizer's group, once that has been set."""
    patches.install(Need.GROUP_IS_DEFAULT)  # ZeRO's module may have been imported just now.
    group = getattr(zero, "process_group", None)
    if (adapter := find_adapter(group)) is not None:
        adapter.track(zero, _outdate_zero)
    return group


@patches.wraps(Need.GROUP_IS_DEFAULT, Target.ZERO_CONSOLIDATE, Target.ZERO_BROADCAST)
def on_group_of_zero(original: Callable[..., Any], zero: Any, *args: Any, **kwargs: Any) -> Any:
    _before_step(zero)
    return call_on(zero.process_group, original, zero, *args, **kwargs)


def _outdate_zero(zero: torch.optim.Optimizer) -> None:
    if zero not in _outdated:
        _outdated[zero] = zero.register_step_pre_hook(_before_step)


def _before_step(zero: torch.optim.Optimizer, *_: object) -> None:
    if zero in _outdated:
        _refuse("ZeroRedundancyOptimizer")


def mark_current(replica: object) -> None:
    if (hook := _outdated.pop(replica, None)) is not None:
        hook.remove()


def restart_ddp(ddp: DistributedDataParallel) -> None:
    """Resets `ddp` to its first buckets, so that they match those of a rank that is new."""
    ddp.zero_grad()
    training.replace_reducer(ddp)
    for state in training.comm_hook_states(ddp):
        if type(state).__module__.startswith(_TORCH_HOOKS) and hasattr(state, "q_memory_dict"):
            _restart_power_sgd(state)
    mark_current(ddp)


def _restart_power_sgd(state: Any) -> None:
    state.iter = 0
    state.rng.seed(0)
    for by_bucket in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
        by_bucket.clear()


def restart_outdated_ddps(group: BaseProcessGroup) -> None:
    """Lets the group's DDPs run again, for a caller that has synchronized the weights itself."""
    for dependent in adapter_of(group).dependents():
        if isinstance(dependent, DistributedDataParallel) and dependent in _outdated:
            restart_ddp(dependent)


@patches.wraps(Need.GROUP_EXISTS, Target.DDP_HOOK)
def register_comm_hook(original: Callable[..., None], ddp: Any, state: object, hook: Any) -> None:
    from_torch = any(
        (getattr(each, "__module__", None) or "").startswith(_TORCH_HOOKS) for each in (state, hook)
    )
    if from_torch and is_ours(ddp.process_group) and not training.has_python_reducer(ddp):
        hook = _one_bucket_at_a_time(hook)
    original(ddp, state, hook)


_Hook = Callable[[Any, GradBucket], Future[torch.Tensor]]


def _one_bucket_at_a_time(hook: _Hook) -> _Hook:
    """Makes each bucket wait for the one before it. Hooks such as PowerSGD start collectives from
    callbacks, which would otherwise race with the collectives of the next bucket."""
    under_way: list[Future[torch.Tensor]] = []

    def finish() -> None:
        while under_way:
            _wait_for(under_way.pop())

    @functools.wraps(hook)
    def ordered(state: Any, bucket: GradBucket) -> Future[torch.Tensor]:
        finish()
        under_way.append(future := hook(state, bucket))
        if bucket.is_last():
            finish()
        return future

    return ordered


def _wait_for(future: Future[torch.Tensor]) -> None:
    """torch's own wait does not answer Ctrl-C, but only it orders a device's streams."""
    ended = threading.Event()
    future.add_done_callback(lambda _: ended.set())
    ended.wait()
    with contextlib.suppress(Exception):  # The reducer raises it.
        future.wait()
