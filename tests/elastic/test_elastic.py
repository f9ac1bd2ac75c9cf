"""Elastic: workers that come and go."""

import functools
import os
import re
import signal
import sys

import pytest
import torch
from chaos import run_chaos
from support import ROOT
from support.harness import (
    CLAIM,
    TIMEOUT,
    background,
    die,
    expiring_only_when,
    fails,
    launch_with_deaths,
    meet,
    output_of,
    running,
    until,
)
from support.store_servers import Etcd, Redis
from support.toy_backends import OverTheStore

import pgsdk
from pgsdk._elastic import joining
from pgsdk._elastic.membership import ElasticMembership
from pgsdk._elastic.registry import JobRegistry
from pgsdk.testing import launch


def new_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(4, 3).double()
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def batch(step):
    return torch.randn(12, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def train(store, seed, before=lambda step: None, done=lambda sizes: len(sizes) > 5, **settings):
    """Runs until rank 0 says that it is done. Returns the weights, and each step's size."""
    model, optimizer = new_model(seed)
    sizes = {}
    state = {"model": model, "optimizer": optimizer}
    with pgsdk.Elastic(store, state=state, timeout=TIMEOUT, **settings) as job:
        group = job.group
        for step in job.steps():
            with step:
                before(step)
                optimizer.zero_grad()
                model(batch(step.number)[step.rank :: step.size]).square().sum().backward()
                stop = torch.tensor(step.rank == 0 and done(list(sizes.values())))
                job.group.allreduce([*(p.grad for p in model.parameters()), stop])
            if step.committed:
                optimizer.step()
                sizes[step.number] = step.size
                if stop:
                    break
        assert job.group is group and job.step == step.number + 1
    return model.weight.detach(), sizes


def assert_as_in_one_process(*results):
    model, optimizer = new_model(0)
    for step in range(max(results[0][1]) + 1):
        optimizer.zero_grad()
        model(batch(step)).square().sum().backward()
        optimizer.step()
    for weights, _ in results:
        assert torch.equal(weights, results[0][0])
        torch.testing.assert_close(weights, model.weight.detach())


def in_order(rank, job):
    """Rank 0 starts the job, and each other comes once the one before it is on the roster."""
    until(lambda: rank == 0 or job.get(CLAIM).count(b'"pid"') >= rank, TIMEOUT)


def grow_then_lose(store, rank, size, url, victim):
    job = pgsdk.open_store(url) if url else store.prefix("job")
    in_order(rank, job)

    def before(step):
        if rank == victim and step.size == 3:
            store.set("died", "")
            die()

    def done(sizes):
        return store.check(["died"]) and len(sizes) > 3

    return train(job, rank, before, done, min_size=2 if victim else 1)


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_newcomers_get_the_state_and_survivors_go_on(transport, victim):
    results = launch_with_deaths(grow_then_lose, 3, [victim], None, victim)
    del results[victim]
    assert_as_in_one_process(*results)
    assert all(3 not in sizes.values() for _, sizes in results)  # The step of the death.


@pytest.mark.parametrize("server", [Redis, Etcd])
def test_the_founder_may_die_with_a_store_that_outlives_it(server, tmp_path):
    with server(tmp_path) as hosted:
        store = hosted.start().open()
        results = launch_with_deaths(grow_then_lose, 3, [0], hosted.url, 0)
        assert_as_in_one_process(*results[1:])
        assert store.list_keys() == []


def fall_below_the_minimum(store, rank, size):
    job = store.prefix("job")
    store.get("died") if rank == 2 else in_order(rank, job)

    def before(step):
        if rank == 0 and step.number == 3:
            store.set("died", "")
            die()

    return train(job, rank, before, min_size=2)


def test_below_min_size_the_survivors_keep_the_state_and_wait():
    _, survivor, newcomer = launch_with_deaths(fall_below_the_minimum, 3, [0])
    assert_as_in_one_process(survivor, newcomer)
    assert set(survivor[1].values()) == {2}
    assert min(newcomer[1]) == 3


def freeze_and_return(store, rank, size):
    job = store.prefix("job")
    in_order(rank, job)
    store.set(f"pid{rank}", str(os.getpid()))

    def before(step):
        if rank == 0 and step.size == 3 and not store.check(["frozen"]):
            store.set("frozen", "")
            os.kill(os.getpid(), signal.SIGSTOP)
        if step.size == 2 and store.check(["frozen"]):
            os.kill(int(store.get("pid0")), signal.SIGCONT)

    return train(job, rank, before, lambda sizes: 3 in sizes, min_size=2, heartbeat_timeout=1)


def test_a_worker_that_was_voted_out_joins_again():
    assert_as_in_one_process(*launch(freeze_and_return, 3))


def count(store, stop, pause=lambda step: None, **settings):
    total = torch.zeros(())
    settings = {"state": {"total": total}, "timeout": TIMEOUT} | settings
    with pgsdk.Elastic(store, **settings) as job:
        for step in job.steps(stop):
            with step:
                pause(step)
                (ones,) = job.group.allreduce(torch.ones(())).result()
            if step.committed:
                total += ones
    return total.item()


def test_a_worker_leaves_between_steps_and_another_takes_its_place():
    store = pgsdk.MemoryStore()
    stayer = background(count, store, 10, min_size=2)
    assert count(store, 4, min_size=2) == 8
    assert count(store, 10, min_size=2) == stayer.result() == 20


def test_sizes_are_kept_and_the_store_is_left_clean():
    store = pgsdk.MemoryStore()
    hold = {"min_size": 2, "max_size": 2}

    def pause(step):
        store.set("running", "")
        store.wait(["go"] if step.number == 1 else [])

    pair = [background(count, store.prefix("job"), 9, pause, step=1, **hold) for _ in range(2)]
    store.get("running")
    with (
        expiring_only_when(
            lambda: running(joining.join) and not running(JobRegistry.find_job), 0.5
        ),
        fails(pgsdk.DeadlineError, "max_size of 2"),
    ):
        count(store.prefix("job"), 9, timeout=0.5, **hold)
    with fails(pgsdk.RendezvousError, "max_size=2", "max_size=3"):
        count(store.prefix("job"), 9, min_size=2, max_size=3)
    with fails(pgsdk.PrefixInUseError, "different secret"):
        count(store.prefix("job"), 9, secret="another", **hold)
    with fails(pgsdk.PrefixInUseError):
        pgsdk.ProcessGroup(store.prefix("job"), 0, 1)
    store.set("go", "")
    assert [worker.result() for worker in pair] == [16, 16]
    assert store.list_keys() == ["go", "running"]
    with (
        expiring_only_when(
            lambda: running(ElasticMembership.assemble) and not running(joining.join), 0.2
        ),
        fails(pgsdk.DeadlineError, "1 workers", "min_size=2"),
    ):
        count(store.prefix("job"), 9, timeout=0.2, **hold)


def test_the_last_worker_deletes_what_a_killed_newcomer_left():
    job = pgsdk.MemoryStore().prefix("job")
    job.prefix("pgsdk-admission-1f").set(CLAIM, "left behind")
    job.prefix("mine").set(CLAIM, "not the job's")
    assert count(job, 1) == 1
    assert job.list_keys() == [f"mine/{CLAIM}"]


def test_a_newcomer_with_other_state_is_refused_and_harms_nobody():
    store = pgsdk.MemoryStore()
    first = background(count, store, 3, min_size=2)
    store.get(CLAIM)
    with fails(pgsdk.MismatchError, "total: torch.float32[]", "total: torch.float32[2]"):
        count(store, 3, min_size=2, state={"total": torch.zeros(2)})
    assert count(store, 3, min_size=2) == first.result() == 6


def test_mistakes_are_raised_and_not_retried():
    store = pgsdk.MemoryStore()
    for bad in ({"min_size": 0}, {"min_size": 3, "max_size": 2}, {"state": {"step": 3}}):
        with fails(pgsdk.UsageError):
            pgsdk.Elastic(store, **bad)
    with fails(pgsdk.UsageError, "with step"), pgsdk.Elastic(store) as job:
        list(job.steps(2))
    with fails(pgsdk.ClosedError):
        next(job.steps())
    with fails(RuntimeError, "size"):
        count(store, 1, lambda step: torch.ones(2) + torch.ones(3))

    def disagree():
        with pgsdk.Elastic(store, min_size=2) as job:
            for step in job.steps(1):
                with step:
                    job.group.allreduce(torch.ones(step.rank + 1)).wait()

    workers = [background(disagree) for _ in range(2)]
    assert all(isinstance(worker.exception(), pgsdk.MismatchError) for worker in workers)


def outlive_the_job(store, rank, size):
    job = store.prefix("job")
    if rank == 0:
        count(job, 5, lambda step: store.get("waiting") + die(), max_size=1)
    job.get(CLAIM)
    request = joining._request_admission
    joining._request_admission = lambda *args: (store.set("waiting", ""), request(*args))
    with fails(pgsdk.PeerError, "all workers with its state died"):
        count(job, 5, max_size=1)
    return count(job, 5, max_size=1)


def test_a_job_is_never_silently_started_over():
    assert launch_with_deaths(outlive_the_job, 2, [0])[1] == 5


def test_chaos(tmp_path):
    assert "equal their replay" in run_chaos(40, 0, tmp_path)


def test_the_example_ends_with_equal_weights():
    example = ROOT / "examples/train_elastic.py"
    output = output_of(sys.executable, example, "--steps", 150)
    assert "killed worker" in output
    digests = re.findall(r"finished with weights (\w+)", output)
    assert len(digests) == 3 and len(set(digests)) == 1
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] - 1


