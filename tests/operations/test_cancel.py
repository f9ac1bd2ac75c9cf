"""Awaits that are cancelled."""

import asyncio

import pytest
import torch
from support.harness import LARGE, assert_works, fails, group, until

import pgsdk
from pgsdk.testing import launch


async def cancel_await(work, when=lambda: True):
    """The event loop stands still until `when` holds, so the task cannot see the work end."""
    task = asyncio.ensure_future(work)
    await asyncio.sleep(0)
    until(when)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def send(pg, kind, value):
    tensor = torch.full((LARGE if "large" in kind else 3,), value)
    return pg.send_object([tensor], 0) if "object" in kind else pg.send(tensor, 0)


def recv(pg, kind):
    if "object" in kind:
        return pg.recv_object()
    return pg.recv(torch.zeros(LARGE if "large" in kind else 3, dtype=torch.int64), 1)


def cancelled(store, rank, size):
    with group(store, rank, size) as pg:
        for kind in ("tensor", "large tensor", "object", "large object"):
            for arrived in (False, True):
                name = f"{kind} {arrived}"
                if rank == 1:
                    store.wait([name])
                    for work in [send(pg, kind, 1), send(pg, kind, 2)]:
                        work.wait()
                    continue
                first = recv(pg, kind)

                def has_arrived(name=name, first=first):
                    store.set(name, "")
                    return first.is_completed()

                asyncio.run(cancel_await(first, has_arrived) if arrived else cancel_await(first))
                store.set(name, "")
                with fails(pgsdk.AbortedError, "withdrawn", "next recv"):
                    first.wait()
                for value in (1, 2):
                    again = recv(pg, kind)
                    assert again.result()[0].eq(value).all() and again.source_rank() == 1, name
        assert_works(pg)


def test_a_cancelled_recv_leaves_its_message_to_the_next(transport):
    launch(cancelled, 2)


def polled(store, rank, size):
    async def poll():
        received = []
        while len(received) < 300:
            try:
                received.append(await asyncio.wait_for(pg.recv_object(1), 0.0002))
            except asyncio.TimeoutError:
                continue
        return [number for number, _ in received]

    with group(store, rank, size) as pg:
        if rank == 0:
            assert asyncio.run(poll()) == list(range(300))
        for number in range(300) if rank else ():
            pg.send_object((number, torch.ones(LARGE // 8 if number % 3 else 1)), 0).wait()
        pg.barrier().wait()


def test_polling_with_wait_for_gets_every_message_in_order(transport):
    launch(polled, 2)


def on_gloo(store, rank, size):
    with group(store, rank, size, backend="gloo") as pg:
        if rank == 1:
            store.wait(["cancelled"])
            return pg.send(torch.ones(2), 0).wait()
        first = pg.recv(torch.zeros(2), 1)
        asyncio.run(cancel_await(first))
        store.set("cancelled", "")
        with fails(pgsdk.AbortedError, "withdrawn"):
            first.wait()
        assert pg.recv(torch.zeros(2), 1).result()[0].tolist() == [1, 1]


def test_an_unmatched_recv_is_withdrawn_on_another_backend_too():
    launch(on_gloo, 2)
