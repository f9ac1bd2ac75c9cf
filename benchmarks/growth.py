"""Measures time and a group's memory at ten times the size, operations in flight and groups."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import harness
import torch
from harness import MARKS, MIB, resident_mib

import pgsdk
import pgsdk.testing
from pgsdk._cli.bench.markdown import Markdown, number, times
from pgsdk._cli.bench.measure import Call, Contender, measure

RANKS = 2
FACTOR = 10
# What the machine's noise may add to a time, and the allocator's rounding to memory.
TIME_SLACK = 1.1
MEMORY_SLACK_MIB = 0.5


class Load(NamedTuple):
    """Each group gets an allreduce of each tensor, and all are issued before any is waited for."""

    groups: int
    tensors: int
    bytes: int


def loads(scale: float) -> dict[str, tuple[int, Callable[[int], Load]]]:
    """The smaller amount of each kind of load, and the load for an amount."""

    def scaled(amount: int) -> int:
        return max(1, round(amount * scale))

    return {
        # Too large for the caches even at the smaller amount, or they would make the difference.
        "MiB in a tensor": (scaled(48), lambda n: Load(1, 1, n * MIB)),
        "operations in flight, 4 KiB each": (scaled(1000), lambda n: Load(1, n, 4096)),
        "groups, 1 MiB each": (scaled(10), lambda n: Load(n, 1, MIB)),
    }


def prepare(
    load: Load, form: Callable[[], pgsdk.ProcessGroup], barrier: Call
) -> tuple[Call, float]:
    """A call that runs the load, and each group's resident MiB once it has."""
    # Every operation has the same tensor, so that the amount of work grows and nothing else.
    tensor = torch.zeros(load.bytes // 4)
    before = resident_mib()
    groups = [form() for _ in range(load.groups)]

    def call() -> None:
        if load.groups > 1:  # Groups do not wait for each other, so they cannot share a tensor.
            for pg in groups:
                pg.allreduce(tensor).wait()
            return
        for work in [groups[0].allreduce(tensor) for _ in range(load.tensors)]:
            work.wait()

    for _ in range(3):
        call()
    for pg in groups:
        harness.check_sum(pg, pg.rank(), range(RANKS))
    barrier()
    return call, (resident_mib() - before) / load.groups


def run_rank(
    store: pgsdk.Store, rank: int, size: int, transport: str, kind: str, args: Any
) -> list[tuple[float, float]]:
    control = harness.gloo_group(store.prefix("control"), rank, size)
    amount, load = loads(args.scale)[kind]
    with contextlib.ExitStack() as stack:
        formed: list[pgsdk.ProcessGroup] = []

        def form() -> pgsdk.ProcessGroup:
            prefix, options = store.prefix(str(len(formed))), {"transport": transport}
            pg = pgsdk.ProcessGroup(prefix, rank, size, options=options)
            formed.append(stack.enter_context(pg))
            return pg

        first = form()  # It also pays for what a process sets up only once.
        harness.check_sum(first, rank, range(size))

        def barrier() -> None:
            first.barrier().wait()

        prepared = {str(n): prepare(load(n), form, barrier) for n in (amount, FACTOR * amount)}
        contenders = [Contender(name, call, barrier) for name, (call, _) in prepared.items()]
        timings = measure(contenders, control, args.seconds)
    return [(timings[name]["median_us"] / 1000, mib) for name, (_, mib) in prepared.items()]


def main() -> None:
    args = harness.parser(
        __doc__, scale=(1.0, "multiplies each load"), seconds=(1.0, "time for each row")
    ).parse_args()
    # Python's own allocator keeps the pages of the handles that `call` has dropped, 64 bytes each,
    # and cannot be trimmed. They belong to no group, and any list of small objects leaves as much.
    os.environ["PYTHONMALLOC"] = "malloc"  # for the ranks
    print(f"allreduce on {RANKS} ranks. Time may grow {FACTOR * TIME_SLACK:g}×, and the resident")
    print(f"memory of a group, beyond its tensors, by {MEMORY_SLACK_MIB} MiB.")
    table = Markdown(
        {"Transport": -1, "Load": -48, "Median ms": 14, "Growth": 1, "Linear": -10}
        | {"MiB a group": 12, "Flat": -10}
    )
    for transport in ("auto", "tcp"):
        for kind, (amount, _) in loads(args.scale).items():
            ranks = pgsdk.testing.launch(run_rank, RANKS, args=(transport, kind, args))
            (short, less), (long, more) = max(ranks, key=lambda steps: steps[1][1])
            table.add(
                transport,
                f"{amount:,} → {FACTOR * amount:,} {kind}",
                f"{number(short)} → {number(long)}",
                times(long / short),
                MARKS[long <= FACTOR * TIME_SLACK * short],
                f"{less:.1f} → {more:.1f}",
                MARKS[more <= less + MEMORY_SLACK_MIB],
            )


if __name__ == "__main__":
    main()
