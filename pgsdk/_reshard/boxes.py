"""Boxes: the rectangular parts of a tensor."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

# The start and the stop along each dimension. That of a 0-d tensor is empty, and has one element.
Box = tuple[tuple[int, int], ...]

# With this many rows for each part, the parts differ by an eighth at most.
_EVEN_ENOUGH = 8


def box_at(offsets: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple((start, start + extent) for start, extent in zip(offsets, shape, strict=True))


def extents(box: Box) -> list[int]:
    return [stop - start for start, stop in box]


def volume(box: Box) -> int:
    return math.prod(extents(box))


def in_words(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def intersection(first: Box, second: Box) -> Box | None:
    shared = []
    for (start, stop), (other_start, other_stop) in zip(first, second, strict=True):
        if start >= other_stop or other_start >= stop:
            return None
        shared.append((max(start, other_start), min(stop, other_stop)))
    return tuple(shared)


def index_within(outer: Box, inner: Box) -> tuple[slice, ...] | None:
    """What selects `inner` from a tensor that holds `outer`, or None unless it holds all of it."""
    index = []
    for (origin, end), (start, stop) in zip(outer, inner, strict=True):
        if start < origin or stop > end:
            return None
        index.append(slice(start - origin, stop - origin))
    return tuple(index)


def cells(box: Box, holders: Mapping[Box, Sequence[int]]) -> dict[Box, list[int]]:
    """Cuts `box` along the edges of the held boxes, and gives the ranks that hold each cell."""
    parts = [
        (part, ranks)
        for held, ranks in holders.items()
        if (part := intersection(box, held)) is not None
    ]
    edges = [
        sorted({*bounds, *(edge for part, _ in parts for edge in part[dimension])})
        for dimension, bounds in enumerate(box)
    ]
    found: dict[Box, list[int]] = {
        cell: [] for cell in itertools.product(*map(itertools.pairwise, edges))
    }
    for part, ranks in parts:
        spans = (
            itertools.pairwise(along[bisect_left(along, start) : bisect_left(along, stop) + 1])
            for along, (start, stop) in zip(edges, part, strict=True)
        )
        for cell in itertools.product(*spans):
            found[cell] += ranks
    return found


def split(box: Box, count: int) -> list[Box]:
    """Up to `count` parts of about one size. Earlier dimensions are cut first, as such parts of a
    contiguous tensor are contiguous too."""
    sizes = extents(box)
    even = (d for d, size in enumerate(sizes) if size % count == 0 or size >= _EVEN_ENOUGH * count)
    dimension = next(even, sizes.index(max(sizes)))
    start, size = box[dimension][0], sizes[dimension]
    edges = sorted({start + size * part // count for part in range(count + 1)})
    return [(*box[:dimension], span, *box[dimension + 1 :]) for span in itertools.pairwise(edges)]


def chunks(box: Box, limit: int) -> Iterator[Box]:
    """Parts of at most `limit` elements, in row-major order."""
    if volume(box) <= limit:
        yield box
        return
    (start, stop), rest = box[0], box[1:]
    rows = max(1, limit // volume(rest))
    for row in range(start, stop, rows):
        for inner in chunks(rest, limit):
            yield ((row, min(row + rows, stop)), *inner)
