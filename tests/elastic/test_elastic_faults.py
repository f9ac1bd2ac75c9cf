"""Elastic never splits, diverges or tries for ever."""

import _thread
import itertools
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from support.harness import (
    CLAIM,
    TIMEOUT,
    background,
    descriptors,
    fails,
    freeze,
    meet,
    running,
    until,
)
from support.store_servers import Redis

import pgsdk
from pgsdk import _elastic
from pgsdk._elastic import membership
from pgsdk._elastic.record_keeper import RecordKeeper
from pgsdk.testing import launch


class Worker:
    """A thread that adds one to its state at each step, until it is told to leave."""

    def __init__(self, store, first_step=0, **settings):
        self.total = torch.tensor(first_step)
        self.steps, self.size, self.leaving = [], 0, False
        settings = {"timeout": TIMEOUT, "step": first_step} | settings
        self.job = pgsdk.Elastic(store, state={"total": self.total}, **settings)
        self.ended = background(self.run)

    def run(self):
        with self.job:
            for step in self.job.steps():
                if self.leaving:
                    return
                with step:
                    time.sleep(0.002)
                if step.committed:
                    assert self.total == step.number
                    self.total += 1
                    self.steps.append(step.number)
                    self.size = step.size

    def reaches(self, size):
        """Waits for a new step of that size."""
        done = len(self.steps) + 1
        until(lambda: (self.size == size and len(self.steps) > done) or self.ended.done(), TIMEOUT)
        assert not self.ended.done(), self.ended.exception()
        return self

    def leave(self):
        self.leaving = True
        self.ended.result(TIMEOUT)
        assert all(a < b for a, b in itertools.pairwise(self.steps))


@pytest.fixture
def hire():
    workers = []
    yield lambda *args, **kwargs: workers.append(Worker(*args, **kwargs)) or workers[-1]
    for worker in workers:
        worker.leaving = True
    for worker in workers:
        worker.ended.exception(TIMEOUT)


def test_a_job_keeps_its_place_when_redis_restarts_empty(tmp_path, hire, monkeypatch):
    monkeypatch.setattr("pgsdk._elastic.registry.RESTORE_SECONDS", 0.01)
    with Redis(tmp_path) as server:
        store = server.start().open().prefix("job")
        first = hire(store, 100).reaches(1)
        second = hire(store).reaches(2)
        monkeypatch.setattr("pgsdk._elastic.registry.RESTORE_SECONDS", TIMEOUT)
        server.kill()
        first.reaches(2)
        third = hire(server.start().open().prefix("job")).reaches(3)
        assert third.steps[0] > second.steps[0]
        second.leave()
        third.leave()
        first.reaches(1).leave()
        assert store.list_keys() == []


@pytest.mark.parametrize("old", [False, True], ids=["empty", "from a snapshot"])
def test_a_survivor_goes_on_if_the_record_was_lost_with_rank_0(hire, monkeypatch, old):
    monkeypatch.setattr(RecordKeeper, "_restore", lambda *args: None)
    store = pgsdk.MemoryStore()
    first = hire(store).reaches(1)
    snapshot = store.get(CLAIM)
    second = hire(store).reaches(2)
    monkeypatch.setattr(
        first.job._membership.worker.registry, "clean_up", lambda own: None
    )  # As if it died.
    store.set(CLAIM, snapshot) if old else store.delete_key(CLAIM)
    first.leave()
    second.reaches(1)
    assert hire(store).reaches(2).steps[0] > second.steps[0]


class FailingStore(pgsdk.MemoryStore):
    down = False

    def _locked(self):
        if self.down:
            raise pgsdk.StoreError("the store is down.")
        return super()._locked()


def test_half_of_the_workers_take_no_step_until_the_store_says_that_they_may(hire):
    store = FailingStore()
    first = hire(store).reaches(1)
    second = hire(store).reaches(2)
    store.down = True
    first.leave()
    until(lambda: second.size == 1 or running(RecordKeeper.remove))
    assert second.size == 2
    store.down = False
    second.reaches(1)


def test_of_two_jobs_on_a_prefix_the_younger_stops_and_keeps_its_state(hire, monkeypatch):
    attended, restore = threading.Event(), RecordKeeper._restore
    monkeypatch.setattr(
        RecordKeeper, "_restore", lambda *args: attended.is_set() and restore(*args)
    )
    store = pgsdk.MemoryStore()
    older = hire(store, 10**6).reaches(1)
    store.delete_key(CLAIM)
    younger = [hire(store).reaches(1), hire(store).reaches(2)]
    attended.set()
    for worker in younger:
        with fails(pgsdk.PrefixInUseError, "another job", "keeps its state"):
            worker.ended.result(TIMEOUT)
        assert worker.total == worker.job.step == worker.steps[-1] + 1 < 10**6
    assert hire(store).reaches(2).steps[0] > older.steps[0]


