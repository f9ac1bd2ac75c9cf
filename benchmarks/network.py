"""Times allreduce across network namespaces on links of a set rate and delay, beside Gloo.

It needs root and iproute2. The share of the rate counts only the bytes that must leave each host:
2 (hosts - 1) / hosts of the tensor. So compression can take it past 100%.
"""

import argparse
import contextlib
import subprocess
import tempfile
from typing import NamedTuple

import harness
import hosts
import torch
from harness import MARKS

import pgsdk
import pgsdk.testing
from pgsdk._cli.bench.cases import EXACT_LIMIT, Case
from pgsdk._cli.bench.libraries import contender, gloo_calls, pgsdk_calls
from pgsdk._cli.bench.markdown import Markdown, number, times
from pgsdk._cli.bench.measure import measure

LEAST_SHARE = 0.9
SMALL_BYTES = 1024
COMPRESSIONS = ("bf16", "int8")


class Result(NamedTuple):
    small_ms: float
    large_ms: float
    bytes_sent: int  # By one host, for one large call.


def run_rank(
    store: pgsdk.Store,
    rank: int,
    size: int,
    places: list[hosts.Host],
    folder: str,
    large: int,
    compressions: list[str],
) -> dict[str, Result]:
    # This one's sockets stay outside the namespaces, so it is quick and its bytes are not counted.
    control = harness.gloo_group(store.prefix("control"), rank, size)
    host = places[rank * len(places) // size]
    host.enter()
    with contextlib.ExitStack() as stack:
        files = stack.enter_context(pgsdk.FileStore(f"{folder}/store"))
        gloo = harness.gloo_group(files.prefix("gloo"), rank, size, hosts.INTERFACE)
        groups = {}
        for compression in (None, *compressions):
            name = f"pgsdk, {compression}" if compression else "pgsdk"
            options = {"host": host.address} | ({"compression": compression} if compression else {})
            pg = pgsdk.ProcessGroup(files.prefix(name), rank, size, options=options)
            groups[name] = stack.enter_context(pg)

        medians = []
        for amount in (SMALL_BYTES, large):
            exact = Case("allreduce", amount, torch.float32, rank, size)
            # A step of int8's scale for each rank's term. The sums are exact in bf16.
            error = size * EXACT_LIMIT / 127
            rough = Case("allreduce", amount, torch.float32, rank, size, tolerance=error)
            contenders = [
                contender(name, pgsdk_calls(pg, case), case)
                for name, pg in groups.items()
                for case in [rough if name.endswith("int8") else exact]
            ]
            contenders.append(contender("Gloo", gloo_calls(gloo, exact), exact))
            timings = measure(contenders, control, seconds=0.2)
            medians.append({name: timing["median_us"] / 1000 for name, timing in timings.items()})

        results = {}
        for each in contenders:
            before = hosts.bytes_sent()
            control.barrier().wait()
            each.call()
            control.barrier().wait()
            sent = hosts.bytes_sent() - before
            results[each.name] = Result(medians[0][each.name], medians[1][each.name], sent)
        return results


def parse_link(text: str) -> hosts.Link:
    mbit, _, ms = text.partition(",")
    if not (0.1 <= float(mbit) <= 100_000 and 0 <= float(ms) <= 1000):
        raise argparse.ArgumentTypeError("give 0.1 to 100,000 Mbit/s and 0 to 1,000 ms, as 100,5")
    return hosts.Link(float(mbit) * 1e6, float(ms) / 1000)


def main() -> None:
    parser = harness.parser(__doc__, seconds=(0.4, "the large tensor is what a link moves in this"))
    parser.add_argument("--hosts", type=int, choices=range(2, 9), default=2, help="(default: 2)")
    parser.add_argument(
        "--links",
        type=parse_link,
        nargs="+",
        default=[parse_link("1000,0.25"), parse_link("100,5")],
        metavar="MBIT,MS",
        help="rates and one-way delays (default: 1000,0.25 100,5)",
    )
    parser.add_argument(
        "--ranks",
        type=int,
        choices=range(1, 9),
        nargs="+",
        default=[1, 2],
        help="on each host (default: 1 2)",
    )
    parser.add_argument(
        "--compression",
        choices=COMPRESSIONS,
        nargs="*",
        default=COMPRESSIONS,
        help="(default: both)",
    )
    args = parser.parse_args()

    print(f"float32 allreduce across {args.hosts} hosts. Sent: a host's bytes over the tensor's.")
    table = Markdown(
        {"Mbit/s": 1, "Delay ms": 1, "Ranks a host": 1, "Library": -11, "1 KiB ms": 1}
        | {
            "Large MB": 1,
            "Large ms": 1,
            "Sent": 5,
            "Share of the rate": 1,
            f"{LEAST_SHARE:.0%}": -10,
        }
    )
    for link in args.links:
        large = round(link.bits_a_second / 8 * args.seconds)
        least_ms = 1000 * args.seconds * 2 * (args.hosts - 1) / args.hosts
        for each in args.ranks:
            try:
                with (
                    hosts.network(args.hosts, link) as places,
                    tempfile.TemporaryDirectory() as folder,
                ):
                    arguments = places, folder, large, args.compression
                    results = pgsdk.testing.launch(
                        run_rank, each * args.hosts, args=arguments, timeout=600
                    )[0]
            except (OSError, subprocess.CalledProcessError) as error:
                raise SystemExit(
                    f"Making hosts needs root, iproute2, tun and tbf: {error}"
                ) from None
            for name, result in results.items():
                share = least_ms / result.large_ms
                table.add(
                    f"{link.bits_a_second / 1e6:,g}",
                    f"{1000 * link.delay:g}",
                    each,
                    name,
                    number(result.small_ms),
                    number(large / 1e6),
                    number(result.large_ms),
                    times(result.bytes_sent / large),
                    f"{share:.0%}",
                    MARKS[share >= LEAST_SHARE] if name == "pgsdk" else "",
                )


if __name__ == "__main__":
    main()
