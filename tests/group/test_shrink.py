"""agree, shrink and restore, with real deaths and freezes."""

import asyncio
import os
import signal
import threading
import time

import pytest
import torch
from support.harness import CLAIM, die, frozen, until

import pgsdk
from pgsdk.testing import RankError, launch, run

pytestmark = pytest.mark.usefixtures("transport")


def survivors_of(results):
    for result in results:
        assert not isinstance(result, RankError) or "exit code -9" in str(result), result
    return {rank: r for rank, r in enumerate(results) if not isinstance(r, RankError)}


def pids_of(pg):
    pids = torch.empty(pg.size(), dtype=torch.int64)
    pg.allgather(pids, torch.tensor(os.getpid())).wait()
    pg.agree(True).wait()  # Unlike a collective, it cannot fail for a death right after it.
    return pids.tolist()


def sum_until_it_works(pg, value, count=300_000):
    """Returns the sum, and the original ranks of those in it."""
    members = list(range(pg.size()))
    tensor = torch.full((count,), float(value))
    while True:
        try:
            pg.allreduce(tensor, restore=True).wait()
            assert torch.equal(tensor, tensor[:1].expand(count))
            return tensor[0].item(), members
        except (pgsdk.PeerError, pgsdk.DeadlineError, pgsdk.AbortedError):
            assert torch.equal(tensor, torch.full((count,), float(value)))
            members = [members[rank] for rank in pg.shrink()]


def lose(pg, victims):
    me = pg.rank()
    pg.agree(True).wait()
    if me in victims:
        die()
    total, members = sum_until_it_works(pg, 10**me)
    assert pg.errored() is None
    return total, members, pg.rank(), pg.size()


@pytest.mark.parametrize("victims", [(3,), (0,), (0, 2), (0, 1, 3)], ids=str)
def test_survivors_go_on_in_order(victims):
    results = run(lose, 4, args=(victims,), check=False)
    left = [rank for rank in range(4) if rank not in victims]
    total = sum(10**rank for rank in left)
    assert survivors_of(results) == {r: (total, left, i, len(left)) for i, r in enumerate(left)}


def die_at_random_moments(pg, seed):
    me = pg.rank()
    pg.agree(True).wait()
    if me in (seed % 5, (seed + 2) % 5, (seed + 3) % 5):
        threading.Timer(0.002 * ((seed * 7 + me * 3) % 10), die).start()
    members, history = list(range(5)), []
    while len(members) > 2:
        tensor = torch.full((100_000,), 10.0**me)
        try:
            pg.allreduce(tensor).wait()
            assert set(tensor.tolist()) == {sum(10.0**member for member in members)}
            pg.abort()  # So that most deaths fall inside a shrink.
        except (pgsdk.PeerError, pgsdk.AbortedError):
            pass
        members = [members[rank] for rank in pg.shrink()]
        history.append(members)
    return history


@pytest.mark.parametrize("seed", range(5))
def test_survivors_agree_when_more_die_during_shrink(seed):
    results = run(die_at_random_moments, 5, args=(seed,), check=False)
    histories = survivors_of(results)
    first, second = histories.values()
    assert first == second
    assert first[-1] == sorted(histories)


def lose_the_stores_host(store, rank, size):
    if rank == 0:
        own = pgsdk.TCPStore("127.0.0.1", 0, is_server=True)
        store.set("port", str(own.port))
    else:
        own = pgsdk.TCPStore("127.0.0.1", int(store.get("port")))
    with pgsdk.ProcessGroup(own, rank, size) as pg:
        return lose(pg, (0,))[0]


def test_shrink_needs_no_store():
    results = launch(lose_the_stores_host, 3, check=False)
    assert survivors_of(results) == {1: 110, 2: 110}


def freeze_one(store, rank, size):
    options = {"heartbeat_timeout": 1}
    with pgsdk.ProcessGroup(store.prefix("g"), rank, size, timeout=60, options=options) as pg:
        formed = store.prefix("g").get(CLAIM)
        pids = pids_of(pg)
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
            for call in (lambda: pg.allreduce(torch.full((300_000,), 1e9)).wait(), pg.barrier):
                with pytest.raises((pgsdk.DeadlineError, pgsdk.PeerError)):
                    call()
            for call in (pg.shrink, lambda: pg.shrink(min_size=1), lambda: pg.agree(True)):
                with pytest.raises(pgsdk.PeerError, match="rank 0 was voted out"):
                    call()
            pg.close()
            store.set("gone", "")
            return None
        with pytest.raises(pgsdk.DeadlineError, match="rank 0 answered no heartbeat") as caught:
            pg.barrier().wait()
        assert caught.value.ranks == (0,)
        assert pg.shrink() == [1, 2]
        until(lambda: store.prefix("g").get(CLAIM) != formed)
        if rank == 1:  # A second signal could find it gone.
            os.kill(pids[0], signal.SIGCONT)
        sums = set()
        while pg.agree(not store.check(["gone"])).result():
            sums.add(sum_until_it_works(pg, rank)[0])
        sums.add(sum_until_it_works(pg, rank)[0])
        with pytest.raises(pgsdk.PrefixInUseError):  # The outcast's close did not free it.
            pgsdk.ProcessGroup(store.prefix("g"), 0, 1)
        pg.barrier().wait()
        return sums


def test_a_rank_that_was_voted_out_cannot_write_into_the_new_group():
    assert launch(freeze_one, 3) == [None, {3}, {3}]


def be_slow(pg):
    if pg.rank() == 0:
        end = time.monotonic() + 2.5
        while time.monotonic() < end:
            sum(range(10**7))  # Holds the GIL throughout.
    pg.abort()
    return pg.shrink()


