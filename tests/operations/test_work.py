"""Work: it is asynchronous, and can be waited for, polled, awaited or dropped."""

import asyncio
import gc
import threading
import weakref
from datetime import timedelta

import pytest
import torch
from support.harness import (
    LARGE,
    PROMPT,
    assert_works,
    background,
    fails,
    group,
    interrupted,
    meet,
    until,
)

import pgsdk
from pgsdk.testing import launch, run


def start_each(pg, count):
    """Starts an allreduce, a recv and a send. Each tensor ends up holding twos."""
    peer, tensors = 1 - pg.rank(), [torch.full((count,), x) for x in (1.0, 0.0, 2.0)]
    return [pg.allreduce(tensors[0]), pg.recv(tensors[1], peer), pg.send(tensors[2], peer)], tensors


def hold_twos(tensors):
    return all(tensor.eq(2).all() for tensor in tensors)


def alone_at_first(store, rank, size):
    def new(*shape):
        return torch.ones(*shape, LARGE)

    with group(store, rank, size) as pg:
        if rank == 1:
            store.wait(["issued"])
        works = [
            *start_each(pg, LARGE)[0],
            pg.broadcast(new(), 0),
            pg.reduce(new(), 1),
            pg.allgather(new(2), new()),
            pg.reduce_scatter(new(), new(2)),
            pg.gather([new(), new()] if rank else None, new(), 1),
            pg.scatter(new(), None if rank else [new(), new()], 0),
            pg.alltoall(new(2), new(2)),
            pg.barrier(),
        ]
        if rank == 0:
            assert not any(work.is_completed() or work.exception() for work in works)
            store.set("issued", "")
        assert all(work.wait() and work.is_completed() for work in works)


def test_a_call_never_waits_for_a_peer(transport):
    launch(alone_at_first, 2)


def many_in_flight(pg):
    tensors = [torch.full((1 + i % 7 * 1500,), i) for i in range(2000)]
    works = [pg.allreduce(tensor) for tensor in tensors]
    pg.barrier().wait()
    assert all(work.is_completed() for work in works)
    assert all(tensor.eq(3 * i).all() for i, tensor in enumerate(tensors))


def test_many_operations_in_flight_end_before_a_later_barrier(transport):
    run(many_in_flight, 3)


def unattended(pg):
    for count in (1, LARGE, 1):
        tensors = start_each(pg, count)[1]
        until(lambda tensors=tensors: hold_twos(tensors))
    for count in (1, LARGE):  # Here the tensors are dropped too, and must be let go of in the end.
        kept = [weakref.ref(tensor.untyped_storage()) for tensor in start_each(pg, count)[1]]
        gc.collect()
        until(lambda kept=kept: not any(ref() is not None for ref in kept))
    assert_works(pg)


def test_dropped_work_finishes_with_nobody_waiting(transport):
    run(unattended, 2)


def by_polling(works):
    until(lambda: all(work.is_completed() and work.is_success() for work in works))


def by_future(works):
    futures = [work.get_future().then(lambda done: len(done.value())) for work in works]
    assert torch.futures.wait_all(futures) == [len(work.result()) for work in works]


def by_await(works):
    async def main():
        return await asyncio.gather(*works)

    results = asyncio.run(main())
    assert results[0][0] is works[0].result()[0]


def by_threads(works):
    waiters = [background(work.wait, timedelta(seconds=60)) for work in works * 3]
    assert all(waiter.result(PROMPT) for waiter in waiters)


def finishing(pg):
    for finish in (by_polling, by_future, by_await, by_threads):
        for count in (1, 5000) * 15 + (LARGE,):
            works, tensors = start_each(pg, count)
            finish(works)
            assert hold_twos(tensors), finish
            assert all(work.get_future().done() or work.wait() for work in works)


def test_polling_futures_await_and_threads_work_for_collectives_send_and_recv(transport):
    run(finishing, 2)


def chained(store, rank, size, depth):
    with group(store, rank, size) as pg:
        tensor = torch.ones(3)

        def in_turn(name, start):
            """Rank 1 joins in late, so that on rank 0 each callback runs on a library thread."""
            if rank == 1:
                store.wait([name])
            started = start()
            store.set(name, "")
            return started

        def again(level):
            if level == depth:
                return in_turn("last", lambda: pg.allreduce(tensor).get_future()).wait()
            then = lambda _: again(level + 1)  # noqa: E731
            return in_turn(str(level), lambda: pg.allreduce(tensor).get_future().then(then)).wait()

        assert again(0)[0].eq(2 ** (depth + 1)).all()


