"""Chooses who sends what. It communicates nothing, and touches no tensor.

Each rank chooses a holder for every byte that it wants, and then asks those holders.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from pgsdk._common.errors import MismatchError
from pgsdk._common.text import printable
from pgsdk._reshard import boxes
from pgsdk._reshard.boxes import Box
from pgsdk._reshard.catalog import Boxes, Bundle, Catalog
from pgsdk._reshard.slices import Spec

# These are set by benchmarks/reshard.py.
MAX_MESSAGE_BYTES = 2 << 20
# Smaller boxes are packed together, and are not split among their holders.
_MIN_MESSAGE_BYTES = 64 << 10

# A box of some of a bundle's tensors: the bundle's number, the box, and the dtype that travels. The
# box has a first dimension more than the tensors, along which their names lie. It is plain data.
Piece = tuple[int, Box, torch.dtype | None]
Requests = dict[int, list[Piece]]  # By peer.


class Message(NamedTuple):
    """The same box of each of the named tensors. With no dtype, it carries plain values."""

    sender: int
    receiver: int
    names: Sequence[str]
    box: Box
    dtype: torch.dtype | None


def choose_holders(catalog: Catalog, rank: int, wanted: Sequence[Boxes]) -> Requests:
    """What `rank` asks of each holder, itself included. `wanted` is as in its `Layout`."""
    requests = defaultdict[int, list[Piece]](list)
    load = defaultdict[int, int](int)
    for number, bundle in enumerate(catalog.bundles):
        if (found := catalog.wanted_by(rank, bundle)) is None:
            continue
        kind, spec = found
        dtype = _travelling_dtype(catalog, bundle, rank, spec)
        for cell, holders in _cover(catalog, bundle, rank, wanted[kind]):
            stack = ((0, len(bundle.names)), *cell)
            if rank in holders or dtype is None:
                requests[rank if rank in holders else min(holders)].append((number, stack, dtype))
                continue
            for holder, part in _share(stack, dtype.itemsize, holders, rank, load):
                requests[holder].append((number, part, dtype))
    return dict(requests)


def _travelling_dtype(catalog: Catalog, bundle: Bundle, rank: int, own: Spec) -> torch.dtype | None:
    """Raises unless the sources fit each other and the target."""
    name = repr(printable(bundle.names[0]))
    if not bundle.sources:
        raise MismatchError(f"rank {rank} wants {name}, but no rank has it.", [rank])
    (holder, spec), *others = catalog.sources(bundle)
    for other, other_spec in others:
        if other_spec != spec:
            raise MismatchError(
                f"{name} is {spec} in the source of rank {holder}, but {other_spec} in that of "
                f"rank {other}.",
                sorted({holder, other}),
            )
    if spec == own:
        return spec.dtype
    floats = [each for each in (spec.dtype, own.dtype) if each and each.is_floating_point]
    if spec.shape != own.shape or len(floats) != 2:
        raise MismatchError(
            f"{name} is {spec} in the source of rank {holder}, but {own} in the target of rank "
            f"{rank}. The shapes must be the same, and only a float dtype may become another.",
            sorted({holder, rank}),
        )
    return min(floats, key=lambda each: each.itemsize)


def _cover(
    catalog: Catalog, bundle: Bundle, rank: int, wanted: Boxes
) -> Iterator[tuple[Box, list[int]]]:
    """Parts that make up the wanted boxes, each with the ranks that hold all of it."""
    holders = catalog.holders(bundle) if wanted else {}
    own = [box for box, ranks in holders.items() if rank in ranks]
    for box in wanted:
        if any(boxes.index_within(held, box) is not None for held in own):
            yield box, [rank]
            continue
        for cell, ranks in boxes.cells(box, holders).items():
            if not ranks:
                raise MismatchError(
                    f"rank {rank} wants {boxes.in_words(cell)} of {printable(bundle.names[0])!r}, "
                    "but no rank has that part.",
                    [rank],
                )
            yield cell, ranks


def _share(
    stack: Box, itemsize: int, holders: list[int], rank: int, load: dict[int, int]
) -> Iterator[tuple[int, Box]]:
    """Spreads `stack` over its holders, starting with those that `rank` has asked least of."""
    parts = [stack]
    if len(holders) > 1:
        # Ranks that want the same bytes start at different holders.
        first = rank % len(holders)
        holders = sorted(holders[first:] + holders[:first], key=load.__getitem__)
        count = min(len(holders), boxes.volume(stack) * itemsize // _MIN_MESSAGE_BYTES)
        parts = boxes.split(stack, max(1, count))
    for holder, part in zip(holders, parts, strict=False):
        load[holder] += boxes.volume(part) * itemsize
        yield holder, part


def schedule(
    catalog: Catalog, rank: int, size: int, incoming: Requests, outgoing: Mapping[int, list[Piece]]
) -> list[Message]:
    """This rank's messages, in an order that is part of one order of all ranks' messages.

    The earliest unfinished message of all has therefore been started at both of its ends, however
    few each rank has under way at once, and so the ranks never wait for each other in a circle.
    """
    pairs = {(sender, rank): pieces for sender, pieces in incoming.items()}
    pairs |= {(rank, receiver): pieces for receiver, pieces in outgoing.items()}
    # Each rank turns to its nearest peers first, so that they do not all send to the same one.
    order = sorted(pairs, key=lambda pair: ((pair[1] - pair[0]) % size, pair[0]))
    queues = [_messages(catalog, *pair, pairs[pair]) for pair in order]
    return [message for turn in itertools.zip_longest(*queues) for message in turn if message]


def _messages(catalog: Catalog, sender: int, receiver: int, pieces: list[Piece]) -> list[Message]:
    messages = []
    for number, stack, dtype in pieces:
        names, elements = catalog.bundles[number].names, boxes.volume(stack[1:])
        itemsize = dtype.itemsize if dtype else 1
        limit = MAX_MESSAGE_BYTES // itemsize
        if elements * itemsize >= _MIN_MESSAGE_BYTES:
            limit = min(limit, elements)  # A message of one tensor needs no packing.
        for chunk in boxes.chunks(stack, limit):
            messages.append(Message(sender, receiver, names[slice(*chunk[0])], chunk[1:], dtype))
    return messages
