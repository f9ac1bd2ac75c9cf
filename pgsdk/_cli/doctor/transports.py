"""Tries a transport between two processes."""

from pathlib import Path

import torch

import pgsdk
from pgsdk._common.errors import Error

_CHECK_SECONDS = 60
# This fills several chunks of any transport.
_CHECK_ELEMENTS = 1 << 20


def check(transport: str) -> str:
    options = {"transport": transport, "host": "127.0.0.1"}
    shared = pgsdk.testing.run(_exercise, 2, timeout=_CHECK_SECONDS, options=options)
    if transport == "auto" and not all(shared):
        return "not usable here, so ranks on this host fall back to TCP"
    return "usable: two processes reduced, gathered and sent the right values"


def _exercise(pg: "pgsdk.ProcessGroup") -> bool:
    """Checks three operations, and returns whether the group used shared memory."""
    rank, terms = pg.rank(), torch.arange(_CHECK_ELEMENTS, dtype=torch.float32)
    total, ranks, message = terms * (rank + 1), torch.empty(2), torch.tensor([7 * rank])
    pg.allreduce(total).wait()
    pg.allgather(ranks, torch.tensor([float(rank)])).wait()
    (pg.send(message, 0) if rank else pg.recv(message, 1)).wait()
    if not (total.equal(3 * terms) and ranks.tolist() == [0, 1] and message.item() == 7):
        raise Error("an operation gave a wrong result.")
    shared = "memfd:pgsdk " in Path("/proc/self/maps").read_text()
    pg.barrier().wait()
    return shared
