"""Brings replicas back in step after a change of membership."""

import contextlib
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from pgsdk._common import torch_private as private
from pgsdk._common.atomic import Step, appending
from pgsdk._common.errors import AbortedError, Error, MismatchError, UsageError
from pgsdk._common.text import printable
from pgsdk._settings import checked_integer
from pgsdk._torch_compat import replicas

if TYPE_CHECKING:
    from pgsdk._group.process_group import ProcessGroup
    from pgsdk._native.work import Work

# How long an interrupted resync waits for the outcome of a vote that it has cast.
_VOTE_SECONDS = 1.0


def is_zero(part: object) -> bool:
    optimizers = sys.modules.get("torch.distributed.optim")  # Importing it is slow.
    return optimizers is not None and isinstance(part, optimizers.ZeroRedundancyOptimizer)


def resync(group: "ProcessGroup", parts: Sequence[Any], root: int | None) -> None:
    """All state arrives in copies first. The survivors then agree to take it, or none does."""
    private.require_known_torch("resync()")
    _check(group, parts, root)
    membership, bridge = group._membership, group._bridge
    call = ", ".join([*(type(part).__name__ for part in parts), f"root={root}"])
    changes: list[Step] = []
    votes: list[Work] = []
    fetching = False

    def take() -> None:
        with group._lock:
            while changes and group._membership is membership:
                changes[0]()
                del changes[0]

    # A newcomer whose resync fails must not pass for a veteran at the next change.
    before, bridge.resyncs = bridge.resyncs, None
    try:
        seniorities, calls = zip(
            *group.allgather_object((bridge.seniority, call)).result(), strict=True
        )
        if not (odd := [rank for rank, each in enumerate(calls) if each != calls[0]]):
            highest = max(seniorities)
            veterans = [rank for rank, each in enumerate(seniorities) if each == highest]
            fetching = True
            changes += _fetch(group, parts, veterans[0] if root is None else root, veterans)
            changes.append(partial(setattr, bridge, "resyncs", highest[0] + 1))
            appending(votes, group.agree, True)()
            if votes[0].result():
                take()
            if changes:
                raise group.errored() or AbortedError("resync was cut short, and changed nothing.")
            return
    except BaseException as error:
        try:
            with contextlib.suppress(Error):
                if votes and votes[0].wait(_VOTE_SECONDS) and votes[0].result():
                    take()
        finally:
            if group._membership is membership:
                _give_up(group, error, owes_vote=fetching and not votes)
        raise
    bridge.resyncs = before
    raise MismatchError(
        f"rank 0 called resync({printable(calls[0])}), but rank {odd[0]} called "
        f"resync({printable(calls[odd[0]])}). Nothing was changed.",
        [0, *odd],
    )


def _give_up(group: "ProcessGroup", error: BaseException, owes_vote: bool) -> None:
    """The others cannot know where this rank has stopped, and would wait for it."""
    with contextlib.suppress(Error):
        if group.errored() is None:
            group._abort(f"raised {type(error).__name__} in resync()")
        if owes_vote:
            group.agree(False)


def _fetch(
    group: "ProcessGroup", parts: Sequence[Any], source: int, veterans: list[int]
) -> list[Step]:
    """Changes nothing, and gives the steps that do. Each is harmless to repeat."""
    loads: list[Step] = []
    restarts: list[Step] = []  # They come last, so DDP and ZeRO go on raising if a load fails.
    receives = group.rank() != source
    tensors = {id(tensor): tensor.detach() for part in parts for tensor in _replicated(part)}
    for tensor in tensors.values():
        arrived = torch.empty_like(tensor) if receives else tensor
        group.broadcast(arrived, source).wait()
        if receives:
            loads.append(partial(tensor.copy_, arrived))
    for part in parts:
        if is_zero(part):
            holders = veterans if source in veterans else [source]
            restarts.append(_fetch_shard(group, part, source, holders))
        elif isinstance(part, DistributedDataParallel):
            restarts.append(partial(replicas.restart_ddp, part))
        else:
            state = group.broadcast_object(None if receives else part.state_dict(), source).result()
            if receives:
                loads.append(partial(part.load_state_dict, state))
    return loads + restarts


def _check(group: "ProcessGroup", parts: Sequence[Any], root: int | None) -> None:
    if not parts:
        raise UsageError("resync needs what to bring in step, as in pg.resync(ddp, optimizer).")
    if root is not None and not 0 <= checked_integer("root", root) < group.size():
        raise UsageError(f"root is {root}, but the group has {group.size()} ranks.")
    for part in parts:
        kind = type(part).__name__
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise UsageError(f"resync takes what has state_dict and load_state_dict, not {kind}.")
        if is_zero(part) or isinstance(part, DistributedDataParallel):
            if part.process_group is not group:
                raise UsageError(f"This {kind} is on another group.")
        elif isinstance(part, torch.nn.Module) and any(
            isinstance(inner, DistributedDataParallel) for inner in part.modules()
        ):
            raise UsageError(f"Give resync the DistributedDataParallel inside this {kind}.")
        if is_zero(part) and private.zero_overlaps_with_ddp(part):
            raise UsageError("With overlap_with_ddp, make DDP and the optimizer anew instead.")


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for each in optimizer.param_groups for parameter in each["params"]]


def _replicated(part: Any) -> list[torch.Tensor]:
    if isinstance(part, DistributedDataParallel):
        return private.replicated_tensors(part)
    return _parameters(part) if is_zero(part) else []


def _fetch_shard(group: "ProcessGroup", zero: Any, source: int, veterans: list[int]) -> Step:
    """Copies each parameter's state to its new owner, and gives the step that installs it."""
    parameters = _parameters(zero)
    places = {parameter: place for place, parameter in enumerate(parameters)}
    shards = private.zero_shards(zero, group.size())
    owners = {places[parameter]: rank for rank, shard in enumerate(shards) for parameter in shard}
    held = {places[p]: zero.optim.state.get(p, {}) for p in _parameters(zero.optim)}
    settings = [{k: v for k, v in each.items() if k != "params"} for each in zero.param_groups]
    has_state = {place: bool(state) for place, state in held.items()}
    reports = group.allgather_object((has_state, settings)).result()

    holders = {place: rank for rank in reversed(veterans) for place in reports[rank][0]}
    states = {place: held[place] for place, rank in holders.items() if rank == group.rank()}
    for holder in veterans:
        moving = [p for p, rank in holders.items() if rank == holder != owners[p]]
        if moving:
            own = {place: held[place] for place in moving} if holder == group.rank() else None
            arrived = group.broadcast_object(own, holder).result()
            states.update({p: arrived[p] for p in moving if owners[p] == group.rank()})

    lost = [place for place, p in enumerate(parameters) if p.requires_grad and place not in holders]
    if lost and (not holders or any(any(reports[rank][0].values()) for rank in veterans)):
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
        private.reshard_zero(zero, rank, size)
        for parameter in shards[rank]:
            if state := states.get(places[parameter]):
                zero.optim.state[parameter] = {k: _beside(v, parameter) for k, v in state.items()}
        replicas.mark_current(zero)

    return reshard


def _beside(value: object, parameter: torch.Tensor) -> object:
    """Step counters stay where they are, as torch keeps them on the CPU."""
    return value.to(parameter.device) if isinstance(value, torch.Tensor) and value.dim() else value
