"""Every use of torch's private Python API, as thin accessors. Policy belongs to the callers.

Stores and a group's own methods need only the first part, which checks what it relies on, and so
runs on any torch. The other parts are reached only after `require_known_torch` or `is_known_torch`.
"""

import contextlib
import ctypes
import dataclasses
import enum
import functools
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as C10dBackend
from torch._C._distributed_c10d import GradBucket, HashStore, PrefixStore, Store, TCPStore

from pgsdk._common.errors import UsageError

# The classes are public in `torch.distributed`, but a type checker finds them only here.
__all__ = ["C10dBackend", "GradBucket", "HashStore", "PrefixStore", "Store", "TCPStore"]

KNOWN_VERSIONS = ("2.13", "2.14")

_c10d: Any = dist.distributed_c10d
_meshes: Any = dist.device_mesh


def is_known_torch() -> bool:
    return ".".join(torch.__version__.split(".")[:2]) in KNOWN_VERSIONS


def require_known_torch(feature: str) -> None:
    if not is_known_torch():
        raise UsageError(
            f"{feature} relies on torch's internals, which pgsdk knows for torch "
            f"{' and '.join(KNOWN_VERSIONS)}, but this is torch {torch.__version__}. "
            "Install one of those, or a newer pgsdk. A group's own methods work without it."
        )


def cpp_references(store: Store) -> int | None:
    """How many C++ pointers own `store`, Python's included, or None under an unknown layout."""
    return _read_count(store) if _count_is_readable() else None


def _read_count(store: Store) -> int:
    # A pybind11 instance starts with its C++ pointer, and a c10 target's count follows its vtable.
    address = ctypes.c_void_p.from_address(id(store) + object.__basicsize__).value
    if not address:
        return 0
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


@functools.cache
def _count_is_readable() -> bool:
    probe = HashStore()
    alone = _read_count(probe)
    _holder = PrefixStore("probe", probe)
    return (alone, _read_count(probe)) == (1, 2)


def make_gloo(store: Store, rank: int, size: int, timeout: timedelta, host: str | None) -> Any:
    """Gloo, listening on `host`, or else where its own environment variables say."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    if host is None:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._timeout, options._devices = timeout, [gloo.create_device(hostname=host)]
    return gloo(store, rank, size, options)


def make_nccl(store: Store, rank: int, ranks: Sequence[int], timeout: timedelta, name: str) -> Any:
    nccl: Any = torch.distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout, options.group_name = timeout, name
    options.global_ranks_in_group = list(ranks)
    options.config.blocking = 0  # Otherwise abort() cannot end a communicator's creation.
    return nccl(store, rank, len(ranks), options)


def reduce_scatter_single(group: Any) -> Callable[[torch.Tensor, torch.Tensor], Any]:
    """The one-tensor reduce_scatter of one of torch's groups, which was private at first."""
    name = "reduce_scatter_single"
    if not hasattr(group, name):
        name = "_reduce_scatter_base"
    method: Callable[[torch.Tensor, torch.Tensor], Any] = getattr(group, name)
    return method


