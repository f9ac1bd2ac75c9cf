"""A prepared call is checked and built once, and then behaves as an ordinary call does."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from support.harness import LARGE, assert_works, background, fails, group, in_child, meet

import pgsdk
from pgsdk.testing import launch, run

ROUNDS = 3


@pytest.fixture
def alone():
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg:
        yield pg


def each_operation(pg, length):
    """Rank 0 makes ordinary calls, rank 1 runs prepared ones, and rank 2 starts them."""
    rank, size = pg.rank(), pg.size()
    after, before = (rank + 1) % size, (rank - 1) % size
    wide, out = torch.zeros(size, length), torch.zeros(size, length)
    cases = [
        (pg.allreduce, (wide,), {"op": "max"}, lambda all: (wide, all.amax(0))),
        (pg.allreduce, (list(wide),), {}, lambda all: (wide, all.sum(0))),
        (pg.allreduce, (wide.T,), {"restore": True}, lambda all: (wide, all.sum(0))),
        (pg.broadcast, (wide, 1), {}, lambda all: (wide, all[1])),
        (pg.reduce, (wide, 2), {}, lambda all: (wide, all.sum(0) if rank == 2 else all[rank])),
        (pg.allgather, (out, wide[0]), {}, lambda all: (out, all[:, 0])),
        (pg.allgather, (wide, wide[rank]), {}, lambda all: (wide, all.diagonal().T)),
        (pg.allgather, (out, wide[0]._neg_view()), {}, lambda all: (out, -all[:, 0])),
        (pg.reduce_scatter, (out[0], wide), {}, lambda all: (out[0], all.sum(0)[rank])),
        (pg.alltoall, (out, wide, [1] * size, [1] * size), {}, lambda all: (out, all[:, rank])),
        (pg.alltoall, (list(out), list(wide)), {}, lambda all: (out, all[:, rank])),
        (
            pg.gather,
            (list(out) if rank == 1 else None, wide[0], 1),
            {},
            lambda all: (out, all[:, 0] if rank == 1 else out),
        ),
        (
            pg.scatter,
            (out[0], list(wide) if rank == 1 else None),
            {"root": 1},
            lambda all: (out[0], all[1, rank]),
        ),
        (pg.sendrecv, (wide, after, out, before), {"tag": 3}, lambda all: (out, all[before])),
        (pg.sendrecv, (wide, after, wide, before), {}, lambda all: (wide, all[before])),
        (pg.barrier, (), {}, lambda all: (wide, all[rank])),
    ]
    for index, (operation, args, kwargs, compared) in enumerate(cases):
        call = pg.prepare(operation, *args, **kwargs)
        for turn in range(ROUNDS):
            everyone = torch.arange(size * size * length).view(size, size, length) % 97.0 + turn
            wide.copy_(everyone[rank])
            if rank == 0:
                operation(*args, **kwargs).wait()
            else:
                assert call.run() is None if rank == 1 else call.start().wait()
            assert torch.equal(*compared(everyone)), (index, turn)


@pytest.mark.parametrize("length", [1, LARGE // 32])
def test_each_operation_matches_an_ordinary_call(transport, length):
    run(each_operation, 3, args=(length,))


def sends_and_recvs(pg):
    tensor = torch.zeros(3)
    call = pg.prepare(pg.recv, tensor) if pg.rank() == 0 else pg.prepare(pg.send, tensor, 0)
    for source in (1, 2) * ROUNDS:
        if pg.rank() == source:
            tensor.fill_(source)
            call.run()
        if pg.rank() == 0:
            work = call.start()
            assert work.result()[0] is tensor and tensor.eq(source).all()
            assert work.source_rank() == source
            del work
        pg.barrier().wait()


def test_a_prepared_recv_takes_any_source_each_time():
    run(sends_and_recvs, 3, threads=True)


def test_it_is_built_once_and_sends_nothing_until_it_runs(alone):
    out, given = torch.zeros(4), torch.ones(4)
    call = alone.prepare(alone.allgather, out, given)
    assert isinstance(call, pgsdk.PreparedCall) and repr(call) == "<pgsdk.PreparedCall allgather>"
    assert not alone.records() and out.eq(0).all()
    for turn in range(ROUNDS):
        given.fill_(turn)
        call.run()
        call.start().wait()
        assert out.eq(turn).all()
    assert call._builds() == 1
    assert [record.sequence for record in alone.records()] == list(range(2 * ROUNDS))


def test_a_work_that_is_kept_is_never_reused(alone):
    call = alone.prepare(alone.allreduce, torch.ones(2))
    works = [call.start() for _ in range(ROUNDS)]
    assert call._builds() == ROUNDS and all(work.wait() for work in works)


@pytest.mark.parametrize(
    "move",
    [
        lambda t: setattr(t, "data", torch.zeros(2, 2)),
        lambda t: t.set_(torch.zeros(9)[5:].view(2, 2)),
        lambda t: t.set_(t.untyped_storage(), 4, (2, 2)),
        lambda t: t.share_memory_(),
        lambda t: t.t_(),
        lambda t: t.untyped_storage().resize_(1 << 20),
    ],
)
def test_it_follows_a_tensor_that_has_moved(alone, move):
    out, given = torch.zeros(8)[:4].view(2, 2), torch.arange(4.0).view(2, 2)
    call = alone.prepare(alone.allgather, out, given)
    call.run()
    move(out)
    out.zero_()
    call.run()
    assert out.equal(given) and call._builds() == 2


def test_it_does_not_write_to_a_lazy_clone(alone):
    out = torch.zeros(4)
    call = alone.prepare(alone.allgather, out, torch.ones(4))
    clone = out._lazy_clone()
    call.run()
    assert out.eq(1).all() and clone.eq(0).all()


def test_it_refuses_a_tensor_that_no_longer_fits_and_then_goes_on(alone):
    out, given = torch.zeros(4), torch.ones(4)
    call = alone.prepare(alone.allgather, out, given)
    for change, words in [
        (lambda: out.untyped_storage().resize_(0), "no memory of its own"),
        (lambda: out.resize_(5), "times the elements"),
        (lambda: setattr(out, "data", out.view(torch.int32)), "one dtype"),
    ]:
        call.run()
        change()
        with fails(pgsdk.UsageError, "the prepared allgather", words):
            call.run()
        out.data = torch.zeros(4)
        call.run()
        assert out.eq(1).all()


def test_prepare_refuses_what_a_call_would(alone):
    tensor = torch.ones(4)
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as other:
        for operation in "allreduce", other.allreduce, alone.agree, alone.close, print, None:
            with fails(pgsdk.UsageError, "one of this group's own operations"):
                alone.prepare(operation, tensor)
    for operation, arguments, words in [
        (alone.allreduce, (tensor, "band"), 'allreduce: op "band" is not defined'),
        (alone.allreduce, ([tensor, tensor],), "overlaps"),
        (alone.broadcast, (tensor, 1), "root"),
        (alone.send, (tensor, 0), "cannot send to itself"),
        (alone.allreduce, ([tensor], dist.AllreduceOptions()), "and not torch's"),
    ]:
        with fails(pgsdk.UsageError, words):
            alone.prepare(operation, *arguments)
    assert not alone.records()


def test_it_keeps_its_tensors_and_not_its_group():
    pg, tensor = pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1), torch.ones(4)
    call, alive = pg.prepare(pg.allreduce, tensor), weakref.ref(tensor)
    del tensor
    assert call.start().result()[0] is alive()

    def in_a_child():
        with fails(pgsdk.UsageError, "forked child"):
            call.run()
        return True

    assert in_child(in_a_child)
    pg.close()
    with fails(pgsdk.ClosedError):
        call.run()
    call = pg = None
    gc.collect()
    assert alive() is None


def test_a_hook_may_run_the_call_that_it_is_told_of(alone):
    call, nested = alone.prepare(alone.allreduce, torch.ones(2)), [True]
    with alone.on_start(lambda _: nested and nested.pop() and call.run()):
        call.run()
    assert [record.state for record in alone.records()] == ["done"] * 2


def compared(pg):
    tensor = torch.ones((2, 3) if pg.rank() == 0 else (3, 2))
    call = pg.prepare(pg.allreduce, tensor)
    with fails(pgsdk.MismatchError, "float32[2, 3]", "float32[3, 2]"):
        call.run()
    assert tensor.eq(1).all()
    with fails(pgsdk.MismatchError):
        call.run()


def test_it_is_compared_between_ranks():
    run(compared, 2, threads=True)


def freed_while_waiting(store, rank, size):
    with group(store, rank, size) as pg:
        tensor = torch.ones(LARGE)
        if rank == 0:
            waiting = background(pg.prepare(pg.allreduce, tensor).run)
            while not pg.records():
                assert not waiting.done()
            tensor.untyped_storage().resize_(0)
        meet(store, "freed", rank, size)
        if rank == 0:
            with fails(pgsdk.UsageError, "was freed"):
                waiting.result()
        else:
            assert pg.allreduce(tensor).result()[0].eq(2).all()
        assert_works(pg)


def test_memory_that_is_freed_while_it_waits_is_kept():
    launch(freed_while_waiting, 2)


def new_membership(store, rank, size, change):
    with group(store, rank, size) as pg:
        tensor, wide = torch.ones(2), torch.zeros(size, 2)
        average = pg.prepare(pg.allreduce, tensor, "avg")
        gather = pg.prepare(pg.allgather, wide, tensor)
        average.run()
        gather.run()
        meet(store, "used", rank, size)
        if rank == 0:
            return None
        pg.shrink() if change == "shrink" else pg.reconfigure(store.prefix("new"), rank - 1, 2)
        with fails(pgsdk.UsageError, "must have 2 times the elements"):
            gather.run()
        tensor.fill_(rank)
        average.run()
        return tensor.tolist()


@pytest.mark.parametrize("change", ["shrink", "reconfigure"])
def test_it_is_planned_anew_for_a_new_membership(change):
    assert launch(new_membership, 3, args=(change,))[1:] == [[1.5, 1.5]] * 2


def on_gloo(store, rank, size):
    with group(store, rank, size, backend="gloo") as pg:
        tensor, incoming = torch.ones(3), torch.zeros(3)
        with fails(pgsdk.UsageError, "root"):
            pg.prepare(pg.broadcast, tensor, size)
        double = pg.prepare(pg.allreduce, tensor)
        swap = pg.prepare(pg.sendrecv, tensor, 1 - rank, incoming, 1 - rank)
        for _ in range(ROUNDS):
            double.run()
            swap.run()
        assert swap.start().get_future().wait()[0].eq(2**ROUNDS).all()


def test_it_works_on_another_backend():
    launch(on_gloo, 2)


def sparse(pg):
    tensor = torch.eye(2).to_sparse()
    call = pg.prepare(pg.allreduce, tensor)
    call.run()
    call.run()
    return tensor.to_dense().tolist()


def test_it_sums_a_sparse_tensor():
    assert run(sparse, 2, threads=True) == [[[4, 0], [0, 4]]] * 2
