"""The benchmark's flags, and its run from start to end."""

import argparse
import math
import os
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

from pgsdk._cli import AddParser, add_command
from pgsdk._cli.bench import launch, launchers, optional_peers, plots, report
from pgsdk._cli.bench.plan import (
    DTYPES,
    MAX_RANKS,
    MPI_DTYPES,
    MPIS,
    OPS,
    OPTIONAL_PEERS,
    PEERS,
    TITLES,
    UNITS,
    Plan,
    Row,
    format_size,
)
from pgsdk._common.errors import Error, UsageError

T = TypeVar("T")

# Each rank is a whole interpreter with torch loaded, so large machines do not get 2 per core.
MAX_DEFAULT_RANKS = 8
# Input, output, expected values and the libraries' own scratch space.
BUFFERS_PER_RANK = 5


def add_parser(add: AddParser) -> None:
    parser = add_command(add, "bench", "time the collectives beside Gloo, Open MPI and MPICH", run)
    parser.add_argument(
        "--ops",
        type=_list_of(_one_of(*OPS)),
        default=list(OPS),
        help=f"any of {', '.join(OPS)} (default: all)",
    )
    parser.add_argument(
        "--sizes",
        type=_list_of(_size),
        default="4,64,1KiB,16KiB,128KiB,1MiB,16MiB,128MiB",
        help="sizes of a rank's largest tensor, rounded up to fit (default: %(default)s)",
    )
    parser.add_argument(
        "--ranks",
        type=_list_of(_ranks),
        help=f"group sizes (default: 2, then two per core if that is at most {MAX_DEFAULT_RANKS})",
    )
    parser.add_argument(
        "--dtype",
        type=_one_of(*DTYPES),
        default="float32",
        help=f"one of {', '.join(DTYPES)} (default: %(default)s)",
    )
    parser.add_argument(
        "--transport",
        type=_one_of("auto", "tcp"),
        default="auto",
        help="auto, or tcp to put pgsdk and Open MPI on TCP, like Gloo (default: auto)",
    )
    parser.add_argument(
        "--tensors",
        type=_one_of("plain", "empty"),
        default="plain",
        help="plain, or empty to give pgsdk tensors from pg.empty (default: plain)",
    )
    parser.add_argument(
        "--calls",
        type=_one_of("plain", "prepared"),
        default="plain",
        help="plain, or prepared to make pgsdk's calls through pg.prepare (default: plain)",
    )
    parser.add_argument(
        "--peers",
        type=_list_of(_one_of(*PEERS, "none")),
        help=f"any of {', '.join(PEERS)}, or none (default: the first three, if installed)",
    )
    parser.add_argument(
        "--seconds",
        type=_seconds,
        default=0.3,
        help="time for each row beside each MPI; large sizes may need more (default: %(default)s)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument(
        "--plots",
        type=Path,
        metavar="FOLDER",
        help="also draw each operation against size and against the number of ranks here, as SVG",
    )


def run(args: argparse.Namespace) -> None:
    cpus = sorted(os.sched_getaffinity(0))
    doubled = 2 * len(cpus)
    group_sizes = args.ranks or ([2, doubled] if 2 < doubled <= MAX_DEFAULT_RANKS else [2])
    if args.ops != ["barrier"]:
        _check_memory(max(args.sizes), max(group_sizes))
    if args.json:
        _check_writable(args.json)
    if args.plots:
        plots.prepare(args.plots)
    peers = _choose_peers(args)
    shared = args.ops, args.sizes, args.dtype, args.transport, peers, args.seconds, cpus
    plans = [Plan(ranks, *shared, args.tensors, args.calls) for ranks in group_sizes]

    table = report.Table(plans[0])
    rows: list[Row] = []
    for plan in plans:
        with launch.rows(plan) as results:
            for row in results:
                table.add(row)
                rows.append(row)
    table.finish(rows)
    if args.json:
        try:
            args.json.write_text(report.to_json(plans[0], rows), encoding="utf-8")
        except OSError as error:
            raise Error(f"cannot write {str(args.json)!r}: {error.strerror}") from None
    if args.plots:
        plots.draw(plans[0], rows, args.plots)


def _choose_peers(args: argparse.Namespace) -> list[str]:
    asked = args.peers
    if asked and "none" in asked and len(asked) > 1:
        raise UsageError("--peers: 'none' cannot be combined with a library")
    peers = []
    for peer in PEERS:
        if peer not in (asked or set(PEERS) - set(OPTIONAL_PEERS)):
            continue
        if (obstacle := _obstacle(peer, args)) is None:
            peers.append(peer)
        elif asked:
            raise UsageError(f"--peers {peer}: {obstacle}")
        else:
            print(f"Running without {TITLES[peer]}: {obstacle}.")
    return peers


def _obstacle(peer: str, args: argparse.Namespace) -> str | None:
    if peer == "gloo":
        return None
    if peer in MPIS and args.dtype not in MPI_DTYPES:
        return f"MPI has no {args.dtype}"
    if peer in OPTIONAL_PEERS:
        dtypes = optional_peers.DTYPES[peer]
        if args.dtype not in dtypes or "allreduce" not in args.ops:
            return f"it is only compared in allreduce of {', '.join(dtypes)}"
    if peer != "openmpi" and args.transport == "tcp":
        return "it is only compared over shared memory"
    if peer == "deepspeed":
        return None if optional_peers.has_deepspeed() else "it is missing; `pip install deepspeed`"
    return None if launchers.find(peer) else launchers.HOW_TO_INSTALL[peer]


def _check_memory(size: int, ranks: int) -> None:
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (BUFFERS_PER_RANK * ranks)
    if size > limit:
        raise UsageError(
            f"--sizes: {format_size(size)} on {ranks} ranks does not fit in this machine's "
            f"memory, which has room for {limit >> 20} MiB. Lower --sizes or --ranks."
        )


def _check_writable(path: Path) -> None:
    """Finds a bad path before the run rather than after, leaving any old results in place."""
    try:
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise UsageError(f"--json: cannot write {str(path)!r}: {error.strerror}") from None


def _list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(parse(item) for item in text.split(",")))


def _one_of(*names: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        name = text.strip().lower()
        if name not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
        return name

    return parse


def _size(text: str) -> int:
    # K, M and G alone are binary, as in dd. "KB" is refused: it could mean 1000 or 1024.
    units = {"": 1} | {key.lower(): n for name, n in UNITS.items() for key in (name, name[0])}
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?)\s*([a-z]*)", text.strip().lower())
    if match and match[2] in units:
        size = Fraction(match[1]) * units[match[2]]
        if size > 0:
            return math.ceil(size)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a size. Give a positive number of {', '.join(UNITS)}, as in 4,1KiB,16MiB"
    )


def _ranks(text: str) -> int:
    if not re.fullmatch(r"\d{1,3}", text.strip()) or not 2 <= int(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 2 to {MAX_RANKS}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds
