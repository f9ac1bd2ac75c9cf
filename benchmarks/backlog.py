"""Measures how a call's CPU time grows with the messages, operations or tensors that wait."""

import time
from collections.abc import Callable

import harness
import torch

import pgsdk
import pgsdk.testing
from pgsdk._cli.bench.markdown import Markdown, number, times

RANKS = 3
FACTOR = 10
SHARED_ELEMENTS = 4096  # The least that `pg.empty` takes from shared memory.

# It sets a backlog of that many up, and returns what rank 0 is timed for.
Case = Callable[[pgsdk.ProcessGroup, int], Callable[[], object]]


def wait_all(works: list[pgsdk.Work]) -> None:
    for work in works:
        work.wait()


def unmatched_sends(pg: pgsdk.ProcessGroup, count: int) -> Callable[[], object]:
    tensors = list(torch.ones(count, 1))
    for sender in (1, 2):
        if pg.rank() == sender:
            for tensor in tensors:
                pg.send(tensor, 0)
            pg.send(torch.ones(1), 0, tag=1)
        if pg.rank() == 0:
            pg.recv(torch.ones(1), sender, tag=1).wait()
        pg.barrier().wait()

    def take_the_later_ones_first() -> None:
        for sender in (2, 1) if pg.rank() == 0 else ():
            wait_all([pg.recv(tensor, sender) for tensor in tensors])

    return take_the_later_ones_first


def one_tensor(pg: pgsdk.ProcessGroup, count: int) -> Callable[[], object]:
    tensor, received = torch.zeros(1), torch.zeros(1)

    def reduce_and_pass_on() -> None:
        works = []
        for _ in range(count):
            works += [pg.allreduce(tensor), pg.send(tensor, (pg.rank() + 1) % RANKS)]
        wait_all(works + [pg.recv(received, (pg.rank() - 1) % RANKS) for _ in range(count)])

    return reduce_and_pass_on


def gaps(pg: pgsdk.ProcessGroup, count: int) -> Callable[[], object]:
    count = 0 if pg.rank() else count
    kept = [pg.empty(SHARED_ELEMENTS) for _ in range(count)][::2]
    return lambda: [kept, *(pg.empty(2 * SHARED_ELEMENTS) for _ in range(count))]


CASES: dict[str, Case] = {
    "recvs behind another peer's unmatched sends": unmatched_sends,
    "allreduces, sends and recvs pending on one tensor": one_tensor,
    "`pg.empty` among gaps that are too small": gaps,
}


def run_rank(pg: pgsdk.ProcessGroup, name: str, count: int) -> float:
    """Microseconds of CPU for each of `count`."""
    call = CASES[name](pg, count)
    start = time.process_time()
    call()
    spent = time.process_time() - start
    pg.barrier().wait()
    return spent / count * 1e6


def main() -> None:
    count = harness.parser(__doc__, count=(10_000, "the smaller backlog")).parse_args().count
    print(f"CPU time on one of {RANKS} ranks, with {count:,} and {FACTOR * count:,} of each.")
    table = Markdown({"Backlog": -52, "µs each": 14, "Growth": 1})
    for name in CASES:
        few, many = (
            pgsdk.testing.run(run_rank, RANKS, args=(name, n))[0] for n in (count, FACTOR * count)
        )
        table.add(name, f"{number(few)} → {number(many)}", times(many / few))


if __name__ == "__main__":
    main()
