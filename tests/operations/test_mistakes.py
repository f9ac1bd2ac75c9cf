"""Calls that are wrong by themselves, or that differ between ranks."""

import functools
import itertools

import torch
from support.harness import LARGE, assert_works, fails, group, meet
from torch._C import _distributed_c10d as c10d

import pgsdk
from pgsdk.testing import launch, run

# What the message must show, and the call. Rank 2 of 3 is `odd`.
DISAGREEMENTS = [
    (
        ["different dtypes", "ranks 0-1: allreduce(float32[", "rank 2: allreduce(int32["],
        lambda pg, new, n, odd: pg.allreduce(new(n, dtype=torch.int32 if odd else None)),
    ),
    (
        ["shapes", "float32[2, ", ", 2]"],
        lambda pg, new, n, odd: pg.allreduce(new(n, 2) if odd else new(2, n)),
    ),
    (
        ["different ops", "op=sum", "op=max"],
        lambda pg, new, n, odd: pg.allreduce(new(n), "max" if odd else "sum"),
    ),
    (["shapes", "float32[0]"], lambda pg, new, n, odd: pg.allreduce(new(0 if odd else n))),
    (["shapes"], lambda pg, new, n, odd: pg.broadcast(new(n + odd), 0)),
    (["shapes"], lambda pg, new, n, odd: pg.allgather(new(3, n + odd), new(n + odd))),
    (["shapes"], lambda pg, new, n, odd: pg.reduce_scatter(new(n + odd), new(3, n + odd))),
    (
        ["shapes", "int64[2]"],
        lambda pg, new, n, odd: pg.allreduce([new(n), new(1 + odd, dtype=torch.int64)]),
    ),
    (
        ["different collectives", "allreduce(", "barrier()"],
        lambda pg, new, n, odd: pg.barrier() if odd else pg.allreduce(new(n)),
    ),
    (["different roots", "root=2"], lambda pg, new, n, odd: pg.broadcast(new(n), 2 * odd)),
    (["different roots", "root=1"], lambda pg, new, n, odd: pg.reduce(new(n), int(odd))),
]
# Here only ranks 0 and 2 disagree, about the piece that passes between them.
MISFITS = [
    (
        ["alltoall", "input_splits=[2, 1, 1]"],
        lambda pg, new, n, odd: pg.alltoall(new(3, n), new(3 + odd, n), [1] * 3, [1 + odd, 1, 1]),
    ),
    (
        ["alltoall"],
        lambda pg, new, n, odd: pg.alltoall(list(new(3, n)), [new(n + odd), new(n), new(n)]),
    ),
    (
        ["gather"],
        lambda pg, new, n, odd: pg.gather(None if pg.rank() else list(new(3, n)), new(n + odd), 0),
    ),
    (
        ["scatter"],
        lambda pg, new, n, odd: pg.scatter(new(n + odd), None if pg.rank() else list(new(3, n)), 0),
    ),
]


def disagreeing(store, rank, size):
    made, turns = [], itertools.count()

    def new(*shape, dtype=None):
        made.append(torch.full(shape, rank + 1, dtype=dtype or torch.float32))
        return made[-1]

    for cases, blamed in ((DISAGREEMENTS, [2]), (MISFITS, [0, 2])):
        for phrases, call in cases:
            for count in (3, 300_000):
                made.clear()
                with group(store, rank, size) as pg:
                    assert_works(pg)
                    with fails(
                        pgsdk.MismatchError, '"g", operation 1', *phrases, ranks=blamed
                    ) as e:
                        name = next(turns)
                        if rank == 2:  # It calls last, so that the message shows every side.
                            store.wait([f"{name}/0", f"{name}/1"])
                        work = call(pg, new, count, rank == 2)
                        store.set(f"{name}/{rank}", "")
                        work.wait()
                    with fails(pgsdk.MismatchError, str(e.value)):
                        pg.barrier()
                assert all(tensor.eq(rank + 1).all() for tensor in made), phrases


def test_ranks_that_disagree_all_learn_how_and_no_tensor_changes(transport):
    launch(disagreeing, 3)


def misfit_transfers(store, rank, size):
    for count, sent, word in [
        (4, torch.ones(3), "shapes"),
        (4, torch.ones(5), "shapes"),
        (4, torch.ones(4, dtype=torch.int32), "dtypes"),
        (LARGE, torch.ones(LARGE - 1), "shapes"),
    ]:
        got = torch.zeros(count)
        with group(store, rank, size) as pg:
            sides = (f"[{len(sent)}], dst=1", f"recv(float32[{count}]")
            with fails(pgsdk.MismatchError, word, *sides, ranks=[0, 1]):
                (pg.recv(got, 0) if rank else pg.send(sent, 1)).wait()
                assert rank == 0  # A small send has already ended, so the next call is told.
                pg.barrier().wait()
        assert not got.any()


def test_a_send_that_does_not_fit_its_recv_fails_both(transport):
    launch(misfit_transfers, 2)


