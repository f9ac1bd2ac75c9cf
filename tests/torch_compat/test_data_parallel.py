"""DDP and ZeRO on a group, with no default group, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.harness import fails
from support.training import (
    adam,
    alone,
    assert_close,
    batch,
    initialized,
    mlp,
    seeded,
    sgd,
    train,
    trained,
    weights,
    wrapped,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook import hook_with_zero_step
from torch.distributed.optim import ZeroRedundancyOptimizer

from pgsdk.testing import run


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(mlp(seed) for seed in range(4))

    def forward(self, rows, branch):
        return self.branches[branch](rows).square().mean()


def unused_parameters(pg):
    ddp, single = wrapped(pg, Branches(), find_unused_parameters=True), Branches()
    for step in range(2):
        ddp(batch(step, pg.rank(), 3), (pg.rank() + step) % 3).backward()
        for rank in range(3):
            (single(batch(step, rank, 3), (rank + step) % 3) / 3).backward()
    assert [p.grad is None for p in ddp.parameters()] == [False] * 18 + [True] * 6
    assert_close([p.grad for p in ddp.parameters()], [p.grad for p in single.parameters()])


def no_sync(pg):
    ddp, single, own = wrapped(pg), mlp(), mlp()
    with ddp.no_sync():
        ddp(batch(0, pg.rank(), 3)).sum().backward()
    own(batch(0, pg.rank(), 3)).sum().backward()
    assert_close(ddp.module[0].weight.grad, own[0].weight.grad)
    ddp(batch(1, pg.rank(), 3)).sum().backward()
    (single(torch.cat([batch(0), batch(1)])).sum() / 3).backward()
    assert_close(ddp.module[0].weight.grad, single[0].weight.grad)


def sparse_gradients(pg):
    def embedded(wrap, rank, size):
        model = wrap(initialized(nn.Sequential(nn.Embedding(20, 6, sparse=True), mlp())))
        optimizer = sgd(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            words = (seeded(12, seed=step) * 100).long().remainder(20)
            model(words[rank::size]).square().mean().backward()
            assert next(model.parameters()).grad.is_sparse
            optimizer.step()
        return weights(model)

    assert_close(embedded(lambda m: wrapped(pg, m), pg.rank(), 3), embedded(lambda m: m, 0, 1))


def deep_copy(pg):
    ddp = wrapped(pg, gradient_as_bucket_view=True)
    with fails(RuntimeError, "default process group"):
        copy.deepcopy(ddp)
    with pg.scope():
        twin = copy.deepcopy(ddp)
    assert twin.process_group is pg
    assert_close(trained(pg, twin, 3), alone(3, sgd))
    assert torch.equal(weights(ddp), weights(mlp()))


def zero(pg):
    single = mlp()
    train(single, whole := adam(single.parameters()), range(4))
    for views in (False, True):
        ddp = wrapped(pg, static_graph=views)
        optimizer = ZeroRedundancyOptimizer(
            ddp.parameters(), torch.optim.Adam, pg, parameters_as_bucket_view=views, lr=0.05
        )
        assert_close(trained(pg, ddp, 4, lambda _, made=optimizer: made), weights(single))
        assert 0 < len(optimizer.optim.state) < 6
        optimizer.consolidate_state_dict(to=1)
        if pg.rank() == 1:
            assert_close(optimizer.state_dict()["state"], whole.state_dict()["state"])


def zero_in_the_backward_pass(pg):
    ddp = wrapped(pg)
    optimizer = ZeroRedundancyOptimizer(
        ddp.parameters(), torch.optim.SGD, pg, overlap_with_ddp=True, lr=0.2
    )
    ddp.register_comm_hook(pg, hook_with_zero_step(default_hooks.allreduce_hook, ddp, optimizer))
    for step in (0, 0, 0, 1, 2):  # torch spends two steps on learning the buckets.
        ddp.zero_grad()
        ddp(batch(step, pg.rank(), 3)).square().mean().backward()
    assert_close(weights(ddp), alone(3, sgd))


@pytest.mark.parametrize(
    "form",
    [
        unused_parameters,
        no_sync,
        sparse_gradients,
        deep_copy,
        zero,
        zero_in_the_backward_pass,
    ],
)
def test_it_matches_one_process(form):
    run(form, 3, threads=True, timeout=60)
    assert not dist.is_initialized()
