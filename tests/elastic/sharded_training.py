"""A small FSDP2, HSDP or ZeRO job, and its replay in one process."""

import pytest
import torch
from support.training import mlp, seeded
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import pgsdk

KINDS = ["fsdp", "hsdp", "zero"]
DATA = seeded(101, 9, seed=0).double()
BATCH = 16


def with_optimizer(model, optimizer):
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step % 7))
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def build(kind, group):
    model = mlp().double()
    if kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        zero = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, group, lr=0.003)
        return with_optimizer(ddp, zero)
    replicas = 2 if group.size() % 2 == 0 else 1
    mesh = group.device_mesh(r=replicas, s=-1) if kind == "hsdp" else group.device_mesh()
    for part in model[2], model:
        fully_shard(part, mesh=mesh)
    return with_optimizer(model, torch.optim.Adam(model.parameters(), lr=0.003))


def fingerprint(optimizer):
    """Of the weights and the optimizer's state, in which each element has a weight of its own."""
    states = getattr(optimizer, "optim", optimizer).state
    sums = torch.zeros(4, dtype=torch.float64)
    for place, parameter in enumerate(optimizer.param_groups[0]["params"]):
        for index, tensor in enumerate([parameter, *states.get(parameter, {}).values()]):
            whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            sums[index] += (whole.detach() * seeded(whole.shape, seed=place).double()).sum()
    return sums


def update(state, batch, weight=1):
    state["optimizer"].zero_grad()
    ((state["model"](batch[:, :6]) - batch[:, 6:]).square().mean() * weight).backward()
    state["optimizer"].step()
    state["schedule"].step()


def train(job, should_stop):
    """Yields the number and the resulting state of each committed step."""
    sampler = pgsdk.ElasticSampler(DATA, BATCH)
    loader = DataLoader(DATA, batch_sampler=sampler)
    for step in job.steps():
        with step:
            update(job.state, step.batch(loader), sampler.weight(step))
            sums, stop = fingerprint(job.state["optimizer"]), torch.tensor(should_stop())
            in_parts = hasattr(job.state["optimizer"], "optim")  # ZeRO's state is on one rank each.
            job.group.allreduce([sums[1:], stop] if in_parts else stop).wait()
        if step.committed:
            yield step.number, *sums.tolist()
            if stop:
                break


def replay(steps):
    model, sampler = mlp().double(), pgsdk.ElasticSampler(DATA, BATCH)
    state = with_optimizer(model, torch.optim.Adam(model.parameters(), lr=0.003))
    for number, entries in steps:
        update(state, DATA[sampler.indices(number)])
        # Sums over workers are rounded in another order. One wrong sample would show in 1e-4.
        expected = pytest.approx(fingerprint(state["optimizer"]).tolist(), rel=1e-8, abs=1e-9)
        assert all(entry == expected for entry in entries), f"step {number}: {entries}, {expected}"
