"""Times an allreduce between two hosts over one rate-limited link, and over two at once.

It needs root and iproute2.
"""

import contextlib
import subprocess
import tempfile

import harness
import hosts
import torch
from harness import MARKS

import pgsdk
import pgsdk.testing
from pgsdk._cli.bench.cases import Case
from pgsdk._cli.bench.libraries import contender, pgsdk_calls
from pgsdk._cli.bench.markdown import Markdown, number, times
from pgsdk._cli.bench.measure import measure

LEAST_GAIN = 1.7
CHOICES = {"One link": hosts.INTERFACE, "Two links": ",".join(hosts.INTERFACES)}


def run_rank(
    store: pgsdk.Store, rank: int, size: int, places: list[hosts.Host], folder: str, amount: int
) -> list[float]:
    control = harness.gloo_group(store.prefix("control"), rank, size)
    places[rank].enter()
    case = Case("allreduce", amount, torch.float32, rank, size)
    with contextlib.ExitStack() as stack:
        files = stack.enter_context(pgsdk.FileStore(f"{folder}/store"))
        contenders = []
        for name, interfaces in CHOICES.items():
            options = {"interface": interfaces}
            pg = pgsdk.ProcessGroup(files.prefix(name), rank, size, options=options)
            contenders.append(contender(name, pgsdk_calls(stack.enter_context(pg), case), case))
        timings = measure(contenders, control, seconds=0.2)
    return [timings[name]["median_us"] / 1000 for name in CHOICES]


def main() -> None:
    args = harness.parser(
        __doc__, mbit=(200.0, "the rate of each link"), seconds=(0.4, "one link's time for a call")
    ).parse_args()
    link = hosts.Link(args.mbit * 1e6, 0.00025)
    amount = round(link.bits_a_second / 8 * args.seconds)
    try:
        with (
            hosts.network(2, link, len(CHOICES)) as places,
            tempfile.TemporaryDirectory() as folder,
        ):
            one, two = pgsdk.testing.launch(run_rank, 2, args=(places, folder, amount))[0]
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"Making hosts needs root, iproute2, tun and tbf: {error}") from None
    columns = {"Mbit/s a link": 1, "MB": 5, **{f"{name}, ms": 1 for name in CHOICES}, "Gain": 6}
    Markdown(columns | {f"{LEAST_GAIN}×": -10}).add(
        f"{args.mbit:,g}",
        *map(number, (amount / 1e6, one, two)),
        times(one / two),
        MARKS[one / two >= LEAST_GAIN],
    )


if __name__ == "__main__":
    main()
