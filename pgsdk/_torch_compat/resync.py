"""Brings replicas back in step after a change of membership."""

import contextlib
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from pgsdk._common.atomic import Step, appending
from pgsdk._common.errors import AbortedError, Error, MismatchError, UsageError
from pgsdk._common.text import printable
from pgsdk._group.base import BaseProcessGroup
from pgsdk._native.work import Work
from pgsdk._settings import checked_integer
from pgsdk._torch_compat import replicas
from pgsdk._torch_compat.adapter import adapter_of
from pgsdk._torch_compat.replicas import is_zero
from pgsdk._torch_compat.torch_private import training

# How long an interrupted resync waits for the outcome of a vote that it has cast.
_VOTE_SECONDS = 1.0


def resync(group: BaseProcessGroup, items: Sequence[Any], root: int | None) -> None:
    """Receives all state into copies, then votes, so that all survivors apply it or none."""
    _check(group, items, root)
    membership, adapter = group._membership, adapter_of(group)
    call = ", ".join([*(type(item).__name__ for item in items), f"root={root}"])
    changes: list[Step] = []
    votes: list[Work] = []
    fetching = False

    def apply() -> None:
        with group._lock:
            while changes and group._membership is membership:
                changes[0]()
                del changes[0]

    # A new rank whose resync fails must not count as up to date after the next change.
    before, adapter.resyncs = adapter.resyncs, None
    try:
        freshnesses, calls = zip(
            *group.allgather_object((adapter.freshness, call)).result(), strict=True
        )
        if not (odd := [rank for rank, each in enumerate(calls) if each != calls[0]]):
            highest = max(freshnesses)
            freshest = [rank for rank, each in enumerate(freshnesses) if each == highest]
            fetching = True
            changes += _fetch(group, items, freshest[0] if root is None else root, freshest)
            changes.append(partial(setattr, adapter, "resyncs", highest[0] + 1))
            appending(votes, group.agree, True)()
            if votes[0].result():
                apply()
            if changes:
                raise group.errored() or AbortedError("resync was cut short, and changed nothing.")
            return
    except BaseException as error:
        try:
            with contextlib.suppress(Error):
                if votes and votes[0].wait(_VOTE_SECONDS) and votes[0].result():
                    apply()
        finally:
            if group._membership is membership:
                _give_up(group, error, owes_vote=fetching and not votes)
        raise
    adapter.resyncs = before
    raise MismatchError(
        f"rank 0 called resync({printable(calls[0])}), but rank {odd[0]} called "
        f"resync({printable(calls[odd[0]])}). Nothing was changed." + membership.legend([0, *odd]),
        [0, *odd],
    )


def _give_up(group: BaseProcessGroup, error: BaseException, owes_vote: bool) -> None:
    """Fails the group, as the other ranks cannot know where this one stopped, and would wait."""
    with contextlib.suppress(Error):
        if group.errored() is None:
            group._abort(f"raised {type(error).__name__} in resync()")
        if owes_vote:
            group.agree(False)


def _fetch(
    group: BaseProcessGroup, items: Sequence[Any], source: int, freshest: list[int]
) -> list[Step]:
    """Receives the state, and returns the steps that apply it. Each step is idempotent."""
    loads: list[Step] = []
    restarts: list[Step] = []  # They come last, so DDP and ZeRO go on raising if a load fails.
    receives = group.rank() != source
    tensors = {id(tensor): tensor.detach() for item in items for tensor in _replicated(item)}
    for tensor in tensors.values():
        arrived = torch.empty_like(tensor) if receives else tensor
        group.broadcast(arrived, source).wait()
        if receives:
            loads.append(partial(tensor.copy_, arrived))
    for item in items:
        if is_zero(item):
            holders = freshest if source in freshest else [source]
            restarts.append(_fetch_shard(group, item, source, holders))
        elif isinstance(item, DistributedDataParallel):
            restarts.append(partial(replicas.restart_ddp, item))
        else:
            state = group.broadcast_object(None if receives else item.state_dict(), source).result()
            if receives:
                loads.append(partial(item.load_state_dict, state))
    return loads + restarts


