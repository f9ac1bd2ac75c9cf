"""DDP and ZeRO after a change of members."""

import copy
import threading
import warnings

import pytest
import torch
from support.harness import TIMEOUT, background, die, fails, group, launch_with_deaths, meet, until
from support.training import adam, alone, assert_close, batch, mlp, sgd, train, weights, wrapped
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import pgsdk
from pgsdk.testing import launch, run


def zero_of(ddp):
    from torch.distributed.optim import (
        ZeroRedundancyOptimizer,
    )  # Slow, for ranks that are processes.

    return ZeroRedundancyOptimizer(
        ddp.parameters(),
        torch.optim.Adam,
        ddp.process_group,
        parameters_as_bucket_view=True,
        lr=0.05,
    )


def killed_in_a_step(store, rank, size):
    pg = group(store, rank, size)
    ddp = wrapped(pg)
    optimizer = adam(ddp.parameters())
    train(ddp, optimizer, range(3), rank, 3)
    meet(store, "trained", rank, 3)
    if rank == 0:
        die()
    with pytest.raises(RuntimeError):
        train(ddp, optimizer, [3], rank, 3)
    pg.shrink()
    with fails(pgsdk.UsageError, "pg.resync(ddp, optimizer)"):
        ddp(batch(3))
    with torch.no_grad():
        ddp(batch(3))
    if rank == 2:  # As if it alone had finished the step.
        optimizer.zero_grad()
        ddp.module[0].weight.grad = torch.ones(8, 6)
        optimizer.step()
    pg.resync(ddp, optimizer)
    assert_close(weights(train(ddp, optimizer, range(3, 6), pg.rank(), 2)), alone(6))


def test_ddp_goes_on_after_a_death():
    launch_with_deaths(killed_in_a_step, 3, [0])


def leave(pg, leaver):
    """Whether this rank has left. The others have shrunk the group."""
    pg.agree(True).wait()
    if pg.rank() == leaver:
        pg.close()
        return True
    pg.shrink()
    return False


def changed_before_the_backward_pass(pg):
    ddp = wrapped(pg, static_graph=True)
    train(ddp, sgd(ddp.parameters()), range(3), pg.rank(), 3)
    loss = ddp(batch(3)).sum()
    if leave(pg, 1):
        return
    with fails(RuntimeError, "pg.resync(ddp, optimizer)"):
        loss.backward()
    pg.resync(ddp)
    train(ddp, sgd(ddp.parameters()), range(3, 6), pg.rank(), 2)
    assert_close(weights(ddp), alone(6, sgd))


def wrapped_anew(pg):
    old = wrapped(pg)
    train(old, sgd(old.parameters()), range(2), pg.rank(), 3)
    if not leave(pg, 0):
        new = wrapped(pg, old.module)
        train(new, sgd(new.parameters()), range(2, 4), pg.rank(), 2)
        assert_close(weights(new), alone(4, sgd))


def zero_loses_a_shard(pg):
    ddp = wrapped(pg)
    zero = zero_of(ddp)
    train(ddp, zero, range(2), pg.rank(), 3)
    owned = [index for index, p in enumerate(ddp.parameters()) if p in zero.optim.state]
    lost = pg.broadcast_object(owned, 0).result()
    if leave(pg, 0):
        return
    for call in zero.step, zero.consolidate_state_dict:
        with fails(pgsdk.UsageError, "pg.resync(ddp, optimizer)"):
            call()
    assert_close(weights(ddp), alone(2))
    pg.resync(ddp, zero)
    train(ddp, zero, range(2, 5), pg.rank(), 2)

    single = mlp()
    train(single, whole := adam(single.parameters()), range(2))
    for index in lost:
        del whole.state[list(single.parameters())[index]]
    assert_close(weights(ddp), weights(train(single, whole, range(2, 5))))
    zero.consolidate_state_dict()
    if pg.rank() == 0:
        assert_close(zero.state_dict()["state"], whole.state_dict()["state"])


def interrupted(store, rank, size):
    """Rank 0 is new, and a failure cuts its first resync short. It must not count as up to date."""
    pg = group(store, rank - 1, 2) if rank else group(store, 0, 3, "grown")
    model = mlp(0 if rank else 5)
    if rank:
        pg.agree(True).wait()
        pg.reconfigure(store.prefix("grown"), rank, 3)
    if rank == 2:
        return pg.close()
    with pg:
        with fails(pgsdk.PeerError):
            pg.resync(model)
        pg.shrink()
        pg.resync(model)
    assert torch.equal(weights(model), weights(mlp()))


def test_a_resync_that_failed_is_tried_again_from_the_same_root():
    launch(interrupted, 3, threads=True, timeout=TIMEOUT)


def comes_back(store, rank, size):
    """Rank 0 returns from a larger group than the others', but with older weights."""
    with group(store, rank, size) as pg:
        model = mlp()
        pg.agree(True).wait()
        if rank == 0:
            pg.reconfigure(pgsdk.MemoryStore(), 0, 1)
        else:
            pg.shrink()
            pg.resync(model)
            model = mlp(1)
            pg.agree(True).wait()
        pg.reconfigure(store.prefix("again"), rank, size)
        second = copy.deepcopy(model)
        for part in model, second:
            pg.resync(part)
    assert torch.equal(weights(model), weights(mlp(1))) and torch.equal(
        weights(model), weights(second)
    )


def test_a_rank_that_comes_back_takes_the_others_state():
    launch(comes_back, 3, threads=True, timeout=TIMEOUT)


