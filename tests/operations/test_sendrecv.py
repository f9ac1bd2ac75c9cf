"""`sendrecv`: a send and a recv behind one Work."""

import asyncio

import pytest
import torch
from support.harness import LARGE, assert_works, fails, group, meet

import pgsdk
from pgsdk.testing import launch, run


def ring(pg):
    rank, size = pg.rank(), pg.size()
    after, before = (rank + 1) % size, (rank - 1) % size
    for length in 0, 3, 3, LARGE:
        outgoing, incoming = torch.full((length,), rank), torch.full((2 * length,), -1)[::2]
        work = pg.sendrecv(outgoing, after, incoming, None, tag=5)
        assert work.result()[0] is incoming and incoming.eq(before).all()
        assert work.is_success() and work.is_completed() and work.source_rank() == before
        assert [record.name for record in pg.records()[-2:]] == ["send", "recv"]
        assert pg.sendrecv(outgoing, after, outgoing, before).get_future().wait()[0] is outgoing
        assert outgoing.eq(before).all()


def test_a_ring_shifts_its_tensors_also_in_place(transport):
    run(ring, 3)


def ends_with_both(store, rank, size):
    with group(store, rank, size) as pg:
        tensor = torch.ones(LARGE)
        if rank == 0:
            work = pg.sendrecv(tensor, 1, small := torch.zeros(1), 1)
            future = work.get_future()
            while pg.records()[-1].state != "done":
                pass
            assert small == 7 and not work.is_completed() and not future.done()
            assert work.exception() is None and not work.is_success()
            meet(store, "checked", rank, size)
            assert future.wait()[0] is small and work.is_success()
        else:
            pg.send(torch.full((1,), 7.0), 0).wait()
            meet(store, "checked", rank, size)
            pg.recv(tensor, 0).wait()


def test_it_matches_plain_calls_and_ends_only_when_both_have():
    launch(ends_with_both, 2)


def refused(pg):
    tensor, peer = torch.ones(4), 1 - pg.rank()
    for arguments, words in [
        ((tensor, 2, tensor, peer), "dst"),
        ((tensor, peer, tensor, 2), "src"),
        ((tensor, peer, torch.ones(1).expand(4), peer), "overlaps itself"),
        ((tensor, peer, [tensor], peer), "incoming"),
        ((tensor, peer, tensor, peer, -1), "tag"),
    ]:
        with fails(pgsdk.UsageError, "sendrecv: ", words):
            pg.sendrecv(*arguments)
    with pytest.raises(TypeError, match="src"):
        pg.sendrecv(tensor, peer, tensor)
    assert not pg.records()
    assert_works(pg)


def test_a_refused_call_sends_nothing():
    run(refused, 2, threads=True)


def unanswered(store, rank, size):
    with group(store, rank, size) as pg:
        tensor = torch.zeros(1)
        if rank == 0:
            work = pg.sendrecv(torch.ones(1), 1, tensor, 1, timeout=0.05)
            with fails(pgsdk.DeadlineError, "nothing was sent", "still usable"):
                work.wait()
            assert isinstance(work.exception(), pgsdk.DeadlineError)
            with fails(RuntimeError, "nothing was sent"):
                work.get_future().wait()

            async def give_up():
                await asyncio.wait_for(pg.sendrecv(torch.ones(1), 1, tensor, 1), 0.05)

            with pytest.raises(asyncio.TimeoutError):
                asyncio.run(give_up())
        meet(store, "withdrawn", rank, size)
        if rank == 0:
            assert pg.recv(torch.zeros(1), 1).result()[0] == 2 and tensor == 0
        else:
            pg.recv(tensor, 0).wait()
            assert pg.sendrecv(torch.full((1,), 2.0), 0, tensor.zero_(), 0).result()[0] == 1


def test_a_recv_that_is_given_up_is_withdrawn_and_its_send_stands():
    launch(unanswered, 2)
