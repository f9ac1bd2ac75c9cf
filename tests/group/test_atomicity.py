"""A call that makes or changes a group happens wholly or not at all, wherever it is cut short."""

import contextlib
import gc
import itertools
import os
import random
import signal
import threading
from unittest import mock

import pytest
import torch
from support.harness import (
    CLAIM,
    PROMPT,
    assert_works,
    background,
    fails,
    form,
    interrupted,
    running,
    until,
)
from support.injection import at_each_step
from support.training import batch, mlp, weights, wrapped
from torch.distributed.optim import ZeroRedundancyOptimizer

import pgsdk
from pgsdk._torch_compat import replicas
from pgsdk._torch_compat.adapter import TorchAdapter
from pgsdk.testing import run


@pytest.fixture(
    params=[7, pytest.param(1, marks=pytest.mark.slow)], ids=["some steps", "all steps"]
)
def stride(request):
    return request.param


def together(function, *each):
    futures = [background(function, *arguments) for arguments in zip(*each, strict=True)]
    return [future.result(PROMPT) for future in futures]


@contextlib.contextmanager
def ranks(size):
    groups = form([pgsdk.MemoryStore()] * size, timeout=PROMPT)
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(pg) for pg in groups]


def assert_paired(own, theirs):
    """Each group of one rank is the same group as the other rank's in that place."""
    works = [
        (pg.allreduce(torch.tensor(10**place)), 2 * 10**place)
        for groups in (own, theirs)
        for place, pg in enumerate(groups)
    ]
    assert [work.result()[0].item() for work, _ in works] == [total for _, total in works]


@pytest.mark.parametrize(
    "make",
    [lambda pg: pg.subgroup([1, 0]), lambda pg: pg.split(0), lambda pg: pg.grid(a=2, b=1)],
    ids=["subgroup", "split", "grid"],
)
def test_a_failed_call_for_a_subgroup_does_not_count(make, stride):
    def pairs(*made):
        return [each["a"] if isinstance(each, dict) else each for each in made]

    def trial(step):
        theirs = background(lambda: pairs(make(peer), make(peer)))
        own = pairs(step.run(make, pg) or make(pg), make(pg))
        assert_paired(own, theirs.result(PROMPT))
        together(pgsdk.ProcessGroup.close, own + theirs.result())

    with ranks(2) as (pg, peer):
        at_each_step(trial, stride)


def interrupted_at_random(pg):
    """A real signal can also land inside the standard library."""
    rng, armed = random.Random(pg.rank()), []

    def interrupt(*_):
        if armed:
            raise armed.pop()

    signal.signal(signal.SIGALRM, interrupt)
    for turn in range(300):
        made = None
        while made is None:
            try:
                armed.append(KeyboardInterrupt())
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
                made = pg.subgroup([0, 1]) if turn % 2 else pg.split(0)
                armed.clear()
            except KeyboardInterrupt:
                pass
        with made:
            assert made.allreduce(torch.tensor(turn), timeout=PROMPT).result()[0] == 2 * turn


def test_subgroups_stay_paired_under_real_interrupts():
    run(interrupted_at_random, 2)


