"""Times recovery from a SIGKILL, and `configure` alone, beside torchft's ProcessGroupGloo.

The ranks run small allreduces back to back until one is killed; the victim rotates. pgsdk's
survivors call `shrink`. Gloo's abort, and configure on a new prefix with ranks that they were told
in advance, so no lighthouse delays them. They learn of the death from a broken connection, to the
victim or to a survivor that has aborted, or else from their timeout.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import harness
import torchft
from harness import HOST, SIZE

import pgsdk
import pgsdk.torchft

TIMEOUT = timedelta(seconds=30)
# Short, as a Gloo survivor may learn of a death only by it.
GLOO_OPERATION_TIMEOUT = timedelta(seconds=1)
RUNNING_SECONDS = 0.01


def survive(
    rank: int, port: int, library: str, prefix: str, victim: int
) -> Iterator[tuple[float, float] | None]:
    """Yields once the group works, then the times of the error and of the next good allreduce."""
    survivors = [other for other in range(SIZE) if other != victim]
    pg: Any
    with pgsdk.TCPStore(HOST, port, timeout=TIMEOUT) as store:
        if library == "pgsdk":
            pg = pgsdk.ProcessGroup(store.prefix(prefix), rank, SIZE, timeout=TIMEOUT)
        else:
            pg = torchft.ProcessGroupGloo(TIMEOUT)
            pg.configure(f"{HOST}:{port}/{prefix}/before", "0", rank, SIZE)
        harness.check_sum(pg, rank, range(SIZE))
        if library == "gloo":
            pg.parent.set_timeout(GLOO_OPERATION_TIMEOUT)
        yield None
        # The error is dropped first, as its traceback would keep Gloo's sockets open.
        with contextlib.suppress(RuntimeError):
            while True:
                harness.check_sum(pg, rank, range(SIZE))
        noticed = time.monotonic()
        if library == "pgsdk":
            pg.shrink()
        else:
            pg.abort()
            pg.configure(f"{HOST}:{port}/{prefix}/after", "0", survivors.index(rank), SIZE - 1)
        harness.check_sum(pg, rank, survivors)
        yield noticed, time.monotonic()
        pg.shutdown()


def time_recovery(ranks: harness.Ranks, port: int, trials: int) -> int:
    """Returns how many of Gloo's trials waited for its timeout."""
    first_error, recovery = defaultdict(list), defaultdict(list)
    timeouts = 0
    for trial, library in harness.interleaved(trials):
        victim = trial % SIZE
        ranks.start(survive, port, library, f"kill-{library}-{trial}", victim)
        ranks.step()
        ranks.release()
        time.sleep(RUNNING_SECONDS)
        killed = time.monotonic()
        ranks.kill(victim)
        noticed, recovered = zip(*ranks.collect(), strict=True)
        ranks.step()
        if min(noticed) < killed:
            raise SystemExit(f"{library} failed before the kill.")
        first_error[library].append(min(noticed) - killed)
        recovery[library].append(max(recovered) - killed)
        if library == "gloo":
            timeouts += max(noticed) - killed > 0.9 * GLOO_OPERATION_TIMEOUT.total_seconds()
    harness.print_row("SIGKILL to good allreduce, median", recovery, under_ms=20)
    harness.print_row("SIGKILL to good allreduce, p99", recovery, harness.p99)
    harness.print_row("SIGKILL to earliest error, median", first_error)
    return timeouts


def reconfigure(rank: int, port: int, trials: int, then_sum: bool) -> Iterator[float | None]:
    groups = {
        "pgsdk": pgsdk.torchft.ProcessGroup(TIMEOUT),
        "gloo": torchft.ProcessGroupGloo(TIMEOUT),
    }
    address = f"{HOST}:{port}/configure-{then_sum}"
    for library, pg in groups.items():  # So that every trial has a group to leave.
        pg.configure(f"{address}/{library}/first", "0", rank, SIZE)
    yield None
    for trial, library in harness.interleaved(trials):
        pg = groups[library]
        start = time.monotonic()
        pg.configure(f"{address}/{library}/{trial}", "0", rank, SIZE)
        if then_sum:
            harness.check_sum(pg, rank, range(SIZE))
        yield time.monotonic() - start
        harness.check_sum(pg, rank, range(SIZE))
        yield None
    for pg in groups.values():
        pg.shutdown()


def time_configure(ranks: harness.Ranks, port: int, trials: int, then_sum: bool) -> None:
    seconds = defaultdict(list)
    ranks.start(reconfigure, port, trials, then_sum)
    ranks.step()
    for _, library in harness.interleaved(trials):
        seconds[library].append(max(ranks.step()))
        ranks.step()
    ranks.step()
    if then_sum:
        harness.print_row("configure and allreduce, median", seconds)
    else:
        harness.print_row("configure alone, median", seconds, min_ratio=5)


def main() -> None:
    trials = harness.parse_trials(__doc__, 50)
    server = harness.torch_server()
    harness.print_header(trials)
    with contextlib.closing(harness.Ranks(["pgsdk.torchft"])) as ranks:
        timeouts = time_recovery(ranks, server.port, trials)
        for then_sum in (False, True):
            time_configure(ranks, server.port, trials, then_sum)
    limit = GLOO_OPERATION_TIMEOUT.total_seconds()
    print(
        f"Gloo's survivors waited for their {limit:g} s timeout in {timeouts} of {trials} trials."
    )


if __name__ == "__main__":
    main()
