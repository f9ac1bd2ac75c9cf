"""The results as tables, and as JSON."""

import json
import os
import platform
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

import torch

from pgsdk._cli.bench import launchers
from pgsdk._cli.bench.markdown import MARKS, Markdown, number, times
from pgsdk._cli.bench.plan import LAUNCHED, MPIS, TITLES, Plan, Row, format_size
from pgsdk._cli.bench.targets import MEAN_OVER_MPI, Sweep, sweeps, verdicts

FORMAT_VERSION = 2
# With fewer calls than this, the 99th percentile is simply the slowest one.
ENOUGH_FOR_P99 = 100


class Table:
    """Prints the heading when made, and each row as it comes."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._outcomes: list[bool | None] = []
        versions = ", ".join(f"{name} {v}" for name, v in _versions(plan).items() if v)
        print(f"{_cpu_model()}, {len(plan.cpus)} cores; {versions}")
        print(
            f"{plan.dtype}, transport {plan.transport}, {plan.tensors} tensors, "
            f"{plan.seconds:g} s a row."
        )
        print("Microseconds for a call plus its wait, each call taken on its slowest rank.")
        if plan.peers:
            print("Ratio: that library's median over pgsdk's. Above 1, pgsdk is faster.")
        if set(plan.peers) & set(MPIS):
            print("Each MPI counts in its fastest form: (b)locking, (n)onblocking or (p)ersistent.")
        self._table = Markdown(
            {"Operation": -14, "Ranks": 5, "Size": 7, "Median µs": 9, "p99 µs": 8}
            | {TITLES[peer]: 8 for peer in plan.peers}
            | {"Targets": 0}
        )

    def add(self, row: Row) -> None:
        ours = row["timings"]["pgsdk"]
        peers = [
            f"{times(row['ratios'][peer])} {row['timings'][peer]['form'][:1]}".strip()
            if peer in row["ratios"]
            else ""
            for peer in self._plan.peers
        ]
        judged = verdicts(self._plan, row)
        self._outcomes += [verdict["met"] for verdict in judged.values()]
        marks = (f"{v['target']:g}× {TITLES[name]} {MARKS[v['met']]}" for name, v in judged.items())
        self._table.add(
            row["op"],
            row["ranks"],
            format_size(row["bytes"]) if row["bytes"] else "",
            number(ours["median_us"]),
            number(ours["p99_us"]) + ("*" if ours["calls"] < ENOUGH_FOR_P99 else ""),
            *peers,
            ", ".join(marks),
        )

    def finish(self, rows: list[Row]) -> None:
        if any(row["timings"]["pgsdk"]["calls"] < ENOUGH_FOR_P99 for row in rows):
            print(f"\nA p99 with * is the slowest of under {ENOUGH_FOR_P99} calls.")
        if found := sweeps(self._plan, rows):
            self._print_sweeps(found)
        print()
        if self._outcomes:
            counts = ((self._outcomes.count(key), mark.strip("*")) for key, mark in MARKS.items())
            print("Targets: " + ", ".join(f"{n} {mark}" for n, mark in counts if n) + ".")
        print("Every library's results matched the expected values.", flush=True)

    def _print_sweeps(self, found: list[Sweep]) -> None:
        names = [TITLES[peer] for peer in self._plan.peers if peer in MPIS]
        print(f"\nThe ratio to {'the faster of ' if names[1:] else ''}{' and '.join(names)}:")
        table = Markdown(
            {"Operation": -14, "Ranks": 5}
            | {format_size(size): 6 for size in self._plan.sizes}
            | {"Geometric mean": 6, "Never slower": -10, f"Mean {MEAN_OVER_MPI:g}×": -10}
        )
        for sweep in found:
            outcomes = sweep["never_slower"], sweep["mean_met"]
            marks = ["" if met is None else MARKS[met] for met in outcomes]
            figures = map(times, [*sweep["ratios"], sweep["mean"]])
            table.add(sweep["op"], sweep["ranks"], *figures, *marks)
            if sweep["mean_met"] is not None:
                self._outcomes.append(sweep["mean_met"])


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
        },
        "rows": [{**row, "targets": verdicts(plan, row)} for row in rows],
        "sweeps": sweeps(plan, rows),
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
