"""Wraps functions of torch's, in a way that can be undone without undoing anyone else's patch."""

import enum
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

Undo = Callable[[], None]

_MESH = "distributed.device_mesh", "DeviceMesh"
_DDP = "nn.parallel.distributed", "DistributedDataParallel"
_ZERO = "distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer"


class Target(enum.Enum):
    """A function of torch's that can be wrapped: its module, its class and its name."""

    SET_TIMEOUT = "distributed.distributed_c10d", "", "_set_pg_timeout"
    DESTROY = "distributed.distributed_c10d", "", "destroy_process_group"
    BATCH = "distributed.distributed_c10d", "", "batch_isend_irecv"
    NEW_GROUP = "distributed.distributed_c10d", "", "_new_group_with_tag"
    MESH_INIT = *_MESH, "__init__"
    MESH_AXIS = *_MESH, "_init_one_process_group"
    MESH_FROM_GROUP = *_MESH, "from_group"
    MESH_RESTORE = *_MESH, "__setstate__"
    MESH_RANKS = *_MESH, "mesh"
    MESH_OWN_RANK = *_MESH, "get_rank"
    MESH_SUBMESHES = *_MESH, "_get_all_submeshes"
    MESH_UNFLATTEN = *_MESH, "_create_unflatten_mesh"
    DDP_REDUCER = *_DDP, "_ddp_init_helper"
    DDP_HOOK = *_DDP, "register_comm_hook"
    ZERO_CONSOLIDATE = *_ZERO, "consolidate_state_dict"
    ZERO_BROADCAST = *_ZERO, "_broadcast_params_from_rank"
    SAVE_ON_THREAD = (
        "distributed.checkpoint._async_thread_executor",
        "_ThreadBasedAsyncCheckpointExecutor",
        "execute_save",
    )


def wrap(target: Target, wrapper: Callable[..., Any]) -> Undo | None:
    """Makes `target` call `wrapper(original, ...)`. Returns None if it has not been imported.

    If someone has patched over the wrapper by the time that it is undone, their patch stays. They
    may still call the wrapper, which from then on only calls the original.
    """
    module, class_name, name = target.value
    owner = sys.modules.get(f"torch.{module}")
    owner = getattr(owner, class_name, None) if class_name else owner
    if owner is None:
        return None
    before, found, undone = vars(owner)[name], getattr(owner, name), False
    # Programs import these functions by name, and may hold them already, so their code is replaced.
    # From torch 2.14 they have the public `set_timeout` instead of `_set_pg_timeout`.
    in_place = _is_plain(found) and (
        target in (Target.DESTROY, Target.BATCH)
        or (target is Target.SET_TIMEOUT and not hasattr(owner, "set_timeout"))
    )
    original: Any = (
        _copy(found) if in_place else found.fget if isinstance(found, property) else found
    )

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if undone else wrapper(original, *args, **kwargs)

    if in_place:
        found.__kwdefaults__, found.__code__ = {"pgsdk_call": wrapped}, _forward.__code__
    else:
        descriptor = type(before) if isinstance(before, staticmethod | property) else None
        setattr(owner, name, ours := descriptor(wrapped) if descriptor else wrapped)

    def undo() -> None:
        nonlocal undone
        undone = True
        if in_place and found.__code__ is _forward.__code__:
            found.__code__, found.__kwdefaults__ = original.__code__, None
        elif not in_place and vars(owner).get(name) is ours:
            setattr(owner, name, before)

    return undo


def _is_plain(function: object) -> bool:
    return isinstance(function, types.FunctionType) and not (
        function.__closure__ or function.__kwdefaults__
    )


def _copy(function: types.FunctionType) -> types.FunctionType:
    return types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)


def _forward(*args: Any, pgsdk_call: Callable[..., Any], **kwargs: Any) -> Any:
    return pgsdk_call(*args, **kwargs)
