"""Join with torch's own DDP and ZeRO, against one process."""

import contextlib

import torch
from support.harness import fails
from support.training import adam, assert_close, batch, initialized, mlp, sgd, train, weights
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import pgsdk
from pgsdk import Join
from pgsdk.testing import run

SIZE = 3


def wrapped(pg, model=None, **settings):
    model = mlp() if model is None else model
    return DistributedDataParallel(model, process_group=pg, bucket_cap_mb=1e-4, **settings)


def sharded(pg, ddp, **settings):
    return ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, pg, lr=0.05, **settings)


def loss_of(model, step, rank):
    return model(batch(step, rank, SIZE)).square().mean()


def alone(counts, model, optimizer, by_active=False, after_backward=lambda step: True):
    for step in range(max(counts)):
        ranks = [rank for rank in range(SIZE) if step < counts[rank]]
        total = sum(loss_of(model, step, rank) for rank in ranks)
        (total / (len(ranks) if by_active else SIZE)).backward()
        if after_backward(step):
            optimizer.step()
            optimizer.zero_grad()
    return model


def uneven(pg, counts, ddp, optimizer):
    train(ddp, optimizer, range(counts[pg.rank()]), pg.rank(), SIZE)
    optimizer.zero_grad()


def both_divisors_and_then_no_join(pg):
    for by_active, counts in (False, (0, 4, 2)), (True, (4, 1, 2)):
        ddp, single = wrapped(pg), mlp()
        with Join(ddp, divide_by_initial_world_size=not by_active):
            uneven(pg, counts, ddp, sgd(ddp.parameters()))
        assert_close(
            weights(ddp), weights(alone(counts, single, sgd(single.parameters()), by_active))
        )
        uneven(pg, (2, 2, 2), ddp, sgd(ddp.parameters()))
        assert_close(weights(ddp), weights(alone((2, 2, 2), single, sgd(single.parameters()))))


def zero_over_two_epochs(pg):
    for as_views in False, True:
        ddp, single = wrapped(pg, gradient_as_bucket_view=as_views), mlp()
        zero, reference = (
            sharded(pg, ddp, parameters_as_bucket_view=as_views),
            adam(single.parameters()),
        )
        for counts in (1, 4, 3), (3, 0, 2):
            with Join([ddp, zero]):
                uneven(pg, counts, ddp, zero)
            assert all(parameter.grad is None for parameter in ddp.parameters())
            assert_close(weights(ddp), weights(alone(counts, single, reference)))


def zero_with_accumulation_clipping_a_schedule_and_plain_calls(pg):
    counts, ddp, single = (2, 6, 4), wrapped(pg), mlp()
    zero, reference = sharded(pg, ddp), adam(single.parameters())

    def prepare(model, optimizer, step):
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.param_groups[0]["lr"] = 0.05 / step
        return step % 2

    def count_ranks(step):
        assert pg.allreduce(torch.ones(1)).result()[0] == sum(step < each for each in counts)

    with Join([zero, ddp], divide_by_initial_world_size=False):
        for step in range(counts[pg.rank()]):
            with contextlib.nullcontext() if step % 2 else ddp.no_sync():
                loss = loss_of(ddp, step, pg.rank())
                count_ranks(step)
                loss.backward()
            count_ranks(step)
            if prepare(ddp, zero, step):
                zero.step()
                zero.zero_grad()
    alone(counts, single, reference, True, lambda step: prepare(single, reference, step))
    assert_close(weights(ddp), weights(single))


def an_ordinary_optimizer_catches_up_by_resync(pg):
    ddp, single = wrapped(pg), mlp()
    optimizer, reference = adam(ddp.parameters()), adam(single.parameters())
    for counts in (1, 2, 3), (2, 2, 2):
        with Join(ddp) as join:
            uneven(pg, counts, ddp, optimizer)
        pg.resync(optimizer, root=join.last_joiners[0])
        assert_close(weights(ddp), weights(alone(counts, single, reference)))


