"""Checks that a failure frees the GPU, and that the group goes on afterwards."""

import os
import signal

import torch

from pgsdk._cli.doctor.rank import TIMEOUT, Rank, expect, expect_error
from pgsdk._common.errors import AbortedError, PeerError


def abort(rank: Rank) -> None:
    with rank.group() as pg:
        rank.meet("summed")
        if rank.index == 0:
            # No other rank calls this, so only the abort can end it.
            stuck = pg.allreduce(rank.put(torch.ones(4)))
            pg.abort()
            if rank.size > 1:
                expect_error(AbortedError, lambda: stuck.wait(TIMEOUT), "a pending allreduce")
            expect_error(AbortedError, lambda: rank.count(pg), "a later allreduce")
        else:
            expect_error(AbortedError, lambda: pg.recv(torch.ones(1), 0).wait(), "a peer's recv")
        rank.runtime.synchronize()
        pg.reconfigure(rank.store.prefix("again"), rank.size - 1 - rank.index, rank.size)
        rank.count(pg)


def killed_peer(rank: Rank) -> None:
    """The last rank is killed while the others wait for it."""
    last = rank.size - 1
    with rank.group() as pg:
        rank.meet("summed")
        if rank.index == last:
            rank.store.wait([f"called {each}" for each in range(last)])
            os.kill(os.getpid(), signal.SIGKILL)
        stuck = pg.allreduce(rank.put(torch.ones(4)))
        rank.store.set(f"called {rank.index}", "")
        error = expect_error(PeerError, lambda: stuck.wait(TIMEOUT), "a pending allreduce")
        expect(error.ranks == (last,), f"the error does not name rank {last}: {error}")
        rank.runtime.synchronize()
        expect(pg.shrink() == list(range(last)), "shrink() did not keep the survivors.")
        rank.count(pg)
