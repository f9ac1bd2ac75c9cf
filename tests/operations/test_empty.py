"""Tensors from `pg.empty`, which peers on the same host read where they lie."""

import contextlib
import gc
import os
import signal
from pathlib import Path

import torch
from support.harness import (
    LARGE,
    assert_works,
    background,
    descriptors,
    die,
    fails,
    freeze,
    group,
    in_child,
    launch_with_deaths,
    meet,
    until,
)

import pgsdk
from pgsdk.testing import launch, run


def regions(permissions):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if "pgsdk-tensors" in line and line.split()[1] == permissions]


def like_torch_s(pg):
    for arguments, dtype in [
        ((), None),
        ((0,), None),
        ((3, 5000), torch.int16),
        ([[2, LARGE]], None),
    ]:
        ours, torchs = (
            pg.empty(*arguments, dtype=dtype),
            torch.empty(*arguments or [()], dtype=dtype),
        )
        assert (ours.shape, ours.stride(), ours.dtype) == (
            torchs.shape,
            torchs.stride(),
            torchs.dtype,
        )
    weight = torch.nn.Parameter(pg.empty(LARGE).fill_(2))
    weight.square().sum().backward()
    assert weight.grad.eq(4).all()
    assert pg.empty(LARGE).fill_(3).resize_(2 * LARGE)[:LARGE].eq(3).all()
    for shape, dtype in [(-1, None), ("3", None), (3, "float32")]:
        with fails(pgsdk.UsageError, "no tensor has the shape"):
            pg.empty(shape, dtype=dtype)
    with fails(pgsdk.UsageError, "bytes of shared memory"):
        pg.empty(1 << 55)

    def in_a_child():
        with fails(pgsdk.UsageError, "forked child"):
            pg.empty(LARGE)
        value = float(weight.data[-1])
        weight.data = torch.empty(0)
        return value

    assert in_child(in_a_child) == 2
    assert weight.eq(2).all()
    pg.close()
    assert weight.eq(2).all()
    with fails(pgsdk.ClosedError):
        pg.empty(1)


def test_it_acts_as_torch_s_empty_and_outlives_its_group():
    run(like_torch_s, 1)


def lending(store, rank, size):
    before = len(descriptors())
    with group(store, rank, size) as pg, group(store, rank, size, "other") as other:
        pg.allreduce(torch.ones(LARGE)).wait()
        assert not regions("r--s")
        pg.barrier().wait()  # A region is mapped as soon as its owner calls.
        for user in (pg, other):
            assert user.allreduce(pg.empty(LARGE).fill_(rank + 1)).result()[0].eq(6).all()
        assert len(regions("r--s")) == 2 * (size - 1)

        sent, got = pg.empty(LARGE).fill_(rank), torch.empty(LARGE)
        for work in [pg.send(sent, (rank + 1) % size), pg.recv(got, (rank - 1) % size)]:
            work.wait()
        assert got.eq((rank - 1) % size).all()
        del sent, work

        many = [pg.empty(8192) for _ in range(2000)]
        assert len(regions("rw-s")) == 1
        del many
        for growth in range(1, 9):  # Each needs a new region, of which only a little is touched.
            pg.allreduce(pg.empty(growth << 26, dtype=torch.uint8)[:LARGE].fill_(1)).wait()
        assert len(regions("rw-s")) <= 2 and len(regions("r--s")) <= 4 * (size - 1)
    gc.collect()
    until(lambda: not regions("rw-s") and not regions("r--s") and len(descriptors()) == before)


def test_peers_map_it_read_only_and_everything_is_given_back():
    launch(lending, 3)