@pytest.mark.parametrize("depth", [1, 6])
def test_a_callback_may_issue_a_collective_and_wait_on_its_future(transport, depth):
    launch(chained, 2, args=(depth,), timeout=20)


def waits_on_a_sibling(store, rank, size, wait):
    with group(store, rank, size) as pg:
        if rank == 1:
            store.wait(["issued"])
        first, second = pg.allreduce(torch.ones(1)), pg.allreduce(torch.ones(1), timeout=3)
        if rank == 1:
            return
        futures = first.get_future(), second.get_future()
        if wait == "future":
            both = futures[0].then(lambda _: futures[1].wait())
        else:
            both = futures[0].then(lambda _: second.wait() and futures[1].done())
        store.set("issued", "")
        if wait == "future":
            with fails(RuntimeError, "DeadlineError", "wait for the Work instead"):
                both.wait()
        else:
            assert both.wait()


@pytest.mark.parametrize("wait", ["work", "future"])
def test_a_callback_that_waits_for_an_operation_from_outside_never_hangs(wait):
    launch(waits_on_a_sibling, 2, args=(wait,), timeout=20)


def failing(store, rank, size):
    async def awaited(work):
        await work

    with group(store, rank, size) as pg:
        work = pg.recv(torch.zeros(1), 1 - rank)
        future, called = work.get_future(), threading.Event()
        future.add_done_callback(lambda _: called.set())
        meet(store, "issued", rank, size)
        if rank == 1:
            pg.abort()
        for finish in (lambda: asyncio.run(awaited(work)), future.wait, work.wait, work.result):
            with fails(pgsdk.AbortedError, "rank 1", ranks=[1]):
                finish()
        assert called.wait(PROMPT) and work.is_completed() and not work.is_success()
        assert isinstance(work.exception(), pgsdk.AbortedError)


def test_a_failure_comes_out_of_every_way_to_wait(transport):
    launch(failing, 2)


def cancelled(store, rank, size):
    async def main(work):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(work, 0.05)

    with group(store, rank, size) as pg:
        if rank == 1:
            store.wait(["cancelled"])
        work = pg.allreduce(torch.ones(1))
        if rank == 0:
            asyncio.run(main(work))
            store.set("cancelled", "")
        assert work.result()[0] == 2


def test_a_cancelled_await_leaves_the_operation_pending():
    launch(cancelled, 2)


def closed_by_callback(store, rank, size):
    pg = group(store, rank, size)
    if rank == 1:
        store.wait(["issued"])
    closed = pg.barrier().get_future().then(lambda _: pg.close())
    store.set("issued", "")
    closed.wait()
    with fails(pgsdk.ClosedError):
        pg.barrier()


def test_a_callback_may_close_the_group():
    launch(closed_by_callback, 2, timeout=20)


def group_on_each_thread(store, rank, size):
    def use(name):
        with group(store, rank, size, name) as pg:
            for _ in range(50):
                assert_works(pg)

    for user in [background(use, f"thread {index}") for index in range(6)]:
        user.result()


@pytest.mark.parametrize("threads", [False, True], ids=["processes", "threads"])
def test_many_groups_on_many_threads(transport, threads):
    launch(group_on_each_thread, 3, threads=threads)


def shared_by_threads(pg):
    def talk(tag):
        for index in range(100):
            count = 1 + index % 3 * 10_000
            pg.send(torch.full((count,), index + tag), 1 - pg.rank(), tag)
            (got,) = pg.recv(torch.full((count,), -1), 1 - pg.rank(), tag).result()
            assert got.eq(index + tag).all()

    talkers = [background(talk, tag) for tag in range(4)]
    for _ in range(200):
        assert_works(pg)
    for talker in talkers:
        talker.result()


def test_one_group_used_from_many_threads(transport):
    run(shared_by_threads, 2)


def blocked_callback(store, rank, size, how):
    pg = group(store, rank, size)
    entered, released = threading.Event(), threading.Event()
    if rank == 1:
        store.wait(["watched"])
        return pg.barrier().wait(), pg.close()
    work = pg.barrier(timeout=2 if how == "timeout" else None)
    work.get_future().add_done_callback(lambda _: entered.set() or released.wait())
    store.set("watched", "")
    assert entered.wait(PROMPT)
    if how == "timeout":
        background(pg.close).result(PROMPT)
    else:
        with interrupted():
            pg.close()
    released.set()


@pytest.mark.parametrize("how", ["timeout", "Ctrl-C"])
def test_a_blocked_callback_does_not_hold_up_close_for_ever(how):
    launch(blocked_callback, 2, args=(how,))
