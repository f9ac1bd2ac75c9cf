"""Meshes, and what torch builds on them, against one process."""

import copy
import gc
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.harness import background, fails, form, group
from support.training import (
    adam,
    alone,
    assert_close,
    batch,
    mlp,
    seeded,
    sgd,
    train,
    trained,
    weights,
    wrapped,
)
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pgsdk
from pgsdk.testing import launch, run


def sharded(mesh, model=None, **settings):
    model = mlp() if model is None else model
    for part in model[0], model[2], model:
        fully_shard(part, mesh=mesh, **settings)
    return model


def tensor_parallel(mesh):
    return parallelize_module(mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def meshes(pg):
    rank, mesh = pg.rank(), pg.device_mesh(dp=-1, tp=2)
    assert (mesh.shape, mesh.get_rank()) == ((2, 2), rank)
    assert mesh["dp"].mesh.tolist() == [rank % 2, rank % 2 + 2]
    assert mesh["tp"].get_local_rank() == rank % 2
    assert mesh._flatten().get_group().size() == 4
    assert mesh == pg.device_mesh(dp=2, tp=2) == copy.deepcopy(mesh)
    other = pg.subgroup(range(4))
    lookalike = other.device_mesh(dp=2, tp=2)
    assert mesh != lookalike and mesh["tp"] != lookalike["tp"]
    for wrong in {"dp": 3}, {"dp": -1, "tp": -1}, {"dp": 0, "tp": -1}, {"dp": -2, "tp": -2}:
        with fails(pgsdk.UsageError, "device_mesh(dp="):
            pg.device_mesh(**wrong)

    axes = pg.grid(dp=2, tp=2)
    assert dist.DeviceMesh.from_group(other, "cpu") != dist.DeviceMesh.from_group(pg, "cpu")
    arguments = list(axes.values()), "cpu", [[0, 1], [2, 3]]
    with fails(pgsdk.UsageError, "inside that group's scope()"):
        dist.DeviceMesh.from_group(*arguments, mesh_dim_names=("dp", "tp"))
    with pg.scope():
        assert dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")) == mesh
        made = dist.DeviceMesh.from_group(*arguments, mesh_dim_names=("dp", "tp"))
    for each in made["dp"], dist.DeviceMesh.from_group(axes["dp"], "cpu"):
        total = DTensor.from_local(torch.tensor([rank]), each, [Partial()]).full_tensor()
        assert total == 2 * (rank % 2) + 2


def dtensors(pg):
    mesh, left, right = (
        pg.device_mesh(rows=2, columns=2),
        seeded(5, 6, seed=0),
        seeded(6, 4, seed=1),
    )
    a = distribute_tensor(left, mesh, [Shard(0), Shard(1)])
    b = distribute_tensor(right, mesh, [Replicate(), Shard(0)])
    assert_close((a @ b).full_tensor(), left @ right)
    assert_close(a.redistribute(mesh, [Shard(1), Shard(0)]).sum().full_tensor(), left.sum())
    checked = DTensor.from_local(left + pg.rank(), mesh, [Replicate()] * 2, run_check=True)
    assert torch.equal(checked.to_local(), left)
    with fails(ValueError, "Inconsistent tensor metadata"):
        DTensor.from_local(torch.ones(1 + pg.rank()), mesh, [Replicate()] * 2, run_check=True)
    elsewhere = distribute_tensor(left, pg.subgroup(range(4)).device_mesh(rows=2, columns=2))
    with pytest.raises((RuntimeError, NotImplementedError, ValueError), match=r"(?i)mesh"):
        checked + elsewhere


def convolution(pg):
    """torch asks for the default group's rank and size here."""
    mesh, image, kernel = pg.device_mesh(), seeded(4, 1, 4, 5, seed=0), seeded(1, 1, 3, 3, seed=1)
    parts = distribute_tensor(image, mesh, [Shard(0)]), distribute_tensor(kernel, mesh)
    result = torch.conv2d(*parts, distribute_tensor(torch.zeros(1), mesh), padding=1)
    assert_close(result.full_tensor(), torch.conv2d(image, kernel, padding=1))


def tensor_parallelism(pg):
    model = tensor_parallel(pg.device_mesh())
    assert model[0].weight.to_local().shape == (2, 6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, foreach=False)
    assert_close(weights(train(model, optimizer, range(3))), alone(3, sgd))


def fsdp(pg):
    for reshard in True, 2:
        model = sharded(pg.device_mesh(), reshard_after_forward=reshard)
        assert model[0].weight.to_local().shape == (2, 6)
        assert_close(trained(pg, model, 3, adam), alone(3))
    with pg.scope():
        model = fully_shard(mlp())
    assert_close(trained(pg, model, 3), alone(3, sgd))


def hsdp(pg):
    model = sharded(pg.device_mesh(replicate=2, shard=2))
    assert model[0].weight.to_local().shape == (4, 6)
    assert_close(trained(pg, model, 3), alone(3, sgd))


def fsdp_over_tensor_parallelism(pg):
    mesh = pg.device_mesh(dp=2, tp=2)
    model = sharded(mesh["dp"], tensor_parallel(mesh["tp"]))
    train(model, sgd(model.parameters()), range(3), pg.rank() // 2, 2)
    assert_close(weights(model), alone(3, sgd))


def pipelines(pg):
    """Two of them, on subgroups."""
    line, model, single = pg.split(pg.rank() % 2), mlp(), mlp()
    part = slice(0, 2) if line.rank() == 0 else slice(2, None)
    stage = PipelineStage(model[part], line.rank(), 2, torch.device("cpu"), group=line)
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = sgd(model[part].parameters())
    for step in range(3):
        optimizer.zero_grad()
        schedule.step(batch(step)) if line.rank() == 0 else schedule.step(target=torch.zeros(12, 3))
        optimizer.step()
    train(single, sgd(single.parameters()), range(3))
    assert_close(weights(model[part]), weights(single[part]))


def state_from_rank_0(pg):
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for model in sharded(pg.device_mesh()), wrapped(pg):
        state = mlp(7).state_dict() if pg.rank() == 0 else {}
        states.set_model_state_dict(model, state, options=options)
        assert torch.equal(weights(model), weights(mlp(7)))


def two_jobs_at_once(pg):
    """Each rank has a thread for each, and a different rank in the two."""
    other = pg.subgroup([3, 2, 1, 0])

    def first():
        with pg.scope():
            return trained(pg, sharded(dist.init_device_mesh("cpu", (4,))), 4, adam)

    def second():
        with other.scope():
            ddp = nn.parallel.DistributedDataParallel(mlp(1 + other.rank()))
            zero = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, lr=0.05)
            train(ddp, zero, range(5), dist.get_rank(), dist.get_world_size())
            return weights(ddp), trained(other, sharded(other.device_mesh(), mlp(2)), 2)

    jobs = background(first), background(second)
    assert_close(jobs[0].result(), alone(4))
    assert_close(jobs[1].result(), (alone(5, seed=1), alone(2, sgd, seed=2)))


def a_mesh_ends_with_its_members(pg):
    """The same size with other ranks would put each shard in the wrong place."""
    store, mesh = pg.get_group_store(), pg.device_mesh(dp=2, tp=2)
    model = sharded(mesh)
    trained(pg, model, 1)
    pg.barrier().wait()
    pg.agree(True).wait()
    pg.reconfigure(pgsdk.PrefixStore("reversed", store), 3 - pg.rank(), 4)
    with fails(pgsdk.UsageError, "has changed its members"):
        model(batch(0))
    with fails(pgsdk.UsageError, "has changed its members"):
        mesh["tp"]
    assert_close(trained(pg, sharded(pg.device_mesh(dp=2, tp=2)), 2), alone(2, sgd))


def a_shrink_wakes_the_mesh(pg):
    mesh = pg.device_mesh()
    if pg.rank() != 0:
        with fails(pgsdk.Error):
            mesh.get_group().barrier().wait()
    assert pg.shrink() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "job",
    [
        meshes,
        dtensors,
        convolution,
        tensor_parallelism,
        fsdp,
        hsdp,
        fsdp_over_tensor_parallelism,
        pipelines,
        state_from_rank_0,
        two_jobs_at_once,
        a_mesh_ends_with_its_members,
        a_shrink_wakes_the_mesh,
    ],
)
def test_on_four_ranks(job):
    run(job, 4, threads=True, timeout=60)
    assert not dist.is_initialized()


