"""A call that is like an earlier one reuses its Work, and must behave as a first call does."""

import itertools
import weakref

import pytest
import torch
from support.harness import LARGE, fails, group, meet

import pgsdk
from pgsdk.testing import launch, run

ROUNDS = 3


def values(rank, turn, *shape, dtype=torch.float32):
    count = torch.Size(shape).numel()
    return ((torch.arange(count) + 3 * turn) % 11 + rank).to(dtype).view(shape)


def reuses(pg):
    return pg._session.cache_hits()


def repeating(pg, program):
    """Runs `program` until it has reused a Work on every rank, or it would test only first calls.

    A Work that the progress thread has ended is not kept while that thread still refers to it.
    """
    for _ in range(50):
        before = reuses(pg)
        program(pg)
        if pg.agree(reuses(pg) > before).result():
            return True
    return False


def each_call_on_new_tensors(pg):
    rank, size = pg.rank(), pg.size()
    retired = []  # So that no new tensor gets an old one's address.
    for length, turn in itertools.product((1, 700, LARGE // 16), range(ROUNDS)):
        everyone = torch.stack([values(r, turn, size, length) for r in range(size)])
        own, total = everyone[rank], everyone.sum(0)
        a, b, c, d, e, f, g, h, i = tensors = [own.clone() for _ in range(9)]
        retired.append(tensors)
        pg.allreduce(a).wait()
        pg.broadcast(b, 1).wait()
        pg.reduce(c, 1).wait()
        pg.allgather(d, own[0].clone()).wait()
        pg.reduce_scatter(e[0], own.clone()).wait()
        pg.alltoall(f, own.clone()).wait()
        pg.allreduce([g[0], g[1]]).wait()
        pg.allgather(list(h), own[0].clone()).wait()
        received = pg.recv(i, (rank - 1) % size)
        pg.send(own.clone(), (rank + 1) % size).wait()
        assert received.result()[0] is i
        del received
        assert a.equal(total) and b.equal(everyone[1]) and c.equal(total if rank == 1 else own)
        assert d.equal(everyone[:, 0]) and h.equal(d) and e[0].equal(total[rank])
        assert f.equal(everyone[:, rank]) and g[:2].equal(total[:2]) and i.equal(everyone[rank - 1])


def each_call_many_times(pg):
    for name in "allreduce", "alltoall", "allgather", "reduce_scatter":
        for turn, empty in enumerate([torch.empty, pg.empty, pg.empty, torch.empty]):
            everyone = torch.stack([values(r, turn, 2, LARGE // 64) for r in range(2)])
            own = empty(2, LARGE // 64).copy_(everyone[pg.rank()])
            out = empty(2, LARGE // 64)
            arguments, expected = {
                "allreduce": ([own], everyone.sum(0)),
                "alltoall": ([out, own], everyone[:, pg.rank()]),
                "allgather": ([out, own[0]], everyone[:, 0]),
                "reduce_scatter": ([out[0], own], everyone.sum(0)[pg.rank()]),
            }[name]
            getattr(pg, name)(*arguments).wait()
            assert arguments[0].equal(expected), (name, turn)


def test_each_call_takes_the_new_tensors(transport):
    assert all(run(repeating, 3, args=(each_call_on_new_tensors,)))
    assert all(run(repeating, 2, args=(each_call_many_times,)))


def calls_that_differ_in_one_thing(pg):
    rank = pg.rank()
    for _ in range(ROUNDS):
        for op, expected in ("sum", 5), ("max", 3), ("product", 6):
            for dtype in torch.float32, torch.int32:
                assert (
                    pg.allreduce(torch.tensor([2 + rank], dtype=dtype), op).result()[0] == expected
                )
    for _, root in itertools.product(range(ROUNDS), range(2)):
        assert pg.broadcast(torch.tensor(rank), root).result()[0] == root
    for _, step in itertools.product(range(ROUNDS), (1, 2)):
        base = torch.ones(8)
        pg.allreduce(base[: 4 * step : step]).wait()
        assert base.tolist() == ([2] * 4 + [1] * 4 if step == 1 else [2, 1] * 4)
    for _, conjugated in itertools.product(range(ROUNDS), (False, True)):
        given, out = torch.tensor([1j]), torch.zeros(2, dtype=torch.complex64)
        pg.allgather(out, given.conj() if conjugated else given).wait()
        assert out.tolist() == [-1j if conjugated else 1j] * 2
    for _, splits in itertools.product(range(ROUNDS), (None, [2, 0] if rank == 0 else [0, 2])):
        out = pg.alltoall(torch.zeros(2), torch.full((2,), float(rank)), splits, splits).result()[0]
        assert out.tolist() == ([0, 1] if splits is None else [rank, rank])
    for _ in range(ROUNDS):
        for tag in 0, 1:
            pg.send(torch.tensor(tag), 1 - rank, tag).wait()
        assert [pg.recv(torch.tensor(9), 1 - rank, tag).result()[0] for tag in (1, 0)] == [1, 0]


def test_calls_that_differ_are_told_apart():
    assert all(run(repeating, 2, args=(calls_that_differ_in_one_thing,)))


def in_place_and_apart(pg):
    rank = pg.rank()
    for _, in_place in itertools.product(range(ROUNDS), (True, False, False)):
        out = torch.full((2, 3), -1.0)
        own = (out[rank] if in_place else torch.empty(3)).fill_(rank)
        pg.allgather(out, own).wait()
        assert out.tolist() == [[0] * 3, [1] * 3]


def test_a_call_in_place_is_not_taken_for_one_that_is_not():
    assert all(run(repeating, 2, args=(in_place_and_apart,)))


def test_a_repeat_refuses_what_a_first_call_does():
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg:
        memory, freed = torch.zeros(6), torch.zeros(4)
        freed.untyped_storage().resize_(0)
        for arguments, words in [
            ((memory[:4], memory[2:]), "overlaps"),
            ((torch.zeros(4), freed), "no memory of its own"),
            ((freed, torch.zeros(4)), "no memory of its own"),
            ((torch.zeros(4), torch.zeros(4).to_sparse()), "sparse"),
            ((torch.zeros(4), torch.zeros(4, device="meta")), "device"),
            ((torch.zeros(4)._neg_view(), torch.zeros(4)), "negated view"),
            ((torch.zeros(1).expand(4), torch.zeros(4)), "overlaps"),
        ]:
            pg.alltoall(torch.zeros(4), torch.zeros(4)).wait()
            before = reuses(pg)
            pg.alltoall(torch.zeros(4), torch.zeros(4)).wait()
            assert reuses(pg) == before + 1
            with fails(pgsdk.UsageError, words):
                pg.alltoall(*arguments)
        pg.allreduce([torch.zeros(4), torch.zeros(4)]).wait()
        with fails(pgsdk.UsageError, "overlaps"):
            pg.allreduce([memory[:4], memory[2:]])
    with fails(pgsdk.ClosedError):
        pg.alltoall(torch.zeros(4), torch.zeros(4))


def test_a_dropped_work_keeps_no_tensor_and_a_kept_one_is_never_reused():
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg:
        for _ in range(ROUNDS):
            tensors = torch.zeros(4), torch.zeros(4)
            alive = [weakref.ref(x) for each in tensors for x in (each, each.untyped_storage())]
            pg.alltoall(*tensors).wait()
            del tensors
            assert [each() for each in alive] == [None] * 4
        assert reuses(pg) == ROUNDS - 1
        tensors = [torch.tensor(n) for n in range(ROUNDS)]
        works = [pg.allreduce(tensor) for tensor in tensors]
        futures = [pg.allreduce(tensor).get_future() for tensor in tensors]
        assert [work.result()[0] for work in works] == tensors
        assert [future.wait()[0] for future in futures] == tensors


def test_a_subclass_may_use_the_group_while_it_is_looked_at():
    kept = []

    class Meddler(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            assert function == torch.ops.prim.layout.default
            kept.extend(pg.allreduce(torch.ones(size)) for size in range(1, 5))
            return torch.strided

    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg:
        for size in range(1, 5):
            pg.allreduce(torch.ones(size)).wait()
        memory = torch.ones(9)
        pg.allreduce(torch.Tensor._make_subclass(Meddler, memory, dispatch_layout=True)).wait()
        assert {len(work.result()[0]) for work in kept} == {1, 2, 3, 4} and memory.eq(1).all()


def barriers(pg):
    for _ in range(ROUNDS):
        earlier = pg.allreduce(tensor := torch.ones(LARGE // 16))
        pg.barrier().wait()
        assert earlier.is_success() and tensor.eq(2).all()
        before, barrier = pg.records()[-2:]
        assert (barrier.name, barrier.sequence) == ("barrier", before.sequence + 1)


def test_a_repeated_barrier_still_waits():
    assert all(run(repeating, 2, args=(barriers,)))


def any_source(pg):
    for source in (1, 2) * ROUNDS:
        if pg.rank() == source:
            pg.send(torch.tensor(source), 0).wait()
        if pg.rank() == 0:
            work = pg.recv(torch.tensor(0))
            assert (work.result()[0], work.source_rank(), pg.records()[-1].peer) == (source,) * 3
            del work
        pg.barrier().wait()


def test_a_repeated_recv_from_any_rank_still_takes_any():
    assert all(run(repeating, 3, args=(any_source,)))


def repeat_meets_another_call(pg):
    assert repeating(pg, lambda pg: pg.allreduce(torch.ones(2, 3)).wait())
    issued = pg.stats().operations["allreduce"].succeeded
    tensor = torch.ones((2, 3) if pg.rank() == 0 else (3, 2))
    with fails(pgsdk.MismatchError, f"operation {issued}", "float32[2, 3]", "float32[3, 2]"):
        pg.allreduce(tensor).wait()
    assert tensor.eq(1).all()


def test_a_repeat_is_still_compared_between_ranks(transport):
    run(repeat_meets_another_call, 2)


def new_membership(store, rank, size, change):
    with group(store, rank, size) as pg:
        earlier = pg.allreduce(torch.ones(2), "avg")
        earlier.wait()
        assert repeating(pg, lambda pg: pg.allreduce(torch.ones(2), "avg").wait())
        pg.broadcast(torch.tensor(rank), 0).wait()
        meet(store, "used", rank, size)
        if rank == 0:
            return None
        pg.shrink() if change == "shrink" else pg.reconfigure(store.prefix("new"), rank - 1, 2)
        del earlier
        averages = [pg.allreduce(torch.full((2,), 1.0 * rank), "avg").result()[0] for _ in "ab"]
        return [*torch.cat(averages).tolist(), pg.broadcast(torch.tensor(rank), 0).result()[0]]


@pytest.mark.parametrize("change", ["shrink", "reconfigure"])
def test_a_repeat_follows_the_membership(change):
    assert launch(new_membership, 3, args=(change,))[1:] == [[1.5] * 4 + [1]] * 2