def compressing(store, rank, size):
    options = {"transport": "tcp", "compression": "bf16"}
    with pgsdk.Elastic(store.prefix("job"), min_size=2, timeout=TIMEOUT, options=options) as job:
        for step in job.steps(1):
            with step, job.group.subgroup([0, 1]) as pair:
                sums = [torch.full((6000,), 1 + 2**-12) for _ in range(2)]  # 1 in bfloat16
                job.group.allreduce(sums[0]).wait()
                pair.allreduce(sums[1]).wait()
    return [total.unique().tolist() for total in sums]


def test_the_options_reach_the_group_and_its_subgroups():
    assert launch(compressing, 2, threads=True) == [[[2.0], [2.0]]] * 2


def test_a_newcomer_takes_no_step_past_its_stop():
    store, numbers = pgsdk.MemoryStore(), []
    first = background(count, store, 6, step=5, min_size=2)
    store.get(CLAIM)
    assert count(store, 5, lambda step: numbers.append(step.number), min_size=2) == 0
    assert numbers == []
    assert count(store, 6, min_size=2) == first.result() == 2


def test_a_loss_that_a_subgroup_sees_first_is_swallowed_too():
    store, tries = pgsdk.MemoryStore(), []

    def leaver():
        store.get(CLAIM)
        with pgsdk.Elastic(store, timeout=TIMEOUT) as job:
            next(job.steps())
            with job.group.subgroup([0, 1]) as pair:
                pair.barrier().wait()
            until(job.group.errored)  # So its leaving cannot be what fails the group.

    left = background(leaver)
    with pgsdk.Elastic(store, timeout=TIMEOUT) as job:
        for step in job.steps():
            with step:
                if step.size == 2:
                    with job.group.subgroup([0, 1]) as pair:
                        pair.barrier().wait()
                        pair.barrier().wait()
            if tries or step.size == 2:
                tries.append((step.size, step.committed))
            if len(tries) == 2 or (left.done() and left.exception()):
                break
    left.result()
    assert tries == [(2, False), (1, True)]


