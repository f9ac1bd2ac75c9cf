"""DDP and ZeRO remember their group's size. Once that is outdated, they raise until a resync."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from pgsdk._common import torch_private as private
from pgsdk._common.errors import UsageError
from pgsdk._common.torch_private import GradBucket
from pgsdk._torch_compat.bridge import bridge_of, is_ours

if TYPE_CHECKING:
    from pgsdk._group.process_group import ProcessGroup

_TORCH_HOOKS = "torch.distributed.algorithms."

# Each outdated object, with the hook that stops it.
_outdated: weakref.WeakKeyDictionary[Any, RemovableHandle] = weakref.WeakKeyDictionary()


def _refuse(what: str) -> NoReturn:
    raise UsageError(
        f"The group's members have changed since this {what} was set up. Call "
        "pg.resync(ddp, optimizer) on every rank, or make it anew, and start the step again."
    )


class _Outdated(dist.ProcessGroup):
    """What an outdated reducer talks to, in case its forward pass came before the change."""

    def allreduce(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("DistributedDataParallel")

    broadcast = allreduce


_OUTDATED_GROUP = _Outdated(0, 1)  # type: ignore[call-arg]


def make_reducer(original: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
    original(ddp, *args, **kwargs)
    if (bridge := bridge_of(ddp.process_group)) is not None:
        bridge.follow(ddp, _outdate_ddp)


def _outdate_ddp(ddp: DistributedDataParallel) -> None:
    if ddp not in _outdated:
        _outdated[ddp] = ddp.register_forward_pre_hook(_before_forward, prepend=True)
    # A comm hook does its own dividing, and may be running now, under the reducer's lock.
    if not private.comm_hook_states(ddp):
        private.point_reducer_at(ddp, _OUTDATED_GROUP)


def _before_forward(ddp: torch.nn.Module, _: object) -> None:
    if ddp in _outdated and torch.is_grad_enabled():
        _refuse("DistributedDataParallel")


def group_of_zero(zero: Any) -> object:
    group = getattr(zero, "process_group", None)  # Its constructor asks before it has one.
    if (bridge := bridge_of(group)) is not None:
        _before_step(zero)
        bridge.follow(zero, _outdate_zero)
    return group


def _outdate_zero(zero: torch.optim.Optimizer) -> None:
    if zero not in _outdated:
        _outdated[zero] = zero.register_step_pre_hook(_before_step)


def _before_step(zero: torch.optim.Optimizer, *_: object) -> None:
    if zero in _outdated:
        _refuse("ZeroRedundancyOptimizer")


def mark_current(part: object) -> None:
    if (hook := _outdated.pop(part, None)) is not None:
        hook.remove()


def restart_ddp(ddp: DistributedDataParallel) -> None:
    """Puts `ddp` where a new one starts, as a newcomer's must cut its gradients up the same way."""
    ddp.zero_grad()
    private.replace_reducer(ddp)
    for state in private.comm_hook_states(ddp):
        if type(state).__module__.startswith(_TORCH_HOOKS) and hasattr(state, "q_memory_dict"):
            _restart_power_sgd(state)
    mark_current(ddp)


def _restart_power_sgd(state: Any) -> None:
    state.iter = 0
    state.rng.seed(0)
    for by_bucket in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
        by_bucket.clear()


def restart_outdated_ddps(group: "ProcessGroup") -> None:
    """For a caller that keeps the ranks' weights alike by itself."""
    for follower in group._bridge.followers():
        if isinstance(follower, DistributedDataParallel) and follower in _outdated:
            restart_ddp(follower)


def register_comm_hook(original: Callable[..., None], ddp: Any, state: object, hook: Any) -> None:
    torch_s = any(
        (getattr(part, "__module__", None) or "").startswith(_TORCH_HOOKS) for part in (state, hook)
    )
    if torch_s and is_ours(ddp.process_group) and not private.has_python_reducer(ddp):
        hook = _one_bucket_at_a_time(hook)
    original(ddp, state, hook)


_Hook = Callable[[Any, GradBucket], Future[torch.Tensor]]


def _one_bucket_at_a_time(hook: _Hook) -> _Hook:
    """Hooks such as PowerSGD start collectives from callbacks, which would race with the next
    bucket's. So that waits for this one, which has had the time of its backward pass to finish."""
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
    """torch's own wait does not answer Ctrl-C, but it alone orders a device's streams."""
    ended = threading.Event()
    future.add_done_callback(lambda _: ended.set())
    ended.wait()
    with contextlib.suppress(Exception):  # The reducer raises it.
        future.wait()
