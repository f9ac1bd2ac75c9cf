"""Runs a function on several ranks, and brings back results and tracebacks."""

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.context
import os
import pickle
import queue
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import pgsdk
from pgsdk._common.deadline import Deadline, Timeout
from pgsdk._common.errors import AbortedError, Error, PeerError, UsageError

# Once a rank has failed, how long the others get to end by themselves.
_GRACE_SECONDS = 3.0


class RankError(Error):
    """Ranks raised, died or ran out of time. `__cause__` is the original exception."""


@dataclass
class _Outcome:
    value: Any = None
    failure: str | None = None
    error: BaseException | None = None


def run(
    function: Callable[..., Any],
    size: int,
    *,
    args: Sequence[Any] = (),
    threads: bool = False,
    timeout: Timeout = 120,
    options: Mapping[str, object] | None = None,
    check: bool = True,
) -> list[Any]:
    """Calls `function(pg, *args)` on each rank of a new group. Otherwise like `launch`."""
    bound = (function, timeout, options, *args)
    return launch(_in_group, size, args=bound, threads=threads, timeout=timeout, check=check)


def launch(
    function: Callable[..., Any],
    size: int,
    *,
    args: Sequence[Any] = (),
    threads: bool = False,
    timeout: Timeout = 120,
    check: bool = True,
) -> list[Any]:
    """Calls `function(store, rank, size, *args)` on `size` processes or threads.

    Returns the results by rank. If any rank fails it raises `RankError`, or with `check=False`
    puts one in that rank's place. Processes need a function and results that can be pickled, and
    are killed after `timeout`.
    """
    from pgsdk._settings import checked_place  # Builds the core before any deadline starts.

    checked_place(None, size)
    deadline = Deadline(timeout)
    outcomes: dict[int, _Outcome] = {}
    start = _threads if threads else _processes
    with (
        pgsdk.TCPStore("127.0.0.1", 0, is_server=True) as server,
        start(function, (server.port, size, deadline.seconds, tuple(args)), size) as next_outcome,
    ):
        while len(outcomes) < size and (arrived := next_outcome(deadline.remaining())):
            rank, outcomes[rank] = arrived
            if check and outcomes[rank].failure and deadline.remaining() > _GRACE_SECONDS:
                deadline = Deadline(_GRACE_SECONDS)
    for rank in range(size):
        outcomes.setdefault(rank, _Outcome(failure="did not finish in time."))
    failed = {rank: outcome for rank, outcome in outcomes.items() if outcome.failure}
    if check and failed:
        raise _rank_error(failed)
    return [
        _rank_error({rank: failed[rank]}) if rank in failed else outcomes[rank].value
        for rank in range(size)
    ]


def _rank_error(failed: dict[int, _Outcome]) -> RankError:
    text = "\n".join(f"rank {rank} {outcome.failure}" for rank, outcome in failed.items())
    error = RankError(text, sorted(failed))
    # A rank's failure makes its peers fail too, and they may report first. Prefer the original.
    raised = [outcome.error for outcome in failed.values() if outcome.error is not None]
    error.__cause__ = min(
        raised, key=lambda each: isinstance(each, PeerError | AbortedError), default=None
    )
    return error


def _in_group(
    store: pgsdk.Store,
    rank: int,
    size: int,
    function: Callable[..., Any],
    timeout: Timeout,
    options: Mapping[str, object] | None,
    *args: Any,
) -> Any:
    with pgsdk.ProcessGroup(
        store.prefix("test"), rank, size, timeout=timeout, options=options
    ) as g:
        return function(g, *args)


_Setup = tuple[int, int, float, tuple[Any, ...]]
_NextOutcome = Callable[[float], tuple[int, _Outcome] | None]


def _raised(error: BaseException) -> _Outcome:
    return _Outcome(failure="raised:\n" + "".join(traceback.format_exception(error)), error=error)


def _call(function: Callable[..., Any], setup: _Setup, rank: int) -> _Outcome:
    port, size, timeout, args = setup
    try:
        with pgsdk.TCPStore("127.0.0.1", port, timeout=timeout) as store:
            return _Outcome(function(store, rank, size, *args))
    except BaseException as error:
        return _raised(error)


@contextlib.contextmanager
def _threads(function: Callable[..., Any], setup: _Setup, size: int) -> Iterator[_NextOutcome]:
    outcomes: queue.SimpleQueue[tuple[int, _Outcome]] = queue.SimpleQueue()

    def main(rank: int) -> None:
        outcomes.put((rank, _call(function, setup, rank)))

    def next_outcome(seconds: float) -> tuple[int, _Outcome] | None:
        with contextlib.suppress(queue.Empty):
            return outcomes.get(timeout=seconds)
        return None

    for rank in range(size):
        threading.Thread(target=main, args=(rank,), name=f"rank-{rank}", daemon=True).start()
    yield next_outcome


@contextlib.contextmanager
def _processes(function: Callable[..., Any], setup: _Setup, size: int) -> Iterator[_NextOutcome]:
    try:
        task = pickle.dumps((function, setup))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(
            f"Processes need a module-level function and arguments that can be pickled: {error}."
        ) from None
    # Forking from a server that has imported torch saves each rank a second or two.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pgsdk._torch_compat.process_group", __name__])
    processes: list[multiprocessing.context.ForkServerProcess] = []
    pipes: dict[Any, int] = {}

    def next_outcome(seconds: float) -> tuple[int, _Outcome] | None:
        # A rank's own children may keep its pipe open, so the process itself is watched too.
        ends = {processes[rank].sentinel: pipe for pipe, rank in pipes.items()}
        ready: list[Any] = multiprocessing.connection.wait([*pipes, *ends], seconds)
        if not ready:
            return None
        with ends.get(ready[0], ready[0]) as pipe:
            rank = pipes.pop(pipe)
            if pipe.poll():
                with contextlib.suppress(EOFError):
                    return rank, pickle.loads(pipe.recv_bytes())
        processes[rank].join(_GRACE_SECONDS)
        return rank, _Outcome(failure=f"died with exit code {processes[rank].exitcode}.")

    try:
        for rank in range(size):
            reader, writer = context.Pipe(duplex=False)
            pipes[reader] = rank
            with writer:
                process = context.Process(target=_main, args=(task, rank, writer, dict(os.environ)))
                process.start()
            processes.append(process)
        yield next_outcome
    finally:
        for rank, process in enumerate(processes):
            process.join(0 if rank in pipes.values() else _GRACE_SECONDS)
            process.kill()
            process.join()
            process.close()
        for pipe in pipes:
            pipe.close()


def _main(task: bytes, rank: int, pipe: Any, environment: dict[str, str]) -> None:
    os.environ.clear()  # The fork server has the environment of its own start.
    os.environ.update(environment)
    torch.set_num_threads(1)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        function, setup = pickle.loads(task)
        outcome = _call(function, setup, rank)
        if outcome.error is not None and not _survives_pickling(outcome.error):
            outcome.error = None
        data = pickle.dumps(outcome)
    except Exception as error:
        data = pickle.dumps(_Outcome(failure=_raised(error).failure))
    pipe.send_bytes(data)


def _survives_pickling(error: BaseException) -> bool:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return False
    return True


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