def group_being_made() -> tuple[dist.ProcessGroup, set[str]] | None:
    """Inside a backend's creator: the group that torch has prepared, and its backends' names."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_new_process_group_helper":
            local = frame.f_locals
            return local["pg"], set(local["backend_config"].get_device_backend_map().values())
    return None


def default_to_plug_in(group: dist.ProcessGroup) -> None:
    """Before 2.14, torch gives a mix of backends no default one unless NCCL is among them."""
    if group.name() == "undefined":
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)


def backend_names(group: dist.ProcessGroup) -> set[str]:
    backends: list[Any] = [group._get_backend(device) for device in group._device_types]
    return {backend.name() for backend in backends}


# The world: torch's default group, and its tables of groups.


def torch_default_group() -> dist.ProcessGroup | None:
    """What `init_process_group` made, whatever stands in for it."""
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


class WorldView(NamedTuple):
    """What torch is told beside its own state. `ranks` is for groups that it `owns`."""

    default_group: Callable[[], dist.ProcessGroup | None]
    after_reset: Callable[[], None]  # `destroy_process_group` has emptied the registry of names
    owns: Callable[[object], bool]
    backend: Callable[[str], str]  # what to call the backend of that name, of any group
    ranks: Callable[[Any], Iterable[int]]


class _Table(MutableMapping[Any, Any]):
    """One of torch's tables, with further entries that are worked out when asked for, and that
    it neither lists nor keeps."""

    def __init__(
        self, real: dict[Any, Any], owns: Callable[[Any], bool], entry: Any, amend: Any
    ) -> None:
        self._real, self._owns, self._entry, self._amend = real, owns, entry, amend

    def __getitem__(self, key: Any) -> Any:
        value = self._entry(key) if key not in self._real and self._owns(key) else self._real[key]
        return self._amend(*value) if self._amend else value

    def __contains__(self, key: object) -> bool:
        return key in self._real or self._owns(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._real[key] = value

    def __delitem__(self, key: Any) -> None:
        if key in self._real or not self._owns(key):
            del self._real[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._real)

    def __len__(self) -> int:
        return len(self._real)

    def copy(self) -> dict[Any, Any]:
        return self._real.copy()


@functools.cache
def _viewing_class(view: WorldView) -> type:
    base = _c10d._World

    def table(
        name: str, entry: Callable[[Any], object], owns: Any = view.owns, amend: Any = None
    ) -> property:
        real = getattr(_c10d, f"_{name}")
        ours = _Table(real, owns, entry, amend)
        # torch.compile can trace the real one, and must go on doing so for torch's own groups.
        return property(lambda _: real if torch.compiler.is_dynamo_compiling() else ours)

    def tagged(tag: str) -> list[dist.ProcessGroup]:
        group = group_named(tag.removeprefix("ptd:"))
        return [group] if group is not None and view.owns(group) else []

    def backends(group: Any) -> str:
        return ",".join(f"{device.type}:pgsdk" for device in group._device_types)

    def set_count(self: object, count: int) -> None:
        base.group_count.fset(self, count)
        if count == 0:
            view.after_reset()

    members = {
        "default_pg": base.default_pg.getter(lambda _: view.default_group()),
        "group_count": base.group_count.setter(set_count),
        "pg_map": table(
            "pg_map",
            lambda group: ("pgsdk", group.get_group_store()),
            amend=lambda backend, store: (view.backend(backend), store),
        ),
        "pg_names": table("pg_names", lambda group: group.group_name),
        "pg_backend_config": table("pg_backend_config", backends),
        "pg_group_ranks": table(
            "pg_group_ranks", lambda group: {outer: n for n, outer in enumerate(view.ranks(group))}
        ),
        "pg_to_tag": table("pg_to_tag", lambda group: f"ptd:{group.group_name}"),
        "tags_to_pg": table("tags_to_pg", tagged, lambda tag: bool(tagged(tag))),
    }
    return type("_World", (base,), members)


Undo = Callable[[], None]


def stand_in_for_world(view: WorldView) -> Undo:
    # The object stays the same, as other modules import it by name.
    world = _c10d._world
    before, world.__class__ = type(world), _viewing_class(view)
    return lambda: setattr(world, "__class__", before)


class Site(enum.Enum):
    """A function of torch's that can be wrapped: its module, its class and its name."""

    SET_TIMEOUT = "distributed.distributed_c10d", "", "_set_pg_timeout"
    NEW_GROUP = "distributed.distributed_c10d", "", "_new_group_with_tag"
    MESH_INIT = "distributed.device_mesh", "DeviceMesh", "__init__"
    MESH_AXIS = "distributed.device_mesh", "DeviceMesh", "_init_one_process_group"
    MESH_FROM_GROUP = "distributed.device_mesh", "DeviceMesh", "from_group"
    MESH_RESTORE = "distributed.device_mesh", "DeviceMesh", "__setstate__"
    DDP_REDUCER = "nn.parallel.distributed", "DistributedDataParallel", "_ddp_init_helper"
    DDP_HOOK = "nn.parallel.distributed", "DistributedDataParallel", "register_comm_hook"
    SAVE_ON_THREAD = (
        "distributed.checkpoint._async_thread_executor",
        "_ThreadBasedAsyncCheckpointExecutor",
        "execute_save",
    )


def wrap(site: Site, wrapper: Callable[..., Any]) -> Undo | None:
    """Has `wrapper(original, ...)` called at `site`. Gives None if torch has not imported it."""
    module, class_name, name = site.value
    owner = sys.modules.get(f"torch.{module}")
    owner = getattr(owner, class_name, None) if class_name else owner
    if owner is None:
        return None
    before, original = vars(owner)[name], getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if site is Site.SET_TIMEOUT and not hasattr(owner, "set_timeout"):
        return _wrap_in_place(original, wrapper)
    setattr(owner, name, staticmethod(wrapped) if isinstance(before, staticmethod) else wrapped)
    return lambda: setattr(owner, name, before)


def _wrap_in_place(function: types.FunctionType, wrapper: Callable[..., Any]) -> Undo:
    """For a plain function that programs import by name, and so may hold already."""
    code = function.__code__
    original = types.FunctionType(code, function.__globals__, argdefs=function.__defaults__)

    def forward(*args: Any, pgsdk_call: Any, **kwargs: Any) -> Any:
        return pgsdk_call(*args, **kwargs)

    function.__kwdefaults__ = {"pgsdk_call": functools.partial(wrapper, original)}
    function.__code__ = forward.__code__
    return lambda: setattr(function, "__code__", code)


