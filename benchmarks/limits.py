"""Times 2-rank allreduce on one host against what limits it: bytes, a local add, one tensor."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import harness
import torch
from harness import MARKS, MIB

import pgsdk
import pgsdk.testing
from pgsdk._cli.bench.cases import Case
from pgsdk._cli.bench.libraries import contender, pgsdk_calls
from pgsdk._cli.bench.markdown import Markdown, number, times
from pgsdk._cli.bench.measure import Contender, measure
from pgsdk._cli.bench.plan import format_size

RANKS = 2
LARGE = (MIB, 16 * MIB, 128 * MIB)
FUSED = 200
NARROW_SHARE = 0.8
MOST_OVER_LOCAL_ADD = 1.2
MOST_OVER_ONE_TENSOR = 2.0

Medians = dict[str, float]
Race = Callable[[pgsdk.ProcessGroup, int], list[Contender]]


def allreduce(
    name: str, pg: pgsdk.ProcessGroup, size: int, dtype: torch.dtype = torch.float32, **how: Any
) -> Contender:
    case = Case("allreduce", size, dtype, pg.rank(), pg.size(), **how)
    return contender(name, pgsdk_calls(pg, case), case)


def narrow_floats(pg: pgsdk.ProcessGroup, size: int) -> list[Contender]:
    names = "float32", "bfloat16", "float16"
    return [allreduce(name, pg, size, getattr(torch, name)) for name in names]


def shared_tensors(pg: pgsdk.ProcessGroup, size: int) -> list[Contender]:
    a, b = torch.zeros(size // 4), torch.zeros(size // 4)
    shared = allreduce("empty", pg, size, empty=pg.empty)
    local = Contender("local", lambda: a.add_(b), shared.barrier)
    return [shared, allreduce("plain", pg, size), local]


def fused_tensors(pg: pgsdk.ProcessGroup, size: int) -> list[Contender]:
    # Each has its own allocation, as gradients do.
    tensors = [torch.full((size // 4 // FUSED,), float(n * pg.rank())) for n in range(FUSED)]
    pg.allreduce(tensors).wait()
    if any(bool((tensor != n).any()) for n, tensor in enumerate(tensors)):
        raise RuntimeError("the fused result is wrong")
    for tensor in tensors:
        tensor.zero_()
    one = allreduce("one", pg, size)
    fused = dataclasses.replace(one, name="fused", case=None)
    fused.call = lambda: pg.allreduce(tensors).wait()
    return [one, fused]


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

    print(f"\nMedian µs for {FUSED} tensors in one call, and for one tensor of their total size")
    table = Markdown(
        {"Each tensor": 1, "Fused": 7, "One": 7, "Ratio": 6}
        | {f"At most {MOST_OVER_ONE_TENSOR:g}×": -1}
    )
    for size, us in rows(fused_tensors, [FUSED * each for each in (256, 1024, 4096, 16384)]):
        ratio = us["fused"] / us["one"]
        cells = number(us["fused"]), number(us["one"]), times(ratio)
        table.add(format_size(size // FUSED), *cells, MARKS[ratio <= MOST_OVER_ONE_TENSOR])

    print("\nMedian µs, and the ratio of pg.empty's to that of `a += b` on both ranks at once")
    table = Markdown(
        {"Size": 7, "Plain": 7, "pg.empty": 1, "a += b": 7, "Ratio": 6}
        | {f"At most {MOST_OVER_LOCAL_ADD:g}×": -1}
    )
    for size, us in rows(shared_tensors, large):
        ratio = us["empty"] / us["local"]
        medians = (number(us[name]) for name in ("plain", "empty", "local"))
        table.add(format_size(size), *medians, times(ratio), MARKS[ratio <= MOST_OVER_LOCAL_ADD])


if __name__ == "__main__":
    main()
