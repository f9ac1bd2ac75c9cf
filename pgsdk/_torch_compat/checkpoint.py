"""Keeps a distributed checkpoint from losing shards, or from racing with the training."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pgsdk._common.errors import UsageError
from pgsdk._native.objects import is_dtensor
from pgsdk._torch_compat import patches
from pgsdk._torch_compat.adapter import adapter_of, is_ours
from pgsdk._torch_compat.mesh import is_over_ours
from pgsdk._torch_compat.patches import Need
from pgsdk._torch_compat.scopes import scoped
from pgsdk._torch_compat.torch_private.callers import Save
from pgsdk._torch_compat.torch_private.patching import Target


def check(save: Save) -> None:
    group = save.group or scoped()
    if save.executor == "process" and is_ours(group):
        raise UsageError(
            "async_save's helper process is one for the whole program, and needs "
            "init_process_group. Use AsyncCheckpointerType.THREAD, the default."
        )
    # torch itself checks that shards cover their tensor, but only if several ranks take part.
    if save.alone or not isinstance(group, dist.ProcessGroup) or group.size() == 1:
        for tensor in _on_our_meshes(save.state):
            sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
            if any(size > 1 and not placement.is_replicate() for placement, size in sizes):
                raise UsageError(
                    "This checkpoint would hold only this rank's shards. Pass process_group=pg, "
                    "the group of the whole mesh, or save inside `with pg.scope():`."
                )


def _on_our_meshes(value: Any) -> Iterator[Any]:
    if is_dtensor(value):
        if is_over_ours(value.device_mesh):
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _on_our_meshes(item)


def holder_of(model: torch.nn.Module, notes: dict[str, object]) -> object:
    """The mesh or the group that `model` is spread over, if any."""
    if "holder" not in notes:  # torch asks again for each parameter.
        notes["holder"] = _find_holder(model)
    return notes["holder"]


def _find_holder(model: torch.nn.Module) -> object:
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            return module.process_group
        for tensor in _on_our_meshes(list(module.parameters(recurse=False))):
            return tensor.device_mesh
    return None


@patches.wraps(Need.GROUP_IS_DEFAULT, Target.SAVE_ON_THREAD)
def save_on_thread(
    original: Callable[..., Future[Any]], *args: Any, process_group: object = None, **kwargs: Any
) -> Future[Any]:
    """The thread has no scope, and its collectives would mix with the training's in an order
    that differs by rank. So each save gets a subgroup of its own."""
    group = process_group or scoped()
    if not is_ours(group) or kwargs.get("no_dist"):
        return original(*args, process_group=process_group, **kwargs)
    own = adapter_of(group).subgroup(range(group.size()), "async_save")
    try:
        saved = original(*args, process_group=own, **kwargs)
    except BaseException:
        own.close()
        raise
    unclosed = [own]  # A future keeps its callbacks, which must not keep the subgroup.
    saved.add_done_callback(lambda _: unclosed.pop().close())
    return saved