def compiled_tensor_parallelism(pg):
    model = tensor_parallel(pg.device_mesh(tp=2))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, foreach=False)
    assert_close(weights(train(compiled, optimizer, range(2))), alone(2, sgd))


@pytest.mark.slow
def test_compiled_tensor_parallelism():
    run(compiled_tensor_parallelism, 2)


class Job:
    def __init__(self, pg):
        self.model = sharded(pg.device_mesh())
        self.optimizer = adam(self.model.parameters())

    def state_dict(self):
        return dict(
            zip(("model", "optim"), states.get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load_state_dict(self, state):
        states.set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )


class HeldWriter(dcp.FileSystemWriter):
    """Starts its save only when told to."""

    def __init__(self, path):
        super().__init__(path)
        self.go = threading.Event()

    def prepare_local_plan(self, plan):
        assert self.go.wait(60)
        return super().prepare_local_plan(plan)


def save(pg, folder):
    job = Job(pg)
    train(job.model, job.optimizer, range(2), pg.rank(), 3)
    state = {"job": job, f"rank-{pg.rank()}": torch.tensor(pg.rank())}
    dcp.save(state, checkpoint_id=folder / "given", process_group=pg)
    with pg.scope():
        dcp.save(state, checkpoint_id=folder / "scoped")
        scoped = dcp.async_save(state, checkpoint_id=folder / "async-scoped")

    # One rank's save starts before this allreduce, and the others' after it.
    writer = HeldWriter(folder / "async-given")
    given = dcp.async_save(state, storage_writer=writer, process_group=pg)
    if pg.rank() == 0:
        writer.go.set()
    train(job.model, job.optimizer, [2], pg.rank(), 3)
    pg.allreduce(torch.ones(1)).wait()
    writer.go.set()
    scoped.result(), given.result()

    with fails(pgsdk.UsageError, "only this rank's shards"):
        dcp.save(job.model.state_dict(), checkpoint_id=folder / "refused")
    with fails(pgsdk.UsageError, "only this rank's shards"):
        dcp.async_save(job.model.state_dict(), checkpoint_id=folder / "refused")
    with fails(BaseException, "only this rank's shards"):
        dcp.save(state, checkpoint_id=folder / "refused")
    with fails(pgsdk.UsageError, "AsyncCheckpointerType.THREAD"):
        kind = AsyncCheckpointerType.PROCESS
        dcp.async_save(state, checkpoint_id=folder, process_group=pg, async_checkpointer_type=kind)


def load(pg, folder):
    for name in "given", "scoped", "async-given", "async-scoped":
        job, ranks = Job(pg), {f"rank-{rank}": torch.tensor(-1) for rank in range(3)}
        dcp.load({"job": job, **ranks}, checkpoint_id=folder / name, process_group=pg)
        assert list(ranks.values()) == [0, 1, 2]
        train(job.model, job.optimizer, range(2, 4), pg.rank(), 2)
        assert_close(weights(job.model), alone(4))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_has_every_shard_and_loads_at_another_size(tmp_path):
    run(save, 3, args=[tmp_path], threads=True, timeout=60)
    assert not (tmp_path / "refused" / ".metadata").exists()
    run(load, 2, args=[tmp_path], threads=True, timeout=60)


def beside_the_world(store, rank, size, folder):
    """torch's world has the ranks the other way round."""

    def world():
        tables = dist.distributed_c10d._world
        dist.all_gather_object(ranks := [None, None], rank)
        return (
            ranks,
            dist.get_rank(),
            list(tables.pg_map),
            dict(tables.pg_names),
            dist.get_pg_count(),
        )

    dist.init_process_group("gloo", store=store.prefix("world"), rank=1 - rank, world_size=2)
    theirs, their_mesh = dist.new_group([0, 1]), dist.init_device_mesh("cpu", (2,))
    before = world()
    with group(store, rank, size) as pg:
        assert (dist.get_rank(pg), dist.get_rank()) == (rank, 1 - rank)
        ddp = wrapped(pg)
        zero = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, pg, lr=0.05)
        assert_close(weights(train(ddp, zero, range(2), rank, 2)), alone(2))
        zero.consolidate_state_dict()
        assert rank or len(zero.state_dict()["state"]) == 6

        model, their_model = sharded(mesh := pg.device_mesh()), sharded(their_mesh)
        assert mesh != their_mesh and (mesh.get_rank(), their_mesh.get_rank()) == (rank, 1 - rank)
        assert_close(trained(pg, model, 2), alone(2, sgd))
        with fails(pgsdk.UsageError, "only this rank's shards"):
            dcp.save(model.state_dict(), checkpoint_id=folder)
        with pg.scope():
            assert (dist.get_rank(), dist.get_rank(theirs)) == (rank, 1 - rank)
            assert their_mesh.get_rank() == 1 - rank and dist.new_group().rank() == rank
            assert_close(trained(theirs, their_model, 2), alone(2, sgd))
        assert world() == before

        dist.destroy_process_group()
        assert_close(weights(model), alone(2, sgd))


def test_a_job_beside_a_real_default_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch(beside_the_world, 2, args=[tmp_path])


def test_an_exception_ends_the_work_of_a_mesh_that_was_dropped():
    leaving, staying = form([pgsdk.MemoryStore()] * 2)
    with staying:
        staying.device_mesh()
        with pytest.raises(KeyError), leaving:
            work = leaving.device_mesh().get_group().barrier()
            gc.collect()
            raise KeyError
        assert work.is_completed() and work.exception() is not None