# Who asks. Much of torch fetches the default group although it was handed another one, in
# functions that are imported by name. So what it was handed is read from their frames.


class Asker(enum.IntEnum):
    """A kind of torch code that asks for the default group. Each comment gives its subject."""

    INSISTING = enum.auto()  # nothing; it raises if there is no default group
    COMPILER = enum.auto()  # nothing; it bakes the answer into a graph
    GLOO = enum.auto()  # whether it works on the CPU, which it does only for a backend "gloo"
    GROUP = enum.auto()  # the group that it was handed, or None
    ROOTED = enum.auto()  # the group of an autograd-aware collective that has a root
    DESTROY = enum.auto()  # the group to destroy, or None for all
    BATCH_NORM = enum.auto()  # the layer's group, or None
    ZERO = enum.auto()  # the optimizer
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
_Reader = tuple[Asker, Callable[[_Locals], Any] | None]


def _save(local: _Locals) -> Save:
    executor = getattr(local.get("async_checkpointer_type"), "value", None)
    return Save(local["process_group"], local["state_dict"], local["no_dist"], executor)


def _is_sharded_on_cpu(local: _Locals) -> bool:
    tensor = local["self"] if "self" in local else local["args"][0]
    return all(each.placement.device().type == "cpu" for each in tensor.metadata().shards_metadata)


def _each(functions: str, asker: Asker, read: Any = None) -> dict[str, _Reader]:
    reader = (lambda local: local.get(read)) if isinstance(read, str) else read
    return dict.fromkeys(functions.split(), (asker, reader))


_DISTRIBUTED = "torch.distributed"
_ASKERS: dict[str, dict[str, _Reader]] = {
    f"{_DISTRIBUTED}.distributed_c10d": {
        **_each("_get_default_group", Asker.INSISTING),
        **_each("monitored_barrier", Asker.GLOO, lambda _: True),
        **_each("get_rank", Asker.GROUP, "group"),
        **_each("destroy_process_group _abort_process_group", Asker.DESTROY, "group"),
    },
    f"{_DISTRIBUTED}._shard.sharded_tensor.api": _each(
        "_get_preferred_device to", Asker.GLOO, _is_sharded_on_cpu
    ),
    f"{_DISTRIBUTED}._shard.sharded_tensor._ops.tensor_ops": _each(
        "tensor_device", Asker.GLOO, _is_sharded_on_cpu
    ),
    f"{_DISTRIBUTED}._functional_collectives": _each("permute_tensor", Asker.MESH, "group"),
    f"{_DISTRIBUTED}.nn.functional": _each(
        "forward", Asker.ROOTED, lambda local: local["group"] if {"src", "dst"} & {*local} else None
    ),
    f"{_DISTRIBUTED}.optim.zero_redundancy_optimizer": _each(
        "__init__ consolidate_state_dict _broadcast_params_from_rank", Asker.ZERO, "self"
    ),
    f"{_DISTRIBUTED}.pipelining.stage": _each("__init__", Asker.STAGE, "self"),
    f"{_DISTRIBUTED}.device_mesh": _each(
        "mesh get_rank _get_all_submeshes _create_unflatten_mesh", Asker.MESH, "self"
    ),
    f"{_DISTRIBUTED}.tensor._api": _each("forward", Asker.MESH, "device_mesh"),
    f"{_DISTRIBUTED}.tensor._tp_conv": _each(
        "convolution_handler convolution_backward_handler",
        Asker.MESH,
        lambda local: getattr(local["args"][0], "device_mesh", None),
    ),
    f"{_DISTRIBUTED}.fsdp._fully_shard._fsdp_init": _each(
        "_get_post_forward_mesh_info", Asker.MESH, lambda local: local["mesh_info"].mesh
    ),
    f"{_DISTRIBUTED}.checkpoint.state_dict": _each(
        "get_model_state_dict get_optimizer_state_dict get_state_dict "
        "set_model_state_dict set_optimizer_state_dict set_state_dict",
        Asker.MODEL,
        lambda local: (local["model"], local.setdefault("pgsdk's notes", {})),
    ),
    f"{_DISTRIBUTED}.checkpoint.state_dict_saver": _each(
        "save async_save _save_state_dict", Asker.SAVE, _save
    ),
    f"{_DISTRIBUTED}.checkpoint.state_dict_loader": _each(
        "load _load_state_dict", Asker.GROUP, "process_group"
    ),
    f"{_DISTRIBUTED}.checkpoint._consolidate_hf_safetensors": _each(
        "consolidate_safetensors_files_on_every_rank", Asker.GROUP, "process_group"
    ),
    "torch.nn.modules.batchnorm": _each(
        "forward", Asker.BATCH_NORM, lambda local: local["self"].process_group
    ),
    "torch._dynamo.variables.torch": _each(
        "handle_constant_processgroup_functions call_function", Asker.COMPILER
    ),
}
# Frames that lie between an asker and its question: helpers, decorators and our own.
_IN_BETWEEN = (
    _DISTRIBUTED,
    "torch.utils._contextlib",
    "typing_extensions",
    "warnings",
    "collections.abc",
    "pgsdk._",
)


