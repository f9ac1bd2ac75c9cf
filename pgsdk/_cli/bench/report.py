"""The results as tables, and as JSON."""

import itertools
import json
import os
import platform
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean
from typing import TypedDict

import torch

from pgsdk._cli.bench import launchers
from pgsdk._cli.bench.markdown import Markdown, number, times
from pgsdk._cli.bench.plan import LAUNCHED, MPIS, TITLES, Plan, Row, format_size

FORMAT_VERSION = 2
# With fewer calls than this, the 99th percentile is simply the slowest one.
ENOUGH_FOR_P99 = 100


class Sweep(TypedDict):
    """The ratios of one operation to the faster MPI, at every size, and their geometric mean."""

    op: str
    ranks: int
    ratios: list[float]
    mean: float


class Table:
    """Prints the heading when made, and each row as it comes."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        versions = ", ".join(f"{name} {v}" for name, v in _versions(plan).items() if v)
        print(f"{_cpu_model()}, {len(plan.cpus)} cores; {versions}")
        print(
            f"{plan.dtype}, transport {plan.transport}, {plan.tensors} tensors, "
            f"{plan.calls} calls, {plan.seconds:g} s a row."
        )
        print("Microseconds for a call plus its wait, each call taken on its slowest rank.")
        if plan.peers:
            print("Ratio: that library's median over pgsdk's. Above 1, pgsdk is faster.")
        if set(plan.peers) & set(MPIS):
            print("Each MPI counts in its fastest form: (b)locking, (n)onblocking or (p)ersistent.")
        self._table = Markdown(
            {"Operation": -14, "Ranks": 5, "Size": 7, "Median µs": 9, "p99 µs": 8}
            | {TITLES[peer]: 8 for peer in plan.peers}
        )

    def add(self, row: Row) -> None:
        ours = row["timings"]["pgsdk"]
        peers = [
            f"{times(row['ratios'][peer])} {row['timings'][peer]['form'][:1]}".strip()
            if peer in row["ratios"]
            else ""
            for peer in self._plan.peers
        ]
        self._table.add(
            row["op"],
            row["ranks"],
            format_size(row["bytes"]) if row["bytes"] else "",
            number(ours["median_us"]),
            number(ours["p99_us"]) + ("*" if ours["calls"] < ENOUGH_FOR_P99 else ""),
            *peers,
        )

    def finish(self, rows: list[Row]) -> None:
        if any(row["timings"]["pgsdk"]["calls"] < ENOUGH_FOR_P99 for row in rows):
            print(f"\nA p99 with * is the slowest of under {ENOUGH_FOR_P99} calls.")
        if found := sweeps(rows):
            self._print_sweeps(found)
        print("\nEvery library's results matched the expected values.", flush=True)

    def _print_sweeps(self, found: list[Sweep]) -> None:
        names = [TITLES[peer] for peer in self._plan.peers if peer in MPIS]
        print(f"\nThe ratio to {'the faster of ' if names[1:] else ''}{' and '.join(names)}:")
        table = Markdown(
            {"Operation": -14, "Ranks": 5}
            | {format_size(size): 6 for size in self._plan.sizes}
            | {"Geometric mean": 6}
        )
        for sweep in found:
            table.add(sweep["op"], sweep["ranks"], *map(times, [*sweep["ratios"], sweep["mean"]]))


def ratio_to_mpi(row: Row) -> float | None:
    """The row's ratio to the faster MPI, or None if no MPI was run."""
    return min((ratio for name, ratio in row["ratios"].items() if name in MPIS), default=None)


def sweeps(rows: list[Row]) -> list[Sweep]:
    found = []
    for (op, ranks), same in itertools.groupby(rows, lambda row: (row["op"], row["ranks"])):
        ratios = [ratio for row in same if (ratio := ratio_to_mpi(row)) is not None]
        if len(ratios) > 1:
            found.append(Sweep(op=op, ranks=ranks, ratios=ratios, mean=geometric_mean(ratios)))
    return found


def to_json(plan: Plan, rows: list[Row]) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "machine": {
            "cpu": _cpu_model(),
            "cores": len(plan.cpus),
            "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            "platform": platform.platform(),
        },
        "versions": _versions(plan),
        "settings": {
            "dtype": plan.dtype,
            "transport": plan.transport,
            "tensors": plan.tensors,
            "peers": plan.peers,
            "seconds": plan.seconds,
        }
        | ({"calls": plan.calls} if plan.calls != "plain" else {}),
        # The format has fields for verdicts, which benchmarks/targets.py fills in.
        "rows": [{**row, "targets": {}} for row in rows],
        "sweeps": [{**sweep, "never_slower": None, "mean_met": None} for sweep in sweeps(rows)],
    }
    return json.dumps(document, indent=2) + "\n"


def _cpu_model() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _versions(plan: Plan) -> dict[str, str | None]:
    """Gloo is built into torch, and has no version of its own."""
    versions = {
        "pgsdk": _installed("pgsdk-torch"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if set(plan.peers) & set(MPIS):
        versions["mpi4py"] = _installed("mpi4py")
    for peer in plan.peers:
        if peer in LAUNCHED and (launcher := launchers.find(peer)):
            versions[peer] = launcher.version
        elif peer == "deepspeed":
            versions[peer] = _installed(peer)
    return versions


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:  # Run from a checkout.
        return None
