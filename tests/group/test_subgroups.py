"""subgroup, split and grid."""

import gc
import itertools
import os
import random
import signal
import time

import numpy
import pytest
import torch
from support.harness import (
    CLAIM,
    LARGE,
    assert_works,
    background,
    descriptors,
    die,
    fails,
    form,
    freeze,
    group,
    in_child,
    launch_with_deaths,
    listeners,
    meet,
    memory,
    shared_segments,
    until,
)

import pgsdk
from pgsdk.testing import launch, run


def gathered(pg, value):
    return pg.allgather(torch.empty(pg.size(), dtype=torch.int64), torch.tensor(value)).result()[0]


def members(pg, me):
    """The members' `me`, by rank. It closes the group."""
    with pg:
        return gathered(pg, me).tolist()


def choosing(pg):
    me = pg.rank()
    assert pg.parent_ranks is None
    halves = pg.split(me % 2)
    assert halves.parent_ranks == [me % 2, me % 2 + 2, me % 2 + 4] and halves.rank() == me // 2
    assert f"[{me % 2},{me % 2 + 2},{me % 2 + 4}]" in repr(halves)
    if me >= 2:
        nested = halves.subgroup([2, 1])
        assert nested.parent_ranks == [2, 1] and nested.rank() == (me < 4)
        assert members(nested.subgroup([nested.rank()]), me) == [me]
        assert members(nested, me) == [me % 2 + 4, me % 2 + 2]
    assert members(halves, me) == halves.parent_ranks
    assert members(pg.split(-(1 << 63), key=-(me // 2)), me) == [4, 5, 2, 3, 0, 1]
    some = pg.split(0 if me in (1, 4) else None)
    assert members(some, me) == [1, 4] if me in (1, 4) else some is None

    expected = torch.arange(6).reshape(3, 1, 2)
    axes = pg.grid(dp=-1, pp=1, tp=2)
    assert list(axes) == ["dp", "pp", "tp"] and ".tp[" in repr(axes["tp"])
    assert members(axes["tp"], me) == expected[me // 2, 0, :].tolist()
    assert members(axes["pp"], me) == [me]
    assert members(axes["dp"], me) == expected[:, 0, me % 2].tolist()
    assert_works(pg)


def test_split_subgroup_and_grid_choose_and_order_the_members(transport):
    run(choosing, 6)


def in_any_order(pg):
    me = pg.rank()
    # Every order of every pair and triple, each twice. Each rank makes its own in its own order.
    every = [list(r) for n in (2, 3) for r in itertools.permutations(range(4), n)] * 2
    mine = [ranks for ranks in every if me in ranks]
    random.Random(me).shuffle(mine)
    early = pg.subgroup(range(4)) if me < 2 else None
    whole = pg.split(0)
    groups, works = [whole, early or pg.subgroup(range(4))], []
    groups += [pg.subgroup(ranks) for ranks in mine]
    for index, sub in enumerate(groups):
        # Two groups with the same members would notice if they were mixed up.
        turn = [g.parent_ranks for g in groups[:index]].count(sub.parent_ranks)
        output = torch.empty(sub.size(), dtype=torch.int64)
        works.append((sub.allgather(output, torch.tensor(me + 10 * turn)), turn))
    for sub, (work, turn) in zip(groups, works, strict=True):
        assert work.result()[0].tolist() == [rank + 10 * turn for rank in sub.parent_ranks]
    # Each store is the same on a group's members, and no other group's.
    for sub in groups:
        sub.get_group_store().add("members", 1)
    pg.barrier().wait()
    assert [sub.get_group_store().add("members", 0) for sub in groups] == [g.size() for g in groups]
    ids = [sub._membership.unique_id for sub in groups]
    for sub in groups:
        sub.close()
    return ids, len(every)


def test_overlapping_subgroups_are_made_in_any_order_and_never_collide(transport):
    results = run(in_any_order, 4)
    assert len({name for names, _ in results for name in names}) == results[0][1] + 2


def on_their_own(store, rank, size):
    if rank == 3:
        own = pgsdk.TCPStore("127.0.0.1", 0, is_server=True)
        store.set("port", str(own.port))
    else:
        own = pgsdk.TCPStore("127.0.0.1", int(store.get("port")))
    pg = group(own, rank, size)
    before = pg.subgroup([0, 1, 2]) if rank < 3 else None
    pg.agree(True).wait()
    if rank == 3:  # It takes no part in any subgroup, and takes the store with it.
        die()
    assert until(pg.errored).ranks == (3,)
    own.close()
    after = pg.subgroup([2, 1, 0])
    assert pg.shrink() == [0, 1, 2]
    shrunk = pg.subgroup([0, 1, 2])
    alone = pg.subgroup([rank])
    pg.close()
    with fails(pgsdk.ClosedError, '"g"'):
        pg.subgroup([rank])
    nested = before.split(0)
    for sub in (before, after, shrunk, nested):
        assert_works(sub)
        assert sub.errored() is None
        assert listeners()
        sub.close()
    with alone:
        assert members(alone.split(0), rank) == [rank]
    assert not listeners() and not shared_segments()


def test_a_subgroup_needs_neither_the_store_nor_its_parent_nor_other_ranks(transport):
    launch_with_deaths(on_their_own, 4, [3])


def parent_replaced(store, rank, size):
    with group(store, rank, size) as pg:
        first = pg.subgroup([0, 1])
    with group(store, rank, size) as pg:  # The prefix is free, though the subgroup lives.
        second = pg.subgroup([0, 1])
        pg.reconfigure(store.prefix("g"), 1 - rank, size)
        third = pg.subgroup([0, 1])
    subs = [first, second, third]
    works = [sub.allreduce(torch.tensor(subs.index(sub))) for sub in (subs[::-1] if rank else subs)]
    assert sorted(work.result()[0].item() for work in works) == [0, 2, 4]
    meet(store, "closed", rank, size)
    assert not store.prefix("g").check([CLAIM])
    third.reconfigure(store.prefix("h"), rank, size)
    assert third.parent_ranks is None and members(third, rank) == [0, 1]


def test_subgroups_of_successive_groups_on_one_prefix_stay_apart():
    launch(parent_replaced, 2)


def failing(store, rank, size):
    pg = group(store, rank, size)
    aborted, sub = pg.split(0), pg.subgroup([3, 2, 1, 0])
    if rank == 1:
        aborted.abort()
    assert isinstance(until(aborted.errored), pgsdk.AbortedError)
    assert_works(pg)
    assert sub.agree(rank != 0).result() is False
    pg.agree(True).wait()
    if rank == 2:
        die()
    with fails(pgsdk.PeerError, '"g[3,2,1,0]"', "rank 1 died", ranks=[1]):
        sub.barrier().wait()
    assert sub.shrink() == [0, 2, 3] and sub.parent_ranks == [3, 1, 0]
    assert members(sub.split(0, key=rank), rank) == [0, 1, 3]
    # Its member died before it could make this one.
    with pg.subgroup([0, 1, 2, 3]) as stillborn:
        with fails(pgsdk.PeerError, "rank 2 died", ranks=[2]):
            stillborn.barrier().wait()
        assert stillborn.shrink() == [0, 1, 3]
        assert_works(stillborn)


def test_a_subgroup_fails_and_shrinks_by_itself(transport):
    launch_with_deaths(failing, 4, [2])


def late(store, rank, size):
    pg = group(store, rank, size, options={"heartbeat_timeout": 0.5})
    store.set(f"pid/{rank}", str(os.getpid()))
    if rank == 0:
        with pg.subgroup([0, 1]) as sub:
            sub.send(torch.tensor([7]), 1).wait()
        sub = pg.subgroup([1, 0], timeout=0.2)
        with sub, fails(pgsdk.DeadlineError, "rank 0 had not made this subgroup", ranks=[0]):
            sub.barrier().wait()
        store.set("closed", "")
    else:
        store.wait(["closed"])
        with pg.subgroup([0, 1]) as sub:
            assert sub.recv(torch.tensor([0]), 0).result()[0] == 7
            with fails(pgsdk.PeerError, "rank 0 closed the group", ranks=[0]):
                sub.barrier().wait()
        assert until(pg.subgroup([1, 0]).errored).ranks == (0,)
        time.sleep(1.2)  # Far past the heartbeat's timeout: late is not frozen.
    with pg.subgroup([0, 1]) as sub:
        assert_works(sub)
    pg.barrier().wait()
    if rank == 1:
        return store.wait(["told"])
    sub, pid = pg.subgroup([0, 1]), int(store.get("pid/1"))
    freeze(pid)
    try:
        with fails(pgsdk.DeadlineError, "rank 1 answered no heartbeat", ranks=[1]):
            sub.barrier().wait()
    finally:
        os.kill(pid, signal.SIGCONT)
        store.set("told", "")


def test_a_member_may_be_late_and_is_named_if_it_never_comes(transport):
    launch(late, 2)


def far_ahead(store, rank, size):
    with group(store, rank, size) as pg:
        if rank == 0:
            store.wait(["ahead"])
            assert len(descriptors()) < 2 * 128 + 50
        subs = [pg.subgroup([0, 1]) for _ in range(160)]
        works = [sub.allreduce(torch.tensor(index)) for index, sub in enumerate(subs)]
        if rank == 1:
            until(lambda: len(shared_segments()) > 128)
            store.set("ahead", "")
        assert [work.result()[0].item() for work in works] == list(range(0, 320, 2))
        for sub in subs:
            sub.close()


def test_only_so_many_links_are_kept_for_subgroups_that_are_not_made_yet():
    launch(far_ahead, 2)


def churning(pg):
    def churn(count):
        for index in range(count):
            with pg.split(0) if index % 2 else pg.subgroup([1, 0]) as sub:
                assert sub.allreduce(torch.ones(1)).result()[0] == 2
        pg.barrier().wait()
        gc.collect()

    def held():
        return len(descriptors()), len(os.listdir("/proc/self/task")), len(shared_segments())

    # The parent starts its callback thread on first need, which must come before the measurement.
    arrived = pg.recv(torch.zeros(1), 1 - pg.rank()).get_future()
    pg.barrier().wait()
    pg.send(torch.zeros(1), 1 - pg.rank()).wait()
    arrived.wait()
    churn(50)
    before, bytes_before = held(), memory("VmRSS")
    churn(1000)
    until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert memory("VmRSS") - bytes_before < 4 << 20
    pg.barrier().wait()


def test_a_thousand_subgroups_leave_nothing_behind(transport):
    run(churning, 2)


def forked(pg):
    def child():
        for call in (lambda: pg.subgroup([0, 1]), lambda: pg.split(0), lambda: sub.grid(a=2)):
            with fails(pgsdk.UsageError, "forked child"):
                call()
        sub.close()
        return not listeners() and not shared_segments()

    with pg.split(0) as sub:
        assert_works(sub)
        assert in_child(child)
        assert sub.allreduce(torch.ones(LARGE)).result()[0].eq(2).all()


def test_a_forked_child_can_neither_make_nor_harm_a_subgroup():
    run(forked, 2)


@pytest.fixture
def pair():
    groups = form([pgsdk.MemoryStore()] * 2)
    yield groups
    for future in [background(pg.close) for pg in groups]:
        future.result()


def test_bad_arguments_are_refused_and_use_up_no_subgroup(pair):
    pg = pair[0]
    for call, phrase in [
        (lambda: pg.subgroup([1]), "lacks this rank"),
        (lambda: pg.subgroup([]), "lacks this rank"),
        (lambda: pg.subgroup([0, 2]), "the ranks are 0 to 1"),
        (lambda: pg.subgroup([0, -1]), "the ranks are 0 to 1"),
        (lambda: pg.subgroup(itertools.repeat(0)), "0 twice"),
        (lambda: pg.subgroup([0, 1.0]), "integer"),
        (lambda: pg.subgroup(torch.tensor([0.0, 1.0])), "each rank must be an integer"),
        (lambda: pg.split(torch.tensor([0, 1])), "color must be an integer"),
        (lambda: pg.subgroup({0, 1}), "not set"),
        (lambda: pg.subgroup(0), "not int"),
        (lambda: pg.subgroup([0, 1], timeout=0), "timeout"),
        (lambda: pg.subgroup([0, 1], backend="carrier pigeon"), "backend"),
        (lambda: pg.split("red"), "color must be an integer"),
        (lambda: pg.split(1 << 63), "64 bits"),
        (lambda: pg.split(0, key=0.5), "key must be an integer"),
        (pg.grid, "named sizes"),
        (lambda: pg.grid(dp=-1, tp=-1), "one may be -1"),
        (lambda: pg.grid(dp=0, tp=-1), "1 or more"),
        (lambda: pg.grid(dp=1), "multiply to the 2 ranks"),
        (lambda: pg.grid(dp=3, tp=-1), "multiply to the 2 ranks"),
        (lambda: pg.grid(dp="2"), "integer"),
    ]:
        with fails(pgsdk.UsageError, phrase):
            call()
    pg.set_timeout(0.05)
    with pg.subgroup(torch.tensor([0, 1])) as first, pair[1].subgroup((0, 1)) as second:
        with fails(pgsdk.DeadlineError, "within 0.05 s"):
            first.recv(torch.zeros(1)).wait()
        second.send(torch.ones(1), 0)
        assert first.recv(torch.zeros(1), timeout=60).result()[0] == 1


@pytest.mark.parametrize("count", [1, 5], ids=["another shape", "the same shape"])
def test_a_split_that_meets_an_allgather_is_a_mismatch(pair, count):
    pair[1].allgather(torch.empty(2, count, dtype=torch.int64), torch.zeros(count).long())
    with fails(pgsdk.MismatchError, "allgather"):
        pair[0].split(0)
    assert until(pair[1].errored)


def split_by_truth(pg):
    colors = pg.rank() < 2, torch.tensor(pg.rank()) < 2, numpy.int64(pg.rank()) < 2
    return [pg.split(color).parent_ranks for color in (*colors, [True, 1, False][pg.rank()])]


def test_split_takes_a_truth_value_for_a_color():
    assert run(split_by_truth, 3, threads=True) == [[[0, 1]] * 4, [[0, 1]] * 4, [[2]] * 4]
