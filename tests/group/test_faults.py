"""Peers that die, freeze, come late or abort, and stores that do."""

import os
import signal
import threading
import time

import pytest
import torch
from support.harness import (
    LARGE,
    PROMPT,
    TIMEOUT,
    assert_works,
    background,
    die,
    fails,
    freeze,
    group,
    launch_with_deaths,
    meet,
    until,
)

import pgsdk
from pgsdk.testing import launch

SURVIVORS = (0, 1, 3)


def killed(store, rank, size, moment):
    pg = group(store, rank, size)
    tensor = torch.zeros(4 * LARGE if moment == "busy" else 3)
    if rank == 2 and moment == "forked" and os.fork() == 0:
        try:
            store.wait([f"told/{r}" for r in SURVIVORS])
        finally:
            os._exit(0)
    pending = pg.recv(torch.zeros(1), 2 if rank == 0 else 0, tag=9)
    meet(store, "formed", rank, size)
    if rank == 2:
        if moment == "busy":
            works = [pg.allreduce(tensor) for _ in range(50)]
            works[1].wait()
        die()
    if moment == "idle":
        assert until(pg.errored).ranks == (2,)
    with fails(pgsdk.PeerError, '"g"', "rank 2 died", ranks=[2]):
        while True:
            pg.allreduce(tensor).wait()
    with fails(pgsdk.PeerError, "rank 2 died", ranks=[2]):
        pending.wait()
    with fails(pgsdk.PeerError, "rank 2 died", ranks=[2]):
        pg.send(tensor, 1 if rank == 0 else 0)
    pg.close()
    store.set(f"told/{rank}", "")


@pytest.mark.parametrize("moment", ["idle", "waiting", "busy", "forked"])
def test_a_killed_peer_is_named_on_every_survivor(transport, moment):
    launch_with_deaths(killed, 4, [2], moment)


def missing(store, rank, size, how):
    pg = group(store, rank, size)
    store.set(f"pid/{rank}", str(os.getpid()))
    meet(store, "formed", rank, size)
    pid, tensor = int(store.get("pid/2")), torch.ones(LARGE)
    if rank == 2:
        store.wait([f"told/{r}" for r in SURVIVORS])
        with fails(pgsdk.DeadlineError, "rank 2", ranks=[2]):
            pg.allreduce(tensor).wait()
    else:
        if how == "frozen" and rank == 0:
            freeze(pid)
        if rank == 3 and how == "holds up another":
            work = pg.recv(tensor, 2)
        elif rank != 0:
            work = pg.allreduce(tensor)
        meet(store, "ready", rank, SURVIVORS)  # Or rank 0's deadline could find them late too.
        finding = "rank 2 did not answer" if how == "frozen" else "rank 2 had not called it"
        start = time.monotonic()
        with fails(pgsdk.DeadlineError, finding, "within 0.5 s", ranks=[2]) as caught:
            (pg.allreduce(tensor, timeout=0.5) if rank == 0 else work).wait()
        assert isinstance(caught.value, TimeoutError)
        assert rank != 0 or time.monotonic() - start >= 0.5
        meet(store, "told", rank, SURVIVORS)
        os.kill(pid, signal.SIGCONT)
    meet(store, "all told", rank, size)
    pg.close()
    # The others failed before they had heard from rank 2. Once thawed, it may start its call before
    # it has read of that. Their terms are there by then, so it may have summed some of its share.
    changed = tensor[tensor != 1]
    assert changed.eq(size).all() if (rank, how) == (2, "frozen") else changed.numel() == 0


@pytest.mark.parametrize("how", ["frozen", "late", "holds up another"])
def test_a_deadline_names_the_rank_that_is_really_missing(transport, how):
    launch(missing, 4, args=(how,))