def test_a_slow_rank_is_waited_for():
    options = {"heartbeat_timeout": 1}
    assert run(be_slow, 3, options=options) == [[0, 1, 2]] * 3


def lose_half(pg):
    pids = pids_of(pg)
    if pg.rank() >= 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        until(lambda: frozen(pids[2]) and frozen(pids[3]))
        with pytest.raises(pgsdk.DeadlineError, match="needs a majority") as caught:
            pg.shrink(timeout=3)
        assert caught.value.ranks == (2, 3)
        return pg.shrink(min_size=2), sum_until_it_works(pg, 1)[0]
    finally:
        if pg.rank() == 0:
            os.kill(pids[2], signal.SIGKILL)
            os.kill(pids[3], signal.SIGKILL)


def test_half_goes_on_only_with_a_lower_minimum():
    options = {"heartbeat_timeout": 1}
    results = survivors_of(run(lose_half, 4, options=options, check=False))
    assert results == {0: ([0, 1], 2), 1: ([0, 1], 2)}


def ask_for_too_many(pg):
    pg.agree(True).wait()
    if pg.rank() == 2:
        die()
    for bad in (0, 4, 1.5):
        with pytest.raises(pgsdk.UsageError, match="min_size"):
            pg.shrink(min_size=bad)
    with pytest.raises(pgsdk.PeerError, match="min_size=3 or more, with rank 2 gone"):
        pg.shrink(min_size=3)
    return pg.shrink()


def test_min_size_is_also_a_floor():
    results = run(ask_for_too_many, 3, check=False)
    assert survivors_of(results) == {0: [0, 1], 1: [0, 1]}


def shrink_late(store, rank, size):
    with pgsdk.ProcessGroup(store, rank, size) as pg:
        if rank == 0:
            with pytest.raises(pgsdk.DeadlineError, match="rank 1 had not called it"):
                pg.shrink(timeout=0.2)
            store.set("gave up", "")
            store.get("shrunk")
            with pytest.raises(pgsdk.AbortedError):
                pg.barrier()
        store.get("gave up")
        survivors = pg.shrink()
        store.set("shrunk", "")
        return survivors, sum_until_it_works(pg, 1)[0]


def test_a_shrink_that_timed_out_is_taken_up_again():
    assert launch(shrink_late, 2) == [([0, 1], 2)] * 2


def vote(pg):
    me = pg.rank()
    with pytest.raises(pgsdk.UsageError, match="True or False"):
        pg.agree("yes")

    async def awaited():
        return await pg.agree(True)

    works = [pg.agree(True), pg.agree(me != 1), pg.agree(True)]
    seen = [works[2].get_future().wait(), works[1].result(), works[0].result()]
    seen.append(asyncio.run(awaited()))
    if me == 0:
        pg.abort()
    seen += [pg.agree(True).result(), pg.agree(me != 2).result()]
    assert pg.shrink() == [0, 1, 2]
    if me == 0:
        die()
    seen.append(pg.agree(True).result())
    assert pg.errored().ranks == (0,)
    if me == 1:
        seen.append(pg.agree(True).result())  # The other's shrink is a no.
    return seen, pg.shrink()


def test_agree_on_sound_and_failed_groups():
    results = survivors_of(run(vote, 3, check=False))
    common = [True, False, True, True, True, False, True]
    assert results == {1: ([*common, False], [1, 2]), 2: (common, [1, 2])}


def abort_a_vote(store, rank, size):
    with pgsdk.ProcessGroup(store, rank, size) as pg:
        if rank == 0:
            work = pg.agree(True)
            threading.Thread(target=pg.abort).start()
            with pytest.raises(pgsdk.AbortedError):
                work.wait()
            store.set("woken", "")
        return store.get("woken")


def test_abort_wakes_a_vote():
    assert launch(abort_a_vote, 2) == [b"", b""]


def fail_halfway(pg):
    wide = torch.arange(8_000_000, dtype=torch.float32).reshape(-1, 2)
    tensors = [wide[:, 0], torch.arange(4_000_000), torch.ones(5, dtype=torch.bfloat16)]
    originals = [tensor.clone() for tensor in (wide, *tensors[1:])]
    caught_halfway = False
    while not caught_halfway:
        work = pg.allreduce(tensors, restore=True)
        while pg.rank() == 0 and not work.is_completed():
            if wide[1, 0] != 2:
                pg.abort()
        try:
            work.wait()
            for tensor, original in zip((wide, *tensors[1:]), originals, strict=True):
                tensor.copy_(original)
        except pgsdk.AbortedError:
            caught_halfway = True
        caught_halfway = pg.agree(caught_halfway).result()
        pg.shrink()
        assert all(map(torch.equal, (wide, *tensors[1:]), originals))
    pg.allreduce(tensors, restore=True).wait()
    return wide[1].tolist(), tensors[1][-1].item()


def test_restore_undoes_a_half_written_result():
    assert run(fail_halfway, 2) == [([4, 3], 7_999_998)] * 2


def shrink_with_mail_under_way(pg):
    peer = 1 - pg.rank()
    stale = [pg.send(torch.full((size,), -1.0), peer) for size in (1, 1000, 1_000_000)]
    pg.agree(True).wait()
    pg.shrink()
    assert isinstance(stale[-1].exception(), pgsdk.AbortedError)
    fresh = torch.zeros(1)
    pg.send(torch.ones(1), peer)
    pg.recv(fresh, peer).wait()
    return fresh.item()


def test_sends_from_before_a_shrink_are_never_received():
    assert run(shrink_with_mail_under_way, 2) == [1, 1]
