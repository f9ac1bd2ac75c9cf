"""Device meshes over our groups. Each remembers the group whose ranks it lays out."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from pgsdk._common import torch_private as private
from pgsdk._common.errors import UsageError
from pgsdk._group.subgroups import sizes_of_axes
from pgsdk._torch_compat.bridge import bridge_of, disable, is_ours
from pgsdk._torch_compat.scopes import our_default, scope, scoped

if TYPE_CHECKING:
    from pgsdk._group.process_group import ProcessGroup

# A mesh's attribute for the name of that group. A name survives copying and pickling.
_GROUP_NAME = "pgsdk_group_name"


def device_mesh(
    group: "ProcessGroup", device_type: str, axes: Mapping[str, int]
) -> dist.DeviceMesh:
    private.require_known_torch("device_mesh()")
    sizes = sizes_of_axes("device_mesh", axes, group.size()).values() if axes else [group.size()]
    with scope(group):
        return dist.init_device_mesh(device_type, tuple(sizes), mesh_dim_names=tuple(axes) or None)


def is_over_ours(mesh: dist.DeviceMesh) -> bool:
    return hasattr(mesh, _GROUP_NAME)


def group_under(mesh: dist.DeviceMesh) -> dist.ProcessGroup | None:
    """The group whose ranks `mesh` lays out, or None for a mesh of torch's own world."""
    if not is_over_ours(mesh):
        return None
    if (group := private.group_named(getattr(mesh, _GROUP_NAME))) is None:
        raise UsageError(
            "This device mesh's group has changed its members, or is not in this process. Make a "
            "new mesh, shard the model on it, and load a checkpoint."
        )
    return group


def init(original: Callable[..., None], mesh: dist.DeviceMesh, *args: Any, **kwargs: Any) -> None:
    root = private.root_of_new_mesh(kwargs)
    found = our_default() if root is None else group_under(root)
    group = found if is_ours(found) else None
    if group is not None:
        setattr(mesh, _GROUP_NAME, group.group_name)
    with scope(group):
        original(mesh, *args, **kwargs)
    if group is not None:
        private.tell_mesh_apart(mesh, group.group_name, root)
        private.keep_with_mesh(mesh, group)
    _follow(mesh, found or private.torch_default_group())


def restore(original: Callable[..., None], mesh: dist.DeviceMesh, state: object) -> None:
    """A copy, or a mesh that is unpickled, does not pass through `init`."""
    original(mesh, state)
    _follow(mesh, private.group_named(getattr(mesh, _GROUP_NAME, "")))


def _follow(mesh: dist.DeviceMesh, outer: object) -> None:
    """Along an axis of one rank nothing communicates, so closing the groups would not stop it."""
    for group in (outer, *private.groups_of_mesh(mesh)):
        if (bridge := bridge_of(group)) is not None:
            bridge.follow(mesh, _outdate)


def _outdate(mesh: dist.DeviceMesh) -> None:
    if not vars(mesh).keys().isdisjoint(private.MESH_METHODS):
        return
    for sharded in private.fsdp_groups_on(mesh):
        disable(sharded, private.FSDP_METHODS, "FSDP model's device mesh")
    disable(mesh, private.MESH_METHODS, "device mesh")


def axis_group(
    original: Callable[..., str | None], layout: object, rank_map: torch.Tensor, *rest: Any
) -> str | None:
    if (group := our_default()) is None:
        return original(layout, rank_map, *rest)
    for row in private.axis_rows(layout, rank_map):
        if group.rank() in row:
            return group._bridge.fixed(row).group_name
    return None


def from_group(
    original: Callable[..., dist.DeviceMesh], group: Any, *args: Any, **kwargs: Any
) -> dist.DeviceMesh:
    single = isinstance(group, dist.ProcessGroup)
    groups = [group] if single else list(group)
    if not any(map(is_ours, groups)):
        with scope(None):
            mesh = original(group if single else groups, *args, **kwargs)
        _follow(mesh, None)  # `init_process_group` may have made one of ours.
        return mesh
    outer = scoped()
    if not (outer and all(is_ours(g) and g._bridge.ranks_in(outer._bridge) for g in groups)):
        if not single:
            raise UsageError(
                "A mesh of several groups needs the ranks of a group that holds them all. Call "
                "from_group inside that group's scope(), or use its device_mesh()."
            )
        outer = group
    fixed = [each._bridge.fixed() for each in groups]
    with scope(outer):
        mesh = original(fixed[0] if single else fixed, *args, **kwargs)
    private.tell_mesh_apart(mesh, " ".join(each.group_name for each in (outer, *fixed)))
    _follow(mesh, None)
    return mesh
