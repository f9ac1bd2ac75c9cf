"""What a training loop needs of Elastic: its batches, a way to leave, and a name for the run."""

import logging
import os
import signal
import threading

import pytest
import torch
from support.harness import CLAIM, TIMEOUT, background, die, fails, launch_with_deaths, until
from test_elastic_faults import FailingStore
from torch.utils.data import DataLoader

import pgsdk
from pgsdk.testing import launch

SAMPLES = 53


@pytest.mark.parametrize(("samples", "batch_size"), [(1, 1), (3, 8), (16, 4), (17, 4), (100, 99)])
def test_an_epoch_has_each_sample_once_in_batches_of_about_one_size(samples, batch_size):
    sampler = pgsdk.ElasticSampler(range(samples), batch_size, seed=-3)
    steps = [sampler.indices(number) for number in range(2 * len(sampler))]
    epochs = [
        [i for step in steps[at : at + len(sampler)] for i in step] for at in (0, len(sampler))
    ]
    assert [sorted(epoch) for epoch in epochs] == [list(range(samples))] * 2
    assert epochs[0] != epochs[1] or samples < 4
    assert max(map(len, steps)) <= min(batch_size, min(map(len, steps)) + 1)
    assert sampler.indices(0) == steps[0]
    assert pgsdk.ElasticSampler(range(samples), batch_size, shuffle=False).indices(0)[0] == 0


def tally(store, rank, size, persistent, sharded):
    """Counts how often each sample is used, while workers join, die and leave."""
    sampler = pgsdk.ElasticSampler(range(SAMPLES), 8)
    loader = DataLoader(
        range(SAMPLES),
        batch_sampler=sampler,
        num_workers=1,
        persistent_workers=persistent,
        multiprocessing_context="fork",
    )
    state, sizes = {"used": torch.zeros(SAMPLES, dtype=torch.float64)}, []
    store.wait([] if rank == 0 else ["started"])
    settings = {"state": state, "build": (lambda _: {}) if sharded else None, "timeout": TIMEOUT}
    with pgsdk.Elastic(store.prefix("job"), **settings) as job:
        signal.signal(signal.SIGTERM, lambda *_: job.leave())
        for step in job.steps(3 * len(sampler)):
            with step:
                batch, used = step.batch(loader), torch.zeros(SAMPLES, dtype=torch.float64)
                if step.number == 2:
                    store.set("started", "")
                    until(lambda: len(job._worker.server.waiting(0.01)) == 2, TIMEOUT)
                job.group.barrier().wait()  # All have begun this step before one of them dies.
                if (step.number, rank) == (9, 1):
                    die()
                if (step.number, rank) == (12, 2):
                    os.kill(os.getpid(), signal.SIGTERM)
                # What averaged gradients of a mean loss would give each sample, times the batch.
                used[batch] += sampler.weight(step) / len(batch) * len(sampler.indices(step.number))
                job.group.allreduce(used, "avg").wait()
            if step.committed:
                state["used"] += used
                sizes.append(step.size)
                if job.step % len(sampler) == 0:
                    assert state["used"].tolist() == pytest.approx(
                        [job.step / len(sampler)] * SAMPLES
                    )
        return sizes, job.is_member


@pytest.mark.parametrize(("persistent", "sharded"), [(False, False), (True, True)])
def test_each_sample_counts_once_an_epoch_through_any_change(persistent, sharded):
    (sizes, stayed), _, (_, left) = launch_with_deaths(tally, 3, [1], persistent, sharded)
    assert sizes == [1] * 3 + [3] * 6 + [2] * 4 + [1] * 8 and stayed and not left


def test_a_loader_keeps_loading_ahead_while_nothing_changes():
    class Noted(DataLoader):
        def __iter__(self):
            starts.append(step.number)
            return super().__iter__()

    starts, loader = [], Noted(range(4), batch_sampler=pgsdk.ElasticSampler(range(4), 2))
    with pgsdk.Elastic(pgsdk.MemoryStore()) as job:
        for step in job.steps(9):
            with step:
                assert step.batch(loader).tolist() == loader.batch_sampler.indices(step.number)
                if step.number == 5 and not step.members_changed:
                    job.group.abort()
    assert starts == [0, 5]


def test_misuse_of_the_sampler_is_refused():
    for arguments in [(iter([1]), 1), ([], 1), ([1], 0), ([1], 2.5)]:
        with fails(pgsdk.UsageError):
            pgsdk.ElasticSampler(*arguments)
    sampler = pgsdk.ElasticSampler(range(4), 1)
    with fails(pgsdk.UsageError, "step.batch(loader)"):
        next(iter(DataLoader(range(4), batch_sampler=sampler)))

    def work(store, rank, size, make_loader):
        with pgsdk.Elastic(store, min_size=2, timeout=TIMEOUT) as job:
            loader = make_loader(rank)
            for step in job.steps(2):
                with step:
                    step.batch(loader)

    def loader_with(batch_size, seed=0, **settings):
        own = pgsdk.ElasticSampler(range(4), batch_size, seed=seed)
        return DataLoader(range(4), batch_sampler=own, **settings)

    for make_loader, phrase in [
        (lambda _: DataLoader(range(4), sampler=sampler), "batch_sampler="),
        (lambda _: loader_with(2, in_order=False), "in_order"),
        (lambda _: loader_with(1), "leaves some of the 2 workers with none"),
        (lambda rank: loader_with(2, seed=rank), "seed 1>, so samples were missed"),
    ]:
        with fails(pgsdk.testing.RankError, phrase):
            launch(work, 2, args=(make_loader,), threads=True)