def changed_during_the_backward_pass(pg):
    plain, hooked = wrapped(pg), wrapped(pg)
    if pg.rank() != 0:
        with fails(pgsdk.Error):
            pg.recv(torch.ones(1), 0).wait()
        return

    reached = threading.Event()
    plain.module[0].weight.register_hook(lambda _: reached.set())
    stuck = background(plain(batch(0)).sum().backward)
    assert reached.wait(TIMEOUT)
    pg.reconfigure(pgsdk.MemoryStore(), 0, 1)
    with fails(RuntimeError):
        stuck.result(TIMEOUT)

    def changing(_, bucket):
        pg.reconfigure(pgsdk.MemoryStore(), 0, 1)
        return default_hooks.allreduce_hook(pg, bucket)

    pg.resync(hooked)
    hooked.register_comm_hook(None, changing)
    hooked(batch(0)).sum().backward()
    (single := mlp())(batch(0)).sum().backward()
    assert_close(hooked.module[0].weight.grad, single[0].weight.grad)


def mistakes(pg):
    ddp = wrapped(pg)
    with fails(pgsdk.UsageError, "resync needs"):
        pg.resync()
    with fails(pgsdk.UsageError, "not Tensor"):
        pg.resync(torch.ones(1))
    with fails(pgsdk.UsageError, "root is 3"):
        pg.resync(ddp, root=3)
    with fails(pgsdk.UsageError, "inside this Sequential"):
        pg.resync(torch.nn.Sequential(ddp))
    with fails(pgsdk.UsageError, "another group"), pg.subgroup([pg.rank()]) as other:
        other.resync(ddp)
    with fails(pgsdk.MismatchError, "but rank 2 called resync(Sequential", ranks=[0, 2]):
        pg.resync(ddp.module if pg.rank() == 2 else ddp)
    pg.resync(model := mlp(pg.rank()), root=1)
    assert torch.equal(weights(model), weights(mlp(1)))


@pytest.mark.parametrize(
    "job",
    [changed_before_the_backward_pass, changed_during_the_backward_pass, wrapped_anew, mistakes],
)
def test_on_three_ranks(job):
    run(job, 3, threads=True, timeout=TIMEOUT)


def test_zero_keeps_the_survivors_state_and_says_what_was_lost():
    with pytest.warns(RuntimeWarning, match="1 of 6 parameters was lost"):
        run(zero_loses_a_shard, 3, threads=True, timeout=TIMEOUT)


def grows(store, rank, size, compressed):
    """The newcomer is rank 0, and the others have long had their buckets rearranged."""
    pg = group(store, rank - 1, 2) if rank else group(store, 0, 3, "grown")
    ddp = torch.nn.parallel.DistributedDataParallel(
        mlp(0 if rank else 5), process_group=pg, init_sync=False
    )
    if compressed:
        state = powerSGD_hook.PowerSGDState(pg, 8, start_powerSGD_iter=3, min_compression_rate=1)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    zero = zero_of(ddp)
    if rank:
        train(ddp, zero, range(3), pg.rank(), 2)
        pg.agree(True).wait()
        pg.reconfigure(store.prefix("grown"), rank, 3)
    pg.resync(ddp, zero)
    assert_close(weights(train(ddp, zero, range(3, 6), rank, 3)), alone(6))
    assert 0 < len(zero.optim.state) < 6
    pg.agree(True).wait()
    pg.close()


@pytest.mark.parametrize("compressed", [False, True])
def test_a_newcomer_gets_the_weights_and_its_shard(compressed):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        launch(grows, 3, args=[compressed], threads=True, timeout=TIMEOUT)


def elastic_worker(store, seed, sizes):
    model = mlp(seed)
    optimizer = sgd(model.parameters())
    with pgsdk.Elastic(store, state={"model": model}, timeout=TIMEOUT) as job:
        ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=job.group)
        for step in job.steps():
            if seed and sizes.count(2) >= 3:
                return None  # It leaves in the middle of the other's step.
            with step:
                optimizer.zero_grad()
                ddp(batch(step.number % 5, step.rank, step.size)).square().mean().backward()
            if step.committed:
                optimizer.step()
                sizes.append(step.size)
                if sizes[-3:] == [2, 1, 1]:
                    return weights(model)


def test_elastic_keeps_ddp_in_step_by_itself():
    store, sizes = pgsdk.MemoryStore(), []
    first = background(elastic_worker, store, 0, sizes)
    until(lambda: len(sizes) > 2 or first.done())
    elastic_worker(store, 1, [])
    result, single = first.result(TIMEOUT), mlp()
    train(single, sgd(single.parameters()), [step % 5 for step in range(len(sizes))])
    assert sizes.count(2) == 3
    assert_close(result, weights(single))


def test_torch_s_ddp_on_torchft_s_group_is_stopped_too(tcp):
    pytest.importorskip("torchft")
    pg = pgsdk.torchft.ProcessGroup()
    ddp = torch.nn.parallel.DistributedDataParallel(mlp(), process_group=pg, init_sync=False)
    pg.configure(f"127.0.0.1:{tcp.port}/quorum", "replica", 0, 1)
    with fails(pgsdk.UsageError, "make it anew"):
        ddp(batch(0))
    pg.shutdown()


def test_elastic_refuses_zero():
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg, fails(pgsdk.UsageError, "resync"):
        pgsdk.Elastic(pgsdk.MemoryStore(), state={"optimizer": zero_of(wrapped(pg))})
