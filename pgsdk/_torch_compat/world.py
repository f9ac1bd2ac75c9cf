"""Answers torch's questions about the default group, and about our groups' ranks and backends.

Code that was handed a group, itself or through a mesh or a model, gets that group for the default
one. Other code gets the scope's group, or else torch's own.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from pgsdk._common import torch_private as private
from pgsdk._common.deadline import Timeout
from pgsdk._common.errors import UsageError
from pgsdk._common.torch_private import Asker
from pgsdk._torch_compat import bridge, checkpoint, mesh, pipelines, replicas
from pgsdk._torch_compat.bridge import is_ours
from pgsdk._torch_compat.scopes import our_default, scoped

if TYPE_CHECKING:
    from pgsdk._group.process_group import ProcessGroup


def view(before_async_save: Callable[[], None]) -> private.WorldView:
    def saving(save: private.Save) -> object:
        checkpoint.check(save)
        if save.executor:
            before_async_save()
        return save.group

    default = functools.partial(_default_group, {**_RULES, Asker.SAVE: saving})
    return private.WorldView(default, _restore_names, is_ours, backend_name, _ranks)


def _default_group(rules: Mapping[Asker, Callable[[Any], object]]) -> dist.ProcessGroup | None:
    insisting = False
    for asker, subject in private.askers():
        if (rule := rules.get(asker)) is None:
            insisting = insisting or asker is Asker.INSISTING
        elif (handed := rule(subject)) is not None:
            return handed if is_ours(handed) else private.torch_default_group()
    group = _plain_default()
    if insisting and group is None:
        raise UsageError(
            "torch asked for the default process group, which has not been initialized. Pass it "
            "a group, or run it inside `with pg.scope():`. A scope holds on its own thread only."
        )
    return group


def _plain_default() -> dist.ProcessGroup | None:
    return scoped() or private.torch_default_group()


def _group_of(handed: object) -> object:
    """Of a group or a mesh. A mesh of torch's own stands for itself, and so for torch's world."""
    if isinstance(handed, dist.DeviceMesh):
        return mesh.group_under(handed) or handed
    return handed if isinstance(handed, dist.ProcessGroup) else None


def _holder_of_model(call: tuple[Any, dict[str, object]]) -> object:
    return None if scoped() else _group_of(checkpoint.holder_of(*call))


def _check_destroy(group: object) -> object:
    if scoped() is None:
        return None
    if group is None or group is scoped():
        raise UsageError(
            "destroy_process_group would end torch's own groups too, so it is refused inside "
            "scope(). Leave the scope, and close the group."
        )
    return None if is_ours(group) else group


def _check_batch_norm(group: object) -> object:
    if group or _plain_default():
        return group
    groups = [each.reference() for each in list(bridge.living.values())]
    if any(each and not each._lifetime.closed and each.size() > 1 for each in groups):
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


# Each gives the group that its asker was handed, if any. Some refuse what would be silently wrong.
_RULES: dict[Asker, Callable[[Any], object]] = {
    Asker.GROUP: lambda group: group,
    Asker.MESH: _group_of,
    Asker.MODEL: _holder_of_model,
    Asker.ZERO: replicas.group_of_zero,
    Asker.STAGE: pipelines.follow,
    Asker.BATCH_NORM: _check_batch_norm,
    Asker.ROOTED: _check_rooted,
    Asker.DESTROY: _check_destroy,
    Asker.COMPILER: lambda _: private.recompile_for_each_default_group(_plain_default()),
}


def _ranks(group: "ProcessGroup") -> Iterable[int]:
    return _ranks_under(our_default(), group)


def _ranks_under(default: "ProcessGroup | None", group: "ProcessGroup") -> Sequence[int]:
    """What torch calls the global ranks of `group`."""
    return (default and group._bridge.ranks_in(default._bridge)) or range(group.size())


def backend_name(name: str) -> str:
    """Some of torch's code takes any backend but Gloo to be for GPUs, and is told "gloo"."""
    if "pgsdk" not in name:
        return name
    on_cpu = any(asker is Asker.GLOO and subject for asker, subject in private.askers())
    return "gloo" if on_cpu else name


def set_timeout(original: Callable[..., None], timeout: timedelta, group: Any = None) -> None:
    """torch 2.13's `_set_pg_timeout` knows only Gloo and NCCL."""
    chosen = dist.group.WORLD if group is None else group
    if isinstance(chosen, dist.ProcessGroup) and "pgsdk" in private.backend_names(chosen):
        chosen.set_timeout(timeout)
    else:
        original(timeout, group)


def _restore_names() -> None:
    for each in list(bridge.living.values()):
        each.restore_name()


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
    subgroup = parent._bridge.lend(members, "new_group")
    if timeout is not None:
        subgroup.set_timeout(timeout)
    return subgroup
