"""The speeds that pgsdk aims for on plain float32 tensors, as multiples of its peers' speeds."""

import itertools
import math
import statistics
from typing import TypedDict

from pgsdk._cli.bench.plan import MPIS, UNITS, Plan, Row

KIB, MIB = UNITS["KiB"], UNITS["MiB"]
# These are never slower than the faster MPI, and beat it by this in the geometric mean over sizes.
RACED_WITH_MPI = ("allreduce", "allgather", "reduce_scatter", "broadcast", "alltoall", "sendrecv")
MEAN_OVER_MPI = 2.0
# allreduce alone: the smallest size, the largest, the peer and the multiple.
TWO_RANKS = (
    (4, KIB, "gloo", 100.0),
    (16 * KIB, MIB, "gloo", 20.0),
    (16 * KIB, MIB, "openmpi", 1.5),
    (16 * MIB, 128 * MIB, "gloo", 3.0),
    (16 * MIB, 128 * MIB, "openmpi", 1.3),
)
TWO_RANKS_PER_CORE = ((0, math.inf, "gloo", 3.0),)
OVER_TCP = (
    (0, 16 * KIB, "gloo", 10.0),
    (16 * MIB, math.inf, "gloo", 1.5),
    (0, math.inf, "openmpi", 1.0),
)


class Verdict(TypedDict):
    target: float
    met: bool | None  # None where that library was not run.


class Sweep(TypedDict):
    """One operation at every size, against the faster MPI. None where there is no target."""

    op: str
    ranks: int
    ratios: list[float]
    mean: float
    never_slower: bool | None
    mean_met: bool | None


def verdicts(plan: Plan, row: Row) -> dict[str, Verdict]:
    """How the row stands against each peer that it has a target for."""
    targets = _allreduce_targets(plan, row) if row["op"] == "allreduce" else {}
    if _raced_with_mpi(plan, row["op"]):
        targets["mpi"] = 1.0
    measured = {**row["ratios"], "mpi": _against_mpi(row)}
    return {
        name: Verdict(target=target, met=None if (r := measured.get(name)) is None else r >= target)
        for name, target in targets.items()
    }


def sweeps(plan: Plan, rows: list[Row]) -> list[Sweep]:
    found = []
    for (op, ranks), same in itertools.groupby(rows, lambda row: (row["op"], row["ranks"])):
        ratios = [ratio for row in same if (ratio := _against_mpi(row)) is not None]
        if len(ratios) > 1:
            mean, judged = statistics.geometric_mean(ratios), _raced_with_mpi(plan, op)
            sweep = Sweep(
                op=op,
                ranks=ranks,
                ratios=ratios,
                mean=mean,
                never_slower=min(ratios) >= 1 if judged else None,
                mean_met=mean >= MEAN_OVER_MPI if judged else None,
            )
            found.append(sweep)
    return found


def _against_mpi(row: Row) -> float | None:
    return min((ratio for name, ratio in row["ratios"].items() if name in MPIS), default=None)


def _has_targets(plan: Plan) -> bool:
    return (plan.dtype, plan.tensors) == ("float32", "plain")


def _raced_with_mpi(plan: Plan, op: str) -> bool:
    return _has_targets(plan) and plan.transport == "auto" and op in RACED_WITH_MPI


def _allreduce_targets(plan: Plan, row: Row) -> dict[str, float]:
    ranges: tuple[tuple[float, float, str, float], ...] = ()
    if not _has_targets(plan):
        return {}
    if plan.transport == "tcp":
        ranges = OVER_TCP
    elif row["ranks"] == 2 * len(plan.cpus):
        ranges = TWO_RANKS_PER_CORE
    elif row["ranks"] == 2:
        ranges = TWO_RANKS
    return {peer: multiple for low, high, peer, multiple in ranges if low <= row["bytes"] <= high}
