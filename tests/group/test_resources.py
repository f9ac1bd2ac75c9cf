"""What a group costs: store calls, staging memory, descriptors and threads."""

import contextlib
import gc
import os
import resource
import socket

import pytest
import torch
import torch.distributed as dist
from support.harness import (
    LARGE,
    assert_works,
    background,
    descriptors,
    fails,
    group,
    meet,
    memory,
    shared_segments,
    until,
)

import pgsdk
from pgsdk._native import MAX_RANKS, shm_segment_bytes
from pgsdk.testing import launch, run

STAGING = 16 << 20


class CountingStore(dist.Store):
    """Any other method of the store raises."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls = inner, 0

    def compare_set(self, *args):
        self.calls += 1
        return self.inner.compare_set(*args)

    def delete_key(self, key):
        self.calls += 1
        return self.inner.delete_key(key)


def counted(store, rank, size, threads):
    def member(rank):
        counting = CountingStore(store)
        with pgsdk.ProcessGroup(counting, rank, size * threads, timeout=500) as pg:
            forming = counting.calls
            assert_works(pg)
            assert counting.calls == forming
        return counting.calls

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    members = [background(member, rank * threads + index) for index in range(threads)]
    return max(future.result() for future in members)


@pytest.mark.parametrize(
    ("processes", "threads"),
    [(4, 1), (4, 8), pytest.param(32, 8, marks=[pytest.mark.slow, pytest.mark.timeout(600)])],
    ids=["4 ranks", "32 ranks", "256 ranks"],
)
def test_store_calls_per_rank_do_not_grow_with_the_group(transport, processes, threads):
    # At most: claim the prefix, mark it live, mark it as being released, delete it.
    assert max(launch(counted, processes, args=(threads,), timeout=550)) <= 4


def test_shared_memory_fits_the_budget_at_every_size():
    assert all((size - 1) * shm_segment_bytes(size) < STAGING for size in range(2, MAX_RANKS + 1))


def staging(store, rank, size):
    tensor = torch.ones(size, 4 * LARGE)
    other, strided = tensor.clone(), tensor[:, ::2]
    before = memory("VmRSS")
    with group(store, rank, size) as pg:
        assert memory("RssShmem") < 1 << 20, "staging memory was touched before any use"
        pg.send(tensor, (rank + 1) % size)
        pg.recv(other, (rank - 1) % size).wait()
        pg.barrier().wait()
        pg.allreduce(other)
        pg.allreduce(strided)
        pg.alltoall(other, tensor).wait()
        assert sum(shared_segments()) <= STAGING and memory("VmHWM") - before <= STAGING
    assert not shared_segments()


def test_staging_memory_is_bounded_whatever_the_tensors(transport):
    launch(staging, 4)


def flooded(pg):
    tensor, before = torch.ones(4096), memory("VmRSS")
    for _ in range(4000 if pg.rank() == 0 else 0):
        pg.send(tensor, 1)
    pg.barrier().wait()
    for _ in range(4000 if pg.rank() == 1 else 0):
        assert pg.recv(tensor.zero_(), 0).result()[0][-1] == 1
    assert memory("VmHWM") - before <= STAGING


def test_small_sends_that_nobody_has_asked_for_yet_are_not_all_buffered(transport):
    run(flooded, 2)


def churning(store, rank, size):
    def churn(count):
        for index in range(count):
            with group(store, rank, size, f"{count}/{index}") as pg:
                assert pg.allreduce(torch.ones(1)).get_future().wait()[0] == size
        meet(store, f"churned {count}", rank, size)
        gc.collect()

    def held():
        return len(descriptors()), len(os.listdir("/proc/self/task"))

    churn(50)
    before, bytes_before = held(), memory("VmRSS")
    churn(1000)
    until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert memory("VmRSS") - bytes_before < 4 << 20
    assert all(key.startswith("churned") for key in store.list_keys())


def test_a_thousand_groups_leave_nothing_behind(transport):
    launch(churning, 2)


def short_of_descriptors(store, rank, size):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with group(store, rank, size) as pg:
        assert_works(pg)
    outcomes = []
    for spare in range(14):
        if rank == 0:
            resource.setrlimit(resource.RLIMIT_NOFILE, (len(descriptors()) + spare, limits[1]))
        try:
            group(store, rank, size, str(spare), timeout=0.3).close()
        except pgsdk.Error as error:
            outcomes.append(str(error))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        meet(store, f"tried {spare}", rank, size)
    assert rank or any("Too many open files" in text for text in outcomes)
    with group(store, rank, size) as pg:
        assert_works(pg)


def test_running_out_of_descriptors_while_forming_is_a_pgsdk_error(transport):
    launch(short_of_descriptors, 2)


def connections_to(port):
    """This process's TCP connections to that port, in the order of their descriptors."""
    found = []
    for fd in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):
            sock = socket.socket(fileno=fd)
            try:
                if sock.family == socket.AF_INET and sock.getpeername()[1] == port:
                    found.append(fd)
            finally:
                sock.detach()
    return found


def past_the_limit(store, rank, size):
    """Rank 1 writes a frame's header by hand, on its own connections to rank 0."""
    for lane in range(2):
        with group(store, rank, size, options={"transport": "tcp"}) as pg:
            tensor = torch.ones(3)
            if rank == 1:
                lanes = connections_to(pg._lifetime.context.claim.members[0].port)
                assert len(lanes) == 2
                os.write(lanes[lane], (1 << 40).to_bytes(8, "little") + bytes(56))
            else:
                with fails(pgsdk.PeerError, "rank 1 broke the protocol", "limit", ranks=[1]):
                    pg.allreduce(tensor).wait()
            meet(store, f"told {lane}", rank, size)
            pg.abort()
            assert tensor.eq(1).all()


def test_a_length_from_a_peer_past_the_limit_is_refused():
    launch(past_the_limit, 2)
