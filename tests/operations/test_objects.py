"""Object collectives: what arrives, in what order, and what mistakes and faults get."""

import asyncio
import dataclasses
import gc
import os
import sys
import threading
import weakref
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from support.harness import (
    LARGE,
    assert_works,
    background,
    die,
    fails,
    group,
    launch_with_deaths,
    meet,
    memory,
    until,
)

import pgsdk
from pgsdk._elastic.replicated_state import ReplicatedState
from pgsdk._native import pack_object
from pgsdk.testing import launch, run


@dataclasses.dataclass
class RunOptions:  # Named like torch's options, which select other overloads.
    weight: object


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def samples():
    grid = torch.arange(120.0).reshape(2, 3, 4, 5)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).state_dict()
    for index, tensor in enumerate(model.values()):
        tensor.fill_(index)
    reordered = OrderedDict(a=1, b=2)
    reordered.move_to_end("a")
    dtypes = [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e5m2, torch.complex128]
    return [
        *(None, True, False, 0, -1, 127, 128, 2**63 - 1, -(2**63), 2**63, -(7**300), 1.5, -0.0),
        *(float("inf"), 2 - 3j, "", "naïve 🙂\0\ud800" * 20, b"", b"\xff" * 100_000),
        *(bytearray(b"ab"), [], (), {}, set(), frozenset({(1, 2), "a"}), {3, 2.5, None}),
        *({1: [()], (2, "b"): {"c": b"d"}, None: 0}, Counter("aab"), reordered, model),
        *(torch.Size([2, 0]), torch.int8, torch.device("cuda", 1), torch.tensor(2.5), grid),
        *(grid.transpose(0, 2), grid[:, 1:, ::2, 1], grid[0, 0, 0].expand(3, 5), grid[:0]),
        *(grid.contiguous(memory_format=torch.channels_last), (grid * 1j).conj()),
        *(grid[0].to(dtype) for dtype in dtypes),
        [torch.arange(7, dtype=torch.uint8), torch.arange(1.0 * LARGE).double()[1::3], "end"],
        *(torch.nn.Parameter(grid.clone()), grid.clone().requires_grad_() * 2, grid.to("meta")),
        *(grid.to_sparse(2), grid[0, 0].to_sparse_csr(), grid[0, 0].to_sparse_csc()),
        *(np.arange(6, dtype=">i2").reshape(2, 3).T, np.zeros((0, 2)), np.array(1.5)),
        *(np.float32(0.1), np.float64(0.1), np.bool_(True)),
    ]


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        for aspect in ("shape", "dtype", "device", "layout", "requires_grad"):
            assert getattr(got, aspect) == getattr(wanted, aspect), aspect
        assert got.is_meta or got.to_dense().cdouble().equal(wanted.to_dense().cdouble())
    elif isinstance(wanted, np.ndarray):
        assert got.dtype == wanted.dtype and np.array_equal(got, wanted)
    elif isinstance(wanted, dict):
        assert_same(list(got.items()), list(wanted.items()))
        assert getattr(got, "_metadata", None) == getattr(wanted, "_metadata", None)
    elif isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    else:
        assert got == wanted and (isinstance(got, set | frozenset) or repr(got) == repr(wanted))


def every_kind(pg):
    rank, size = pg.rank(), pg.size()
    for index, value in enumerate(samples()):
        root = index % size
        got = pg.broadcast_object(value if rank == root else None, root).result()
        assert got is value if rank == root else got is not value or not torch.is_tensor(got)
        assert_same(got, value)
    everything = samples()
    gathered = pg.allgather_object(everything[: 25 * rank]).result()
    assert_same(gathered, [everything[: 25 * origin] for origin in range(size)])
    sent = pg.send_object(everything, (rank + 1) % size)
    assert_same(pg.recv_object((rank - 1) % size).result(), everything)
    assert sent.result() is None


@pytest.mark.filterwarnings("ignore:Sparse")
def test_plain_data_and_tensors_arrive_as_they_were(transport):
    run(every_kind, 3, threads=True)


def sharing(pg):
    weight, inner = torch.nn.Parameter(torch.ones(3, 2)), [1]
    wide = [inner]
    for _ in range(100):
        wide = [wide, wide]
    views = weight.detach(), weight.detach().t(), weight.detach()[1]
    got = pg.broadcast_object((weight, weight, views, inner, wide), 0).result()
    if pg.rank():
        first, second, (plain, turned, row), inner, wide = got
        assert first is second and turned.stride() == (1, 2)
        plain.fill_(5)
        assert first.eq(5).all() and turned.eq(5).all() and row.eq(1).all()
        for _ in range(100):
            assert wide[0] is wide[1]
            wide = wide[0]
        assert wide[0] is inner
        assert row.resize_(1000).shape == (1000,)


