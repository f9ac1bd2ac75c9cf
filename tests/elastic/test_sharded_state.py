"""Elastic with `build`: sharded state outlives the workers that had it."""

import collections
import functools
import itertools
import logging
import random
import sys
import threading

import pytest
import sharded_training
import torch
from chaos import run_chaos
from support.harness import TIMEOUT, background, die, fails, meet, until
from support.training import assert_close, batch, mlp, weights
from test_elastic_faults import Interrupt
from torch.distributed.fsdp import fully_shard

import pgsdk
from pgsdk._elastic.keepers import choose_keepers

LENGTH = 11


class Gone(BaseException):
    """Ends a worker that is a thread, with no goodbye to the others."""


def build_counts(group):
    """Each worker has a slice of a vector, to whose element i each step adds i."""
    start, stop = (LENGTH * rank // group.size() for rank in (group.rank(), group.rank() + 1))
    own = torch.zeros(stop - start, dtype=torch.int64)
    return {"counts": pgsdk.TensorSlice(own, [start], [LENGTH])}


def count(job, number):
    """Checks that the state is that of step `number`, and returns the next update."""
    counts = job.state["counts"]
    places = torch.arange(len(counts.tensor)) + counts.offsets[0]
    assert counts.tensor.tolist() == (number * places).tolist(), f"step {number}"
    return functools.partial(counts.tensor.add_, places)


class Worker:
    """A thread. It calls `hook(self, step, where)` inside each step, and after its update."""

    def __init__(self, store, stop=None, hook=lambda *_: None, build=build_counts, **settings):
        self.steps, self.tries, self.size = [], [], 0
        self.job = pgsdk.Elastic(store, build=build, timeout=TIMEOUT, **settings)
        self.ended = background(self.run, stop, hook)

    def run(self, stop, hook):
        with self.job as job:
            for step in job.steps(stop):
                self.tries.append((step.number, step.size, step.members_changed))
                with step:
                    update = count(job, step.number)
                    hook(self, step, "inside")
                if step.committed:
                    update()
                    self.steps.append(step.number)
                    self.size = step.size
                    hook(self, step, "after")
            if job.is_member:
                count(job, job.step)
            return job.is_member and job.group.size()

    def reaches(self, size):
        done = len(self.steps) + 1
        until(lambda: (self.size == size and len(self.steps) > done) or self.ended.done(), TIMEOUT)
        assert not self.ended.done(), self.ended.exception()
        return self


@pytest.fixture
def hire():
    workers, store = [], pgsdk.MemoryStore()
    yield lambda *args, **kwargs: workers.append(Worker(store, *args, **kwargs)) or workers[-1]
    for worker in workers:
        worker.job.leave()
    for worker in workers:
        worker.ended.exception(TIMEOUT)


def going(ranks, number, where, size):
    """A hook with which those ranks go, at that place of that step."""
    together = threading.Barrier(len(ranks))
    passed = set()

    def hook(worker, step, place):
        if (step.number, place, step.size) == (number, where, size) and worker not in passed:
            passed.add(worker)
            if where == "inside":
                worker.job._state.finish_copying()
                worker.job.group.agree(True).wait()  # So all copies of this step have arrived.
            if step.rank in ranks:
                together.wait(TIMEOUT)
                raise Gone

    return hook


def lower_min_size(job):
    """Lets a job that has waited for all its workers go on with fewer."""
    job._worker.sizes = range(1, job._worker.sizes.stop)


def survivors_of(workers):
    return [w for w in workers if not isinstance(w.ended.exception(TIMEOUT), Gone)]


@pytest.mark.parametrize(
    ("number", "where", "steps"),
    [
        (0, "inside", [0, 1, 2]),
        (1, "inside", [0, 1, 2]),
        (1, "after", [0, 1, 1, 2]),
        (2, "after", [0, 1, 2, 2]),
    ],
)
@pytest.mark.parametrize(("copies", "ranks"), [(2, [0]), (2, [1, 3]), (3, [1, 2])])
def test_the_job_goes_on_from_one_step_at_most_one_behind(
    hire, copies, ranks, number, where, steps
):
    def hook(worker, *arguments):
        lower_min_size(worker.job)
        go(worker, *arguments)

    go = going(ranks, number, where, 4)
    workers = [hire(3, hook, copies=copies, min_size=4) for _ in range(4)]
    for worker in (left := survivors_of(workers)):
        assert worker.ended.result() == len(left) == 4 - len(ranks)
        assert worker.steps == steps


@pytest.mark.parametrize(("copies", "ranks"), [(1, [2]), (2, [1, 2])])
def test_losing_every_copy_is_an_error_on_all_workers(hire, copies, ranks):
    hook = going(ranks, 1, "inside", 5)
    for worker in survivors_of([hire(3, hook, copies=copies, min_size=5) for _ in range(5)]):
        with fails(pgsdk.PeerError, "every copy", f"copies={copies}", "step 1"):
            worker.ended.result()
        assert worker.steps == [0]


def test_workers_that_wait_below_min_size_make_up_the_copies_that_were_lost(hire):
    hook, dying = going([1], 1, "inside", 4), threading.Event()
    workers = [hire(3, hook, min_size=4) for _ in range(4)]
    until(lambda: any(worker.ended.done() for worker in workers), TIMEOUT)
    left = [worker for worker in workers if not worker.ended.done()]

    def holders():
        held = [[*g.snapshots] for w in left for g in [*w.job._state._generations.values()][-1:]]
        return collections.Counter(itertools.chain(*held))

    until(
        lambda: all(w.job.group.size() == 3 for w in left) and min(holders().values()) > 1, TIMEOUT
    )
    # It had the only copy left of the first one's shard.
    second = next(worker for worker in left if worker.job.group.rank() == 1)

    def go(_):
        dying.set()
        raise Gone

    second.job._state.report = go
    assert dying.wait(TIMEOUT) and isinstance(second.ended.exception(TIMEOUT), Gone)
    workers = [*(w for w in left if w is not second), hire(3, min_size=4), hire(3, min_size=4)]
    assert [worker.ended.result(TIMEOUT) for worker in workers] == [4] * 4


@pytest.mark.parametrize("copies", [1, 2])
def test_joining_and_leaving_cost_no_step_and_are_no_fault(hire, caplog, copies):
    caplog.set_level(logging.INFO, "pgsdk.elastic")
    workers = [hire(copies=copies).reaches(size) for size in (1, 2, 3, 4)]
    for worker in workers[:3]:
        worker.job.leave()
    assert [worker.ended.result(TIMEOUT) for worker in workers[:3]] == [False] * 3
    last = workers[3].reaches(1)
    last.job.leave()
    assert last.ended.result(TIMEOUT) == 1  # With nobody to take the state, it keeps it.
    for worker in workers:
        numbers = [number for number, *_ in worker.tries]
        assert numbers == worker.steps == list(range(numbers[0], numbers[-1] + 1))
        for (_, before, _), (_, size, changed) in itertools.pairwise([(0, 0, 0), *worker.tries]):
            assert changed == (size != before)
    assert "workers left" in caplog.text
    assert [record.message for record in caplog.records if record.levelno > logging.INFO] == []


def test_a_lone_worker_that_leaves_hands_over_to_a_newcomer_that_waits(hire):
    paused, go_on = threading.Event(), threading.Event()
    first = hire(None, lambda _, step, where: step.number == 2 and (paused.set(), go_on.wait()))
    assert paused.wait(TIMEOUT)
    second = hire(5)
    until(lambda: first.job._worker.server.waiting(0.01), TIMEOUT)
    first.job.leave()
    go_on.set()
    assert (first.ended.result(TIMEOUT), second.ended.result(TIMEOUT)) == (False, 1)
    assert (first.steps, second.steps) == ([0, 1, 2], [3, 4])


@pytest.mark.parametrize(
    ("built", "phrase"),
    [
        ({"counts": torch.zeros(LENGTH + 1, dtype=torch.int64)}, "int64[12]"),
        ({"counts": torch.zeros(LENGTH, dtype=torch.int64), "more": torch.ones(1)}, "'more'"),
    ],
)
def test_a_newcomer_that_builds_another_state_gets_the_error_alone(hire, built, phrase):
    first = hire(copies=1).reaches(1)
    with fails(pgsdk.MismatchError, phrase, "must build the same"):
        hire(build=lambda _: built, copies=1).ended.result(TIMEOUT)
    with fails(pgsdk.RendezvousError, "copies=1", "copies=2"):
        hire().ended.result(TIMEOUT)
    first.reaches(1)


def in_two_threads(work):
    store = pgsdk.MemoryStore()
    return [each.result(TIMEOUT) for each in [background(work, store) for _ in range(2)]]


def test_what_a_failed_step_changed_is_rolled_back_and_replicas_start_alike():
    def work(store):
        def build(group):
            model = torch.nn.BatchNorm1d(2)
            model.running_mean.fill_(group.rank())
            return {"model": model}

        given, tries = {"total": torch.tensor(0)}, []
        with pgsdk.Elastic(store, min_size=2, state=given, build=build, timeout=TIMEOUT) as job:
            for step in job.steps(2):
                tries.append((step.number, step.members_changed))
                with step:
                    given["total"] += 1
                    job.state["model"].running_mean.add_(1)
                    job.group.barrier().wait()
                    if len(tries) % 2 and step.rank == 0:
                        job.group.abort()
            assert job.state["total"] is given["total"]
            return tries, given["total"].item(), job.state["model"].running_mean.tolist()

    tries = [(0, True), (0, True), (1, False), (1, True)]
    assert in_two_threads(work) == [(tries, 2, [2, 2])] * 2


@pytest.mark.parametrize(
    ("breaks", "steps"),
    [
        (["after", "after"], [0, 1, 2]),
        (["before", None], [0, 1, 1, 2]),
        (["before", "after"], [0, 1, 1, 2]),
    ],
)
def test_a_step_that_only_some_may_have_applied_is_taken_again(breaks, steps):
    def build(group):
        weight = torch.zeros(1)
        weight.grad = -torch.ones(1)
        return {"weight": weight, "optimizer": torch.optim.SGD([weight], lr=1)}

    def work(store):
        taken = []
        with pgsdk.Elastic(store, min_size=2, build=build, timeout=TIMEOUT) as job:
            for attempt in range(2):
                for step in job.steps(3):
                    with step:
                        taken.append(step.number)
                    where = breaks[step.rank] if (attempt, len(taken)) == (0, 2) else None
                    if where != "before":
                        job.state["optimizer"].step()
                    if where:
                        break
                else:
                    break
            return taken, job.state["weight"].item()

    assert in_two_threads(work) == [(steps, 3)] * 2


def test_pipeline_stages_are_dealt_anew_with_their_optimizer_state():
    def stage(layers):
        model = torch.nn.ModuleDict({str(i): mlp()[i] for i in layers})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.1)}

    def update(state):
        for parameter in state["model"].parameters():
            parameter.grad = parameter.detach().cos()
        state["optimizer"].step()

    def work(store):
        def build(group):
            return stage([0, 2, 4][group.rank() :: group.size()])

        with pgsdk.Elastic(store, build=build, timeout=TIMEOUT) as job:
            for step in job.steps():
                with step:
                    update(job.state)
                sizes.append(step.size)
                if step.rank == 0 and (step.size == 2 or 2 in sizes):
                    job.leave()
            return job.is_member and (job.step, weights(job.state["model"]))

    sizes, alone = [], stage([0, 2, 4])
    ((steps, trained),) = filter(None, in_two_threads(work))
    for _ in range(steps):
        update(alone)
    assert torch.equal(trained, weights(alone["model"]))


