"""Answers torch's questions about the default group, and about our groups' ranks and backends.

Code that was passed a group, itself or through a mesh or a model, gets that group for the default
one. Other code gets the scope's group, or else torch's own.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from pgsdk._common.deadline import Timeout
from pgsdk._common.errors import UsageError
from pgsdk._group.base import BaseProcessGroup
from pgsdk._torch_compat import adapter, batches, checkpoint, mesh, patches, replicas
from pgsdk._torch_compat.adapter import adapter_of, disable, find_adapter, is_ours
from pgsdk._torch_compat.patches import Need
from pgsdk._torch_compat.scopes import call_on, given_to_call, our_default, scoped
from pgsdk._torch_compat.torch_private import callers, groups, meshes
from pgsdk._torch_compat.torch_private.callers import Caller
from pgsdk._torch_compat.torch_private.patching import Target
from pgsdk._torch_compat.torch_private.world import WorldView, extend_world


def _default_group(torchs: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """`torchs` is the default group that torch has by itself."""
    given, required = None, False
    for caller, argument in callers.callers(call_on.__code__):
        required = required or caller is Caller.REQUIRING
        if caller in _RULES and (given := _RULES[caller](argument)) is not None:
            break
    if given is None:
        given = _group_of(given_to_call()) or scoped()
    if is_ours(given):
        if given is not scoped():  # A scope has installed them.
            patches.install(Need.GROUP_IS_DEFAULT)
        return given
    if required and given is None and torchs is None and adapter.living:
        raise UsageError(
            "torch asked for the default process group, which has not been initialized. Pass it "
            "a group, or run it inside `with pg.scope():`. A scope holds on its own thread only."
        )
    return torchs


def _plain_default() -> dist.ProcessGroup | None:
    return scoped() or groups.torch_default_group()


def _group_of(given: object) -> object:
    """The group under a mesh of ours. Any other mesh, and any group, is returned as it is."""
    if isinstance(given, dist.DeviceMesh):
        return mesh.group_under(given) or given
    return given if isinstance(given, dist.ProcessGroup) else None


def _holder_of_model(call: tuple[Any, dict[str, object]]) -> object:
    return None if scoped() else _group_of(checkpoint.holder_of(*call))


def _check_save(save: callers.Save) -> object:
    checkpoint.check(save)
    if save.executor and is_ours(save.group or scoped()):
        patches.install(Need.GROUP_IS_DEFAULT)  # The executor may have been imported just now.
    return save.group


def _track_stage(stage: Any) -> None:
    """A pipeline stage remembers which rank holds each stage, so it ends with its membership."""
    # Not every constructor that asks is a stage's.
    if hasattr(stage, "group") and (found := find_adapter(stage.group or _plain_default())):
        found.track(stage, _outdate_stage)


def _outdate_stage(stage: object) -> None:
    disable(stage, meshes.STAGE_METHODS, "pipeline stage")


def _check_destroy(group: object) -> object:
    if scoped() is None:
        return None
    if group is None or group is scoped():
        raise UsageError(
            "Ending the default group would end torch's own groups too, so it is refused inside "
            "scope(). Leave the scope, and close or abort the group."
        )
    return None if is_ours(group) else group


def _check_batch_norm(group: object) -> object:
    if group or _plain_default():
        return group
    alive = [each.reference() for each in adapter.living.copy() if each.patches_torch]
    if any(each and not each._lifetime.closed and each.size() > 1 for each in alive):
        raise UsageError(
            "This SyncBatchNorm has no process group, so it would not sync. Give it "
            "process_group=pg, run it inside `with pg.scope():`, or use a plain BatchNorm."
        )
    return None


def _check_rooted(group: object) -> object:
    if is_ours(group) and list(_ranks_under(scoped(), group)) != list(range(group.size())):
        raise UsageError(
            "torch.distributed.nn mixes up a subgroup's ranks with the default group's, which "
            "gives wrong gradients. Call it inside the subgroup's own scope(), or in none, with "
            "a rank of the subgroup for the root."
        )
    return group


# Each returns the group that the caller was passed, if any. Some refuse a call that would go wrong.
_RULES: dict[Caller, Callable[[Any], object]] = {
    Caller.GROUP: lambda group: group,
    Caller.MESH: _group_of,
    Caller.MODEL: _holder_of_model,
    Caller.ZERO: replicas.track_zero,
    Caller.SAVE: _check_save,
    Caller.STAGE: _track_stage,
    Caller.BATCH_NORM: _check_batch_norm,
    Caller.ROOTED: _check_rooted,
    Caller.DESTROY: _check_destroy,
    Caller.COMPILER: lambda _: groups.recompile_for_each_default_group(_plain_default()),
}


def _ranks(group: BaseProcessGroup) -> Iterable[int]:
    return _ranks_under(our_default(), group)


def _ranks_under(default: BaseProcessGroup | None, group: BaseProcessGroup) -> Sequence[int]:
    """What torch calls the global ranks of `group`."""
    return (default and adapter_of(group).ranks_in(adapter_of(default))) or range(group.size())


def backend_name(name: str) -> str:
    """Some of torch's code takes any backend but Gloo to be for GPUs, and is told "gloo"."""
    if "pgsdk" not in name:
        return name
    found = callers.callers(call_on.__code__)
    on_cpu = any(caller is Caller.GLOO and argument for caller, argument in found)
    return "gloo" if on_cpu else name


@patches.wraps(Need.GROUP_IS_DEFAULT, Target.SET_TIMEOUT)
def set_timeout(original: Callable[..., None], timeout: timedelta, group: Any = None) -> None:
    """torch 2.13's `_set_pg_timeout` knows only Gloo and NCCL."""
    chosen = dist.group.WORLD if group is None else group
    if isinstance(chosen, dist.ProcessGroup) and "pgsdk" in groups.backend_names(chosen):
        chosen.set_timeout(timeout)
    else:
        original(timeout, group)


@patches.wraps(Need.GROUP_IS_DEFAULT, Target.DESTROY)
def destroy_process_group(original: Callable[..., None], group: Any = None) -> None:
    """Libraries destroy the default group when they are done, but a scope's is not theirs."""
    own = scoped()
    if own is None or (group is not None and group is not own):
        original(group)


def _restore_names() -> None:
    for each in adapter.living.copy():
        each.restore_name()


@patches.wraps(Need.GROUP_IS_DEFAULT, Target.NEW_GROUP)
def new_group(
    original: Callable[..., Any],
    ranks: Iterable[int] | None = None,
    timeout: Timeout | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Inside a scope, `dist.new_group` gives a subgroup, and takes no part in torch's counting."""
    if (parent := our_default()) is None:
        return original(ranks, timeout, *args, **kwargs)
    members = list(range(parent.size()) if ranks is None else ranks)
    if kwargs.get("sort_ranks", True):
        members.sort()
    if len(set(members) & set(range(parent.size()))) != len(members):
        raise UsageError(f"new_group needs distinct ranks below {parent.size()}, not {members}.")
    if parent.rank() not in members:
        return dist.GroupMember.NON_GROUP_MEMBER
    subgroup = adapter_of(parent).owned_subgroup(
        members, "new_group", kwargs.get("group_desc") or ""
    )
    if timeout is not None:
        subgroup.set_timeout(timeout)
    return subgroup


_VIEW = WorldView(_default_group, _restore_names, is_ours, backend_name, _ranks)
patches.register(Need.GROUP_EXISTS, functools.partial(extend_world, _VIEW))
if not groups.COALESCES_ON_SUBCLASSES:
    patches.wraps(Need.GROUP_EXISTS, Target.BATCH)(batches.batch_isend_irecv)
