"""`python -m pgsdk timeline`."""

import argparse
import json
from pathlib import Path

from pgsdk._cli import AddParser, add_command
from pgsdk._common.errors import UsageError
from pgsdk._common.text import printable


def add_parser(add: AddParser) -> None:
    parser = add_command(add, "timeline", "merge ranks' traces into one file for Perfetto", run)
    parser.add_argument(
        "traces", nargs="+", type=Path, metavar="TRACE", help="a trace file, or a folder of them"
    )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("timeline.json"), help="default: %(default)s"
    )


def run(args: argparse.Namespace) -> None:
    from pgsdk._trace.file import SUFFIX, read_trace, write_atomically
    from pgsdk._trace.timeline import merge

    paths: list[Path] = []
    for given in args.traces:
        found = sorted(given.glob(f"*{SUFFIX}")) if given.is_dir() else [given]
        if not found:
            raise UsageError(f"{printable(given)} holds no file named *{SUFFIX}.")
        paths += found
    if args.output.resolve() in {path.resolve() for path in paths}:
        raise UsageError(f"the output would overwrite the trace {printable(args.output)}.")
    traces = [read_trace(path) for path in paths]
    write_atomically(args.output, json.dumps(merge(traces)).encode())
    ranks = len({trace.origin for trace in traces})
    groups = len({trace.origin.identity for trace in traces})
    print(f"{printable(args.output)}: {ranks} ranks in {groups} groups. Open it in Perfetto.")