def train(store, stop, inside=lambda job, step: None, **settings):
    """The steps that it tried, and then the job's step and whether it is a member."""
    tries = []
    with pgsdk.Elastic(store, **{"timeout": TIMEOUT} | settings) as job:
        for step in job.steps(stop):
            with step:
                tries.append((step.number, step.members_changed))
                inside(job, step)
        return tries, job.step, job.is_member


def test_half_of_the_workers_leave_with_no_fault_and_no_store(transport, caplog):
    def inside(job, step):
        job._worker.sizes = range(1, job._worker.sizes.stop)
        store.down = step.number > 0
        if (step.number, step.rank) == (1, 0):
            job.leave()

    store = FailingStore()
    workers = [background(train, store, 4, inside, min_size=2) for _ in range(2)]
    left, stayed = sorted(worker.result(TIMEOUT) for worker in workers)
    assert left == ([(0, True), (1, False)], 2, False)
    assert stayed == ([(0, True), (1, False), (2, True), (3, False)], 4, True)
    warned = [record.message for record in caplog.records if record.levelno > logging.INFO]
    assert [message for message in warned if "store is down" not in message] == []


def test_workers_that_all_leave_stay_members_so_that_they_can_save():
    store = pgsdk.MemoryStore()
    workers = [
        background(train, store, 9, lambda job, _: job.leave(), min_size=2) for _ in range(2)
    ]
    assert [worker.result(TIMEOUT) for worker in workers] == [([(0, True)], 1, True)] * 2


@pytest.mark.parametrize("waiting_for", ["a place", "more workers"])
def test_a_worker_can_leave_while_it_waits(waiting_for):
    store, go_on = pgsdk.MemoryStore(), threading.Event()
    sizes = {"max_size": 1} if waiting_for == "a place" else {"min_size": 2}
    if waiting_for == "a place":
        first = background(train, store, 1, lambda *_: go_on.wait(TIMEOUT), **sizes)
        store.get(CLAIM)
    with pgsdk.Elastic(store, timeout=TIMEOUT, **sizes) as job:
        steps = background(list, job.steps())
        until(lambda: job._worker._endpoint and store.check([CLAIM]))
        job.leave()
        assert steps.result(10) == [] and not job.is_member
    go_on.set()
    assert waiting_for != "a place" or first.result(TIMEOUT)[1] == 1


@pytest.mark.parametrize("build", [None, lambda _: {}], ids=["replicated", "sharded"])
def test_a_named_run_is_not_trained_again(build):
    store, settings = pgsdk.MemoryStore(), {"name": "run 1", "build": build}
    assert train(store, 2, **settings) == ([(0, True), (1, False)], 2, True)
    for stop in (1, 2, None):
        assert train(store, stop, **settings | {"name": " run 1\n"}) == ([], 2, False)
    with fails(pgsdk.UsageError, "finished at step 2", "step=2"):
        train(store, 3, **settings)
    assert train(store, 3, step=2, **settings) == ([(2, True)], 3, True)
    assert train(store, 3, **settings) == ([], 3, False)
    assert train(store, 1, **settings | {"name": "run 2"}) == ([(0, True)], 1, True)
    assert train(store, 1, build=build) == train(store, 1, build=build) == ([(0, True)], 1, True)
    assert store.get("pgsdk-finished/run 1") == b'{"step":3,"early":false}'


def test_a_replacement_that_was_waiting_learns_that_the_run_has_finished():
    store, settings = pgsdk.MemoryStore(), {"name": "run", "max_size": 1}

    def await_it(job, _):
        until(lambda: job._worker.server.waiting(0.01), TIMEOUT)

    first = background(train, store, 1, await_it, **settings)
    store.get(CLAIM)
    with fails(pgsdk.RendezvousError, "name #"):
        train(store, 1, name="another", max_size=1)
    assert train(store, 1, **settings) == ([], 1, False)
    assert first.result(TIMEOUT)[2]


def test_a_run_has_finished_only_if_it_reached_its_end_or_says_so():
    store = pgsdk.MemoryStore()
    assert train(store, 5, lambda job, _: job.leave(), name="run")[1] == 1
    with fails(OSError), pgsdk.Elastic(store, name="run") as job:
        for step in job.steps(1):
            with step:
                pass
        raise OSError("the model could not be saved")
    for finishes in (False, True):
        with pgsdk.Elastic(store, name="run") as job:
            with next(job.steps(5)):
                pass
            if finishes:
                job.finish()
    assert train(store, 5, name="run") == ([], 1, False)
    store.set("pgsdk-finished/run", "{}")
    with fails(pgsdk.RendezvousError, "pgsdk-finished/run", "step is missing"):
        train(store, 5, name="run")
    for name in ("", " ", 7, "x" * 201):
        with fails(pgsdk.UsageError, "name must be"):
            pgsdk.Elastic(store, name=name)
