"""Answers torch's questions about the default group, and about our groups' ranks and backends.

Code that was handed a group, itself or through a mesh or a model, gets that group for the default
one. Other code gets the scope's group, or else torch's own.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from pgsdk import _torch_private as private
from pgsdk._deadline import Timeout
from pgsdk._errors import UsageError
from pgsdk._stack import bridge, checkpoint, mesh, replicas
from pgsdk._stack.bridge import is_ours
from pgsdk._stack.scopes import our_default, scoped
from pgsdk._torch_private import Asker

if TYPE_CHECKING:
    from pgsdk._group import ProcessGroup


def view(before_async_save: Callable[[], None]) -> private.WorldView:
    default = functools.partial(_default_group, before_async_save)
    return private.WorldView(default, _restore_names, is_ours, _backend, _ranks)


def _default_group(before_async_save: Callable[[], None]) -> dist.ProcessGroup | None:
    group = scoped() or private.torch_default_group()
    insisting = False
    for asker, subject in private.askers():
        insisting = insisting or asker is Asker.INSISTING
        if asker is Asker.COMPILER:
            private.recompile_for_each_default_group(group)
        elif asker is Asker.SAVE and subject.executor:
            before_async_save()
        if isinstance(handed := _handed(asker, subject), dist.ProcessGroup | dist.DeviceMesh):
            handed = mesh.group_under(handed) if isinstance(handed, dist.DeviceMesh) else handed
            return handed if is_ours(handed) else private.torch_default_group()
    if insisting and group is None:
        raise UsageError(
            "torch asked for the default process group, which has not been initialized. Pass it "
            "a group, or run it inside `with pg.scope():`. A scope holds on its own thread only."
        )
    return group


def _handed(asker: Asker, subject: Any) -> object:
    """The group or mesh that `asker` is to work on. Refuses what would go wrong in silence."""
    match asker:
        case Asker.GROUP | Asker.MESH:
            return subject
        case Asker.ZERO:
            return replicas.group_of_zero(subject)
        case Asker.SAVE:
            checkpoint.check(subject)
            return subject.group
        case Asker.MODEL if scoped() is None:
            return checkpoint.holder_of(subject)
        case Asker.BATCH_NORM:
            _check_batch_norm(subject)
            return subject
        case Asker.ROOTED if is_ours(subject):
            _check_rooted(subject)
        case Asker.DESTROY if (group := scoped()) is not None:
            if subject is None or subject is group:
                raise UsageError(
                    "destroy_process_group would end torch's own groups too, so it is refused "
                    "inside scope(). Leave the scope, and close the group."
                )
            return None if is_ours(subject) else subject
    return None


def _check_batch_norm(group: object) -> None:
    if group or scoped() or private.torch_default_group():
        return
    groups = [each.reference() for each in list(bridge.living.values())]
    if any(each and not each._lifetime.closed and each.size() > 1 for each in groups):
        raise UsageError(
            "This SyncBatchNorm has no process group, so it would not sync. Give it "
            "process_group=pg, run it inside `with pg.scope():`, or use a plain BatchNorm."
        )


def _check_rooted(group: "ProcessGroup") -> None:
    ranks = _ranks_under(scoped(), group)
    if list(ranks) != list(range(group.size())):
        raise UsageError(
            "torch.distributed.nn mixes up a subgroup's ranks with the default group's, which "
            "gives wrong gradients. Call it inside the subgroup's own scope(), or in none, with "
            "a rank of the subgroup for the root."
        )


def _ranks(group: "ProcessGroup") -> Iterable[int]:
    return _ranks_under(our_default(), group)


def _ranks_under(default: "ProcessGroup | None", group: "ProcessGroup") -> Sequence[int]:
    """What torch calls the global ranks of `group`."""
    return (default and group._bridge.ranks_in(default._bridge)) or range(group.size())


def _backend(group: "ProcessGroup") -> str:
    return "gloo" if any(asker is Asker.BARRIER for asker, _ in private.askers()) else "pgsdk"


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
