"""Times broadcast_object, call plus result, beside vLLM's broadcast_obj. Run by `make bench-vllm`.

vLLM's root does not wait for the others, so from one root its broadcasts overlap. When the ranks
take turns as the root, each broadcast must arrive before the next starts.
"""

import os
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import harness
import torch
from harness import HOST

import pgsdk
import pgsdk.vllm

SIZE = 2
SMALL = {
    "step": 7,
    "request": "a1b2c3d4",
    "temperature": 0.8,
    "tokens": [11, 262, 3290],
    "eos": None,
}
WEIGHTS = {f"layer{index}.weight": torch.full((256, 256), float(index)) for index in range(16)}
# The object, how many ranks take turns as the root, our side, the calls in a trial, the target.
CASES: dict[str, tuple[Any, int, str, int, int | None]] = {
    "small dict, roots in turn": (SMALL, SIZE, "group", 200, 10),
    "small dict, one root": (SMALL, 1, "group", 200, 10),
    "the same through pgsdk.vllm": (SMALL, 1, "drop-in", 200, None),
    "4 MiB state dict, one root": (WEIGHTS, 1, "group", 2, None),
}


def create(kind: Any, store: pgsdk.Store, rank: int) -> Any:
    listener = socket.create_server((HOST, 0)) if rank == 0 else None
    if listener:
        store.set(kind.__module__, str(listener.getsockname()[1]))
    return kind.create(HOST, int(store.get(kind.__module__)), rank, SIZE, listen_socket=listener)


def measure(store: pgsdk.Store, rank: int, size: int, trials: int) -> dict[Any, list[float]]:
    from vllm.distributed.utils import StatelessProcessGroup

    torch.set_num_threads(1)
    theirs = create(StatelessProcessGroup, store, rank)
    drop_in = create(pgsdk.vllm.StatelessProcessGroup, store, rank)
    seconds = defaultdict(list)
    with pgsdk.ProcessGroup(store.prefix("objects"), rank, size) as pg:
        calls: dict[str, Callable[[Any, int], Any]] = {
            "group": lambda value, root: pg.broadcast_object(value, root).result(),
            "drop-in": drop_in.broadcast_obj,
            "vllm": theirs.broadcast_obj,
        }
        for name, (value, roots, ours, count, _) in CASES.items():
            for trial in range(trials + 1):  # The first warms up.
                for side in (ours, "vllm")[:: -1 if trial % 2 else 1]:
                    call = calls[side]
                    pg.barrier().wait()
                    start = time.perf_counter()
                    for index in range(count):
                        got = call(value if index % roots == rank else None, index % roots)
                    seconds[name, side].append((time.perf_counter() - start) / count)
                    if repr(got) != repr(value):
                        raise SystemExit(f"Rank {rank} got a wrong object in {name!r}.")
                    wait_for_all(store, f"{name}/{trial}/{side}", rank)
    drop_in.close()
    return seconds


def wait_for_all(store: pgsdk.Store, name: str, rank: int) -> None:
    """Sleeps, where the group's barrier would spin and take a core from vLLM's store."""
    store.set(f"{name}/{rank}", "")
    store.wait([f"{name}/{other}" for other in range(SIZE)])


def main() -> None:
    trials = harness.parse_trials(__doc__, 30)
    by_rank = pgsdk.testing.launch(measure, SIZE, args=(trials,), timeout=1800)
    cores = len(os.sched_getaffinity(0))
    print(f"{SIZE} ranks, {cores} cores, torch {torch.__version__}, {trials} trials, slowest rank")
    print(f"{'':32}{'pgsdk µs':>10}{'vLLM µs':>10}{'ratio':>8}  target")
    for name, (_, _, side, _, target) in CASES.items():
        ours, theirs = (
            1e6 * statistics.median(map(max, *(each[name, library][1:] for each in by_rank)))
            for library in (side, "vllm")
        )
        verdict = f"{target}x: {'met' if theirs >= target * ours else 'MISSED'}" if target else ""
        print(f"{name:32}{ours:10.1f}{theirs:10.1f}{theirs / ours:7.1f}x  {verdict}".rstrip())


if __name__ == "__main__":
    main()