def giving_up(store, rank, size, sends):
    """Rank 0 changes a tensor that it had exposed to a frozen peer, which wakes and reads it."""
    with group(store, rank, size) as pg:
        tensor = pg.empty(LARGE).fill_(rank + 1)
        pids = pg.allgather_object(os.getpid()).result()
        if rank == 1:
            work = pg.recv(tensor, 0) if sends else pg.broadcast(tensor, 0)
            store.set("waiting", "")
            with fails(pgsdk.AbortedError, ranks=[0]):
                work.wait()
        else:
            store.wait(["waiting"])
            freeze(pids[1])
            work = pg.send(tensor, 1) if sends else pg.broadcast(tensor, 0)
            assert not any(work.is_completed() for _ in range(100))
            pg.abort()
            tensor.fill_(77)
            os.kill(pids[1], signal.SIGCONT)
        meet(store, "failed", rank, size)
        pg.shrink()
        assert pg.allreduce(tensor.fill_(rank + 1)).result()[0].eq(3).all()


def test_a_tensor_that_was_taken_back_never_passes_for_a_result():
    for sends in (False, True):
        launch(giving_up, 2, args=(sends,))


def dying(store, rank, size):
    with group(store, rank, size) as pg:
        tensor = pg.empty(16 * LARGE).fill_(1)
        if rank == 1:
            pg.allreduce(tensor)
            die()
        with fails(pgsdk.PeerError, ranks=[1]):
            while True:
                pg.allreduce(tensor).wait()
        pg.shrink()
        assert_works(pg)


def test_a_lender_s_death_is_named():
    launch_with_deaths(dying, 3, [1])


def allocated_by_torch(pg):
    os.environ["DDP_DISABLE_COMM_MEM"] = "0"
    model = torch.nn.Linear(512, 512, bias=False)
    ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=pg)
    assert not regions("r--s")
    pg.barrier().wait()
    ddp(torch.full((1, 512), pg.rank() + 1.0)).sum().backward()
    assert regions("r--s") and model.weight.grad.eq(1.5).all()
    pg.barrier().wait()


def allocated_by_fsdp(pg):
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Linear(512, 512, bias=False)
    with pg.scope():
        fully_shard(model, mesh=pg.device_mesh())
        model.set_allocate_memory_from_process_group_for_comm(True)
        assert not regions("r--s")
        pg.barrier().wait()
        model(torch.full((1, 512), pg.rank() + 1.0)).sum().backward()
        assert regions("r--s") and model.weight.grad.full_tensor().eq(1.5).all()


def test_ddp_s_buckets_and_fsdp_s_buffers_can_lie_in_it():
    for function in (allocated_by_torch, allocated_by_fsdp):
        run(function, 2)


def is_shared(tensor):
    spans = (line.split()[0].split("-") for line in regions("rw-s"))
    return any(int(low, 16) <= tensor.data_ptr() < int(high, 16) for low, high in spans)


def allocating_inside_a_block(pg):
    convolution, image = torch.nn.Conv2d(8, 8, 3), torch.randn(4, 8, 64, 64)
    expected = convolution(image)
    with pg.shared_allocations():
        model, small = torch.nn.Linear(256, 256), torch.ones(8)
        with pg.shared_allocations():
            pass
        assert is_shared(model.weight) and is_shared(model.weight + 1) and not is_shared(small)
        assert not is_shared(background(torch.ones, LARGE).result())
        assert in_child(lambda: is_shared(torch.ones(LARGE))) is False
        assert convolution(image).equal(expected)  # oneDNN frees its memory by address.
        addresses = {torch.empty(LARGE).data_ptr() for _ in range(5)}
        assert len(addresses) == 1, "freed memory is used again"
    assert not is_shared(torch.ones(LARGE))
    pg.allreduce(model.weight.detach().fill_(1)).wait()
    assert model.weight.eq(2).all() and len(regions("r--s")) == 1

    with contextlib.suppress(KeyError), pg.shared_allocations():
        raise KeyError
    assert not is_shared(torch.ones(LARGE))
    with pg.shared_allocations():
        pg.close()
        assert not is_shared(torch.ones(LARGE)) and model.weight.eq(2).all()
    with fails(pgsdk.ClosedError):
        pg.shared_allocations()


def test_shared_allocations_hold_for_one_thread_and_one_block():
    run(allocating_inside_a_block, 2)
