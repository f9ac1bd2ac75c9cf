"""Times making a group and passing a first barrier, beside Gloo.

Each library uses a TCPStore client of its own kind, and a fresh prefix for each trial. The first
row is what a starting process pays: it includes connecting to the store.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import harness
from harness import HOST, SIZE
from torch._C import _distributed_c10d as c10d

import pgsdk
from pgsdk import ProcessGroup

TIMEOUT = timedelta(seconds=60)


def start_groups(rank: int, port: int, trials: int, connect: bool) -> Iterator[float | None]:
    ours = pgsdk.TCPStore(HOST, port, timeout=TIMEOUT)
    theirs = c10d.TCPStore(HOST, port, timeout=TIMEOUT)
    yield None
    for trial, library in harness.interleaved(trials):
        prefix = f"{library}-{connect}-{trial}"
        pg: Any
        start = time.monotonic()
        if library == "pgsdk":
            if connect:
                ours = pgsdk.TCPStore(HOST, port, timeout=TIMEOUT)
            pg = ProcessGroup(ours.prefix(prefix), rank, SIZE, timeout=TIMEOUT)
        else:
            if connect:
                theirs = c10d.TCPStore(HOST, port, timeout=TIMEOUT)
            pg = c10d.ProcessGroupGloo(c10d.PrefixStore(prefix, theirs), rank, SIZE, TIMEOUT)
        pg.barrier().wait()
        yield time.monotonic() - start
        harness.check_sum(pg, rank, range(SIZE))
        yield None
        pg.shutdown()
        del pg  # Gloo closes its sockets only now.
        yield None


def main() -> None:
    trials = harness.parse_trials(__doc__, 100)
    server = harness.torch_server()
    harness.print_header(trials)
    for connect, name in ((True, "store client, group and barrier"), (False, "group and barrier")):
        seconds = defaultdict(list)
        with contextlib.closing(harness.Ranks(["pgsdk._torch_compat.process_group"])) as ranks:
            ranks.start(start_groups, server.port, trials, connect)
            ranks.step()
            for _, library in harness.interleaved(trials):
                seconds[library].append(max(ranks.step()))
                ranks.step()  # The check.
                ranks.step()  # The teardown.
        harness.print_row(name, seconds, min_ratio=1)


if __name__ == "__main__":
    main()
