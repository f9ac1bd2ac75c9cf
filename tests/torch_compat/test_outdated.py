"""What was built for an old membership raises, even at a size where it never communicates."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.harness import assert_works, fails
from support.training import batch, mlp, wrapped
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import pgsdk
from pgsdk.testing import launch, run


def fsdp(pg):
    model = fully_shard(mlp(), mesh=pg.device_mesh())
    return lambda: model(batch(0)).sum().backward()


def hsdp(pg):
    model = fully_shard(mlp(), mesh=pg.device_mesh(replicate=-1, shard=1))
    return lambda: model(batch(0)).sum().backward()


def fsdp_backward(pg):
    model = fully_shard(mlp(), mesh=pg.device_mesh())
    loss = [None]

    def use():
        if loss[0] is not None:
            loss[0].backward()
        loss[0] = model(batch(0)).sum() if loss[0] is None else None

    return use


def tensor_parallelism(pg):
    model = parallelize_module(mlp()[0], pg.device_mesh(tp=-1, one=1)["tp"], ColwiseParallel())
    return lambda: model(batch(0))


def full_tensor(pg):
    return distribute_tensor(torch.ones(4), pg.device_mesh(), [Shard(0)]).full_tensor


def copied_tensor(pg):
    return copy.deepcopy(
        DTensor.from_local(torch.ones(4), pg.device_mesh(), [Partial()])
    ).full_tensor


def copied_mesh(pg):
    mesh = copy.deepcopy(pg.device_mesh())
    return lambda: distribute_tensor(torch.ones(4), mesh, [Shard(0)])


def mesh_from_group(pg):
    mesh = dist.DeviceMesh.from_group(pg, "cpu")
    return lambda: DTensor.from_local(torch.ones(4), mesh, [Partial()]).full_tensor()


def group_of_a_mesh(pg):
    group = pg.device_mesh().get_group()
    return lambda: dist.get_world_size(group)


def new_group(pg):
    with pg.scope():
        group = dist.new_group()
    return lambda: dist.get_world_size(group)


def ddp(pg):
    model = wrapped(pg)
    return lambda: model(batch(0)).sum().backward()


def ddp_on_a_mesh(pg):
    return ddp(pg.device_mesh().get_group())


def zero(pg):
    return ZeroRedundancyOptimizer(mlp().parameters(), torch.optim.Adam, process_group=pg).step


def pipeline(pg):
    stage = PipelineStage(nn.Linear(6, 6), pg.rank(), pg.size(), torch.device("cpu"), group=pg)
    schedule = ScheduleGPipe(stage, 2)
    return lambda: schedule.step(*([batch(0)] if pg.rank() == 0 else []))


def pipeline_in_a_scope(pg):
    with pg.scope():
        stage = PipelineStage(nn.Linear(6, 6), pg.rank(), pg.size(), torch.device("cpu"))

    def use():
        with pg.scope():
            ScheduleGPipe(stage, 2).step(*([batch(0)] if pg.rank() == 0 else []))

    return use


BUILDERS = [
    *(fsdp, hsdp, fsdp_backward, tensor_parallelism, full_tensor, copied_tensor, copied_mesh),
    *(mesh_from_group, group_of_a_mesh, new_group, ddp, ddp_on_a_mesh, zero, pipeline),
    pipeline_in_a_scope,
]


def outdated(pg, build):
    use = build(pg)
    use()
    pg.agree(True).wait()
    pg.shrink()
    with fails(pgsdk.UsageError, "changed"):
        use()
    assert_works(pg)
    build(pg)()
    pg.agree(True).wait()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("build", BUILDERS)
def test_it_raises_after_a_change_and_works_when_built_anew(build, size):
    run(outdated, size, args=[build], threads=True)


def test_an_old_shard_can_still_be_read_and_an_old_name_is_gone():
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg:
        tensor, name = distribute_tensor(torch.ones(2), pg.device_mesh(), [Shard(0)]), pg.group_name
        pg.reconfigure(pgsdk.MemoryStore(), 0, 1)
        assert tensor.to_local().tolist() == [1, 1] and "DTensor" in repr(tensor)
        with fails(RuntimeError, name):
            all_reduce(torch.ones(1), "sum", name)


def in_a_join(pg):
    for collectives in (0, 1):
        with fails(pgsdk.UsageError, "since this Join was entered"), pgsdk.Join(pg):
            pg.shrink()
            for _ in range(collectives):
                pg.allreduce(torch.ones(1))
        assert_works(pg)
        pg.agree(True).wait()


@pytest.mark.parametrize("size", [1, 2])
def test_a_join_ends_with_its_members_and_spares_the_new_ones(size):
    run(in_a_join, size, threads=True)


def under_init_process_group(store, rank, size):
    pgsdk.register_with_torch()
    dist.init_process_group("pgsdk", store=store, rank=rank, world_size=size)
    model = fully_shard(mlp(), mesh=dist.init_device_mesh("cpu", (size,)))
    model(batch(0)).sum().backward()
    dist.group.WORLD.shrink()
    for use in (lambda: model(batch(0)), model[0].bias.full_tensor):
        with fails(pgsdk.UsageError, "changed its members"):
            use()


def test_a_mesh_on_torch_s_default_group_ends_too():
    launch(under_init_process_group, 1)
