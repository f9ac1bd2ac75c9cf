"""The internals of DistributedDataParallel, Joinable and ZeroRedundancyOptimizer."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket as GradBucket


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
    copy = object.__new__(type(zero))
    vars(copy).update(vars(zero), world_size=size, _partition_parameters_cache=[])
    return [
        [parameter for group in groups for parameter in group["params"]]
        for groups in copy._partition_parameters()
    ]


def reshard_zero(zero: Any, rank: int, size: int) -> None:
    """Gives `zero` a new, empty local optimizer."""
    zero.rank, zero.global_rank, zero.world_size = rank, rank, size
    zero._clear_cache()
    zero._init_local_optimizer()
    zero._build_param_buckets()
    zero._all_state_dicts = []
    zero.state.clear()
