"""The internals of DeviceMesh, FSDP2 and pipeline stages."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

_meshes: Any = dist.device_mesh


def root_of_new_mesh(arguments: Mapping[str, Any]) -> dist.DeviceMesh | None:
    """The mesh that a new one is cut from, by the keyword arguments of its constructor."""
    return arguments.get("_root_mesh")


def tell_mesh_apart(mesh: Any, mark: str, root: Any = None) -> None:
    """Meshes compare and hash by their ranks, and by a field meant for ranks that are threads."""
    mesh._thread_id = mark if root is None else root._thread_id
    mesh._hash = None


def keep_with_mesh(mesh: Any, group: dist.ProcessGroup) -> None:
    """Keeps `group` alive in a way that pickling leaves out."""
    mesh._pg_registry[group.group_name] = group


def axis_rows(layout: Any, rank_map: torch.Tensor) -> list[list[int]]:
    """The ranks of each group along an axis, from the arguments of `Target.MESH_AXIS`."""
    nested = layout.nest() if hasattr(layout, "nest") else _meshes._MeshLayout([layout])  # 2.11
    rows: torch.Tensor = nested.remap_to_tensor(rank_map)
    return rows.flatten(1).tolist()


def groups_of_mesh(mesh: Any) -> list[dist.ProcessGroup]:
    """The groups along the axes of the mesh that `mesh` was cut from, or else of its own."""
    return list(getattr(mesh._root_mesh or mesh, "_pg_registry", {}).values())


# The methods to disable on a mesh, an FSDP parameter group or a pipeline stage that is outdated.
MESH_METHODS = (
    "get_coordinate",
    "get_group",
    "_is_current_rank_part_of_mesh",
    "_sym_get_coordinate",
)
FSDP_METHODS = ("pre_forward", "pre_backward", "post_backward", "unshard")
STAGE_METHODS = (
    "backward_one_chunk",
    "clear_runtime_states",
    "forward_one_chunk",
    "_resolve_peer_global_rank",
)


def fsdp_groups_on(mesh: dist.DeviceMesh) -> Iterator[Any]:
    """FSDP2's parameter groups that are sharded or replicated over this very mesh."""
    states = sys.modules.get("torch.distributed._composable_state")
    for reference in list(states._module_state_mapping.data.values()) if states else ():
        state = reference()
        # On torch 2.11, a module has at most one.
        for group in getattr(
            state, "_fsdp_param_groups", [getattr(state, "_fsdp_param_group", None)]
        ):
            if group is not None and group.mesh_info.mesh is mesh:
                yield group