def test_a_subgroups_failure_is_raised_if_no_worker_is_lost():
    def work(store):
        with pgsdk.Elastic(store, min_size=2, timeout=TIMEOUT) as job:
            for step in job.steps(1):
                with step, job.group.subgroup([step.rank]) as alone:
                    meet(store, "inside", step.rank, 2)
                    if step.rank == 0:
                        alone.abort()
                    alone.barrier().wait()
                if step.rank == 1:
                    return step.committed

    store = pgsdk.MemoryStore()
    first = background(work, store)
    store.get(CLAIM)
    assert work(store) is False
    with fails(pgsdk.AbortedError, "[0]"):
        first.result()


def test_a_backend_serves_each_membership_and_all_must_choose_alike():
    store, sizes = pgsdk.MemoryStore(), []

    def noted(context):
        sizes.append(context.size)
        return OverTheStore(context)

    stayer = background(count, store, 4, min_size=2, backend=noted)
    store.get(CLAIM)
    with fails(pgsdk.RendezvousError, "noted", "backend: native"):
        count(store, 4, min_size=2)
    assert count(store, 2, min_size=2, backend=noted) == 4
    assert count(store, 4, min_size=2, backend=noted) == stayer.result() == 8
    assert sizes == [2] * 4


def test_a_job_needs_no_backend_for_the_cpu():
    def work(store):
        with pgsdk.Elastic(store, min_size=2, backend={"cuda": "native"}, timeout=TIMEOUT) as job:
            for step in job.steps(2):
                with step:
                    ranks = job.group.allgather_object(step.rank).result()
            return ranks, job.step

    store = pgsdk.MemoryStore()
    other = background(work, store)
    assert work(store) == other.result() == ([0, 1], 2)


@pytest.mark.parametrize("faults", [2, 1000])
def test_a_backends_fault_is_tried_again_but_not_for_ever(faults):
    store, tries = pgsdk.MemoryStore(), []

    def faulty(context):
        if context.rank == 0:
            tries.append(context)
            if len(tries) <= faults:
                raise OSError("out of order")
        return OverTheStore(context)

    workers = [background(count, store, 2, min_size=2, backend=faulty) for _ in range(2)]
    if faults == 2:
        assert [worker.result() for worker in workers] == [4, 4]
    else:
        for worker in workers:
            with fails(pgsdk.PeerError, "out of order"):
                worker.result()
    assert len(tries) == 3


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("prefixes", [(), ("run", "job")])
def test_errors_name_the_jobs_prefix(prefixes, size):
    store = functools.reduce(pgsdk.Store.prefix, prefixes, pgsdk.MemoryStore())
    name = "/".join(prefixes) or "unnamed"

    def work():
        with pgsdk.Elastic(store, min_size=size, timeout=TIMEOUT) as job:
            step = next(job.steps())
            with job.group.subgroup([step.rank]) as alone:
                alone.abort()
                with fails(pgsdk.AbortedError, f'group "{name}[{step.rank}]"'):
                    alone.barrier().wait()
            meet(store, "before the abort", step.rank, size)
            job.group.abort()
            with fails(pgsdk.Error, f'group "{name}"'):
                job.group.barrier().wait()

    for worker in [background(work) for _ in range(size)]:
        worker.result()


def test_backends_leave_nothing_in_the_jobs_store():
    store = pgsdk.MemoryStore()
    job = store.prefix("job")
    workers = [background(count, job, 2, min_size=2, backend=OverTheStore) for _ in range(2)]
    assert [worker.result() for worker in workers] == [4, 4]
    assert store.list_keys() == []
