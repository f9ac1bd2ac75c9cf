"""A step of ZeRO in which some shards' owners have joined.

An owner has no gradients of its own, and has missed any clipping and scheduling. So the first
active rank gives it the gradients and the settings that it would step with itself.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pgsdk._torch_compat.process_group import ProcessGroup
from pgsdk._torch_compat.torch_private import training as private


def send_gradients(group: ProcessGroup, zero: Any, active: Sequence[int]) -> None:
    inputs = None
    if group.rank() == active[0]:
        shards = enumerate(private.zero_shards(zero, group.size()))
        gradients = {r: [p.grad for p in shard] for r, shard in shards if r not in active}
        settings = [{k: v for k, v in each.items() if k != "params"} for each in zero.param_groups]
        inputs = gradients, settings
    group.broadcast_object(inputs, active[0]).wait()


@contextmanager
def received_gradients(group: ProcessGroup, zero: Any, active: Sequence[int]) -> Iterator[None]:
    gradients, settings = group.broadcast_object(None, active[0]).result()
    for own, theirs in zip(zero.param_groups, settings, strict=True):
        own.update(theirs)
    shard = private.zero_shards(zero, group.size())[group.rank()]
    before = [parameter.grad for parameter in shard]
    try:
        for parameter, gradient in zip(shard, gradients[group.rank()], strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        yield
    finally:
        for parameter, gradient in zip(shard, before, strict=True):
            parameter.grad = gradient