def test_what_was_shared_stays_shared():
    run(sharing, 2, threads=True)


def no_copy(pg):
    tensors = {"w": torch.full((16 * LARGE,), 3.0)} if pg.rank() == 0 else None
    pg.broadcast_object(torch.ones(LARGE), 0).wait()
    before = memory("VmHWM")
    got = pg.broadcast_object(tensors, 0).result()
    assert memory("VmHWM") - before < (64 * pg.rank() + 16) << 20
    assert got["w"].min() == got["w"].max() == 3


def test_tensors_are_not_serialized():
    run(no_copy, 2)


def in_turn(store, rank, size):
    with group(store, rank, size) as pg:
        tensor = torch.full((LARGE,), rank + 1.0)
        if rank:
            store.wait(["issued"])
        pg.allreduce(tensor)
        between = pg.broadcast_object({"sum": tensor}, 0)
        pg.allreduce(tensor)
        future = pg.allgather_object(rank).get_future()
        store.set("issued", "")
        assert future.wait() == [0, 1] and tensor.eq(6).all()
        assert between.result()["sum"].eq(3 if rank else 6).all()
        assert between.result() is between.result()

        async def awaited():
            return await pg.broadcast_object((rank,), 1)

        assert asyncio.run(awaited()) == (1,)
        if rank:
            store.wait(["closing"])
        pg.barrier()
        last = pg.allgather_object(tensor)
        store.set("closing", "")
    assert all(each.eq(6).all() for each in last.result())


def test_they_run_in_turn_with_nobody_waiting_and_outlast_a_close(transport):
    launch(in_turn, 2, threads=True)


def along_the_tree(pg):
    wanted = [{"rank": torch.full((3000 * rank,), rank)} for rank in range(pg.size())]
    works = [pg.broadcast_object(wanted[pg.rank()], root) for root in (0, 3, 21, 6)]
    assert_same(pg.allgather_object(wanted[pg.rank()]).result(), wanted)
    assert_same([work.result() for work in works], [wanted[root] for root in (0, 3, 21, 6)])


def test_a_large_group_passes_them_on():
    run(along_the_tree, 22, threads=True)


def test_a_group_of_one():
    def alone(pg):
        return pg.broadcast_object("a", 0).result(), pg.allgather_object("b").result()

    assert run(alone, 1, threads=True) == [("a", ["b"])]


def point_to_point(pg):
    if pg.rank():
        for index in range(6):
            pg.send_object((pg.rank(), index, bytes(50_000 * (index % 3))), 0, tag=index % 2)
        pg.send(torch.tensor(7), 0).wait()
        return
    assert [pg.recv(torch.tensor(0), src).result()[0] for src in (1, 2)] == [7, 7]
    assert [pg.recv_object(2, 1).result()[1] for _ in range(3)] == [1, 3, 5]
    seen = {1: [], 2: []}
    for work in [pg.recv_object() for _ in range(6)]:
        origin, index, _ = work.result()
        seen[work.source_rank()].append((origin, index))
    assert seen == {origin: [(origin, index) for index in (0, 2, 4)] for origin in seen}
    with fails(pgsdk.Error, "recv_object(src=1, tag=9)"):
        pg.recv_object(1, 9, timeout=0.05).wait()
    assert [pg.recv_object(1, 1).result()[1] for _ in range(3)] == [1, 3, 5]


def test_sends_keep_their_order_for_each_tag_apart_from_tensors():
    run(lambda pg: (point_to_point(pg), assert_works(pg)), 3, threads=True)


def pickles(pg, folder):
    options = RunOptions(torch.arange(3))
    for trap, allowed, name in [
        (options, False, "test_objects.RunOptions"),
        ([Trap(folder)], False, "test_objects.Trap"),
        (RunOptions(Trap(folder)), [RunOptions], "posix.mkdir"),
    ]:
        work = pg.broadcast_object(trap, 0, allow_pickle=allowed or pg.rank() == 0)
        for result in (work.result, work.get_future().wait) * 2 if pg.rank() else ():
            with fails(pgsdk.UsageError, name, "rank 0", "allow_pickle"):
                result()
    assert not os.path.exists(folder)
    for allowed in (True, [RunOptions], {"test_objects.RunOptions"}):
        gathered = pg.allgather_object(options, allow_pickle=allowed).result()
        assert [each.weight.tolist() for each in gathered] == [[0, 1, 2]] * 2
    work = pg.allgather_object(options)
    with fails(pgsdk.UsageError, ranks=[1 - pg.rank()]):
        work.result()
    assert_works(pg)