def test_a_worker_never_goes_back_to_an_earlier_step(hire):
    store = pgsdk.MemoryStore()
    first = hire(store).reaches(1)
    with pgsdk.Elastic(store, state={"total": (total := torch.tensor(0))}, timeout=TIMEOUT) as job:
        next(job.steps())
        job._membership.worker.drop_out("a split")
        job._state.step = 10**6
        total.fill_(10**6)
        with fails(pgsdk.MismatchError, "keeps its own state"):
            next(job.steps())
        assert total == job.step == 10**6
    first.reaches(1)


def sleep_through_the_end(store, rank, size, successor):
    job = store.prefix("job")
    if rank == 0:
        store.set("pid", str(os.getpid()))
        with fails(pgsdk.PrefixInUseError if successor else pgsdk.PeerError, within=TIMEOUT):
            Worker(job, heartbeat_timeout=0.5).ended.result()
        return store.set("refused", "")
    job.get(CLAIM)
    survivors = [Worker(job, heartbeat_timeout=0.5) for _ in range(2)]
    survivors[0].reaches(3)
    freeze(pid := int(store.get("pid")))
    survivors[0].reaches(2)
    for worker in survivors:
        worker.leave()
    new = Worker(job).reaches(1) if successor else None
    os.kill(pid, signal.SIGCONT)
    store.get("refused")
    return new and new.reaches(1).leave()


@pytest.mark.parametrize("successor", [False, True])
def test_a_worker_that_wakes_up_after_its_job_has_ended_does_not_revive_it(successor):
    launch(sleep_through_the_end, 2, args=(successor,), timeout=TIMEOUT)


@pytest.mark.parametrize(("kind", "limit"), [(pgsdk.DeadlineError, 3), (pgsdk.AbortedError, 10)])
def test_a_step_that_always_fails_is_not_tried_for_ever(kind, limit):
    store = pgsdk.MemoryStore()

    def work():
        tries = 0
        with (
            pgsdk.Elastic(store, min_size=2, timeout=TIMEOUT) as job,
            fails(kind, f"step 1 failed {limit} times", within=TIMEOUT),
        ):
            for step in job.steps(2):
                tries += step.number
                assert tries <= limit
                with step:
                    if step.number == 1:
                        meet(store, f"try {tries}", step.rank, 2)
                        if step.rank == 1 and kind is pgsdk.AbortedError:
                            job.group.abort()
                        elif step.rank == 1:
                            job.group.barrier(timeout=0.05).wait()
                        until(job.group.errored)
        return tries

    assert [worker.result(TIMEOUT) for worker in [background(work), background(work)]] == [
        limit
    ] * 2


def test_a_mistake_is_raised_although_the_group_has_failed():
    with pgsdk.Elastic(pgsdk.MemoryStore()) as job, fails(pgsdk.UsageError), next(job.steps()):
        job.group.abort()
        raise pgsdk.UsageError("no such root")


def test_a_mesh_from_before_the_loop_is_an_error_on_every_worker():
    store = pgsdk.MemoryStore()

    def work():
        with pgsdk.Elastic(store, min_size=2, timeout=TIMEOUT) as job:
            mesh = job.group.device_mesh()
            with fails(pgsdk.UsageError, "mesh"), next(job.steps()) as step:
                meet(store, "inside", step.rank, 2)
                until(lambda: step.rank == 0 or job.group.errored())
                mesh.get_group()

    for worker in [background(work), background(work)]:
        worker.result(TIMEOUT)


def test_the_group_is_elastics_to_change(hire):
    store = pgsdk.MemoryStore()
    first = hire(store).reaches(1)
    with pgsdk.Elastic(store, state={"total": torch.tensor(0)}, timeout=TIMEOUT) as job:
        next(job.steps())
        job.group.reconfigure(pgsdk.MemoryStore(), 0, 1)
        with fails(pgsdk.UsageError, "Only Elastic"):
            next(job.steps())
    first.reaches(1)


@pytest.mark.parametrize("forgetful", [0, 1])
def test_a_worker_that_left_its_loop_before_the_update_is_brought_in_step(forgetful):
    store = pgsdk.MemoryStore()

    def work():
        total = torch.tensor(0)
        with pgsdk.Elastic(store, min_size=2, state={"total": total}, timeout=TIMEOUT) as job:
            while job.step < 4:
                for step in job.steps(4):
                    with step:
                        pass
                    if (step.number, step.rank) == (1, forgetful):
                        break
                    total += step.committed
        return total

    assert [worker.result(TIMEOUT) for worker in [background(work), background(work)]] == [4, 4]


def test_state_that_does_not_fit_leaves_the_newcomers_own_whole():
    def model(width):
        return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, width))

    def work(state, **settings):
        with pgsdk.Elastic(store, min_size=2, state={"model": state}, **settings) as job:
            return next(job.steps()).number

    store, other = pgsdk.MemoryStore(), model(3)
    first = background(work, model(2), step=7, timeout=TIMEOUT)
    store.get(CLAIM)
    before = other[0].weight.clone()
    with fails(RuntimeError, "size mismatch"):
        work(other)
    assert torch.equal(other[0].weight, before)
    assert work(model(2)) == first.result(TIMEOUT) == 7


