"""The results as a table, and as JSON."""

import json
import os
import platform
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

import torch

from pgsdk._bench.launch import open_mpi
from pgsdk._bench.plan import Plan, Row, format_size, library_names
from pgsdk._bench.targets import ratios, verdicts

FORMAT_VERSION = 1
# With fewer calls than this, the 99th percentile is simply the slowest one.
ENOUGH_FOR_P99 = 100
MARKS = {True: "met", False: "MISSED", None: "not run"}


class Table:
    """Prints the heading when made, and each row as it comes."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._names = library_names(plan.peers)
        self._outcomes: list[bool | None] = []
        self._few_calls = False
        versions = ", ".join(f"{name} {v}" for name, v in _versions(plan).items() if v)
        print(f"{_cpu_model()}, {len(plan.cpus)} cores; {versions}")
        print(f"{plan.dtype}, transport {plan.transport}, {plan.seconds:g} s a row.")
        print("Microseconds for a call plus its wait, each call taken on its slowest rank.")
        if plan.peers:
            print("Ratio: that library's median over pgsdk's. Above 1, pgsdk is faster.")
        if "mpi" in plan.peers:
            print("mpi is the blocking call; mpi-nb is the nonblocking call plus its wait.")
        titles = (f"{f' {name} ':-^{17 if name == 'pgsdk' else 24}}" for name in self._names)
        print(f"\n{'':29}" + "  ".join(titles))
        cells = [("median", "p99 ", "ratio")] * len(self._names)
        self._print("op", "ranks", "size", cells, "target")

    def add(self, row: Row) -> None:
        cells = []
        for name in self._names:
            timing = row["timings"][name]
            few = timing["calls"] < ENOUGH_FOR_P99
            self._few_calls |= few
            p99 = _number(timing["p99_us"]) + ("*" if few else " ")
            ratio = "" if name == "pgsdk" else _number(ratios(row)[name]) + "x"
            cells.append((_number(timing["median_us"]), p99, ratio))
        judged = verdicts(self._plan, row)
        self._outcomes += [verdict["met"] for verdict in judged.values()]
        marks = (f"{v['target']:g}x {name} {MARKS[v['met']]}" for name, v in judged.items())
        size = format_size(row["bytes"]) if row["bytes"] else "-"
        self._print(row["op"], str(row["ranks"]), size, cells, ", ".join(marks))

    def finish(self) -> None:
        print()
        if self._few_calls:
            print(f"* The slowest of fewer than {ENOUGH_FOR_P99} calls. Raise --seconds for more.")
        if self._outcomes:
            counts = ((self._outcomes.count(key), mark.lower()) for key, mark in MARKS.items())
            print("Targets: " + ", ".join(f"{n} {mark}" for n, mark in counts if n) + ".")
        print("Every library's results matched the expected values.", flush=True)

    @staticmethod
    def _print(op: str, ranks: str, size: str, cells: list[tuple[str, str, str]], end: str) -> None:
        (median, p99, _), *peers = cells
        columns = [f"{op:<14}{ranks:>5}{size:>9} {median:>8}{p99:>9}"]
        columns += [f"{median:>8}{p99:>9}{ratio:>7}" for median, p99, ratio in peers]
        print("  ".join([*columns, end]).rstrip(), flush=True)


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
            "peers": plan.peers,
            "seconds": plan.seconds,
        },
        "rows": [{**row, "ratios": ratios(row), "targets": verdicts(plan, row)} for row in rows],
    }
    return json.dumps(document, indent=2) + "\n"


def _number(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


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
    if "mpi" in plan.peers and (mpi := open_mpi()):
        versions |= {"openmpi": mpi.version, "mpi4py": _installed("mpi4py")}
    return versions


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:  # Run from a checkout.
        return None
