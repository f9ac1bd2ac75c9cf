"""Ctrl-C, exit, garbage collection and fork, at awkward moments."""

import concurrent.futures
import gc
import os
import random
import signal
import sys
import threading

import pytest
import torch
from support.harness import (
    CLAIM,
    LARGE,
    PROMPT,
    TIMEOUT,
    assert_works,
    background,
    claim_in,
    fails,
    form,
    group,
    in_child,
    interrupted,
    meet,
    python,
    running,
    shared_segments,
    started,
    until,
)

import pgsdk
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.leader import Leader
from pgsdk.testing import launch


def ctrl_c_in_waits(store, rank, size):
    with group(store, rank, size) as pg:
        if rank == 1:
            store.wait(["interrupted"])
        works = [pg.allreduce(torch.ones(3)), pg.recv(torch.zeros(LARGE), 1 - rank)]
        works.append(pg.send(torch.full((LARGE,), 2.0), 1 - rank))
        if rank == 0:
            for wait in (works[0].wait, works[1].result, lambda: works[2].wait(60)):
                with interrupted():
                    wait()
            assert not any(work.is_completed() for work in works)
            store.set("interrupted", "")
        assert all(work.result()[0].eq(2).all() for work in works[:2])
        if rank == 0:
            pg.barrier()
            with interrupted(lambda: pg._lifetime.context.released):
                pg.close()
        error = until(pg.errored)
        assert isinstance(error, pgsdk.AbortedError) and error.ranks == (0,)


def test_ctrl_c_leaves_work_pending_and_cuts_close_short(transport):
    launch(ctrl_c_in_waits, 2)


def test_one_ctrl_c_ends_a_close_that_is_still_freeing_its_prefix(monkeypatch):
    store, thaw = pgsdk.MemoryStore(), threading.Event()
    pg, peer = form([store, store])
    work = pg.barrier()
    monkeypatch.setattr("pgsdk._rendezvous.claims._RELEASE_SECONDS", TIMEOUT)
    monkeypatch.setattr(ClaimKey, "_swap", lambda *_: thaw.wait(TIMEOUT) and b"")
    with peer:
        with interrupted(lambda: running(ClaimKey.release)):
            pg.close()
        thaw.set()
        assert isinstance(work.exception(), pgsdk.AbortedError)


def ctrl_c_in_rendezvous(store, rank, size):
    if rank == 1:
        claim_in(store.prefix("g"))
    with interrupted(lambda: rank == 1 or (store.check(["left/1"]) and running(Leader._gather))):
        group(store, rank, 3)
    meet(store, "left", rank, size)
    assert not store.prefix("g").check([CLAIM])
    meet(store, "checked", rank, size)
    with group(store, rank, size) as pg:
        assert_works(pg)


def test_ctrl_c_in_a_rendezvous_frees_the_prefix(transport):
    launch(ctrl_c_in_rendezvous, 2)


class StuckStore(torch.distributed.Store):
    """One of its methods blocks until `unblock` is set."""

    def __init__(self, inner, stuck):
        super().__init__()
        self.inner, self.stuck = inner, stuck
        self.called, self.unblock, self.answered = (threading.Event() for _ in range(3))

    def forward(self, method, *args):
        if method != self.stuck:
            return getattr(self.inner, method)(*args)
        self.called.set()
        self.unblock.wait()
        answer = getattr(self.inner, method)(*args)
        self.answered.set()
        return answer

    def compare_set(self, *args):
        return self.forward("compare_set", *args)

    def delete_key(self, key):
        return self.forward("delete_key", key)


def ctrl_c_in_the_store(store, rank, size):
    stuck = StuckStore(store, "compare_set")
    with interrupted(stuck.called.is_set):
        pgsdk.ProcessGroup(stuck, 0, 1)
    stuck.unblock.set()
    assert stuck.answered.wait(PROMPT)
    with pgsdk.ProcessGroup(store, 0, 1) as pg:
        assert_works(pg)


def test_ctrl_c_is_answered_while_a_foreign_store_blocks():
    launch(ctrl_c_in_the_store, 1)


def ctrl_c_at_random(store, rank, size):
    rng, pressed = random.Random(0), 0
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(300):
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 4e-3))
            with group(store, 0, 1) as pg:
                assert_works(pg)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            pressed += 1
        pg = None
        gc.collect(1)
    gc.collect()
    with group(store, 0, 1) as pg:
        assert_works(pg)
    assert pressed


def test_ctrl_c_at_any_moment_leaves_the_prefix_free():
    launch(ctrl_c_at_random, 1)


