"""What the benchmarks share: ranks that advance in step, a torch store, flags and the table."""

import argparse
import contextlib
import ctypes
import math
import multiprocessing
import os
import socket
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

HOST = "127.0.0.1"
MIB = 2**20
SIZE = 4
MARKS = {True: "met", False: "**missed**", None: "not run"}
_STEP_SECONDS = 120


class Ranks:
    """Processes that each run a generator, `script(rank, *args)`, one `yield` at a time."""

    def __init__(self, preload: Sequence[str]) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(list(preload))
        self._ranks: dict[int, tuple[BaseProcess, Connection]] = {}

    def start(self, script: Callable[..., Iterator[Any]], *args: object) -> None:
        """Replaces killed ranks, and returns once all are ready for the script's first step."""
        for rank in set(range(SIZE)) - set(self._ranks):
            ours, theirs = self._context.Pipe()
            with theirs:
                process = self._context.Process(target=_serve, args=(theirs,), daemon=True)
                process.start()
            self._ranks[rank] = process, ours
        for rank, (_, pipe) in self._ranks.items():
            pipe.send((script, (rank, *args)))
        self.collect()

    def release(self) -> None:
        for _, pipe in self._ranks.values():
            pipe.send(None)

    def collect(self) -> list[Any]:
        results = []
        for rank, (_, pipe) in self._ranks.items():
            if not pipe.poll(_STEP_SECONDS):
                raise SystemExit(f"Rank {rank} did not answer in {_STEP_SECONDS} s.")
            try:
                results.append(pipe.recv())
            except EOFError:
                raise SystemExit(f"Rank {rank} failed.") from None
        return results

    def step(self) -> list[Any]:
        """Runs every rank to its next `yield`, or its end, and returns what they yielded."""
        self.release()
        return self.collect()

    def kill(self, rank: int) -> None:
        process, pipe = self._ranks.pop(rank)
        process.kill()
        pipe.close()

    def close(self) -> None:
        for rank in list(self._ranks):
            self.kill(rank)


def _serve(pipe: Connection) -> None:
    torch.set_num_threads(1)
    steps: Iterator[Any] = iter(())
    with contextlib.suppress(EOFError):
        while True:
            if task := pipe.recv():
                steps = task[0](*task[1])
            pipe.send(None if task else next(steps, None))


def torch_server() -> c10d.TCPStore:
    """torch's own store, on loopback only."""
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    return c10d.TCPStore(
        HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def gloo_group(store: c10d.Store, rank: int, size: int, interface: str = "lo") -> Any:
    """A `ProcessGroupGloo`, whose operations torch's type stubs leave out."""
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    return c10d.ProcessGroupGloo(store, rank, size, timedelta(seconds=_STEP_SECONDS))


def resident_mib() -> float:
    """Anonymous memory in use, and this process's share of shared memory. Code does not count."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
    fields = dict(line.split(":", 1) for line in lines)
    return sum(int(fields[name].split()[0]) for name in ("Anonymous", "Pss_Shmem")) / 1024


def check_sum(pg: Any, own: int, members: Sequence[int]) -> None:
    """One small allreduce, whose result shows exactly who took part."""
    tensor = torch.full((256,), 2.0**own)
    pg.allreduce([tensor], c10d.AllreduceOptions()).wait()
    if set(tensor.tolist()) != {sum(2.0**member for member in members)}:
        raise SystemExit(f"Rank {own} got a wrong sum for ranks {list(members)}.")


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """A flag's type."""

    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} is not positive")
        return kind(text)

    return number


def parser(description: str | None, **defaults: tuple[float, str]) -> argparse.ArgumentParser:
    """Takes a positive number for each keyword, which gives its default and what it means."""
    made = argparse.ArgumentParser(description=description)
    for name, (default, meaning) in defaults.items():
        text = f"{meaning} (default: %(default)s)"
        made.add_argument(f"--{name}", type=positive(type(default)), default=default, help=text)
    return made


def parse_trials(description: str | None, default: int) -> int:
    return int(parser(description, trials=(default, "of each library")).parse_args().trials)


def interleaved(trials: int) -> Iterator[tuple[int, str]]:
    """Each trial for both libraries, which take turns to go first."""
    for trial in range(trials):
        for library in ("pgsdk", "gloo")[:: -1 if trial % 2 else 1]:
            yield trial, library


def p99(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]


def print_header(trials: int) -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"{SIZE} ranks, {cores} cores, torch {torch.__version__}, {trials} trials, slowest rank")
    print(f"{'':36}{'pgsdk ms':>10}{'Gloo ms':>10}{'ratio':>8}  target")


def print_row(
    name: str,
    seconds: Mapping[str, Sequence[float]],
    summary: Callable[[Sequence[float]], float] = statistics.median,
    *,
    under_ms: float | None = None,
    min_ratio: float | None = None,
) -> None:
    ours, gloo = (1e3 * summary(seconds[library]) for library in ("pgsdk", "gloo"))
    target = ""
    if under_ms is not None:
        target = f"under {under_ms:g} ms: {'met' if ours < under_ms else 'MISSED'}"
    if min_ratio is not None:
        target = f"{min_ratio:g}x: {'met' if gloo >= min_ratio * ours else 'MISSED'}"
    print(f"{name:36}{ours:10.2f}{gloo:10.2f}{gloo / ours:7.1f}x  {target}".rstrip(), flush=True)
