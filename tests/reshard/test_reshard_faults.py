"""reshard when ranks die, freeze, run late or give up."""

import collections
import gc
import itertools
import os
import signal
import sys
import threading
import weakref

import pytest
import torch
from support.harness import (
    LARGE,
    TIMEOUT,
    assert_works,
    descriptors,
    die,
    fails,
    group,
    interrupted,
    launch_with_deaths,
    meet,
    python,
    until,
)
from support.injection import at_each_step

import pgsdk
from pgsdk import TensorSlice
from pgsdk._reshard import protocol, transfer
from pgsdk.testing import launch, run

SIDE = 210  # Each rank's part is too large to be sent before its recv is posted.


def transposition(rank):
    """Each of three ranks has rows, and wants columns in another dtype, and a plain value."""
    start, shape = rank * SIDE // 3, (SIDE, SIDE)
    own, columns = torch.ones(SIDE // 3, SIDE), torch.zeros(SIDE, SIDE // 3, dtype=torch.float64)
    source = {"w": TensorSlice(own, (start, 0), shape), f"version {rank}": 1}
    return source, {"w": TensorSlice(columns, (0, start), shape), f"version {(rank + 1) % 3}": 0}


def values_in(target):
    columns, version = target.values()
    return {*columns.tensor.unique().tolist(), version}


def die_at_line(number):
    """Kills this process once its reshard has run that many lines of the protocol."""
    left, files, run_reshard = (
        itertools.count(number, -1),
        (protocol, transfer),
        protocol.Reshard.run,
    )

    def trace(frame, event, _):
        if frame.f_code.co_filename not in [module.__file__ for module in files]:
            return None
        if event == "line" and next(left) == 0:
            die()
        return trace

    def traced(*arguments):
        sys.settrace(trace)
        run_reshard(*arguments)

    protocol.Reshard.run = traced


def be_killed_at_each_line(store, rank, stride):
    """A child takes this rank's place each time, until one lives to the end."""
    for line in itertools.count(0, stride):
        if (pid := os.fork()) == 0:
            try:
                die_at_line(line)
                with (
                    pgsdk.TCPStore("127.0.0.1", store.port) as own,
                    group(own, rank, 3, str(line)) as pg,
                ):
                    own.wait([f"{line} formed/{r}" for r in range(3) if r != rank])
                    pg.reshard(*transposition(rank), atomic=True).wait()
                os._exit(0)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        store.set(f"{line} code", str(code))
        if code != -signal.SIGKILL:
            assert code == 0
            return None


def survive_each_kill(store, rank, size, victim, stride):
    if rank == victim:
        return be_killed_at_each_line(store, rank, stride)
    outcomes = []
    for line in itertools.count(0, stride):
        with group(store, rank, size, str(line)) as pg:
            store.set(f"{line} formed/{rank}", "")
            source, target = transposition(rank)
            work = pg.reshard(source, target, atomic=True)
            try:
                outcomes.append(work.wait())
            except pgsdk.PeerError as error:
                assert error.ranks == (victim,), f"line {line}: {error}"
                outcomes.append(False)
            assert values_in(target) == {outcomes[-1]}, f"line {line}"
            if store.get(f"{line} code") != b"-9":
                return outcomes
            pg.shrink()
            assert pg.reshard({pg.rank(): 1}, {1 - pg.rank(): 0}, atomic=True).wait()


@pytest.mark.parametrize(
    ("transport", "victim", "stride"),
    [
        ("shm", 0, 7),
        *(pytest.param(t, r, 1, marks=pytest.mark.slow) for t in ("shm", "tcp") for r in (0, 2)),
    ],
    indirect=["transport"],
)
def test_a_kill_at_any_line_leaves_all_survivors_old_or_all_new(transport, victim, stride):
    first, second = filter(None, launch(survive_each_kill, 3, args=(victim, stride), timeout=170))
    assert first == second
    counts = collections.Counter(first[:-1])
    assert counts[False] > 100 // stride and counts[True] > 0, counts


def die_in_the_middle(store, rank, size):
    with group(store, rank, size) as pg:
        if rank == 0:
            transfer.Transfer._finish_oldest = lambda _: die()
        own = torch.full((16 * LARGE,), float(rank == 0))
        with fails(pgsdk.PeerError, "rank 0", ranks=[0]):
            pg.reshard(*({"w": own}, None)[:: -1 if rank else 1]).wait()
        assert pg.errored().ranks == (0,)
        own.fill_(5)
        pg.shrink()
        assert_works(pg)
        assert own.min() == own.max() == 5


def test_a_death_is_named_and_the_target_is_left_alone_afterwards(transport):
    launch_with_deaths(die_in_the_middle, 3, [0])


def stop_at(monkeypatch, owner, name, rank, action):
    """Makes that rank's thread call `action` on its way into a method."""
    method = getattr(owner, name)

    def stopping(self, *arguments):
        if (getattr(self, "group", None) or self._group).rank() == rank:
            action()
        return method(self, *arguments)

    monkeypatch.setattr(owner, name, stopping)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_rank_that_cannot_go_on_says_why_to_the_others(monkeypatch, atomic):
    stop_at(monkeypatch, transfer.Transfer, "run", 1, lambda: bytearray(1 << 60))

    def work(pg):
        source, target = transposition(pg.rank())
        with (
            fails(MemoryError)
            if pg.rank() == 1
            else fails(pgsdk.PeerError, "MemoryError", ranks=[1])
        ):
            pg.reshard(source, target, atomic=atomic).wait()
        assert not atomic or values_in(target) == {0}
        assert pg.shrink() == [0, 1, 2]

    run(work, 3, threads=True)


@pytest.mark.parametrize("how", ["abort", "shrink", "wait"])
@pytest.mark.parametrize("when", ["before the barrier", "in the vote"])
def test_giving_up_on_one_rank_cannot_split_an_atomic_reshard(monkeypatch, when, how):
    """Rank 0 gives up while rank 1 is held back. In the vote, rank 0 has already said yes."""
    held, given_up, agree = threading.Barrier(3), threading.Event(), pgsdk.ProcessGroup.agree

    def hold():
        held.wait(TIMEOUT)
        assert given_up.wait(TIMEOUT)

    def voting(pg, *arguments):
        if pg.rank() == 1:
            hold()
        vote = agree(pg, *arguments)
        if pg.rank() == 2:
            held.wait(TIMEOUT)
        return vote

    if when == "in the vote":
        monkeypatch.setattr(pgsdk.ProcessGroup, "agree", voting)
    else:
        stop_at(monkeypatch, protocol.Reshard, "_vote", 1, hold)
        stop_at(monkeypatch, protocol.Reshard, "_vote", 2, lambda: held.wait(TIMEOUT))

    def work(pg):
        source, target = transposition(pg.rank())
        pending = pg.reshard(source, target, atomic=True)
        if pg.rank() == 0:
            held.wait(TIMEOUT)
            own = pg._resharder._channel.subgroup
            until(
                lambda: own.records()[-1].name == ("agree" if when == "in the vote" else "barrier")
            )
            own.on_failure(lambda _: given_up.set())
            try:
                {"abort": pg.abort, "shrink": pg.shrink, "wait": lambda: pending.wait(0.01)}[how]()
            except pgsdk.DeadlineError:
                assert how == "wait"
        until(pending.is_completed)
        if how == "shrink" and pg.rank() > 0:
            pg.shrink()
        return pending.is_success(), values_in(target)

    new = when == "in the vote"
    assert run(work, 3, threads=True) == [(new, {new})] * 3


def test_a_rank_that_never_calls_it_or_sends_nothing_is_named(monkeypatch):
    ended = threading.Barrier(2)

    def absent(pg):
        if pg.rank() == 0:
            with fails(pgsdk.DeadlineError, "reshard()", "rank 1", ranks=[1]):
                pg.reshard(None, None, atomic=True, timeout=0.1).wait()
            pg.close()  # It must not wait for rank 1's vote.
        ended.wait(TIMEOUT)

    def stuck(pg):
        sides = {"w": torch.ones(1)}, None
        pg.reshard(*sides[:: 1 if pg.rank() else -1]).wait()
        meet(store, "planned", pg.rank(), 2)
        if pg.rank() == 0:
            stop_at(monkeypatch, transfer.Transfer, "run", 1, lambda: ended.wait(TIMEOUT))
            # However slow the earlier stages are, the time runs out in the transfer.
            stop_at(monkeypatch, transfer.Transfer, "run", 0, lambda: pending[0].append(0.05))
            monkeypatch.setattr(
                protocol.Reshard, "_remaining", lambda s: pending[s.group.rank()][-1]
            )
        meet(store, "patched", pg.rank(), 2)
        with fails(pgsdk.DeadlineError, "waiting for rank 1", ranks=[1]):
            try:
                pg.reshard(*sides[:: 1 if pg.rank() else -1]).wait()
            finally:
                if pg.rank() == 0:
                    ended.wait(TIMEOUT)
        assert isinstance(pg.errored(), pgsdk.DeadlineError)

    store, pending = pgsdk.MemoryStore(), ([TIMEOUT], [TIMEOUT])
    run(absent, 2, threads=True)
    run(stuck, 2, threads=True)


def freeze_before_the_barrier(store, rank, size):
    store.set(f"pid {rank}", str(os.getpid()))
    with group(store, rank, size, options={"heartbeat_timeout": 1}) as pg:
        if rank == 0:
            vote = protocol.Reshard._vote
            protocol.Reshard._vote = lambda s: signal.raise_signal(signal.SIGSTOP) or vote(s)
        source, target = transposition(rank)
        with fails(pgsdk.Error, within=TIMEOUT):
            pg.reshard(source, target, atomic=True).wait()
        if rank > 0:
            meet(store, "failed", rank, [1, 2])
            os.kill(int(store.get("pid 0")), signal.SIGCONT)
        meet(store, "ended", rank, size)
        return values_in(target)


@pytest.mark.slow
def test_a_frozen_rank_does_not_take_what_the_others_gave_up():
    assert launch(freeze_before_the_barrier, 3) == [{0}] * 3


def interrupt_the_wait(store, rank, size):
    with group(store, rank, size) as pg:
        source, target = transposition(rank)
        if rank > 0:
            store.get("interrupted")
        work = pg.reshard(source, target, atomic=True)
        if rank == 0:
            with interrupted():
                work.wait()
            store.set("interrupted", "")
        return work.wait(), values_in(target)


def test_after_ctrl_c_in_the_wait_the_reshard_goes_on():
    assert launch(interrupt_the_wait, 3) == [(True, {1})] * 3


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_after_ctrl_c_in_the_call_the_reshard_runs_or_fails_or_was_never_issued(stride):
    def trial(step):
        with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1, timeout=5) as pg:
            target = {"w": torch.zeros(1)}
            step.run(pg.reshard, {"w": torch.ones(1)}, target, atomic=True)
            issued = len(pg.records()) > 0
            if pg.errored() is None:
                pg.barrier().wait()
                assert target["w"] == issued
            else:
                assert issued and target["w"] == 0
                pg.shrink()
            assert pg.reshard({"w": torch.full((1,), 2.0)}, target).result()["w"] == 2

    at_each_step(trial, stride)


def test_it_keeps_no_tensor_and_leaves_nothing_open():
    gc.collect()
    before = len(descriptors())
    pg, tensor = pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1), torch.zeros(3)
    pg.reshard({"w": torch.ones(3)}, {"w": tensor}).wait()
    with fails(pgsdk.MismatchError):
        pg.reshard(None, {"w": tensor}).wait()
    references = weakref.ref(tensor), weakref.ref(pg)
    del tensor
    until(lambda: gc.collect() >= 0 and references[0]() is None)
    del pg
    until(lambda: gc.collect() >= 0 and references[1]() is None and len(descriptors()) <= before)


@pytest.mark.slow
def test_a_process_exits_cleanly_with_a_reshard_pending():
    program = """
import torch, pgsdk
from support.harness import form
groups = form([pgsdk.MemoryStore()] * 2)
groups[0].reshard({"w": torch.ones(9)}, None, atomic=True)
print("issued")
"""
    assert python(program) == "issued\n"