def _check(group: BaseProcessGroup, items: Sequence[Any], root: int | None) -> None:
    if not items:
        raise UsageError("resync needs what to bring in step, as in pg.resync(ddp, optimizer).")
    if root is not None and not 0 <= checked_integer("root", root) < group.size():
        raise UsageError(f"root is {root}, but the group has {group.size()} ranks.")
    for item in items:
        kind = type(item).__name__
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise UsageError(f"resync takes what has state_dict and load_state_dict, not {kind}.")
        if is_zero(item) or isinstance(item, DistributedDataParallel):
            if item.process_group is not group:
                raise UsageError(f"This {kind} is on another group.")
        elif isinstance(item, torch.nn.Module) and any(
            isinstance(inner, DistributedDataParallel) for inner in item.modules()
        ):
            raise UsageError(f"Give resync the DistributedDataParallel inside this {kind}.")
        if is_zero(item) and training.zero_overlaps_with_ddp(item):
            raise UsageError("With overlap_with_ddp, make DDP and the optimizer anew instead.")


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for each in optimizer.param_groups for parameter in each["params"]]


def _replicated(item: Any) -> list[torch.Tensor]:
    if isinstance(item, DistributedDataParallel):
        return training.replicated_tensors(item)
    return _parameters(item) if is_zero(item) else []


def _fetch_shard(group: BaseProcessGroup, zero: Any, source: int, freshest: list[int]) -> Step:
    """Copies each parameter's state to its new owner, and returns the step that installs it."""
    parameters = _parameters(zero)
    places = {parameter: place for place, parameter in enumerate(parameters)}
    shards = training.zero_shards(zero, group.size())
    owners = {places[parameter]: rank for rank, shard in enumerate(shards) for parameter in shard}
    held = {places[p]: zero.optim.state.get(p, {}) for p in _parameters(zero.optim)}
    settings = [{k: v for k, v in each.items() if k != "params"} for each in zero.param_groups]
    has_state = {place: bool(state) for place, state in held.items()}
    reports = group.allgather_object((has_state, settings)).result()

    holders = {place: rank for rank in reversed(freshest) for place in reports[rank][0]}
    states = {place: held[place] for place, rank in holders.items() if rank == group.rank()}
    for holder in freshest:
        moving = [p for p, rank in holders.items() if rank == holder != owners[p]]
        if moving:
            own = {place: held[place] for place in moving} if holder == group.rank() else None
            arrived = group.broadcast_object(own, holder).result()
            states.update({p: arrived[p] for p in moving if owners[p] == group.rank()})

    lost = [place for place, p in enumerate(parameters) if p.requires_grad and place not in holders]
    if lost and (not holders or any(any(reports[rank][0].values()) for rank in freshest)):
        warnings.warn(
            f"The optimizer's state for {len(lost)} of {len(parameters)} parameters was lost with "
            "the ranks that left, and starts afresh. To restore it, load a consolidated state.",
            RuntimeWarning,
            stacklevel=5,
        )
    rank, size = group.rank(), group.size()

    def reshard() -> None:
        for each, values in zip(zero.param_groups, reports[source][1], strict=True):
            each.update(values)
        training.reshard_zero(zero, rank, size)
        for parameter in shards[rank]:
            if state := states.get(places[parameter]):
                zero.optim.state[parameter] = {k: _beside(v, parameter) for k, v in state.items()}
        replicas.mark_current(zero)

    return reshard


def _beside(value: object, parameter: torch.Tensor) -> object:
    """Step counters stay where they are, as torch keeps them on the CPU."""
    return value.to(parameter.device) if isinstance(value, torch.Tensor) and value.dim() else value
