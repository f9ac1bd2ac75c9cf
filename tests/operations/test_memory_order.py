"""Operations that are pending on the same memory, and memory that is freed under one."""

import contextlib

import numpy
import pytest
import torch
import torch.distributed as dist
from support.harness import LARGE, assert_works, fails, group, meet

import pgsdk
from pgsdk.testing import launch, run


def rank_0_first(store, rank, name, issue):
    """Rank 0 makes its calls while its peer has made none, so that all of them are pending."""
    if rank == 1:
        store.wait([name])
    made = issue()
    if rank == 0:
        store.set(name, "")
    return made


def premul_sum(options, factor):
    options.reduceOp = dist._make_nccl_premul_sum(factor)
    return options


def gathered(pg, view):
    return pg.allgather([torch.empty(view.shape, dtype=view.dtype) for _ in range(2)], view)


def swapped(pg, view):
    pg.send(view, 1 - pg.rank())
    return pg.recv(torch.empty(view.shape, dtype=view.dtype), 1 - pg.rank())


def sent_as_object(pg, view):
    pg.send_object([view], 1 - pg.rank())
    return pg.recv_object()


def as_objects(pg, view):
    return pg.allgather_object(view)


VIEWS = {
    "plain": lambda z: z,
    "conjugated": lambda z: z.conj(),
    "negated": lambda z: z.conj().imag,
    "both, transposed": lambda z: torch._neg_view(z.conj()).t(),
    "strided": lambda z: z.conj()[:, ::2],
}
ARRAYS = {
    "strided": lambda z: z.numpy()[:, ::2],
    "transposed": lambda z: z.numpy().T,
    "reversed": lambda z: z.numpy()[::-1, 1:],
    "read-only": lambda z: numpy.broadcast_to(z.numpy(), (2, *z.shape)),
}


def reads_a_pending_output(store, rank, size):
    cases = [(read, VIEWS) for read in (gathered, swapped, sent_as_object, as_objects)]
    cases += [(sent_as_object, ARRAYS), (as_objects, ARRAYS)]
    with group(store, rank, size) as pg:
        for number, (read, views) in enumerate(cases):
            for name, view in views.items():
                for rows in (3, 20_000):
                    start = torch.arange(rows * 4.0).view(rows, 4) * (1 + 2j)
                    z = start.clone()

                    def issue(z=z, read=read, view=view):
                        pg.allreduce(z)
                        return read(pg, view(z))

                    work = rank_0_first(store, rank, f"{number} {name} {rows}", issue)
                    peers = work.result()[rank - 1]
                    assert (peers == view(2 * start)).all(), (read, name, rows)


def test_every_kind_of_input_is_read_after_earlier_operations_have_written_it(transport):
    launch(reads_a_pending_output, 2)


def scales_a_pending_output(store, rank, size, backend):
    with group(store, rank, size, backend=backend) as pg:
        for dtype in (torch.float32, torch.bfloat16):
            tensor, part = torch.ones(4, 3, dtype=dtype).t()[1:], torch.empty(4, dtype=dtype)

            def issue(tensor=tensor, part=part):
                pg.allreduce(tensor)
                pg.allreduce([tensor], premul_sum(dist.AllreduceOptions(), 0.5 + rank))
                options = premul_sum(dist.ReduceScatterOptions(), torch.tensor([3.0]))
                return pg._reduce_scatter_base(part, tensor, options)

            rank_0_first(store, rank, str(dtype), issue).wait()
            assert tensor.eq(4).all() and part.eq(24).all()
        tensor = torch.ones(2 + rank)
        with fails(pgsdk.MismatchError):
            pg.allreduce([tensor], premul_sum(dist.AllreduceOptions(), 3.0)).wait()
        assert tensor.eq(1).all()


@pytest.mark.parametrize("backend", ["native", "gloo"])
def test_premul_sum_scales_in_its_turn_and_changes_nothing_on_a_mismatch(backend):
    launch(scales_a_pending_output, 2, args=(backend,))


def writes_after_a_send(store, rank, size):
    peer = 1 - rank
    with group(store, rank, size) as pg:
        for make in (torch.empty, pg.empty):
            for count in (10, LARGE):
                tensor, copy = make(count).fill_(rank + 1), torch.empty(count)
                for work in [pg.send(tensor, peer), pg.recv(tensor, peer)]:
                    work.wait()
                assert tensor.eq(peer + 1).all()

                pg.send(tensor, peer)
                pg.send_object({"weights": tensor}, peer)
                pg.allreduce(tensor).wait()  # Before the peer has posted its recvs.
                pg.recv(copy, peer).wait()
                assert tensor.eq(3).all() and copy.eq(rank + 1).all()
                assert pg.recv_object().result()["weights"].eq(rank + 1).all()


def test_a_send_keeps_the_values_of_its_call_whatever_is_written_later(transport):
    launch(writes_after_a_send, 2)