# One interpreter imports torch, then forks a pair of ranks for each way to exit. Each rank runs
# the interpreter's whole shutdown.
EXITS = """
import os, signal, sys, threading, time, torch, pgsdk
pgsdk.ProcessGroup
torch.set_num_threads(1)

def spin(pg):
    while True:
        pg.allreduce(torch.ones(100_000)).get_future().then(lambda f: f.value()).wait()

def quietly(function, *args):
    def main():
        try:
            function(*args)
        except RuntimeError:
            pass
    threading.Thread(target=main, daemon=True).start()

def main(way, rank):
    global pg
    store = pgsdk.TCPStore("127.0.0.1", int(sys.argv[1])).prefix(way)
    if way == "forming":
        quietly(pgsdk.ProcessGroup, store.prefix("g"), rank, 3)
        return store.prefix("g").wait(["pgsdk.claim"])
    pg = pgsdk.ProcessGroup(store, rank, 2, timeout=60)
    pg.barrier().wait()
    if way == "unsent":
        if rank == 0:
            pg.send(torch.ones(1 << 20), 1)
        else:
            assert pg.recv(torch.zeros(1 << 20), 0).result()[0].all()
    elif way == "in flight":
        for _ in range(20):
            pg.allreduce(torch.ones(1 << 18)).get_future().then(lambda _: time.sleep(0.001))
    elif way == "stuck":
        work = pg.send(torch.ones(1 << 20), 1) if rank == 0 else pg.recv(torch.ones(1), 0, tag=1)
        quietly(work.wait)
        if rank == 1:
            while not work.is_completed():
                time.sleep(0.01)
    elif way == "threads":
        quietly(spin, pg)
        time.sleep(0.05)
    elif way == "collected":
        pg.allreduce(torch.ones(1 << 20))
        del pg
    elif way == "child":
        if (pid := os.fork()) == 0:
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0 and pg.allreduce(torch.ones(1)).result()[0] == 2

pids = {}
for way in ("idle", "unsent", "in flight", "stuck", "threads", "collected", "child", "forming"):
    for rank in range(2):
        if (pid := os.fork()) == 0:
            signal.alarm(50)
            main(way, rank)
            sys.exit()
        pids[pid] = way
    for pid in list(pids)[-2:]:
        if status := os.waitpid(pid, 0)[1]:
            print(way, "ended with", os.waitstatus_to_exitcode(status))
"""


def test_exit_is_clean_without_close_whatever_is_going_on(transport, tcp):
    with started(
        sys.executable, "-W", "ignore::DeprecationWarning", "-c", EXITS, tcp.port
    ) as ranks:
        assert ranks.communicate(timeout=150) == ("", "")
    assert ranks.returncode == 0
    assert [way for way in ("idle", "stuck", "collected") if tcp.prefix(way).check([CLAIM])] == []


def collected(store, rank, size):
    for turn in range(10):
        pg, tensor = group(store, rank, size), torch.ones(LARGE)
        pg.cycle = pg if turn % 2 else None
        if rank == 1:
            store.wait([f"dropped {turn}"])
        work = pg.allreduce(tensor)
        del pg
        if turn % 2:
            gc.collect()
        store.set(f"dropped {turn}", "")
        assert work.wait() and tensor.eq(2).all()
    until(lambda: not shared_segments())


def test_a_collected_group_frees_its_prefix_and_lets_its_work_end(transport):
    launch(collected, 2)


def used_in_a_child(store, rank, size):
    def child():
        for call in (pg.barrier, work.wait, work.is_completed, work.get_future, pg.abort):
            with fails(pgsdk.UsageError, "forked child"):
                call()
        pg.close()
        assert not shared_segments()
        with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as own:
            assert_works(own)
        return True

    with group(store, rank, size) as pg:
        work = pg.recv(torch.zeros(1), 1 - rank)
        assert in_child(child)
        meet(store, "forked", rank, size)
        assert store.prefix("g").check([CLAIM])
        pg.send(torch.ones(1), 1 - rank)
        assert work.result()[0] == 1
        assert_works(pg)


def test_a_forked_child_is_refused_and_cannot_harm_the_group(transport):
    launch(used_in_a_child, 2)


def forking_meanwhile(store, rank, size):
    def churn():
        for _ in range(25):
            with group(store, rank, size) as pg:
                assert pg.allreduce(torch.ones(50_000)).get_future().wait()[0].eq(2).all()

    def child():
        with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg:
            assert_works(pg)
        return len(shared_segments())

    # torch sets each kernel up on first use, under a lock that a child would inherit for good.
    assert torch.ones(50_000).eq(1).all() and torch.full((5,), 1).tolist()
    churning = background(churn)
    while not churning.done():
        assert in_child(child) == 0
    churning.result()


def test_fork_while_another_thread_forms_uses_and_closes_groups(transport):
    launch(forking_meanwhile, 2)