def askers() -> Iterator[tuple[Asker, Any]]:
    """The torch functions that led to this call, from the innermost, with their subjects."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if (functions := _ASKERS.get(module)) is not None:
            if (found := functions.get(frame.f_code.co_name)) is not None:
                asker, read = found
                yield asker, read and read(frame.f_locals)
        elif not module.startswith(_IN_BETWEEN):
            return
        frame = frame.f_back


# The compiler.


def recompile_for_each_name(group_class: type) -> None:
    """torch.compile bakes in a group's rank and size, but checks only the group's type."""
    from torch._library import opaque_object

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


# Device meshes.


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
    """The ranks of each group along an axis, from the arguments at `Site.MESH_AXIS`."""
    rows: torch.Tensor = _meshes._MeshLayout([layout]).remap_to_tensor(rank_map)
    return rows.flatten(1).tolist()


def groups_of_mesh(mesh: Any) -> list[dist.ProcessGroup]:
    """The groups along the axes of the mesh that `mesh` was cut from, or else of its own."""
    return list(getattr(mesh._root_mesh or mesh, "_pg_registry", {}).values())


# What cannot work without a mesh, an FSDP parameter group or a pipeline stage being up to date.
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
        for group in getattr(reference(), "_fsdp_param_groups", ()):
            if group.mesh_info.mesh is mesh:
                yield group


# DistributedDataParallel.


def point_reducer_at(ddp: Any, group: dist.ProcessGroup) -> None:
    ddp.reducer._update_process_group(group)


def has_python_reducer(ddp: Any) -> bool:
    return bool(ddp._use_python_reducer)


def comm_hook_states(ddp: Any) -> list[object]:
    return [state for _, state in ddp._comm_hooks]


def replicated_tensors(ddp: Any) -> list[torch.Tensor]:
    named = *ddp.module.named_parameters(), *ddp.module.named_buffers()
    return [tensor for name, tensor in named if name not in ddp.parameters_to_ignore]


def replace_reducer(ddp: Any) -> None:
    """Gives `ddp` the reducer that it started with: no divisor yet, and the first buckets."""
    ddp.reducer._remove_autograd_hooks()
    parameters, sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    ddp._has_rebuilt_buckets = False
    ddp.require_forward_param_sync = True
    if ddp.static_graph:
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
    if ddp.mixed_precision is not None:
        ddp.reducer._set_mixed_precision_param_dtype(ddp.mixed_precision.param_dtype)
    if ddp._lazy_init_ran and any(hasattr(p, "_in_backward_optimizers") for p in parameters):
        ddp.reducer._set_optimizer_in_backward()
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)


# Joinables.


def is_initialized_joinable(joinable: object) -> bool:
    return hasattr(joinable, "_join_config")


def configure_joinable(joinable: Any, *, enable: bool, notifies: bool) -> None:
    """With `notifies`, its `notify_join_context` makes one allreduce, of a one from each rank."""
    joinable._join_config = joinable._join_config._replace(
        enable=enable, throw_on_early_termination=False, is_first_joinable=notifies
    )


def has_sparse_gradients(ddp: Any) -> bool:
    return any(ddp._build_params_for_reducer()[1])


def divide_by_whole_group(ddp: Any) -> None:
    """The reducer would go on dividing by the last count of active ranks that it was given."""
    ddp.reducer._set_forward_pass_work_handle(None, True)


# ZeroRedundancyOptimizer.


def zero_overlaps_with_ddp(zero: Any) -> bool:
    return bool(zero._overlap_with_ddp)


def zero_shards(zero: Any, size: int) -> list[list[torch.Tensor]]:
    """The parameters that each rank would own, of `size` ranks. It leaves `zero` as it is."""
    draft = object.__new__(type(zero))
    vars(draft).update(vars(zero), world_size=size, _partition_parameters_cache=[])
    return [
        [parameter for group in groups for parameter in group["params"]]
        for groups in draft._partition_parameters()
    ]


def reshard_zero(zero: Any, rank: int, size: int) -> None:
    """Gives `zero` a new, empty local optimizer."""
    zero.rank, zero.global_rank, zero.world_size = rank, rank, size
    zero._clear_cache()
    zero._init_local_optimizer()
    zero._build_param_buckets()
    zero._all_state_dicts = []
    zero.state.clear()
