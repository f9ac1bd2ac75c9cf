"""Times splitting a group into halves, beside `new_group` on a default group of Gloo's.

`split` returns before its links are open, so the second row adds a first barrier in the half.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import harness
import torch.distributed as dist
from harness import HOST, SIZE
from torch._C import _distributed_c10d as c10d

import pgsdk

HALVES = [list(range(SIZE // 2)), list(range(SIZE // 2, SIZE))]


def split_groups(rank: int, port: int, trials: int) -> Iterator[tuple[float, float] | None]:
    store, color = c10d.TCPStore(HOST, port), rank // (SIZE // 2)
    dist.init_process_group(
        "gloo", store=c10d.PrefixStore("gloo", store), rank=rank, world_size=SIZE
    )
    parent = pgsdk.ProcessGroup(pgsdk.TCPStore(HOST, port).prefix("pgsdk"), rank, SIZE)
    yield None
    for _, library in harness.interleaved(trials):
        half: Any
        parent.barrier().wait()  # So that neither time holds the wait for a rank to wake up.
        start = time.monotonic()
        if library == "pgsdk":
            half = parent.split(color)
        else:
            half = [dist.new_group(ranks) for ranks in HALVES][color]
        made = time.monotonic()
        half.barrier().wait()
        yield made - start, time.monotonic() - start
        harness.check_sum(half, rank, HALVES[color])
        yield None
        half.close() if library == "pgsdk" else dist.destroy_process_group(half)
        del half  # Gloo closes its sockets only now.
        yield None


def main() -> None:
    trials = harness.parse_trials(__doc__, 100)
    server = harness.torch_server()
    harness.print_header(trials)
    made: dict[str, list[float]] = defaultdict(list)
    used: dict[str, list[float]] = defaultdict(list)
    with contextlib.closing(harness.Ranks(["pgsdk._torch_compat.process_group"])) as ranks:
        ranks.start(split_groups, server.port, trials)
        ranks.step()
        for _, library in harness.interleaved(trials):
            for seconds, by_rank in zip((made, used), zip(*ranks.step(), strict=True), strict=True):
                seconds[library].append(max(by_rank))
            ranks.step()  # The check.
            ranks.step()  # The teardown.
    harness.print_row("split", made, min_ratio=5)
    harness.print_row("split and a first barrier", used, min_ratio=5)


if __name__ == "__main__":
    main()
