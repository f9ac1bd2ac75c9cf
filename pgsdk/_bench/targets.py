"""The speeds that pgsdk's float32 allreduce aims for, as multiples of its peers' speeds."""

from typing import TypedDict

from pgsdk._bench.plan import UNITS, Plan, Row

KIB, MIB = UNITS["KiB"], UNITS["MiB"]
TWO_RANKS = (
    (4, KIB, {"gloo": 100.0, "mpi-nb": 1.0}),
    (16 * KIB, MIB, {"gloo": 20.0, "mpi": 1.5}),
    (16 * MIB, 128 * MIB, {"gloo": 3.0, "mpi": 1.3}),
)
TWO_RANKS_PER_CORE = {"gloo": 3.0}


class Verdict(TypedDict):
    target: float
    met: bool | None  # None where that library was not run.


def ratios(row: Row) -> dict[str, float]:
    """Each peer's median over pgsdk's: above 1, pgsdk is faster."""
    ours = row["timings"]["pgsdk"]["median_us"]
    return {name: t["median_us"] / ours for name, t in row["timings"].items() if name != "pgsdk"}


def verdicts(plan: Plan, row: Row) -> dict[str, Verdict]:
    """How the row stands against each peer that it has a target for."""
    targets: dict[str, float] = {}
    if (row["op"], plan.dtype, plan.transport) == ("allreduce", "float32", "auto"):
        if row["ranks"] == 2 * len(plan.cpus):
            targets = TWO_RANKS_PER_CORE
        elif row["ranks"] == 2:
            targets = next((t for low, high, t in TWO_RANKS if low <= row["bytes"] <= high), {})
    measured = ratios(row)
    return {
        name: Verdict(target=target, met=measured[name] >= target if name in measured else None)
        for name, target in targets.items()
    }
