"""Starts the worker processes, passes on their rows, and always ends them.

The command and its workers share a private folder. The command holds a lock on the plan in it, and
a worker exits once that lock is free, so even a command that is killed leaves no worker behind.
"""

import dataclasses
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pgsdk
from pgsdk._cli.bench import launchers, optional_peers
from pgsdk._cli.bench.plan import LAUNCHED, OPTIONAL_PEERS, Plan, Row

PLAN_FILE = "plan.json"
MESSAGES_FILE = "messages.jsonl"
LOG_FILE = "log.txt"
# Polls are rare enough that this process does not show in the workers' p99.
POLL_SECONDS = 0.2
GRACE_SECONDS = 5

Process = subprocess.Popen[bytes]


@contextmanager
def rows(plan: Plan) -> Iterator[Iterator[Row]]:
    """Runs the plan, giving its rows as they finish. No worker outlives the block.

    Two MPIs cannot share a process. So a second one gets a run of its own, beside pgsdk again.
    """
    apart = [peer for peer in plan.peers if peer in LAUNCHED][1:]
    earlier = []
    for peer in apart:
        with _workers(dataclasses.replace(plan, peers=[peer])) as results:
            earlier.append(list(results))
    together = [peer for peer in plan.peers if peer not in apart]
    with _workers(dataclasses.replace(plan, peers=together)) as results:
        yield (_merged(*same) for same in zip(results, *earlier, strict=True))


def _merged(row: Row, *others: Row) -> Row:
    for other in others:
        row["ratios"] |= other["ratios"]
        row["timings"] |= {peer: other["timings"][peer] for peer in other["ratios"]}
    return row


@contextmanager
def _workers(plan: Plan) -> Iterator[Iterator[Row]]:
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PGSDK_REPLACE_GLOO"] = "0"  # Or else pgsdk would be compared with itself.
    processes: list[Process] = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pgsdk-bench-")))
        store = stack.enter_context(pgsdk.TCPStore("127.0.0.1", 0, is_server=True))
        log = stack.enter_context((folder / LOG_FILE).open("wb"))
        (folder / MESSAGES_FILE).touch()
        (folder / PLAN_FILE).write_text(json.dumps(dataclasses.asdict(plan)))
        stack.callback(_reap, processes)
        fcntl.flock(stack.enter_context((folder / PLAN_FILE).open()), fcntl.LOCK_EX)

        for peer in plan.peers:
            if peer in OPTIONAL_PEERS:
                optional_peers.build(peer, folder)
        worker = [sys.executable, "-m", "pgsdk._cli.bench.worker", str(folder), str(store.port)]
        commands = [[*worker, str(rank)] for rank in range(plan.ranks)]
        if plan.launcher:
            launcher, variables = launchers.command(plan)
            commands, environment = [[*launcher, *worker]], environment | variables
        for command in commands:
            # It gets a session of its own, so that Ctrl-C reaches only this process.
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            processes.append(process)
        yield _rows(folder, processes)


def _rows(folder: Path, processes: list[Process]) -> Iterator[Row]:
    seen = 0
    while True:
        # Exit statuses are read first, so that all that a worker wrote before it ended is seen.
        statuses = [process.poll() for process in processes]
        lines = (folder / MESSAGES_FILE).read_text().split("\n")[:-1]
        for message in map(json.loads, lines[seen:]):
            if "error" in message:
                raise pgsdk.Error(message["error"])
            yield message["row"]
        seen = len(lines)
        if status := next(filter(None, statuses), None):
            how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            log = (folder / LOG_FILE).read_text(errors="replace")
            raise pgsdk.Error(f"a worker {how}\n{log}".rstrip())
        if None not in statuses:
            return
        time.sleep(POLL_SECONDS)


def _reap(processes: list[Process]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        try:
            process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
