"""reconfigure: the same object, a new membership."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support.harness import expiring_only_when, meet, running, until

import pgsdk
from pgsdk._rendezvous.leader import Leader
from pgsdk.testing import launch, run


def total(pg, value):
    return pg.allreduce(torch.tensor(value)).result()[0].item()


def change_sizes(store, rank, size):
    seen = []
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg:
        for name, new_rank, new_size in [
            ("all", rank, 4),
            ("all", 3 - rank, 4),
            (f"half{rank % 2}", rank // 2, 2),
            ("all", None, 4),
        ]:
            pg.reconfigure(store.prefix(name), new_rank, new_size)
            assert new_rank in (pg.rank(), None) and pg.errored() is None
            tensor = torch.tensor(10**rank)
            pg.allreduce([tensor], dist.AllreduceOptions()).wait()
            seen.append((pg.size(), tensor.item()))
    return seen


def test_the_same_object_takes_new_ranks_and_sizes(transport):
    results = launch(change_sizes, 4)
    assert results == [[(4, 1111), (4, 1111), (2, half), (4, 1111)] for half in (101, 1010) * 2]


def reconfigure_under_fire(store, rank, size):
    pg = pgsdk.ProcessGroup(store.prefix("first"), rank, size)
    stuck = pg.recv(torch.zeros(1), tag=9)
    meet(store, "stuck", rank, size)
    stop = threading.Event()

    def hammer():
        sums = set()
        while not stop.is_set():
            try:
                sums.update(pg.allreduce(torch.ones(50_000)).result()[0].unique().tolist())
            except (pgsdk.AbortedError, pgsdk.PeerError):
                stop.wait(0.001)
        return sums

    with ThreadPoolExecutor() as pool:
        sums = pool.submit(hammer)
        for generation in range(30):
            pg.reconfigure(store.prefix(f"g{generation}"), rank, size)
        stop.set()
        pg.abort()
    assert isinstance(stuck.exception(), pgsdk.AbortedError | pgsdk.PeerError)
    assert sums.result() <= {size}
    pg.reconfigure(store.prefix("last"), rank, size)
    with pg:
        return total(pg, 1)


def test_reconfigure_from_another_thread_with_work_in_flight():
    assert launch(reconfigure_under_fire, 3) == [3] * 3


def test_a_failed_reconfigure_leaves_the_group_failed_until_the_next():
    store = pgsdk.MemoryStore()
    with pgsdk.ProcessGroup(store, 0, 1) as pg:
        with pytest.raises(pgsdk.UsageError, match="rank is 2"):
            pg.reconfigure(store, 2, 2)
        assert total(pg, 5) == 5
        with (
            expiring_only_when(lambda: running(Leader._gather), 0.1),
            pytest.raises(pgsdk.DeadlineError, match="rank 1 did not arrive"),
        ):
            pg.reconfigure(store, 0, 2, timeout=0.1)
        assert isinstance(pg.errored(), pgsdk.AbortedError)
        with pytest.raises(pgsdk.AbortedError, match="reconfigure"):
            pg.barrier()
        pg.reconfigure(store, 0, 1)
        assert total(pg, 6) == 6
    assert store.num_keys() == 0
    with pytest.raises(pgsdk.ClosedError):
        pg.reconfigure(store, 0, 1)


@pytest.mark.parametrize(
    ("interruption", "error"),
    [
        (pgsdk.ProcessGroup.abort, pgsdk.AbortedError),
        (pgsdk.ProcessGroup.close, pgsdk.ClosedError),
        (lambda pg: pg.reconfigure(pgsdk.MemoryStore(), 0, 1), pgsdk.AbortedError),
    ],
)
def test_a_waiting_reconfigure_is_cut_short(interruption, error):
    store = pgsdk.MemoryStore()
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg, ThreadPoolExecutor() as pool:
        waiting = pool.submit(pg.reconfigure, store, 0, 2)
        until(lambda: running(Leader._gather))
        interruption(pg)
        assert isinstance(waiting.exception(30), error)
    assert store.num_keys() == 0


def test_a_store_that_does_not_answer_holds_up_only_its_own_prefix():
    class Stuck(pgsdk.MemoryStore):
        def _swap(self, key, old, new, call):
            assert old is None or b"forming" in old or answer.wait(30)
            return super()._swap(key, old, new, call)

    answer, old = threading.Event(), Stuck()
    with pgsdk.ProcessGroup(old.prefix("a"), 0, 1) as pg:
        first = pg._lifetime.context
        pg.reconfigure(pgsdk.MemoryStore().prefix("b"), 0, 1)
        assert not first.released
        answer.set()
        pg.reconfigure(old.prefix("a"), 0, 1)
    assert old.num_keys() == 0


def reconfigure_often(store, rank, size):
    counts = []
    with pgsdk.ProcessGroup(store, rank, size) as pg:
        for _ in range(2):
            for _ in range(50):
                pg.reconfigure(store, rank, size)
                pg.shrink()
                pg.barrier().wait()
            with open("/proc/self/maps") as maps:
                counts.append((len(os.listdir("/proc/self/fd")), maps.read().count("memfd:pgsdk")))
            pg.barrier().wait()
    return counts


def test_reconfigure_leaks_nothing():
    for first, second in launch(reconfigure_often, 3):
        assert second[0] <= first[0] + 2  # The store's pool may have grown.
        assert first[1] == second[1] == 2


def use_torchs_interface(pg):
    me, backend = pg.rank(), pg._get_backend(torch.device("cpu"))
    assert pg.supports_reconfigure and backend.supports_reconfigure
    own = torch.tensor(list(pg.get_reconfigure_handle().encode().ljust(80)), dtype=torch.uint8)
    rows = pg.allgather(torch.empty(3, 80, dtype=torch.uint8), own).result()[0]
    handles = [bytes(row.tolist()).decode().strip() for row in rows]
    with pytest.raises(pgsdk.UsageError, match="own handle"):
        dist.distributed_c10d._reconfigure(1, handles[:me], pg)

    dist.distributed_c10d._reconfigure(1, handles[::-1], pg).wait()
    assert (pg.rank(), backend.rank(), total(pg, 1)) == (2 - me, 2 - me, 3)
    options = dist.distributed_c10d.ReconfigureOptions()
    options.uuid, options.handles = 2, {handles[0]} if me == 0 else set(handles[1:])
    backend.reconfigure(options).wait()
    return pg.size(), backend.size(), total(pg, 10**me)


@pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "get_reconfigure_handle"),
    reason="needs torch 2.14; `make test-torch-2.14` runs it",
)
def test_torchs_own_reconfigure_interface():
    assert run(use_torchs_interface, 3) == [(1, 1, 1), (2, 2, 110), (2, 2, 110)]
