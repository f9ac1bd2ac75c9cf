"""Measures what a group costs beside its tensors: staging memory, and CPU while it is idle."""

import time

import harness
import torch
from harness import MIB, resident_mib

import pgsdk
import pgsdk.testing


def measure(
    store: pgsdk.Store, rank: int, size: int, transport: str, mib: int, seconds: float
) -> tuple[float, float, float]:
    tensor, incoming = torch.ones(mib * MIB // 4), torch.ones(mib * MIB // 4)
    before = resident_mib()
    with pgsdk.ProcessGroup(store, rank, size, options={"transport": transport}) as pg:
        pg.barrier().wait()
        unused = resident_mib() - before
        pg.alltoall(incoming, tensor)
        pg.allreduce(tensor)
        pg.allreduce(tensor.view(1024, -1).T).wait()
        for distance in range(1, size):
            pg.send(tensor, (rank + distance) % size)
            pg.recv(incoming, (rank - distance) % size).wait()
        pg.barrier().wait()
        used = resident_mib() - before
        if float(incoming.min()) != size**2 or float(incoming.max()) != size**2:
            raise RuntimeError("the result is wrong")
        start = time.process_time()
        time.sleep(seconds)
        idle = (time.process_time() - start) / seconds
        pg.barrier().wait()
    return unused, used, 100 * idle


def main() -> None:
    args = harness.parser(
        __doc__, mib=(16, "tensor size"), ranks=(32, "of the larger group"), seconds=(2.0, "idling")
    ).parse_args()
    print(f"The most on any rank, with tensors of {args.mib} MiB")
    print(
        f"{'transport':10}{'ranks':>6}{'MiB when new':>14}{'MiB after use':>15}{'idle CPU %':>12}"
    )
    for transport in ("auto", "tcp"):
        for size in (2, args.ranks):
            results = pgsdk.testing.launch(measure, size, args=(transport, args.mib, args.seconds))
            unused, used, idle = map(max, zip(*results, strict=True))
            print(f"{transport:10}{size:6}{unused:14.1f}{used:15.1f}{idle:12.3f}", flush=True)


if __name__ == "__main__":
    main()
