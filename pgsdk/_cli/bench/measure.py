"""Times one row: every contender through the same loop, taking turns in short batches."""

import gc
import math
import statistics
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any

import torch
import torch.distributed as dist

from pgsdk._cli.bench.cases import Case
from pgsdk._cli.bench.plan import Timing

Call = Callable[[], object]

# Batches are short enough that a noisy moment falls on all the contenders alike. Ranks that share a
# core each get this long, or a batch would end before their caches were warm.
MAX_BATCH_NS = 10_000_000
MAX_GROWTH = 16
MIN_ROUNDS = 3
# A call form is dropped if even its best batch takes this many times the best of another form.
HOPELESS = 1.3


@dataclass
class Contender:
    """A call and its wait. Contenders of one name are forms of one call, and the fastest counts."""

    name: str
    call: Call
    barrier: Call
    case: Case | None = None  # The tensors whose values are checked.
    form: str = ""


@dataclass
class _Record:
    contender: Contender
    count: int = 1
    best_ns: float = math.inf
    samples: "array[int]" = field(default_factory=lambda: array("q"))

    def run_batch(self, control: Any) -> list[int]:
        """Gives each call's time on its slowest rank."""
        self.contender.barrier()
        # Untimed calls first wake the library and bring its code back into the cache.
        _time_calls(self.contender.call, self.count // 10)
        own_times = _time_calls(self.contender.call, self.count)
        # A rank that went on at once would take a shared core from those still in their last call.
        self.contender.barrier()
        times = slowest(control, own_times)
        self.best_ns = min(self.best_ns, statistics.median(times))
        return times

    def run_paced_batch(self, control: Any, batch_ns: float) -> list[int]:
        times = self.run_batch(control)
        # The estimate uses this batch alone, so that one stall cannot shorten all later batches.
        self.count = max(1, int(self.count * min(batch_ns / sum(times), MAX_GROWTH)))
        return times


def measure(
    contenders: Sequence[Contender], control: Any, seconds: float, ranks_a_core: int = 1
) -> dict[str, Timing]:
    """Checks each contender's result, then times them all. All ranks call it.

    `control` is a Gloo group, on which the ranks agree between batches. It sleeps as it waits, so
    a rank that is early takes no time from one that is still being timed.
    """
    records = [_Record(contender) for contender in contenders]
    for record in records:
        if (case := record.contender.case) is not None:
            case.fill()
            record.run_batch(control)
            case.check(f"{record.contender.name} {record.contender.form}".strip())
    for case in {contender.case for contender in contenders}:
        if case is not None:
            case.fill_for_repeats()

    end = perf_counter_ns() + seconds * 1e9
    batch_ns = min(MAX_BATCH_NS * ranks_a_core, seconds * 1e9 / (len(records) * (MIN_ROUNDS + 3)))
    gc.disable()
    try:
        for record in records:  # Warm up.
            spent_ns = 0
            while spent_ns < batch_ns:
                spent_ns += sum(record.run_paced_batch(control, batch_ns))
        rounds = 0
        while rounds < MIN_ROUNDS or not slowest(control, [perf_counter_ns() > end])[0]:
            records = _hopeful(records)
            first = rounds % len(records)
            for record in records[first:] + records[:first]:
                record.samples.extend(record.run_paced_batch(control, batch_ns))
            rounds += 1
    finally:
        gc.enable()

    fastest: dict[str, Timing] = {}
    for record in records:
        timing = summarize(sorted(record.samples), record.contender.form)
        if timing["median_us"] < fastest.setdefault(record.contender.name, timing)["median_us"]:
            fastest[record.contender.name] = timing
    return fastest


def _hopeful(records: list[_Record]) -> list[_Record]:
    """The answer is the same on every rank, because the ranks share all their timings."""

    def best_ns(name: str) -> float:
        return min(record.best_ns for record in records if record.contender.name == name)

    return [each for each in records if each.best_ns <= HOPELESS * best_ns(each.contender.name)]


def summarize(ordered_ns: list[int], form: str = "") -> Timing:
    count = len(ordered_ns)
    return Timing(
        median_us=(ordered_ns[(count - 1) // 2] + ordered_ns[count // 2]) / 2000,
        p99_us=ordered_ns[math.ceil(count * 99 / 100) - 1] / 1000,
        calls=count,
        form=form,
    )


def _time_calls(call: Call, count: int) -> list[int]:
    times = [0] * count
    now = perf_counter_ns
    for index in range(count):
        start = now()
        call()
        times[index] = now() - start
    return times


def slowest(control: Any, values: list[int]) -> list[int]:
    """The largest of each value over the ranks."""
    tensor = torch.tensor(values, dtype=torch.int64)
    control.allreduce([tensor], dist.ReduceOp.MAX).wait()
    return tensor.tolist()
