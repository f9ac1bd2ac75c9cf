"""torch's registry of groups by name, and how it makes groups and compiles calls to them."""

import contextlib
import dataclasses
import sys
import traceback
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_c10d: Any = dist.distributed_c10d
_meshes: Any = dist.device_mesh

# Before 2.14, `batch_isend_irecv` coalesces only on a group of torch's very own class.
COALESCES_ON_SUBCLASSES = torch.__version__ >= "2.14.0.dev0"


class GroupRequest(NamedTuple):
    """What `init_process_group` or `new_group` is making."""

    prepared: dist.ProcessGroup  # torch uses it, unless a backend's creator returns a whole group.
    backends: set[str]
    id: str
    description: str | None
    global_ranks: list[int]  # It is empty for the default group.


def group_being_made() -> GroupRequest | None:
    """Called from a backend's creator, to which torch passes only part of this."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_new_process_group_helper":
            local = frame.f_locals
            return GroupRequest(
                local["pg"],
                set(local["backend_config"].get_device_backend_map().values()),
                local["group_name"],
                None if local["group_desc"] == "undefined" else local["group_desc"],
                [int(rank) for rank in local["global_ranks_in_group"]],
            )
    return None


def timeout_in(options: Any) -> timedelta:
    """That of a backend's options."""
    timeout: timedelta = options._timeout
    return timeout


def default_to_plug_in(group: dist.ProcessGroup) -> None:
    """Before 2.14, torch gives a mix of backends no default one unless NCCL is among them."""
    if group.name() == "undefined":
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)


@contextlib.contextmanager
def coalescing(group: dist.ProcessGroup, device: torch.device) -> Iterator[None]:
    group._start_coalescing(device)
    try:
        yield
    finally:
        group._end_coalescing(device)


def backend_names(group: dist.ProcessGroup) -> set[str]:
    backends: list[Any] = [group._get_backend(device) for device in group._device_types]
    return {backend.name() for backend in backends}


def torch_default_group() -> dist.ProcessGroup | None:
    """The group that `init_process_group` made, whichever group a scope has made the default."""
    group: dist.ProcessGroup | None = _c10d._world._default_pg
    return group


def is_in_torch_tables(group: object) -> bool:
    return group in _c10d._pg_map


def name_of(group: dist.ProcessGroup) -> str:
    return str(dist.ProcessGroup.group_name.__get__(group))


def register_name(name: str, group: dist.ProcessGroup) -> None:
    """Lets functional collectives find `group`. The registry is C++, and does not own it."""
    _c10d._unregister_process_group(name)
    _c10d._register_process_group(name, group)
    dist.ProcessGroup._set_group_name(group, name)  # type: ignore[arg-type]


def unregister_name(name: str) -> None:
    _c10d._unregister_process_group(name)


def group_named(name: str) -> dist.ProcessGroup | None:
    with contextlib.suppress(RuntimeError):
        group: dist.ProcessGroup = _c10d._resolve_process_group(name)
        return group
    return None


def recompile_for_each_name(group_class: type) -> None:
    """torch.compile bakes in a group's rank and size, but checks only the group's type."""
    from torch._library import opaque_object

    if not hasattr(_meshes, "_register_distributed_opaque_types"):
        return
    _meshes._register_distributed_opaque_types()
    types_: Any = opaque_object._OPAQUE_TYPES
    if group_class not in types_:
        types_[group_class] = dataclasses.replace(
            types_[dist.ProcessGroup], guard_fn=lambda group: [group.group_name]
        )


def recompile_for_each_default_group(group: dist.ProcessGroup | None) -> None:
    """While torch.compile traces: ties the graph to `group` being the default one."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    module = InstructionTranslator.current_tx().import_source(_c10d.__name__)
    world = AttrSource(AttrSource(module, "GroupMember"), "WORLD")
    install_guard(world.make_guard(GuardBuilder.ID_MATCH))
    if group is not None:
        install_guard(AttrSource(world, "group_name").make_guard(GuardBuilder.EQUALS_MATCH))
