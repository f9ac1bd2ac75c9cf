"""Times one row: every library through the same loop, taking turns in short batches."""

import gc
import math
from array import array
from collections.abc import Mapping
from time import perf_counter_ns
from typing import Any

import torch
import torch.distributed as dist

from pgsdk._bench.cases import Case
from pgsdk._bench.libraries import Call, Library
from pgsdk._bench.plan import Timing

# Short enough that a noisy moment falls on all the libraries alike.
MAX_BATCH_NS = 10_000_000
MAX_GROWTH = 16
MIN_ROUNDS = 5


def measure(
    case: Case, libraries: Mapping[str, Library], control: Any, seconds: float
) -> dict[str, Timing]:
    """Times `case` in each library, then checks each one's result. All ranks call it.

    `control` is a Gloo group, on which the ranks agree between batches. It sleeps as it waits, so
    a rank that is early takes no time from one that is still being timed.
    """
    end = perf_counter_ns() + seconds * 1e9
    names = list(libraries)
    calls = {name: library(case) for name, library in libraries.items()}
    batch_ns = min(MAX_BATCH_NS, seconds * 1e9 / (len(names) * (MIN_ROUNDS + 3)))
    samples = {name: array("q") for name in names}
    counts = dict.fromkeys(names, 1)

    def run_batch(name: str) -> list[int]:
        """Gives each call's time on its slowest rank."""
        count = counts[name]
        calls[name]["barrier"]()
        # Untimed calls first wake the library and bring its code back into the cache.
        _time_calls(calls[name][case.op], count // 10)
        times = _slowest(control, _time_calls(calls[name][case.op], count))
        # From this batch alone, so that one stall cannot keep all the later ones short and cold.
        counts[name] = max(1, int(count * min(batch_ns / sum(times), MAX_GROWTH)))
        return times

    case.fill_for_repeats()
    gc.disable()
    try:
        for name in names:  # Warm up.
            spent_ns = 0
            while spent_ns < batch_ns:
                spent_ns += sum(run_batch(name))
        rounds = 0
        while rounds < MIN_ROUNDS or not _slowest(control, [perf_counter_ns() > end])[0]:
            first = rounds % len(names)
            for name in names[first:] + names[:first]:
                samples[name].extend(run_batch(name))
            rounds += 1
    finally:
        gc.enable()

    for name in names:
        case.fill()
        calls[name][case.op]()
        case.check(name)
    control.barrier().wait()  # No row is reported until every rank has passed.
    return {name: summarize(sorted(samples[name])) for name in names}


def summarize(ordered_ns: list[int]) -> Timing:
    count = len(ordered_ns)
    return Timing(
        median_us=(ordered_ns[(count - 1) // 2] + ordered_ns[count // 2]) / 2000,
        p99_us=ordered_ns[math.ceil(count * 99 / 100) - 1] / 1000,
        calls=count,
    )


def _time_calls(call: Call, count: int) -> list[int]:
    times = [0] * count
    now = perf_counter_ns
    for index in range(count):
        start = now()
        call()
        times[index] = now() - start
    return times


def _slowest(control: Any, values: list[int]) -> list[int]:
    """The largest of each value over the ranks."""
    tensor = torch.tensor(values, dtype=torch.int64)
    control.allreduce([tensor], dist.ReduceOp.MAX).wait()
    return tensor.tolist()
