"""Works out who is in a subgroup, for `subgroup`, `split` and `grid`."""

import math
import secrets
from collections.abc import Iterable, Mapping, Set

import torch

from pgsdk._common.errors import MismatchError, UsageError
from pgsdk._group.membership import Membership, Selection
from pgsdk._group.progress import Progress
from pgsdk._native import Group
from pgsdk._settings import Settings, checked_integer

_INT64 = range(-(1 << 63), 1 << 63)
# Distinguishes a `split` from another allgather of the same shape.
_SPLIT_MARK = int.from_bytes(b"pg.split", "little")


def by_ranks(parent: Membership, ranks: Iterable[int]) -> Selection:
    own, size = parent.rank, parent.size
    if isinstance(ranks, str | bytes | Set | Mapping) or not isinstance(ranks, Iterable):
        raise UsageError(f"ranks must be a list, in the new order, not {type(ranks).__name__}.")
    chosen: dict[int, None] = {}
    for given in ranks:
        if not 0 <= (rank := checked_integer("each rank", given)) < size:
            raise UsageError(f"ranks holds {rank}, but the ranks are 0 to {size - 1}.")
        if rank in chosen:
            raise UsageError(f"ranks holds {rank} twice.")
        chosen[rank] = None
    if own not in chosen:
        raise UsageError(f"ranks lacks this rank, {own}. Only the members call subgroup().")
    return Selection(tuple(chosen), "subgroup")


def by_color(
    group: Group,
    parent: Membership,
    progress: Progress,
    color: object,
    key: object,
    settings: Settings,
) -> Selection | None:
    """Gathers every rank's color. A retry reuses the allgather that the failed call issued."""
    own = parent.rank
    choice = [0, 0] if color is None else [1, _checked_int64("color", color)]
    order = own if key is None else _checked_int64("key", key)
    row = torch.tensor([_SPLIT_MARK, *choice, order, secrets.randbits(63)], device="cpu")
    table = progress.once("table", row.new_empty, (parent.size, len(row)))
    call = choice, order, settings.backend
    if not progress.has("work"):
        progress.forget("call")
    first_call = progress.once("call", lambda: call)
    progress.once("work", group._allgather_natively, table, row, settings.timeout).wait()
    if call != first_call:
        raise UsageError(
            "An earlier split() was cut short after it had told the other ranks. Call it again "
            "with the same color, key and backend."
        )
    rows = table.tolist()
    if others := [rank for rank, other in enumerate(rows) if other[0] != _SPLIT_MARK]:
        group.abort()
        raise MismatchError(
            f"rank {own} called split(), but rank {others[0]} called allgather. "
            f"Every rank must call split().{parent.legend(others)}",
            others,
        )
    if color is None:
        return None
    members = sorted((other[3], rank) for rank, other in enumerate(rows) if other[1:3] == choice)
    return Selection(tuple(rank for _, rank in members), f"split {rows[0][4]}")


def by_axes(parent: Membership, axes: Mapping[str, int]) -> dict[str, Selection]:
    own, sizes = parent.rank, sizes_of_axes("grid", axes, parent.size)
    selections, stride = {}, parent.size
    for axis, size in sizes.items():
        stride //= size
        first = own - (own // stride % size) * stride
        ranks = tuple(range(first, first + size * stride, stride))
        selections[axis] = Selection(ranks, f"grid {sizes}", axis)
    return selections


def sizes_of_axes(method: str, axes: Mapping[str, int], total: int) -> dict[str, int]:
    sizes = {axis: checked_integer(f"the size of {axis!r}", size) for axis, size in axes.items()}
    call = f"{method}(" + ", ".join(f"{axis}={size}" for axis, size in sizes.items()) + ")"
    known = [size for size in sizes.values() if size != -1]
    if not sizes or min(known, default=1) < 1 or len(known) < len(sizes) - 1:
        raise UsageError(f"{call} needs named sizes of 1 or more, of which one may be -1.")
    product = math.prod(known)
    if total % product or (len(known) == len(sizes) and product != total):
        raise UsageError(f"{call} does not fit: the sizes must multiply to the {total} ranks.")
    return {axis: total // product if size == -1 else size for axis, size in sizes.items()}


def _checked_int64(name: str, value: object) -> int:
    """A truth value counts as 0 or 1, as in `split(rank < 2)`."""
    if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
        return int(bool(value))
    if (number := checked_integer(name, value)) not in _INT64:
        raise UsageError(f"{name} is {number}, but must fit in 64 bits.")
    return number
