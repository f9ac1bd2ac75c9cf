"""Times 2 ranks on one host against what limits them: bytes, a local add or copy, one tensor."""

import functools
from collections.abc import Callable, Iterator

import harness
import torch
from harness import MARKS, MIB

import pgsdk
import pgsdk.testing
from pgsdk._cli.bench.cases import Case
from pgsdk._cli.bench.libraries import contender, pgsdk_calls, prepared_calls
from pgsdk._cli.bench.markdown import Markdown, number, times
from pgsdk._cli.bench.measure import Contender, measure
from pgsdk._cli.bench.plan import format_size

RANKS = 2
LARGE = (MIB, 16 * MIB, 128 * MIB)
FUSED = 200
NARROW_SHARE = 0.8
MOST_OVER_LOCAL = 1.15
LOCAL_FROM = 16 * MIB  # Below this size, the target does not apply.
MOST_OVER_ONE_TENSOR = 2.0

Medians = dict[str, float]
Race = Callable[[pgsdk.ProcessGroup, int], list[Contender]]


def narrow_floats(pg: pgsdk.ProcessGroup, size: int) -> list[Contender]:
    cases = {
        name: Case("allreduce", size, getattr(torch, name), pg.rank(), pg.size())
        for name in ("float32", "bfloat16", "float16")
    }
    return [contender(name, pgsdk_calls(pg, case), case) for name, case in cases.items()]


def shared_tensors(op: str, pg: pgsdk.ProcessGroup, size: int) -> list[Contender]:
    """The local work is a sum or a copy that reads and writes what the operation does."""
    cases = {
        name: Case(op, size, torch.float32, pg.rank(), pg.size(), empty=empty)
        for name, empty in (("empty", pg.empty), ("plain", torch.empty))
    }
    ours = [contender(name, pgsdk_calls(pg, case), case) for name, case in cases.items()]
    a, b, c = (torch.zeros_like(cases["plain"].output) for _ in range(3))
    sums = {"allreduce": lambda: a.add_(b), "reduce_scatter": lambda: torch.add(b, c, out=a)}
    return [*ours, Contender("local", sums.get(op, lambda: a.copy_(b)), ours[0].barrier)]


def fused_tensors(pg: pgsdk.ProcessGroup, size: int) -> list[Contender]:
    # Each has its own allocation, as gradients do.
    tensors = [torch.full((size // 4 // FUSED,), float(n * pg.rank())) for n in range(FUSED)]
    pg.allreduce(tensors).wait()
    if any(bool((tensor != n).any()) for n, tensor in enumerate(tensors)):
        raise RuntimeError("the fused result is wrong")
    for tensor in tensors:
        tensor.zero_()
    case = Case("allreduce", size, torch.float32, pg.rank(), pg.size())
    one, call = contender("one", prepared_calls(pg, case), case), pg.prepare(pg.allreduce, tensors)
    return [
        one,
        Contender("fused", lambda: pg.allreduce(tensors).wait(), one.barrier),
        Contender("prepared", lambda: call.run(), one.barrier),
    ]


def run_rank(
    store: pgsdk.Store, rank: int, size: int, race: Race, sizes: list[int], seconds: float
) -> list[Medians]:
    control = harness.gloo_group(store.prefix("control"), rank, size)
    with pgsdk.ProcessGroup(store.prefix("pgsdk"), rank, size) as pg:
        rows = [measure(race(pg, each), control, seconds) for each in sizes]
    return [{name: timing["median_us"] for name, timing in row.items()} for row in rows]


def main() -> None:
    args = harness.parser(
        __doc__, mib=(128, "largest size"), seconds=(0.5, "time for each row")
    ).parse_args()
    large = [size for size in LARGE if size <= args.mib * MIB]

    def rows(race: Race, sizes: list[int]) -> Iterator[tuple[int, Medians]]:
        medians = pgsdk.testing.launch(run_rank, RANKS, args=(race, sizes, args.seconds))[0]
        return zip(sizes, medians, strict=True)

    print("Bytes a second, and their share of float32's")
    table = Markdown(
        {"Size": 7, "float32 GB/s": 1, "bfloat16": 1, "float16": 1, f"{NARROW_SHARE:.0%}": -10}
    )
    for size, us in rows(narrow_floats, [16 * 1024, *large]):
        shares = [us["float32"] / us[name] for name in ("bfloat16", "float16")]
        rate, met = number(size / us["float32"] / 1000), min(shares) >= NARROW_SHARE
        table.add(format_size(size), rate, *(f"{share:.0%}" for share in shares), MARKS[met])

    print(f"\nMedian µs for {FUSED} tensors in one call, and for one of their total size, prepared")
    table = Markdown(
        {"Each tensor": 1, "Fused": 7, "Prepared": 1, "One": 7, "Ratio": 6}
        | {f"At most {MOST_OVER_ONE_TENSOR:g}×": -1}
    )
    for size, us in rows(fused_tensors, [FUSED * each for each in (256, 1024, 4096, 16384)]):
        ratio = us["prepared"] / us["one"]
        cells = *(number(us[name]) for name in ("fused", "prepared", "one")), times(ratio)
        table.add(format_size(size // FUSED), *cells, MARKS[ratio <= MOST_OVER_ONE_TENSOR])

    print("\nMedian µs, and the ratio of pg.empty's to a local add or copy on both ranks at once")
    table = Markdown(
        {"Operation": -14, "Size": 7, "Plain": 7, "pg.empty": 1, "Local": 7, "Ratio": 6}
        | {f"At most {MOST_OVER_LOCAL:g}×": -1}
    )
    for op in "allreduce", "reduce_scatter", "allgather", "broadcast", "alltoall", "sendrecv":
        for size, us in rows(functools.partial(shared_tensors, op), large[1:] or large):
            ratio = us["empty"] / us["local"]
            medians = (number(us[name]) for name in ("plain", "empty", "local"))
            mark = MARKS[ratio <= MOST_OVER_LOCAL] if size >= LOCAL_FROM else ""
            table.add(op, format_size(size), *medians, times(ratio), mark)


if __name__ == "__main__":
    main()
