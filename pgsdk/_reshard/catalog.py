"""What every rank has and wants, in a form that stays small for many tensors and many ranks.

A model has many tensors but few shapes. So a rank sorts its entries into kinds, which have one spec
and the same boxes. Its outline gives each name's kind, and is the same on many ranks, so each
outline travels once. Only the boxes of each kind travel for every rank.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pgsdk._reshard.boxes import Box
from pgsdk._reshard.entries import Entries
from pgsdk._reshard.slices import Spec

Boxes = tuple[Box, ...]
# The names of one side, the kind of each name, and the spec of each kind. It is plain data.
Side = tuple[list[str], list[int], list[tuple[Any, ...]]]
Outline = tuple[Side, Side]

VALUE = Spec((), None)


def digest(data: object) -> bytes:
    return hashlib.blake2b(ascii(data).encode(), digest_size=16).digest()


class Layout(NamedTuple):
    """One rank's call, without its data."""

    outline: Outline
    held: list[Boxes]  # By kind of the source.
    wanted: list[Boxes]  # By kind of the target.

    @classmethod
    def of(cls, source: Entries, target: Entries) -> "Layout":
        (has, held), (wants, wanted) = _sort_into_kinds(source), _sort_into_kinds(target)
        return cls((has, wants), held, wanted)


def _sort_into_kinds(entries: Entries) -> tuple[Side, list[Boxes]]:
    described: dict[str, tuple[Spec, Boxes]] = dict.fromkeys(entries.values, (VALUE, ((),)))
    for name, (spec, parts) in entries.tensors.items():
        described[name] = spec, tuple(box for box, _ in parts)
    kinds: dict[tuple[Spec, Boxes], int] = {}
    names = sorted(described)
    numbers = [kinds.setdefault(described[name], len(kinds)) for name in names]
    return (names, numbers, [tuple(spec) for spec, _ in kinds]), [boxes for _, boxes in kinds]


class Bundle(NamedTuple):
    """Names that lie alike on every rank, so that one plan serves them all."""

    names: list[str]
    sources: dict[bytes, int]  # Their kind in each outline that has them.
    targets: dict[bytes, int]  # Their kind in each outline that wants them.


class Catalog:
    """It is the same on all ranks. Outlines are known by their digests."""

    def __init__(
        self, outlines: Mapping[bytes, Outline], ranks: Sequence[tuple[bytes, list[Boxes]]]
    ) -> None:
        """`ranks` has each rank's outline, and the boxes that it holds."""
        self._outlines, self._ranks = outlines, ranks
        self._ranks_with = defaultdict[bytes, list[int]](list)
        for rank, (outline, _) in enumerate(ranks):
            self._ranks_with[outline].append(rank)
        places = defaultdict[str, tuple[list[Any], list[Any]]](lambda: ([], []))
        for outline in self._ranks_with:
            for side, (names, kinds, _) in enumerate(outlines[outline]):
                for name, kind in zip(names, kinds, strict=True):
                    places[name][side].append((outline, kind))
        alike = defaultdict[Any, list[str]](list)
        for name, (sources, targets) in places.items():
            if targets:
                alike[tuple(sources), tuple(targets)].append(name)
        self.bundles = [Bundle(names, *map(dict, place)) for place, names in alike.items()]

    def wanted_by(self, rank: int, bundle: Bundle) -> tuple[int, Spec] | None:
        """The bundle's kind in that rank's target, and its spec there."""
        outline = self._ranks[rank][0]
        kind = bundle.targets.get(outline)
        return None if kind is None else (kind, Spec(*self._outlines[outline][1][2][kind]))

    def sources(self, bundle: Bundle) -> Iterator[tuple[int, Spec]]:
        """Each spec that a source gives the bundle, with a rank that does."""
        for outline, kind in bundle.sources.items():
            yield self._ranks_with[outline][0], Spec(*self._outlines[outline][0][2][kind])

    def holders(self, bundle: Bundle) -> dict[Box, list[int]]:
        found = defaultdict[Box, list[int]](list)
        for outline, kind in bundle.sources.items():
            for rank in self._ranks_with[outline]:
                for box in self._ranks[rank][1][kind]:
                    found[box].append(rank)
        return found