def test_a_first_group_imports_nothing_whose_lock_a_child_could_inherit():
    code = """
import sys, torch
from pgsdk import ProcessGroup, TCPStore
before = set(sys.modules)
with ProcessGroup(TCPStore("localhost", 0, is_server=True), 0, 1) as pg:
    pg.allreduce(torch.ones(3)).get_future().wait()
print(sorted(set(sys.modules) - before))
"""
    assert python(code).strip() == "[]"


BESIDE_THE_FIRST_GROUP = """
import os, sys, threading, pgsdk
from torch._library import opaque_object

def make():
    pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1).close()

def slowly(*args, register=opaque_object.register_opaque_type, **kwargs):
    if not inside.is_set():
        inside.set()
        made.wait(0.5)  # The second group must wait for the first, so this runs out.
    register(*args, **kwargs)

inside, made = threading.Event(), threading.Event()
opaque_object.register_opaque_type = slowly
threading.Thread(target=make).start()
assert inside.wait(60)
if sys.argv[1] == "thread" or os.fork() == 0:
    make()
    print("made", flush=True)
    os._exit(0)
made.set()
os.wait()
"""


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="torch registers the type as it loads")
@pytest.mark.parametrize("where", ["thread", "child"])
def test_a_group_can_be_made_while_the_first_one_registers_with_torch(where):
    assert python(BESIDE_THE_FIRST_GROUP, where).strip() == "made"


def closed_from_all_sides(store, rank, size):
    for turn in range(30):
        pg, peer = group(store, rank, size), 1 - rank
        if rank == 0:  # After its abort, the other's calls would be refused.
            store.wait([f"issued {turn}"])
        works = [pg.send(torch.ones(100_000), peer), pg.recv(torch.zeros(100_000), peer)]
        works.append(pg.allreduce(torch.ones(100_000)))
        if rank == 1:
            store.set(f"issued {turn}", "")
        calls = [pg.close, pg.close, pg.errored, *(work.wait for work in works)]
        aborts = [pg.abort] if turn % 2 and rank == 0 else []
        for future in [background(call) for call in calls + aborts]:
            error = future.exception(PROMPT)
            assert error is None or (turn % 2 and isinstance(error, pgsdk.AbortedError)), error
        assert turn % 2 or works[1].result()[0].all()
        meet(store, str(turn), rank, size)


def test_close_abort_and_wait_may_race(transport):
    launch(closed_from_all_sides, 2)


def ended_by_a_signal_handler(store, rank, size):
    pg = group(store, rank, size)
    if rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: (pg.abort(), pg.close()))
        work = pg.barrier()
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with fails(pgsdk.AbortedError, ranks=[0]):
            work.wait()
    assert until(pg.errored).ranks == (0,)
    pg.close()


def test_a_signal_handler_may_end_the_group_that_is_being_waited_on(transport):
    launch(ended_by_a_signal_handler, 2)


def ctrl_c_while_releasing(store, rank, size):
    """The old group's delete is still on its way when Ctrl-C ends `close`."""
    slow = StuckStore(store, "delete_key")
    pg = pgsdk.ProcessGroup(slow, 0, 1)
    with interrupted(slow.called.is_set):
        pg.close()
    successor = background(pgsdk.ProcessGroup, store, 0, 1)
    concurrent.futures.wait([successor], 0.3)  # It may form now, or wait for the delete.
    slow.unblock.set()
    assert slow.answered.wait(PROMPT)
    with successor.result():
        assert store.check([CLAIM]), "the late delete took the successor's claim"


def shrink_while_a_leaver_releases(store, rank, size):
    slow = StuckStore(store, "delete_key")
    pg = pgsdk.ProcessGroup(slow if rank == 0 else store, rank, size)
    assert_works(pg)
    if rank == 0:
        pg.close()  # It gives up on its delete, which stays under way.
        store.wait(["shrunk"])
        slow.unblock.set()
        assert slow.answered.wait(PROMPT)
        return store.set("deleted", "")
    with pg:
        with fails(pgsdk.PeerError):
            pg.barrier().wait()
        assert pg.shrink() == [1]
        store.set("shrunk", "")
        store.wait(["deleted"])
        until(lambda: store.check([CLAIM]))
        with fails(pgsdk.PrefixInUseError, f"pid {os.getpid()}"):
            pgsdk.ProcessGroup(store, 0, 1)


def test_survivors_keep_their_prefix_if_a_leaver_s_release_lands_after_their_shrink():
    launch(shrink_while_a_leaver_releases, 2)


def test_a_release_that_was_cut_short_cannot_free_its_successor_s_prefix():
    launch(ctrl_c_while_releasing, 1)
