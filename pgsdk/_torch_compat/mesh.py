"""Device meshes over our groups. Each remembers the group whose ranks it lays out."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from pgsdk._common.errors import Error, UsageError
from pgsdk._group.base import BaseProcessGroup
from pgsdk._group.subgroups import sizes_of_axes
from pgsdk._torch_compat import patches
from pgsdk._torch_compat.adapter import adapter_of, disable, find_adapter, is_ours
from pgsdk._torch_compat.patches import Need
from pgsdk._torch_compat.scopes import call_in_scope, call_on, our_default, scoped
from pgsdk._torch_compat.torch_private import groups, meshes
from pgsdk._torch_compat.torch_private.patching import Target

# The attribute in which a mesh keeps that group's name, which survives copying and pickling.
_GROUP_NAME = "pgsdk_group_name"


def device_mesh(
    group: BaseProcessGroup, device_type: str, axes: Mapping[str, int]
) -> dist.DeviceMesh:
    sizes = sizes_of_axes("device_mesh", axes, group.size()).values() if axes else [group.size()]
    shape, names = tuple(sizes), tuple(axes) or None
    return call_in_scope(group, dist.init_device_mesh, device_type, shape, mesh_dim_names=names)


def failure_in_meshes(group: BaseProcessGroup) -> Error | None:
    """The failure of any subgroup that the meshes of this membership use."""
    failures = [each.errored() for each in [*adapter_of(group)._mesh_groups.values()]]
    return next((failure for failure in failures if failure is not None), None)


def is_over_ours(mesh: dist.DeviceMesh) -> bool:
    return hasattr(mesh, _GROUP_NAME)


def group_under(mesh: dist.DeviceMesh) -> dist.ProcessGroup | None:
    """The group whose ranks `mesh` lays out, or None for a mesh of torch's own world."""
    if not is_over_ours(mesh):
        return None
    if (group := groups.group_named(getattr(mesh, _GROUP_NAME))) is None:
        raise UsageError(
            "This device mesh's group has changed its members, or is not in this process. Make a "
            "new mesh, shard the model on it, and load a checkpoint."
        )
    return group


@patches.wraps(
    Need.GROUP_IS_DEFAULT,
    Target.MESH_RANKS,
    Target.MESH_OWN_RANK,
    Target.MESH_SUBMESHES,
    Target.MESH_UNFLATTEN,
)
def on_own_group(
    original: Callable[..., Any], mesh: dist.DeviceMesh, *args: Any, **kwargs: Any
) -> Any:
    return call_on(mesh, original, mesh, *args, **kwargs)


@patches.wraps(Need.GROUP_IS_DEFAULT, Target.MESH_INIT)
def init(original: Callable[..., None], mesh: dist.DeviceMesh, *args: Any, **kwargs: Any) -> None:
    root = meshes.root_of_new_mesh(kwargs)
    found = our_default() if root is None else group_under(root)
    group = found if is_ours(found) else None
    if group is not None:
        setattr(mesh, _GROUP_NAME, group.group_name)
    call_in_scope(group, original, mesh, *args, **kwargs)
    if group is not None:
        meshes.tell_mesh_apart(mesh, group.group_name, root)
        meshes.keep_with_mesh(mesh, group)
    _track(mesh, found or groups.torch_default_group())


@patches.wraps(Need.GROUP_IS_DEFAULT, Target.MESH_RESTORE)
def restore(original: Callable[..., None], mesh: dist.DeviceMesh, state: object) -> None:
    """A copy, or a mesh that is unpickled, does not pass through `init`."""
    original(mesh, state)
    _track(mesh, groups.group_named(getattr(mesh, _GROUP_NAME, "")))


def _track(mesh: dist.DeviceMesh, outer: object) -> None:
    """Closing its groups would not stop a mesh, as an axis of one rank never communicates."""
    for group in (outer, *meshes.groups_of_mesh(mesh)):
        if (adapter := find_adapter(group)) is not None:
            adapter.track(mesh, _outdate)


def _outdate(mesh: dist.DeviceMesh) -> None:
    if not vars(mesh).keys().isdisjoint(meshes.MESH_METHODS):
        return
    for sharded in meshes.fsdp_groups_on(mesh):
        disable(sharded, meshes.FSDP_METHODS, "FSDP model's device mesh")
    disable(mesh, meshes.MESH_METHODS, "device mesh")


@patches.wraps(Need.GROUP_IS_DEFAULT, Target.MESH_AXIS)
def axis_group(
    original: Callable[..., str | None], layout: object, rank_map: torch.Tensor, *rest: Any
) -> str | None:
    if (group := our_default()) is None:
        return original(layout, rank_map, *rest)
    for row in meshes.axis_rows(layout, rank_map):
        if group.rank() in row:
            return adapter_of(group).mesh_group(row).group_name
    return None


@patches.wraps(Need.GROUP_EXISTS, Target.MESH_FROM_GROUP)
def from_group(
    original: Callable[..., dist.DeviceMesh], group: Any, *args: Any, **kwargs: Any
) -> dist.DeviceMesh:
    single = isinstance(group, dist.ProcessGroup)
    given = [group] if single else list(group)
    if not any(map(is_ours, given)):
        mesh = call_in_scope(None, original, group if single else given, *args, **kwargs)
        _track(mesh, None)  # `init_process_group` may have made one of ours.
        return mesh
    outer = scoped()
    if not (outer and all(is_ours(g) and adapter_of(g).ranks_in(adapter_of(outer)) for g in given)):
        if not single:
            raise UsageError(
                "A mesh of several groups needs the ranks of a group that holds them all. Call "
                "from_group inside that group's scope(), or use its device_mesh()."
            )
        outer = group
    subgroups = [adapter_of(each).mesh_group() for each in given]
    mesh = call_in_scope(outer, original, subgroups[0] if single else subgroups, *args, **kwargs)
    meshes.tell_mesh_apart(mesh, " ".join(each.group_name for each in (outer, *subgroups)))
    _track(mesh, None)
    return mesh
