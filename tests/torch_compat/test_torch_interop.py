"""torch's own code takes a group as it is, and never gains a default group."""

import copy

import torch
import torch.distributed as dist
from support.harness import fails
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import pgsdk
from pgsdk.testing import run


def functions(pg):
    rank, new = pg.rank(), lambda *xs: torch.tensor(xs, dtype=torch.float32)
    assert isinstance(pg, dist.ProcessGroup) and isinstance(pg.barrier(), dist.Work)
    assert (dist.get_world_size(pg), isinstance(pg.barrier(), pgsdk.Work)) == (2, True)
    own = new(rank + 1)
    dist.all_reduce(own, dist.ReduceOp.AVG, group=pg)
    assert own == 1.5
    work = dist.all_reduce(own, group=pg, async_op=True)
    assert work.get_future().wait()[0] == 3 and work.wait()
    dist.broadcast(own := new(rank), group=pg, group_src=1)
    assert own == 1
    dist.reduce(own, group=pg, group_dst=0)
    assert own == 2 - rank
    dist.all_gather(pair := [new(0), new(0)], new(rank + 1), group=pg)
    assert pair == [1, 2]
    dist.reduce_scatter(own, pair, group=pg)
    assert own == 2 * (rank + 1)
    dist.all_to_all_single(wide := new(0, 0), new(rank, rank + 2), group=pg)
    assert wide.tolist() == [2 * rank, 2 * rank + 1]
    dist.all_to_all(pair, [new(rank), new(rank + 2)], group=pg)
    assert pair == wide.tolist()
    (
        dist.irecv(own, group=pg, group_src=0) if rank else dist.isend(own, group=pg, group_dst=1)
    ).wait()
    assert own == 2
    dist.barrier(group=pg)
    with fails(pgsdk.MismatchError, ranks=[0, 1]):
        dist.all_reduce(torch.ones(rank + 1), group=pg)
    assert not dist.is_initialized()


def test_torch_s_functions_take_the_group(transport):
    run(functions, 2)


def training(pg):
    def trained(model, rows):
        for step in range(4):
            batch = torch.randn(8, 5, generator=torch.Generator().manual_seed(step))
            model.zero_grad()
            model(batch[rows]).square().mean().backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    def model(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(5, 9), torch.nn.Tanh(), torch.nn.Linear(9, 2))

    results = []
    for hook, settings in [(None, {"find_unused_parameters": True}), (default_hooks, {})]:
        ddp = torch.nn.parallel.DistributedDataParallel(
            model(pg.rank()), process_group=pg, bucket_cap_mb=1e-4, **settings
        )
        if hook:
            ddp.register_comm_hook(pg, hook.allreduce_hook)
        results.append(trained(ddp, slice(pg.rank(), None, 2)))
        torch.testing.assert_close(results[-1], trained(model(0), slice(None)))
    with fails(pgsdk.UsageError, "cannot be copied"):
        copy.copy(pg)
    assert not dist.is_initialized()
    return torch.cat(results)


def test_ddp_trains_as_one_process_does():
    assert torch.equal(*run(training, 2))
