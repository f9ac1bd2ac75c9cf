"""Measures whether an allreduce runs while its caller sleeps, and what waiting costs in CPU."""

import statistics
import time
from typing import Any, NamedTuple

import harness
import torch
from harness import MARKS, MIB

import pgsdk
import pgsdk.testing
from pgsdk._cli.bench.markdown import Markdown, number
from pgsdk._cli.bench.measure import slowest

RANKS = 2
SLEEP_OVER_WAITED = 2
LATE_SECONDS = 0.03
MOST_CPU_MS = 1


class Overlap(NamedTuple):
    """Nanoseconds on the slower rank, and whether either was not done as the sleep ended."""

    waited: int
    issue: int
    wait_after_sleep: int
    unfinished: int


def overlap(pg: Any, control: Any, tensor: torch.Tensor) -> Overlap:
    pg.barrier().wait()
    start = time.perf_counter_ns()
    pg.allreduce([tensor]).wait()
    (waited,) = slowest(control, [time.perf_counter_ns() - start])

    # Asking the Work would move it along, so the tensor is asked instead.
    sample = tensor.fill_(1)[len(tensor) // 256 - 1 :: len(tensor) // 256]
    pg.barrier().wait()
    start = time.perf_counter_ns()
    work = pg.allreduce([tensor])
    issued = time.perf_counter_ns()
    time.sleep(SLEEP_OVER_WAITED * waited / 1e9)
    unfinished = set(sample.tolist()) != {RANKS}
    woken = time.perf_counter_ns()
    work.wait()
    rest = time.perf_counter_ns() - woken
    if bool((tensor != RANKS).any()):
        raise RuntimeError("the result is wrong")
    return Overlap(waited, *slowest(control, [issued - start, rest, unfinished]))


def cpu_ns_while_waiting(pg: Any) -> int:
    """Of all this process's threads, from the call until a late peer has let it end."""
    tensors = [torch.zeros(1)]
    pg.barrier().wait()
    if pg.rank() != 0:
        time.sleep(LATE_SECONDS)
    start = time.process_time_ns()
    pg.allreduce(tensors).wait()
    return time.process_time_ns() - start


def run_rank(
    store: pgsdk.Store, rank: int, size: int, mib: int, trials: int
) -> dict[str, list[tuple[Overlap, int]]]:
    tensor = torch.zeros(mib * MIB // 4)
    gloo = harness.gloo_group(store.prefix("gloo"), rank, size)
    with (
        pgsdk.ProcessGroup(store.prefix("shm"), rank, size) as shm,
        pgsdk.ProcessGroup(store.prefix("tcp"), rank, size, options={"transport": "tcp"}) as tcp,
    ):
        groups = {"pgsdk, shared memory": shm, "pgsdk, TCP": tcp, "Gloo": gloo}
        results: dict[str, list[tuple[Overlap, int]]] = {name: [] for name in groups}
        for _ in range(trials):
            for name, pg in groups.items():
                results[name].append((overlap(pg, gloo, tensor), cpu_ns_while_waiting(pg)))
    return results


def main() -> None:
    args = harness.parser(__doc__, mib=(64, "tensor size"), trials=(9, "of each")).parse_args()
    results = pgsdk.testing.launch(run_rank, RANKS, args=(args.mib, args.trials))[0]

    print(f"Median ms for {args.mib} MiB. The sleep is {SLEEP_OVER_WAITED}× a call and its wait.")
    table = Markdown(
        {"Group": -20, "Call and wait": 1, "Call": 6, "Wait after sleep": 1}
        | {"Done in the sleep": 1, "Always": -10}
    )
    for name, trials in results.items():
        *durations, unfinished = zip(*(trial for trial, _ in trials), strict=True)
        medians = (number(statistics.median(each) / 1e6) for each in durations)
        mark = "" if name == "Gloo" else MARKS[not any(unfinished)]
        table.add(name, *medians, f"{unfinished.count(0)} of {args.trials}", mark)

    print(f"\nMedian CPU time of a rank whose peer is {1000 * LATE_SECONDS:g} ms late")
    table = Markdown({"Group": -20, "CPU ms": 1, f"Under {MOST_CPU_MS} ms": -1})
    for name, trials in results.items():
        ms = statistics.median(cpu_ns for _, cpu_ns in trials) / 1e6
        table.add(name, number(ms), "" if name == "Gloo" else MARKS[ms < MOST_CPU_MS])


if __name__ == "__main__":
    main()