def comm_hooks_among_plain_calls(pg):
    def own_hook(_, bucket):
        """Its second collective comes from a callback."""
        work = pg.allreduce(bucket.buffer().mul_(0.5), "avg")
        return work.get_future().then(
            lambda _: pg.allreduce(bucket.buffer(), "max").result()[0].mul_(2)
        )

    counts = 1, 5, 3
    single = mlp()
    expected = weights(alone(counts, single, sgd(single.parameters())))
    # At full rank, PowerSGD loses nothing.
    power = powerSGD_hook.PowerSGDState(pg, 8, start_powerSGD_iter=2, min_compression_rate=0.1)
    for state, hook, tolerance in [
        (pg, default_hooks.fp16_compress_hook, 2e-3),
        (None, own_hook, 1e-4),
        (power, powerSGD_hook.powerSGD_hook, 1e-3),
    ]:
        ddp = DistributedDataParallel(mlp(), process_group=pg) if state is None else wrapped(pg)
        ddp.register_comm_hook(state, hook)
        optimizer = sgd(ddp.parameters())
        with Join(ddp):
            for step in range(counts[pg.rank()]):
                train(ddp, optimizer, [step], pg.rank(), SIZE)
                assert pg.allreduce(torch.ones(2), "avg").result()[0].tolist() == [1, 1]
        assert_close(weights(ddp), expected, tolerance)
    assert power.iter == 5 and power.compression_stats()[0] > 0
    with fails(pgsdk.UsageError, "comm hook"), Join(ddp, divide_by_initial_world_size=False):
        pass


class CountRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, pg, seen):
        ctx.count = lambda: seen.append(pg.allreduce(torch.ones(1)).result()[0].item())
        ctx.count()
        return rows.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.count()
        return gradient, None, None


class Mixed(nn.Module):
    """Has a buffer, an unused layer, and plain calls in both passes."""

    def __init__(self, pg=None):
        super().__init__()
        self.used, self.unused = mlp(), nn.Linear(2, 2)
        self.register_buffer("steps", torch.zeros(1))
        self.pg, self.seen = pg, []
        initialized(self)

    def forward(self, rows):
        self.steps += 1
        hidden = self.used[:2](rows)
        if self.pg is not None:
            hidden = CountRanks.apply(hidden, self.pg, self.seen)
        return self.used[2:](hidden)


def buffers_unused_layers_and_plain_calls_inside_the_model(pg):
    counts, single, model = (1, 3, 2), Mixed(), Mixed(pg)
    ddp = wrapped(pg, model, find_unused_parameters=True)
    with Join(ddp):
        uneven(pg, counts, ddp, sgd(ddp.parameters()))
    assert_close(weights(ddp), weights(alone(counts, single, sgd(single.parameters()))))
    assert model.steps == 3
    assert model.seen == [3, 3, 2, 2, 1, 1][: 2 * counts[pg.rank()]]


def throwing_leaves_ddp_usable(pg):
    ddp, single = wrapped(pg), mlp()
    zero = sharded(pg, ddp)
    with fails(pgsdk.UnevenInputsError, ranks=[1]), Join([ddp, zero], True, True):
        uneven(pg, (3, 2, 4), ddp, zero)
    zero.zero_grad()
    uneven(pg, (1, 1, 1), ddp, zero)
    reference = adam(single.parameters())
    alone((2, 2, 2), single, reference)
    assert_close(weights(ddp), weights(alone((1, 1, 1), single, reference)))


def what_cannot_work_is_refused(pg):
    with fails(pgsdk.UsageError, "sparse"), Join(wrapped(pg, nn.Embedding(2, 3, sparse=True))):
        pass
    ddp = wrapped(pg)
    with pg.subgroup(range(SIZE)) as other:
        zero = sharded(other, ddp)
        with fails(pgsdk.UsageError, "must be on one group", "ZeroRedundancyOptimizer"):
            Join([ddp, zero])
        with fails(pgsdk.UsageError, "closure"), Join(zero):
            zero.step(lambda: 0.0)


def a_forward_pass_with_no_backward_is_an_error(pg):
    ddp = wrapped(pg)
    kinds = pgsdk.MismatchError, pgsdk.AbortedError
    with fails(kinds, "a main hook called allreduce"), Join(ddp), torch.no_grad():
        for step in range(2 * pg.rank()):
            loss_of(ddp, step, pg.rank())


def every_check(pg):
    both_divisors_and_then_no_join(pg)
    zero_over_two_epochs(pg)
    zero_with_accumulation_clipping_a_schedule_and_plain_calls(pg)
    an_ordinary_optimizer_catches_up_by_resync(pg)
    comm_hooks_among_plain_calls(pg)
    buffers_unused_layers_and_plain_calls_inside_the_model(pg)
    throwing_leaves_ddp_usable(pg)
    what_cannot_work_is_refused(pg)
    a_forward_pass_with_no_backward_is_an_error(pg)
    assert not torch.distributed.is_initialized()


def test_ddp_and_zero_on_uneven_inputs():
    run(every_check, SIZE)