def uses_a_pending_recv(store, rank, size):
    with group(store, rank, size) as pg:
        matrix = torch.zeros(LARGE // 4, 4)
        if rank == 1:
            store.wait(["refused"])
            assert pg.recv(torch.ones(LARGE // 4), 0).result()[0].eq(0).all()
            works = [pg.send(torch.full((LARGE // 4,), 1.0), 0), pg.send(torch.full((2,), 2.0), 0)]
        else:
            works = [pg.recv(matrix[:, 0], 1), pg.recv(matrix[:2, 0], 1)]
            for call in [
                lambda: pg.send(matrix[0], 1),
                lambda: pg.send_object([matrix], 1),
                lambda: pg.allreduce(matrix[-1]),
                lambda: pg.allgather(torch.empty(8), matrix[5]),
            ]:
                with fails(pgsdk.UsageError, "shares memory with recv(", "Wait for that first"):
                    call()
            works.append(pg.send(matrix[:, 1], 1))  # Another column is other memory.
            store.set("refused", "")
        for work in works:
            work.wait()
        assert rank == 1 or matrix[:4, 0].tolist() == [2, 2, 1, 1]
        assert_works(pg)


def test_only_a_recv_may_follow_a_pending_recv(transport):
    launch(uses_a_pending_recv, 2)


def must_read_at_the_call(store, rank, size, backend):
    with group(store, rank, size, backend=backend) as pg:
        dense, sparse = torch.ones(4), torch.ones(4).to_sparse()

        def issue():
            works = [pg.allreduce(dense), pg.allreduce(sparse)]
            calls = [lambda: pg.send_object([sparse], 1)]
            if backend != "native":
                calls += [lambda: pg.send(dense, 1), lambda: pg.recv(dense, 1)]
                calls += [lambda: pg.broadcast_object(dense.conj(), 0)]
            else:
                options = premul_sum(dist.AllreduceOptions(), dense[:1])
                calls += [lambda: pg.allreduce([torch.ones(1)], options)]
            for call in calls if rank == 0 else ():
                with fails(pgsdk.UsageError, "shares memory with", "allreduce("):
                    call()
            return works

        for work in rank_0_first(store, rank, "issued", issue):
            work.wait()
        theirs = pg.allgather_object([dense, sparse]).result()[1 - rank]
        assert theirs[0].eq(2).all() and theirs[1].to_dense().eq(2).all()


@pytest.mark.parametrize("backend", ["native", "gloo"])
def test_what_cannot_wait_for_its_turn_refuses_a_pending_output(backend):
    launch(must_read_at_the_call, 2, args=(backend,))


def in_place_on_views(pg):
    rank, size = pg.rank(), pg.size()
    for rows in (1, 2, 30_000):
        for lay_out in (
            lambda n: torch.zeros(n, 6)[:, ::2],
            lambda n: torch.zeros(n, 5)[:, :3],
            lambda n: torch.zeros(3, n).t(),
        ):
            values = torch.arange(size * rows * 3.0).view(-1, 3)
            wide = lay_out(size * rows)
            own = wide.chunk(size)[rank].copy_(values.chunk(size)[rank]).unsqueeze(0)
            assert pg.allgather(wide, own).result()[0].equal(values)
            assert pg.allgather(list(wide.chunk(size)), own).wait() and wide.equal(values)
            pg.reduce_scatter(own, wide).wait()
            assert own[0].equal(size * values.chunk(size)[rank])
            wide.copy_(values) if rank == 0 else own.zero_()
            pg.scatter(own, None if rank else wide, 0).wait()
            wide[rows:].mul_(1 if rank else 0)
            pg.gather(None if rank else wide, own, 0).wait()
            assert rank or wide.equal(values)
            with fails(pgsdk.UsageError, "overlaps"):
                pg.allgather(wide, wide.chunk(size)[rank - 1])
            with fails(pgsdk.UsageError, "overlaps") if rows > 1 else contextlib.nullcontext():
                pg.allgather(wide, own[0].t()).wait()


def test_the_narrow_side_may_be_a_ranks_own_part_of_a_strided_tensor():
    run(in_place_on_views, 3, threads=True)


SLIPS = {
    "free": lambda tensor: tensor.untyped_storage().resize_(0),
    "grow": lambda tensor: tensor.untyped_storage().resize_(8 * LARGE),
    "share": lambda tensor: tensor.share_memory_(),
}


def frees_too_early(store, rank, size):
    with group(store, rank, size) as pg, pg.subgroup([0, 1]) as other:
        for make in (torch.empty, pg.empty):
            for name, slip in SLIPS.items():
                tensor = make(LARGE).fill_(1)
                if rank == 1:
                    store.wait([f"{make.__qualname__} {name}"])
                    assert pg.broadcast(tensor.zero_(), 0).result()[0].eq(1).all()
                    assert other.broadcast(tensor.zero_(), 0).result()[0].eq(1).all()
                    continue
                works = [pg.broadcast(tensor, 0), other.broadcast(tensor, 0)]
                slip(tensor)
                bystander = make(LARGE).fill_(7)  # It would get the memory, if that were free.
                store.set(f"{make.__qualname__} {name}", "")
                for work in works:
                    with fails(pgsdk.UsageError, "freed, resized or moved", "still usable"):
                        work.wait()
                assert bystander.eq(7).all()
        assert_works(pg)


def test_storage_that_is_freed_or_moved_under_an_operation_is_an_error(transport):
    launch(frees_too_early, 2)


def resizes(store, rank, size, backend):
    with group(store, rank, size, backend=backend) as pg:
        tensor = torch.ones(LARGE).share_memory_()
        if rank == 1:
            store.wait(["refused"])
        works = [pg.allreduce(tensor), pg.allreduce(tensor)]
        if rank == 0:
            with fails(RuntimeError, "not resizable"):
                tensor.untyped_storage().resize_(0)
            store.set("refused", "")
        works[1].wait()
        assert tensor.eq(4).all()
        for done in (tensor, pg.allreduce(torch.ones(LARGE)).result()[0]):
            done.untyped_storage().resize_(0)
        assert works[0].wait()
        meet(store, "done", rank, size)


@pytest.mark.parametrize("backend", ["native", "gloo"])
def test_other_storage_cannot_be_resized_until_its_operations_have_ended(backend):
    launch(resizes, 2, args=(backend,))
