"""Chooses the workers that keep a copy of each snapshot."""

import functools
from collections import Counter, defaultdict

# Where a worker runs, from the widest failure domain to the narrowest: its machine, then its host,
# of which a machine has one for each network namespace.
Place = tuple[object, ...]


@functools.lru_cache(maxsize=4)  # Each step asks the same as the one before it.
def choose_keepers(
    holdings: tuple[tuple[str, ...], ...],
    places: tuple[Place, ...],
    leaving: frozenset[int],
    copies: int,
) -> dict[str, tuple[int, list[int]]]:
    """For each snapshot that needs more copies: the rank that sends it, and those that keep it.

    `holdings` and `places` are by rank. A snapshot has enough once the ranks that stay hold it in
    `copies` domains of each kind, or in all that there are.
    """
    size, holders = len(places), defaultdict[str, list[int]](list)
    for rank, keys in enumerate(holdings):
        for key in keys:
            holders[key].append(rank)
    # The machine, the host and the worker itself.
    domains = {
        rank: [(*place, rank)[: depth + 1] for depth in range(len(place) + 1)]
        for rank, place in enumerate(places)
        if rank not in leaving
    }
    required = [min(copies, len(set(kind))) for kind in zip(*domains.values(), strict=True)]
    load, moves = Counter[int](), dict[str, tuple[int, list[int]]]()
    for key, (sender, *others) in holders.items():
        covered = {each for rank in (sender, *others) for each in domains.get(rank, ())}
        while any(Counter(map(len, covered))[d] < n for d, n in enumerate(required, 1)):
            *_, keeper = min(
                ([each in covered for each in own], load[rank], (rank - sender) % size, rank)
                for rank, own in domains.items()
            )
            covered.update(domains[keeper])
            load[keeper] += 1
            moves.setdefault(key, (sender, []))[1].append(keeper)
    return moves