def test_a_failed_device_mesh_can_be_made_again(stride):
    def trial(step):
        with root.subgroup([0, 1]) as pg, other.subgroup([0, 1]) as peer:
            theirs = peer.device_mesh(a=2, b=1)
            own = step.run(pg.device_mesh, a=2, b=1) or pg.device_mesh(a=2, b=1)
            assert_paired([own.get_group("a")], [theirs.get_group("a")])
            assert_works(own.get_group("b"))

    with ranks(2) as (root, other):
        at_each_step(trial, stride**2 // 2 + 1)  # It has several times the steps of the others.


def test_a_failed_subgroup_with_a_listener_loses_no_event(tmp_path, monkeypatch, stride):
    def trial(step):
        with step.run(pg.subgroup, [0]) or pg.subgroup([0]) as subgroup:
            assert_works(subgroup)
        until(lambda: "pgsdk-hooks" not in [thread.name for thread in threading.enumerate()])
        (trace,) = tmp_path.iterdir()
        trace.unlink()

    with ranks(1) as (pg,):
        monkeypatch.setenv("PGSDK_TRACE_DIR", str(tmp_path))
        at_each_step(trial, stride)


def test_a_split_that_was_cut_short_must_be_repeated_as_it_was():
    with ranks(2) as (pg, peer):
        with interrupted():
            pg.split(0)
        with peer.split(0) as theirs:
            with fails(pgsdk.UsageError, "same color"):
                pg.split(1)
            with pg.split(0) as own:
                assert_paired([own], [theirs])


def test_threads_that_make_equal_subgroups_at_once_get_one_each():
    with ranks(2) as (pg, peer):
        own = together(lambda _: [pg.subgroup([0, 1]) for _ in range(5)], range(4))
        groups = [*itertools.chain(*own), *(peer.subgroup([0, 1]) for _ in range(20))]
        works = [each.allreduce(torch.ones(1)) for each in groups]
        assert all(work.result()[0] == 2 for work in works)
        together(pgsdk.ProcessGroup.close, groups)


def test_a_failed_constructor_leaves_nothing_behind(stride):
    def trial(step):
        if (pg := step.run(pgsdk.ProcessGroup, store, 0, 1)) is not None:
            pg.close()
        assert store.num_keys() == 0
        until(lambda: len(os.listdir("/proc/self/task")) <= threads)

    store = pgsdk.MemoryStore()
    with ranks(1):  # It keeps torch's functions wrapped, so that every trial has the same steps.
        gc.collect()
        threads = len(os.listdir("/proc/self/task"))
        at_each_step(trial, stride)


def test_a_failed_shrink_is_whole_or_not_begun_and_its_retry_gives_the_same_survivors(stride):
    def trial(step):
        leaver, pg, peer = (root.subgroup(range(3)) for root in roots)
        with pg, peer:
            together(pgsdk.ProcessGroup.barrier, [leaver, pg, peer])
            ddp, mesh, name = wrapped(pg, init_sync=False), pg.device_mesh(), pg.group_name
            leaver.close()
            theirs = background(peer.shrink)
            survivors = step.run(pg.shrink)
            assert (pg.rank(), pg.size(), pg.parent_ranks) in ((1, 3, [0, 1, 2]), (0, 2, [1, 2]))
            assert f"rank {pg.rank()} of {pg.size()}" in repr(pg)
            if pg.size() == 2:
                assert pg.group_name != name
                for use in (lambda: ddp(batch(0)), mesh.get_group):
                    with fails(pgsdk.UsageError, "changed"):
                        use()
            assert (survivors or pg.shrink()) == theirs.result(PROMPT) == [1, 2]
            with pg.subgroup([0, 1]) as own, peer.subgroup([0, 1]) as other:
                assert_paired([pg, own], [peer, other])

    with ranks(3) as roots:
        at_each_step(trial, stride)


def test_a_failed_shrink_of_a_root_group_keeps_its_prefix(stride):
    def trial(step):
        store = pgsdk.MemoryStore()
        leaver, pg = form([store] * 2, timeout=PROMPT)
        with pg:
            leaver.close()
            assert (step.run(pg.shrink) or pg.shrink()) == [1]
            assert_works(pg)
            until(lambda: store.check([CLAIM]))

    at_each_step(trial, stride)


def test_a_second_thread_cannot_shrink_meanwhile():
    with ranks(2) as (pg, peer):
        first = background(pg.shrink)
        until(pg.errored)
        with fails(pgsdk.UsageError, "under way"):
            pg.shrink()
        assert peer.shrink() == first.result(PROMPT) == [0, 1]


def test_a_mesh_that_is_made_during_a_change_never_outlives_its_members():
    made, on_leave = [], TorchAdapter.on_leave

    def leaving(adapter, old):
        on_leave(adapter, old)
        made.append(background(adapter.mesh_group))
        until(lambda: made[0].done() or running(TorchAdapter.mesh_group))

    with ranks(1) as (pg,), mock.patch.object(TorchAdapter, "on_leave", leaving):
        pg.reconfigure(pgsdk.MemoryStore().prefix("new"), 0, 1)
        assert '"new.mesh' in repr(made[0].result(PROMPT))


def test_a_failed_reconfigure_leaves_the_group_failed_or_else_whole(stride):
    def trial(step):
        before, after = pgsdk.MemoryStore(), pgsdk.MemoryStore()
        with pgsdk.ProcessGroup(before.prefix("before"), 0, 1) as pg:
            mesh = pg.device_mesh()
            step.run(pg.reconfigure, after.prefix("after"), 0, 1)
            moved = '"after"' in repr(pg)
            if pg.errored() is None:
                assert_works(pg)
                assert (before if not moved else after).num_keys() == 1
                assert moved or mesh.get_group().errored() is None
            else:
                assert after.num_keys() == 0
            if moved:
                with fails(pgsdk.UsageError, "changed its members"):
                    mesh.get_group()
            pg.reconfigure(after.prefix("after"), 0, 1)
            assert_works(pg)
            assert len(pg.records()) == 1
        until(lambda: before.num_keys() == after.num_keys() == 0)

    at_each_step(trial, stride)


def test_a_failed_close_closes_all_or_nothing(stride):
    def trial(step):
        store = pgsdk.MemoryStore()
        with pgsdk.ProcessGroup(store, 0, 1) as pg:
            both = pg, pg.device_mesh().get_group()
            step.run(pg.close)
            for each in both:
                with contextlib.nullcontext() if store.num_keys() else fails(pgsdk.ClosedError):
                    assert_works(each)

    at_each_step(trial, stride)


def test_a_failed_resync_changes_every_rank_or_none(stride):
    def parts_on(pg):
        ddp = wrapped(pg, init_sync=False)
        zero = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, process_group=pg)
        return ddp, zero, mlp(pg.rank())

    def attempt(pg, parts):
        with contextlib.suppress(pgsdk.AbortedError):
            pg.resync(*parts)

    def trial(step):
        with root.subgroup([0, 1]) as peer, other.subgroup([0, 1]) as pg:
            their_parts, parts = parts_on(peer), parts_on(pg)
            together(pgsdk.ProcessGroup.shrink, [peer, pg])
            theirs = background(attempt, peer, their_parts)
            step.run(pg.resync, *parts)
            if not theirs.done() and pg.errored() is None and not pg._adapter.resyncs:
                pg.resync(*parts)  # It had not begun.
            theirs.result(PROMPT)
            taken = torch.equal(weights(parts[0]), weights(mlp(0)))
            for model in parts[0], parts[2]:
                assert torch.equal(weights(model), weights(mlp(0 if taken else 1)))
            for ddp, zero, _ in parts, their_parts:
                assert [part in replicas._outdated for part in (ddp, zero)] == [not taken] * 2

    with ranks(2) as (root, other):
        at_each_step(trial, stride)
