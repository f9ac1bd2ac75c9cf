"""Judges the results of `python -m pgsdk bench --json FILE` against the project's speed targets.

The targets are for plain float32 tensors, and are multiples of another library's speed.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from harness import MARKS

from pgsdk._cli.bench.markdown import Markdown, times
from pgsdk._cli.bench.plan import TITLES, UNITS, Row, format_size
from pgsdk._cli.bench.report import FORMAT_VERSION, Sweep, ratio_to_mpi

Results = dict[str, Any]

KIB, MIB = UNITS["KiB"], UNITS["MiB"]
# These should never be slower than the faster MPI, and beat it by this in the geometric mean.
AGAINST_MPI = ("allreduce", "allgather", "reduce_scatter", "broadcast", "alltoall", "sendrecv")
MEAN_OVER_MPI = 2.0
# With this many ranks on a host, the targets are for these sizes, and alltoall need only be level.
MANY_RANKS, MANY_RANKS_FROM = 8, 64 * KIB
PREPARED = {"allreduce": 1.5, "sendrecv": 1.0}  # Against MPI, on 2 ranks and up to 1 KiB.
# The targets of allreduce: the smallest size, the largest, the library and the multiple.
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


def judge(results: Results) -> None:
    """Fills in the verdicts, which `bench` leaves empty. A library that did not run gets None."""
    settings = results["settings"]
    if (settings["dtype"], settings["tensors"]) != ("float32", "plain"):
        return
    against_mpi = AGAINST_MPI if settings["transport"] == "auto" else ()
    for row in results["rows"]:
        targets = allreduce_targets(results, row) if row["op"] == "allreduce" else {}
        many = row["ranks"] >= MANY_RANKS
        if row["op"] in against_mpi and (not many or row["bytes"] >= MANY_RANKS_FROM):
            targets["mpi"] = 1.0
        if many:
            targets.setdefault("gloo", 1.0)
        if settings.get("calls") == "prepared" and row["ranks"] == 2 and row["bytes"] <= KIB:
            targets["mpi"] = PREPARED.get(row["op"], 1.0)
        ratios = {**row["ratios"], "mpi": ratio_to_mpi(row)}
        row["targets"] = {
            name: {"target": goal, "met": None if (r := ratios.get(name)) is None else r >= goal}
            for name, goal in targets.items()
        }
    for sweep in results["sweeps"]:
        if sweep["op"] in against_mpi:
            sweep["never_slower"] = min(sweep["ratios"]) >= 1
            sweep["mean_met"] = sweep["mean"] >= mean_target(sweep)


def mean_target(sweep: Sweep) -> float:
    return 1.0 if sweep["op"] == "alltoall" and sweep["ranks"] >= MANY_RANKS else MEAN_OVER_MPI


def allreduce_targets(results: Results, row: Row) -> dict[str, float]:
    ranges: tuple[tuple[float, float, str, float], ...] = ()
    if results["settings"]["transport"] == "tcp":
        ranges = OVER_TCP
    elif row["ranks"] == 2 * results["machine"]["cores"]:
        ranges = TWO_RANKS_PER_CORE
    elif row["ranks"] == 2:
        ranges = TWO_RANKS
    return {peer: multiple for low, high, peer, multiple in ranges if low <= row["bytes"] <= high}


def print_verdicts(results: Results) -> None:
    table = Markdown(
        {"Operation": -14, "Ranks": 5, "Size": 14, "Target": -13, "Ratio": 6, "Verdict": -10}
    )
    for row in results["rows"]:
        ratios = {**row["ratios"], "mpi": ratio_to_mpi(row)}
        for name, verdict in row["targets"].items():
            target = f"{verdict['target']:g}× {TITLES[name]}"
            ratio = "" if verdict["met"] is None else times(ratios[name])
            size = format_size(row["bytes"])
            table.add(row["op"], row["ranks"], size, target, ratio, MARKS[verdict["met"]])
    for sweep in results["sweeps"]:
        if sweep["mean_met"] is not None:
            cells = f"{mean_target(sweep):g}× MPI", times(sweep["mean"]), MARKS[sweep["mean_met"]]
            table.add(sweep["op"], sweep["ranks"], "geometric mean", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="FILE", help="what `bench --json` wrote")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write it here, with verdicts")
    args = parser.parse_args()
    try:
        results = json.loads(args.results.read_bytes())
        if not isinstance(results, dict) or results.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"it is not benchmark JSON of format {FORMAT_VERSION}")
        judge(results)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {str(args.results)!r}: {error}")
    print_verdicts(results)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