def test_other_classes_need_the_receivers_consent(tmp_path):
    run(pickles, 2, args=(str(tmp_path / "made"),), threads=True)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def refusals(pg):
    loop, shrinking = [], []
    loop.append({"loop": loop})

    class Shrinker:
        def __reduce__(self):
            shrinking.clear()
            return int, ()

    shrinking += [Shrinker(), "a", "b"]
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for phrase, call, *args in [
        ("contains itself", pg.allgather_object, loop),
        ("limit of 256", pg.allgather_object, nested(257)),
        ("_thread.lock", pg.send_object, [threading.Lock()], 1),
        ("changed", pg.send_object, shrinking, 1),
        ("no memory", pg.broadcast_object, freed, 0),
        ("limit is 1099511627776", pg.broadcast_object, torch.ones(1).expand(1 << 40), 0),
        ("root is 2", pg.broadcast_object, 0, 2),
        ("root is -1", pg.broadcast_object, 0, -1),
        ("itself", pg.send_object, 0, 0),
        ("tag is -1", pg.send_object, 0, 1, -1),
        ("src is 5", pg.recv_object, 5),
        ("allow_pickle must be", pg.allgather_object, 0, None, "no"),
    ] * (pg.rank() == 0):
        with fails(pgsdk.UsageError, phrase):
            call(*args)
    assert pg.allgather_object(nested(256)).result() == [nested(256)] * 2


def test_bad_calls_are_refused_and_send_nothing():
    run(refusals, 2, threads=True)


def mismatches(store, rank, size):
    for name, calls in {
        "different roots": lambda pg: pg.broadcast_object(1, rank),
        "allgather_object()": lambda pg: pg.allgather_object(1) if rank else pg.barrier(),
        "broadcast_object(root=0)": lambda pg: (
            pg.broadcast(torch.ones(1), 0) if rank else pg.broadcast_object(torch.ones(LARGE), 0)
        ),
    }.items():
        with group(store, rank, size, name) as pg, fails(pgsdk.MismatchError, name):
            calls(pg).result()
    with group(store, rank, size) as pg:
        if rank == 0:
            with fails(pgsdk.DeadlineError, "broadcast_object", ranks=[1]):
                pg.broadcast_object(None, 1, timeout=0.05).result()
        meet(store, "late", rank, size)


def test_mismatches_and_late_ranks_are_named():
    launch(mismatches, 2, threads=True)


def death(store, rank, size):
    with group(store, rank, size) as pg:
        if rank == 2:
            store.wait(["issued/0", "issued/1"])
            die()
        works = [pg.allgather_object(torch.ones(LARGE)), pg.recv_object(2)]
        store.set(f"issued/{rank}", "")
        for work in works:
            with fails(pgsdk.PeerError, ranks=[2]):
                work.result()
        pg.shrink()
        assert pg.allgather_object(rank).result() == [0, 1]


def test_a_death_ends_them_and_the_survivors_go_on():
    launch_with_deaths(death, 3, [2])


def dropped(pg):
    value = {1, 2}
    watch = weakref.ref(value)
    pg.allgather_object(value).get_future().wait()
    pg.allgather_object(value)
    del value
    pg.barrier().wait()
    until(lambda: watch() is None or gc.collect() < 0)


def test_nothing_is_kept_once_the_work_is_gone():
    run(dropped, 2, threads=True)


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def elastic_state(pg):
    mine = pg.rank() == 0
    plain, other = (
        Holder([torch.ones(2)] if mine else None),
        Holder(RunOptions(3) if mine else None),
    )
    state = ReplicatedState({"plain": plain, "other": other}, step=4 if mine else 0)
    if mine:
        return state.send(pg, range(1, 2))
    state.receive(pg, 0, may_go_back=False)
    assert state.step == 4
    assert plain.value[0].tolist() == [1, 1] and other.value == RunOptions(3)


def test_an_elastic_jobs_state_may_hold_classes_that_torch_was_told_are_safe():
    with torch.serialization.safe_globals([RunOptions]):
        run(elastic_state, 2, threads=True)


def copies_in_bulk(store, rank, size):
    """With switching off, another thread runs only if a call gives the GIL up."""
    turns, stop, blob = [0], threading.Event(), bytes(64 << 20)

    def count():
        while not stop.wait(0.0005):
            turns[0] += 1

    sys.setswitchinterval(1000)
    background(count)

    def lets_it_run(call):
        before = turns[0]
        call()
        return turns[0] > before

    tensor = torch.ones(16 << 20)
    until(lambda: lets_it_run(lambda: pack_object(tensor)))
    until(lambda: lets_it_run(lambda: pack_object(blob)))
    stop.set()


def test_bulk_copies_let_other_threads_run():
    launch(copies_in_bulk, 1)