def each_timeout(store, rank, size):
    def with_default(pg):
        pg.set_timeout(0.1)
        return until(pg.barrier().exception)

    def raised(call):
        def overrun(pg):
            with fails(pgsdk.Error) as caught:
                call(pg)
            return caught.value

        return overrun

    for index, overrun in enumerate(
        [
            with_default,
            raised(lambda pg: pg.barrier().wait(0.1)),
            raised(lambda pg: pg.barrier(timeout=0.1).get_future().wait()),
            raised(lambda pg: pg.send(torch.ones(LARGE), 1, timeout=0.1).wait()),
        ]
    ):
        with group(store, rank, size) as pg:
            error = until(pg.errored) if rank else overrun(pg)
            assert isinstance(error, pgsdk.DeadlineError) and error.ranks == (1,), (index, error)
            assert "within 0.1 s" in str(error) and str(pg.errored()) == str(error)


def test_every_kind_of_timeout_fails_the_group_on_all_ranks(transport):
    launch(each_timeout, 2)


def aborted(store, rank, size):
    with group(store, rank, size) as pg:
        tensor = torch.ones(3)
        work = pg.recv(tensor, 0) if rank == 2 else pg.allreduce(tensor)
        meet(store, "issued", rank, size)
        if rank == 1:
            threading.Timer(0.05, pg.abort).start()
        with fails(pgsdk.AbortedError, "rank 1 called abort()", ranks=[1]):
            work.wait()
        with fails(pgsdk.AbortedError, ranks=[1]):
            pg.barrier()
        assert tensor.eq(1).all() and isinstance(pg.errored(), pgsdk.AbortedError)


def test_abort_from_another_thread_wakes_every_rank(transport):
    launch(aborted, 3)


def left_by_exception(store, rank, size):
    with fails(KeyError if rank == 0 else pgsdk.AbortedError), group(store, rank, size) as pg:
        work = pg.barrier() if rank == 0 else pg.send(torch.ones(LARGE), 2 if rank == 1 else 1)
        meet(store, "issued", rank, size)
        if rank == 0:
            raise KeyError
        work.wait()
    assert isinstance(work.exception(), pgsdk.AbortedError) and work.exception().ranks == (0,)


def test_leaving_the_block_by_an_exception_aborts_pending_work(transport):
    launch(left_by_exception, 3)


def failed_midway(store, rank, size):
    for delay in (0, 0.001, 0.004, 0.015):
        with group(store, rank, size) as pg:
            tensors = [torch.ones(4 * LARGE) for _ in range(3)]
            works = [pg.recv(tensors[0], 1 - rank), pg.send(tensors[1], 1 - rank)]
            works += [pg.allreduce(tensors[2]) for _ in range(20)]
            meet(store, f"issued {delay}", rank, size)
            if rank == 0:
                time.sleep(delay)
                pg.abort()
            assert until(pg.errored).ranks == (0,) and all(work.is_completed() for work in works)
            for tensor in tensors:
                tensor.fill_(-1)
            meet(store, f"failed {delay}", rank, size)
        meet(store, f"closed {delay}", rank, size)
        assert all(tensor.eq(-1).all() for tensor in tensors)


def test_tensors_of_failed_work_are_never_touched_again(transport):
    launch(failed_midway, 2)


def store_lost(store, rank, size, how):
    if rank == 2:
        server = pgsdk.TCPStore("127.0.0.1", 0, is_server=True)
        store.set("server", f"{server.port} {os.getpid()}")
        signal.pause()
    port, pid = map(int, store.get("server").split())
    other = pgsdk.TCPStore("127.0.0.1", port)
    pg = group(other, rank, 2)
    meet(store, "formed", rank, 2)
    if rank == 0:
        freeze(pid) if how == "frozen" else os.kill(pid, signal.SIGKILL)
        until(lambda: how == "frozen" or not os.path.exists(f"/proc/{pid}"))
    meet(store, "lost", rank, 2)
    attempt = background(group, other, rank, 2, "another", 0.5 if how == "frozen" else TIMEOUT)
    assert_works(pg)
    pg_closed = background(pg.close)
    with fails(pgsdk.DeadlineError if how == "frozen" else pgsdk.StoreError, "another", "tore"):
        attempt.result()
    pg_closed.result(PROMPT)
    meet(store, "done", rank, 2)
    if rank == 0 and how == "frozen":
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("how", ["dead", "frozen"])
def test_formed_groups_outlive_the_store_and_new_ones_fail_on_time(transport, how):
    launch_with_deaths(store_lost, 3, [2], how)