def misusing(pg):
    t, wide, pair = torch.ones(4), torch.ones(8), [torch.ones(4), torch.ones(4)]
    far = c10d.BroadcastOptions()
    far.rootRank = 2
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    calls = [
        ("root", pg.broadcast, t, 2),
        ("root", pg.broadcast, [t], far),
        ("root", pg.reduce, t, -1),
        ("root", pg.gather, pair, t, 1 << 32),
        ("root", pg.scatter, t, pair, 1 << 70),
        ("integer", pg.broadcast, t, 0.0),
        ("dst", pg.send, t, 2),
        ("dst", pg.send, t, -1),
        ("src", pg.recv, t, -1),
        ("src", pg.recv, t, 2),
        ("rank", pg.send, t, 0),
        ("tag", pg.send, t, 1, 1 << 70),
        ("rank", pg.allgather, pair[:1], t),
        ("rank", pg.allgather, [wide], t),
        ("rank", pg.allgather, [[wide]], [t]),
        ("rank", pg.reduce_scatter, [t], [[wide]]),
        ("rank", pg.gather, [[wide]], [t]),
        ("rank", pg.scatter, [t], [[wide]]),
        ("rank", pg.reduce_scatter, t, [*pair, t.clone()]),
        ("rank", pg.alltoall, pair, pair[:1]),
        ("times the elements", pg.allgather, torch.ones(7), t),
        ("dtype", pg.allgather, wide.double(), t),
        ("root must pass", pg.gather, None, t, 0),
        ("only the root", pg.scatter, t, pair, 1),
        ("splits", pg.alltoall, t, t.clone(), [1, 1], [2, 2]),
        ("splits", pg.alltoall, t, t.clone(), [5, -1], [5, -1]),
        ("divide", pg.alltoall, torch.ones(3), torch.ones(3)),
        ("empty", pg.allreduce, []),
        ("tensor", pg.allreduce, [1.0]),
        ("meta", pg.allreduce, t.to("meta")),
        ("sparse", pg.broadcast, t.to_sparse(), 0),
        ("no memory", pg.allreduce, freed),
        ("conjugated", pg.allreduce, t.cfloat().conj()),
        ("band", pg.allreduce, t, "band"),
        ("avg", pg.allreduce, t.long(), "avg"),
        ("mean", pg.allreduce, t, "mean"),
        ("overlaps", pg.allreduce, t[:1].expand(4)),
        ("overlaps", pg.allreduce, wide.unfold(0, 4, 2)),
        ("overlaps", pg.allreduce, [wide[:5], wide[4:]]),
        ("overlaps", pg.allgather, [t, t], pair[0]),
        ("overlaps", pg.allgather, wide, wide[2:6]),
        ("overlaps", pg.allgather_into_tensor_coalesced, [wide, wide], pair),
        ("overlaps", pg.allgather_into_tensor_coalesced, [wide, wide.clone()], [t, wide[4:]]),
        ("overlaps", pg.reduce_scatter_tensor_coalesced, [t, t], [wide, wide.clone()]),
        ("overlaps", pg.alltoall, t, t),
        ("overlaps", pg.recv, t[:1].expand(4), 1),
        *[("timeout", pg.barrier, bad) for bad in (0, -1, float("nan"), "1", True)],
    ]
    wrong = []
    for index, (word, call, *args) in enumerate(calls if pg.rank() == 0 else []):
        try:
            wrong.append((index, call(*args)))
        except pgsdk.UsageError as error:
            wrong += [] if word in str(error) else [(index, error)]
    assert not wrong, wrong
    assert_works(pg)
    assert t.eq(1).all() and wide.eq(1).all() and pg.errored() is None


def test_a_wrong_call_is_refused_and_sends_nothing(transport):
    run(misusing, 2)


def after_close(store, rank, size):
    with group(store, rank, size) as pg:
        work = pg.allreduce(torch.ones(LARGE))
    assert work.is_completed() and work.result()[0].eq(2).all()
    tensor = torch.ones(1)
    for call in (pg.allreduce, functools.partial(pg.send, dst=1 - rank), pg.recv):
        with fails(pgsdk.ClosedError, '"g"', "closed"):
            call(tensor)
    pg.close()
    pg.abort()
    assert (pg.rank(), pg.size()) == (rank, size)
    assert pg.errored() is None, pg.errored()


def test_close_lets_issued_work_end_and_refuses_more(transport):
    launch(after_close, 2)


def closing_early(store, rank, size):
    with group(store, rank, size) as pg:
        if rank != 1:
            with fails(pgsdk.PeerError, "rank 1 closed the group", "barrier", ranks=[1]):
                pg.barrier().wait()
    meet(store, "closed", rank, size)


def test_a_rank_that_closes_instead_of_calling_is_named(transport):
    launch(closing_early, 3)


def closing_together(store, rank, size):
    for _ in range(100):
        with group(store, rank, size) as pg:
            pg.allreduce(torch.ones(100_000))
        assert pg.errored() is None, pg.errored()


def test_an_orderly_close_is_never_taken_for_a_failure(transport):
    launch(closing_together, 3)
