"""Finds out which torch function is asking for the default group, and which group it was given.

Much of torch fetches the default group although it was passed another one. Where a wrapper will do,
`patching.Target` lists the function. The functions here cannot be wrapped, so their arguments are
read from their stack frames. Programs import them by name, or may import their module only after
the first group was made, or have torch.compile trace them.
"""

import enum
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple


class Caller(enum.IntEnum):
    """A kind of torch code that asks for the default group. Comments say what is read from it."""

    REQUIRING = enum.auto()  # nothing; it raises if there is no default group
    COMPILER = enum.auto()  # nothing; it bakes the answer into a graph
    GLOO = enum.auto()  # whether it works on the CPU, which it does only for a backend "gloo"
    GROUP = enum.auto()  # the group that it was handed, or None
    ROOTED = enum.auto()  # the group of an autograd-aware collective that has a root
    DESTROY = enum.auto()  # the group to destroy, or None for all
    BATCH_NORM = enum.auto()  # the layer's group, or None
    ZERO = enum.auto()  # the optimizer that is being made
    STAGE = enum.auto()  # the pipeline stage that is being made
    MESH = enum.auto()  # the mesh, or the group, that it works on
    MODEL = enum.auto()  # the module whose state is read or set, and a dict that lasts the call
    SAVE = enum.auto()  # a `Save`


class Save(NamedTuple):
    group: object
    state: Mapping[str, Any]
    alone: bool  # torch has decided not to communicate
    executor: str | None  # "thread" or "process", for `async_save`


_Locals = Mapping[str, Any]
_Reader = tuple[Caller, Callable[[_Locals], Any] | None]


def _save(local: _Locals) -> Save:
    executor = getattr(local.get("async_checkpointer_type"), "value", None)
    return Save(local["process_group"], local["state_dict"], local["no_dist"], executor)


def _is_sharded_on_cpu(local: _Locals) -> bool:
    tensor = local["self"] if "self" in local else local["args"][0]
    return all(each.placement.device().type == "cpu" for each in tensor.metadata().shards_metadata)


def _each(functions: str, caller: Caller, read: Any = None) -> dict[str, _Reader]:
    reader = (lambda local: local.get(read)) if isinstance(read, str) else read
    return dict.fromkeys(functions.split(), (caller, reader))


_DISTRIBUTED = "torch.distributed"
_CALLERS: dict[str, dict[str, _Reader]] = {
    f"{_DISTRIBUTED}.distributed_c10d": {
        **_each("_get_default_group", Caller.REQUIRING),
        **_each("monitored_barrier", Caller.GLOO, lambda _: True),
        **_each("get_rank", Caller.GROUP, "group"),
        **_each("destroy_process_group _abort_process_group", Caller.DESTROY, "group"),
    },
    f"{_DISTRIBUTED}._shard.sharded_tensor.api": _each(
        "_get_preferred_device to", Caller.GLOO, _is_sharded_on_cpu
    ),
    f"{_DISTRIBUTED}._shard.sharded_tensor._ops.tensor_ops": _each(
        "tensor_device", Caller.GLOO, _is_sharded_on_cpu
    ),
    f"{_DISTRIBUTED}._functional_collectives": _each("permute_tensor", Caller.MESH, "group"),
    f"{_DISTRIBUTED}.nn.functional": _each(
        "forward",
        Caller.ROOTED,
        lambda local: local["group"] if {"src", "dst"} & {*local} else None,
    ),
    f"{_DISTRIBUTED}.optim.zero_redundancy_optimizer": _each("__init__", Caller.ZERO, "self"),
    f"{_DISTRIBUTED}.pipelining.stage": _each("__init__", Caller.STAGE, "self"),
    f"{_DISTRIBUTED}.tensor._api": _each("forward", Caller.MESH, "device_mesh"),
    f"{_DISTRIBUTED}.tensor._tp_conv": _each(
        "convolution_handler convolution_backward_handler",
        Caller.MESH,
        lambda local: getattr(local["args"][0], "device_mesh", None),
    ),
    f"{_DISTRIBUTED}.fsdp._fully_shard._fsdp_init": _each(
        "_get_post_forward_mesh_info", Caller.MESH, lambda local: local["mesh_info"].mesh
    ),
    f"{_DISTRIBUTED}.checkpoint.state_dict": _each(
        "get_model_state_dict get_optimizer_state_dict get_state_dict "
        "set_model_state_dict set_optimizer_state_dict set_state_dict",
        Caller.MODEL,
        lambda local: (local["model"], local.setdefault("pgsdk's notes", {})),
    ),
    f"{_DISTRIBUTED}.checkpoint.state_dict_saver": _each(
        "save async_save _save_state_dict", Caller.SAVE, _save
    ),
    f"{_DISTRIBUTED}.checkpoint.state_dict_loader": _each(
        "load _load_state_dict", Caller.GROUP, "process_group"
    ),
    f"{_DISTRIBUTED}.checkpoint._consolidate_hf_safetensors": _each(
        "consolidate_safetensors_files_on_every_rank", Caller.GROUP, "process_group"
    ),
    "torch.nn.modules.batchnorm": _each(
        "forward", Caller.BATCH_NORM, lambda local: local["self"].process_group
    ),
    "torch._dynamo.variables.torch": _each(
        "handle_constant_processgroup_functions call_function", Caller.COMPILER
    ),
}
# The search passes over the frames of these modules: helpers, decorators and our own.
_IN_BETWEEN = (
    _DISTRIBUTED,
    "torch.utils._contextlib",
    "typing_extensions",
    "warnings",
    "collections.abc",
    "pgsdk._",
)


def callers(boundary: types.CodeType) -> Iterator[tuple[Caller, Any]]:
    """The torch functions that led to this call, innermost first, with what was read from each.

    The search ends at the program's own code, or at a frame that runs `boundary`.
    """
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not boundary:
        module = frame.f_globals.get("__name__") or ""
        if (functions := _CALLERS.get(module)) is not None:
            if (found := functions.get(frame.f_code.co_name)) is not None:
                caller, read = found
                yield caller, read and read(frame.f_locals)
        elif not module.startswith(_IN_BETWEEN):
            return
        frame = frame.f_back