def test_a_newcomer_that_keeps_failing_does_not_stop_the_job(hire, monkeypatch):
    def refuse(group, member):
        raise pgsdk.PeerError("out of order")

    store, tries, admit = pgsdk.MemoryStore(), [], membership.admit

    def admit_and_await_the_next(worker, *args):
        tries.append(len(first.steps))
        admit(worker, *args)
        until(lambda: len(tries) > 2 or worker.server.waiting(0.01))

    first = hire(store).reaches(1)
    for side in ("admitting", "joining"):
        monkeypatch.setattr(f"pgsdk._elastic.{side}.exchange_members", refuse)
    monkeypatch.setattr(membership, "admit", admit_and_await_the_next)
    newcomer = hire(store)
    until(lambda: len(tries) > 2)
    monkeypatch.undo()
    assert tries[0] < tries[1] < tries[2]
    newcomer.reaches(2)


class Interrupt:
    """Raises KeyboardInterrupt on this thread, the first time that it reaches each of Elastic's
    lines. So a loop that goes on after each one is interrupted everywhere in turn."""

    def __init__(self, files):
        self.files = str(Path(_elastic.__file__).parent / files)
        self.seen = set()

    def __call__(self, frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(self.files) or sys.exc_info()[0] is KeyboardInterrupt:
            return None
        if event == "line" and (code, frame.f_lineno) not in self.seen:
            self.seen.add((code, frame.f_lineno))
            raise KeyboardInterrupt
        return self


@pytest.mark.timeout(240)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("files", "founder"),
    [("job.py", True), *(pytest.param("", f, marks=pytest.mark.slow) for f in (False, True))],
)
def test_a_worker_goes_on_in_step_after_ctrl_c_at_any_line(hire, files, founder, monkeypatch):
    monkeypatch.setattr("pgsdk._elastic.membership._MAX_ABORTS_IN_A_ROW", 1000)
    store, total, interrupt = pgsdk.MemoryStore(), torch.tensor(0), Interrupt(files)
    stayer = None if founder else hire(store).reaches(1)
    visitor, calm = None, 0
    with pgsdk.Elastic(store, state={"total": total}, timeout=TIMEOUT) as job:
        if founder:
            next(job.steps())
            stayer = hire(store)
            while stayer.size < 2:
                with (step := next(job.steps())):
                    pass
                total += step.committed
        # Each round has a newcomer and a loss. It ends when they reach no new line.
        while calm < 2:
            try:
                sys.settrace(interrupt)
                for step in job.steps():
                    with step:
                        assert total == step.number
                    total += step.committed
                    assert not stayer.ended.done(), stayer.ended.exception()
                    if visitor is None:
                        visitor = hire(store)
                    elif visitor.ended.done():
                        visitor.ended.result()
                        visitor, calm = None, calm + 1
                    elif visitor.steps:
                        visitor.leaving = True
                    if calm == 2:
                        break
            except KeyboardInterrupt:
                calm = 0
            finally:
                sys.settrace(None)
    assert len(interrupt.seen) > 20
    stayer.leave()


def run_short(store, rank, size, what, short):
    """Rank `short` takes steps with ever more to spare, until it has got the other for company."""
    job, total = store.prefix("job"), torch.tensor(0)
    if rank == 1:
        job.get(CLAIM)
    if rank != short:
        worker = Worker(job)
        while not store.check(["done"]):
            if worker.ended.done():  # The member has told it why it cannot join.
                assert "ulimit" in str(worker.ended.exception())
                worker = Worker(job)
            time.sleep(0.01)
        return worker.reaches(1).leave()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    start, errors = _thread.start_new_thread, 0
    with pgsdk.Elastic(job, state={"total": total}, timeout=TIMEOUT) as elastic:
        steps = elastic.steps()
        if rank == 0:
            with next(steps):
                total += 1
            until(lambda: elastic._membership.worker.server.waiting(0.01), TIMEOUT)
        for spare in itertools.count():
            if what == "descriptors":
                resource.setrlimit(resource.RLIMIT_NOFILE, (len(descriptors()) + spare, hard))
            else:
                _thread.start_new_thread = rationed(start, spare)
            began = time.monotonic()
            try:
                with (step := next(elastic.steps())):
                    assert step.number == total
                total += step.committed
                errors += (
                    "ulimit" in elastic._membership.worker.admission_error
                )  # A member may only log it.
                if step.size == 2:
                    break
            except pgsdk.Error as error:
                assert "ulimit" in str(error) and time.monotonic() - began < TIMEOUT / 2, error
                errors += 1
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
                _thread.start_new_thread = start
            if rank == 0:
                elastic._membership.worker.record_due = 0
                time.sleep(0.1)  # The newcomer asks again meanwhile, or else in a later round.
    store.set("done", "")
    return errors


def rationed(start, count):
    starts = itertools.count()

    def start_or_fail(*args):
        if next(starts) >= count:
            raise RuntimeError("can't start new thread")
        return start(*args)

    return start_or_fail


@pytest.mark.parametrize("what", ["descriptors", "threads"])
@pytest.mark.parametrize("short", [0, 1], ids=["member", "newcomer"])
def test_a_worker_that_runs_short_names_the_limit_and_can_go_on(what, short):
    assert launch(run_short, 2, args=(what, short), timeout=TIMEOUT)[short] > 0
