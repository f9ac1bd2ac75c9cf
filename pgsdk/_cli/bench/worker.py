"""One rank of the benchmark: `python -m pgsdk._cli.bench.worker FOLDER PORT [RANK]`."""

import fcntl
import json
import math
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import pgsdk
from pgsdk._cli.bench import libraries, mpi_calls, optional_peers
from pgsdk._cli.bench.cases import Case, WrongResultError
from pgsdk._cli.bench.launch import MESSAGES_FILE, PLAN_FILE
from pgsdk._cli.bench.measure import Contender, measure
from pgsdk._cli.bench.plan import MPIS, OPTIONAL_PEERS, Plan, Row

TIMEOUT = timedelta(seconds=120)


def run(plan: Plan, folder: Path, port: int, rank: int) -> None:
    options = {"transport": "tcp"} if plan.transport == "tcp" else None
    with (
        _exit_on_error(folder, rank),
        pgsdk.TCPStore("127.0.0.1", port, timeout=TIMEOUT) as store,
        pgsdk.ProcessGroup(
            store.prefix("pgsdk"), rank, plan.ranks, timeout=TIMEOUT, options=options
        ) as pg,
        # This is repeated here to report an error before the group closes and the peers fail too.
        _exit_on_error(folder, rank),
    ):
        gloo: Any = dist.ProcessGroupGloo(store.prefix("gloo"), rank, plan.ranks, TIMEOUT)
        others = {
            peer: optional_peers.start(peer, gloo, folder)
            for peer in plan.peers
            if peer in OPTIONAL_PEERS
        }
        gloo.barrier().wait()
        _unlink_shared_memory()
        for op in plan.ops:
            for size in [0] if op == "barrier" else plan.sizes:
                row = _measure_row(plan, pg, gloo, others, op, size)
                if rank == 0:
                    _send(folder, row=row)


def _measure_row(
    plan: Plan,
    pg: pgsdk.ProcessGroup,
    gloo: Any,
    others: dict[str, optional_peers.Allreduce],
    op: str,
    size: int,
) -> Row:
    arguments = op, size, getattr(torch, plan.dtype), pg.rank(), plan.ranks
    case = Case(*arguments)
    ours = Case(*arguments, empty=pg.empty) if plan.tensors == "empty" else case
    calls = libraries.prepared_calls if plan.calls == "prepared" else libraries.pgsdk_calls
    contenders = [libraries.contender("pgsdk", calls(pg, ours), ours)]
    if "gloo" in plan.peers:
        contenders.append(libraries.contender("gloo", libraries.gloo_calls(gloo, case), case))
    if plan.launcher in MPIS:
        contenders += mpi_calls.contenders(plan.launcher, case)
    if op == "allreduce":
        # These libraries have no barrier. pgsdk's spins as they do, so it starts ranks together.
        barrier = contenders[0].barrier
        contenders += [Contender(name, bind(case), barrier, case) for name, bind in others.items()]
    timings = measure(contenders, gloo, plan.seconds, math.ceil(plan.ranks / len(plan.cpus)))
    median = timings["pgsdk"]["median_us"]
    ratios = {name: each["median_us"] / median for name, each in timings.items() if name != "pgsdk"}
    return Row(op=op, ranks=plan.ranks, bytes=case.bytes, timings=timings, ratios=ratios)


def _unlink_shared_memory() -> None:
    """Deletes the mapped files that DeepSpeed always leaves behind, and MPICH does if killed."""
    maps = Path("/proc/self/maps").read_text()
    for path in set(re.findall(r"/dev/shm/(?:deepspeed_allreduce|mpich_shm)_\S+$", maps, re.M)):
        Path(path).unlink(missing_ok=True)


@contextmanager
def _exit_on_error(folder: Path, rank: int) -> Iterator[None]:
    try:
        yield
    except WrongResultError as error:
        _send(folder, error=str(error))
    except Exception:
        _send(folder, error=f"rank {rank} failed:\n{traceback.format_exc().rstrip()}")
    else:
        return
    os._exit(1)  # A normal exit would wait in MPI_Finalize for ranks that never get there.


def _exit_with_command(plan_file: Path) -> None:
    try:
        with plan_file.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)
    finally:
        os._exit(1)


def _send(folder: Path, **message: object) -> None:
    with (folder / MESSAGES_FILE).open("ab", buffering=0) as file:
        file.write(json.dumps(message).encode() + b"\n")


def main() -> None:
    folder, port = Path(sys.argv[1]), int(sys.argv[2])
    plan = Plan(**json.loads((folder / PLAN_FILE).read_text()))
    os.sched_setaffinity(0, plan.cpus)  # mpirun may have widened what taskset chose.
    threading.Thread(target=_exit_with_command, args=(folder / PLAN_FILE,), daemon=True).start()
    if plan.launcher in MPIS:
        rank = mpi_calls.mpi().COMM_WORLD.rank
    else:
        rank = int(os.environ["PMI_RANK"] if plan.launcher else sys.argv[3])
    run(plan, folder, port, rank)


if __name__ == "__main__":
    main()