class CountingSGD(torch.optim.Optimizer):
    """Its state has another shape than its parameter, as that of a factored optimizer has."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            steps = self.state[parameter].setdefault("steps", parameter.new_zeros(1)).add_(1)
            parameter.sub_(parameter.grad / steps)


def with_factored_state(store, rank, size):
    def with_optimizer(model):
        return {
            "model": model,
            "optimizer": CountingSGD(model.parameters()),
        }

    def update(state, number):
        state["optimizer"].zero_grad()
        state["model"](batch(number)).square().mean().backward()
        state["optimizer"].step()

    def build(group):
        return with_optimizer(fully_shard(mlp(), mesh=group.device_mesh()))

    alone, aborted = with_optimizer(mlp()), False
    with pgsdk.Elastic(store, min_size=2, build=build, timeout=TIMEOUT) as job:
        for step in job.steps(3):
            with step:
                update(job.state, step.number)
                if step.number == 2 and step.rank == 0 and not aborted:
                    aborted = job.group.abort() is None
        for number in range(3):
            update(alone, number)
        assert_close(weights(job.state["model"]), weights(alone["model"]))


@pytest.mark.slow
def test_optimizer_state_may_have_another_shape_than_its_parameter():
    pgsdk.testing.launch(with_factored_state, 2)


def lose_two_neighbours(store, rank, size, kind):
    build, entries = functools.partial(sharded_training.build, kind), []
    with pgsdk.Elastic(store.prefix("job"), min_size=4, build=build, timeout=TIMEOUT) as job:
        try:
            for number, *sums in sharded_training.train(job, lambda: job.step == 3):
                lower_min_size(job)
                entries.append((number, sums))
                if number == 1 and job.group.size() == 4:
                    meet(store, "committed", rank, size)
                    if job.group.rank() in (0, 1):
                        die()
        except pgsdk.PeerError as error:
            return str(error)
    sharded_training.replay((number, [sums]) for number, sums in dict(entries).items())
    return [number for number, _ in entries]


@pytest.mark.parametrize("kind", ["hsdp", "zero"])
def test_two_neighbours_die_and_only_replicas_make_up_for_it(kind):
    """With ZeRO the names of the lost state are gone too, so no worker would miss them."""
    results = pgsdk.testing.launch(lose_two_neighbours, 4, args=(kind,), check=False)
    left = [each for each in results if "code -9" not in str(each)]
    assert len(left) == 2
    assert all(each == [0, 1, 1, 2, 3] if kind == "hsdp" else "every copy" in each for each in left)


@pytest.mark.parametrize(
    ("kind", "faults"),
    [("fsdp", 8), *(pytest.param(k, 40, marks=pytest.mark.slow) for k in sharded_training.KINDS)],
)
def test_chaos(kind, faults, tmp_path):
    assert "equal their replay" in run_chaos(faults, 1, tmp_path, kind)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_worker_goes_on_in_step_after_ctrl_c_at_any_line(monkeypatch):
    monkeypatch.setattr("pgsdk._elastic.membership._MAX_ABORTS_IN_A_ROW", 1000)
    store, interrupt, calm, visitor = pgsdk.MemoryStore(), Interrupt(""), 0, None
    stayer = Worker(store).reaches(1)
    with pgsdk.Elastic(store, build=build_counts, timeout=TIMEOUT) as job:
        # Each round has a newcomer, who then leaves. It ends when they reach no new line.
        while calm < 2:
            try:
                sys.settrace(interrupt)
                for step in job.steps():
                    with step:
                        count(job, step.number)()
                    assert not stayer.ended.done(), stayer.ended.exception()
                    if visitor is None:
                        visitor = Worker(store)
                    elif visitor.ended.done():
                        visitor.ended.result()
                        visitor, calm = None, calm + 1
                    elif visitor.steps:
                        visitor.job.leave()
                    if calm == 2:
                        break
            except KeyboardInterrupt:
                calm = 0
            finally:
                sys.settrace(None)
    assert len(interrupt.seen) > 300
    stayer.reaches(1).job.leave()
    assert stayer.ended.result(TIMEOUT) == 1


def test_mistakes():
    store = pgsdk.MemoryStore()
    for settings in [{"copies": 0}, {"copies": 1.5}, {"build": mlp()}, {"build": {}}]:
        with fails(pgsdk.UsageError, *settings):
            pgsdk.Elastic(store, **{"build": build_counts} | settings)
    with fails(pgsdk.UsageError, "sharded", "build"):
        pgsdk.Elastic(store, state={"counts": pgsdk.TensorSlice(torch.ones(1), [0], [2])})
    for build, kind, phrase in [
        (lambda _: mlp(), pgsdk.UsageError, "build must return a dict"),
        (lambda _: {"step": 3}, pgsdk.UsageError, "state['step']"),
        (lambda _: {"given": mlp()}, pgsdk.UsageError, "'given' is both"),
        (lambda _: {"model": mlp().to("meta")}, pgsdk.UsageError, "'model.0.weight' of the state"),
        (lambda _: torch.ones(2) + torch.ones(3), RuntimeError, "size"),
    ]:
        with fails(kind, phrase), pgsdk.Elastic(store, build=build, state={"given": mlp()}) as job:
            next(job.steps())


def test_a_job_holds_two_generations_and_reuses_their_memory():
    def work(store):
        buffers = set()
        with pgsdk.Elastic(store, min_size=2, build=build_counts, timeout=TIMEOUT) as job:
            for step in job.steps(9):
                with step:
                    count(job, step.number)()
                    job._state.finish_copying()
                    generations = job._state._generations.values()
                    buffers |= {each.data for g in generations for each in g.held().values()}
        return sum(len(buffer) > 0 for buffer in buffers)

    assert in_two_threads(work) == [4, 4]


def test_keepers_are_on_other_machines_and_hosts_where_there_are_any():
    rng = random.Random(0)
    for _ in range(300):
        size, copies = rng.randint(1, 9), rng.randint(1, 4)
        places = tuple((rng.randrange(3), rng.randrange(2)) for _ in range(size))
        holdings = tuple((str(rng.randrange(size)), "shared") for _ in range(size))
        leaving = frozenset(rng.sample(range(size), rng.randrange(size)))
        moves, staying = (
            choose_keepers(holdings, places, leaving, copies),
            set(range(size)) - leaving,
        )
        assert "shared" not in moves
        for key in set().union(*holdings):
            had = {rank for rank in range(size) if key in holdings[rank]}
            sender, keepers = moves.get(key, (min(had), []))
            assert sender in had and set(keepers) <= staying - had and len(keepers) <= copies
            for depth in (1, 2, 3):
                kept, there = (
                    {(*places[r], r)[:depth] for r in ranks & staying}
                    for ranks in (had | set(keepers), staying)
                )
                assert len(kept) >= min(copies, len(there))


def test_keepers_share_the_load_and_replicas_need_none():
    def keepers(keys, hosts):
        moves = choose_keepers(tuple(zip(keys)), tuple(zip(hosts)), frozenset(), 2)
        return {key: ranks for key, (_, ranks) in moves.items()}

    assert keepers("abcd", "xxxx") == {"a": [1], "b": [2], "c": [3], "d": [0]}
    assert keepers("abcd", "xxyy") == {"a": [2], "b": [3], "c": [0], "d": [1]}
    assert keepers("abab", "xxyy") == {}
    assert keepers("abab", "xyxy") == {"a": [1], "b": [2]}
