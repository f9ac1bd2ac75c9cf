"""Small programs for four ranks under `init_process_group`. Each returns what it saw."""

import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import PROMPT, meet
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.tensor import Shard, distribute_tensor

SIZE = 4
SHORT = timedelta(seconds=0.3)
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def numbers(rank, count=SIZE, dtype=torch.float32):
    return torch.arange(count, dtype=dtype) + 10 * rank


def zeros(count, length=SIZE):
    return [torch.zeros(length) for _ in range(count)]


def options(kind, **fields):
    made = kind()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def total(rank, group):
    dist.all_reduce(tensor := torch.tensor(10**rank), group=group)
    return tensor


def times_out(call, *args):
    """Whether it ends long before the group's own timeout, with the words that callers look for."""
    start = time.monotonic()
    try:
        call(*args)
    except RuntimeError as error:
        said = any(words in str(error).lower() for words in ("timeout", "timed out"))
        return said and time.monotonic() - start < PROMPT
    return False


@program
def every_collective(rank, store):
    for name in "SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR":
        dist.all_reduce(tensor := numbers(rank, dtype=torch.int64), getattr(dist.ReduceOp, name))
        yield tensor
    dist.all_reduce(tensor := numbers(rank), dist.ReduceOp.AVG)
    yield tensor
    dist.all_reduce(tensor := numbers(rank) * (1 + 2j))
    yield torch.view_as_real(tensor)
    dist.broadcast(tensor := numbers(rank), 2)
    yield tensor
    dist.reduce(tensor := numbers(rank), 1)
    yield rank == 1 and tensor
    dist.all_gather(parts := zeros(SIZE), numbers(rank))
    yield parts
    dist.all_gather_into_tensor(wide := torch.zeros(SIZE * SIZE), numbers(rank))
    yield wide
    dist.reduce_scatter_tensor(tensor := torch.zeros(1), numbers(rank))
    yield tensor
    dist.gather(numbers(rank), parts := zeros(SIZE) if rank == 3 else None, 3)
    yield parts
    dist.scatter(tensor := torch.zeros(SIZE), parts, 3)
    yield tensor
    dist.all_to_all_single(wide := torch.zeros(SIZE, 2), numbers(rank, 2 * SIZE))
    yield wide
    wide = torch.zeros(rank * SIZE)
    dist.all_to_all_single(wide, numbers(rank, 6), [rank] * SIZE, [0, 1, 2, 3])
    yield wide
    dist.all_gather_object(objects := [None] * SIZE, {"rank": rank})
    dist.scatter_object_list(own := [None], objects[::-1], 1)
    yield own
    dist.all_reduce(tensor := torch.eye(SIZE)[rank].to_sparse())
    yield tensor.to_dense()


@program
def groups_that_share_an_id(rank, store):
    half, _ = dist.new_subgroups(2)
    alone, _ = dist.new_subgroups(1, group=half)
    pair, _ = dist.new_subgroups(2, group=half)
    across = dist.new_group([rank % 2, rank % 2 + 2], use_local_synchronization=True)
    return [total(rank, group) for group in (half, alone, pair, across)]


@program
def a_group_with_options(rank, store):
    ignored = dist.ProcessGroupGloo._Options()
    return total(rank, dist.new_group(pg_options=ignored))


@program
def pending_results(rank, store):
    world = dist.group.WORLD

    def pending():
        return functional.all_reduce(numbers(rank), "sum", world)

    received = pending()
    sent = dist.isend(pending(), (rank + 1) % SIZE)
    dist.recv(received.zero_(), (rank - 1) % SIZE)
    sent.wait()
    yield received + 0
    dist.all_reduce(tensor := pending())
    world.allreduce([tensor]).wait()
    world.allreduce(other := pending()).wait()
    yield tensor + 0, other + 0
    world.allgather(parts := zeros(SIZE), pending()).wait()
    yield parts


@program
def tensors_with_no_data(rank, store):
    world = dist.group.WORLD

    def calls(tensor):
        dist.all_reduce(tensor)
        world.allreduce([tensor])
        world.allreduce(tensor)
        world.broadcast(tensor, 0)
        dist.isend(tensor, (rank + 1) % SIZE)

    if rank == 0:  # No peer is needed.
        calls(torch.ones(3, device="meta"))
        with FakeTensorMode():
            calls(torch.ones(3))
    return total(rank, world)


@program
def sharded_tensors(rank, store):
    spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    sharded = sharded_tensor.full(spec, (4,), rank + 1.0)
    sharded.gather(0, whole := torch.zeros(4) if rank == 0 else None)
    return whole, str(sharded.device), str(sharded.to(torch.float32).dtype)


@program
def mesh_and_ddp(rank, store):
    mesh = init_device_mesh("cpu", (2, 2))
    yield distribute_tensor(numbers(rank, 16).view(4, 4), mesh, [Shard(0), Shard(1)]).full_tensor()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(SIZE, 1, bias=False))
    model(numbers(rank)).backward()
    yield model.module.weight.grad


@program
def monitored_barrier(rank, store):
    dist.monitored_barrier()
    dist.monitored_barrier(dist.new_subgroups(2)[0], timedelta(seconds=30), wait_all_ranks=True)
    yield dist.get_backend() == dist.get_backend_config().split(",")[0].removeprefix("cpu:")
    if rank == 0:
        yield times_out(dist.monitored_barrier, None, SHORT)
    meet(store, "late", rank, SIZE)


@program
def every_way_to_set_a_timeout(rank, store):
    def barrier(group):
        dist.barrier(group)

    groups = [dist.new_group() for _ in range(5)]
    if rank == 0:
        _set_pg_timeout(SHORT, groups[0])
        yield times_out(barrier, groups[0])
        groups[1].set_timeout(SHORT)
        yield times_out(barrier, groups[1])
        yield times_out(lambda: dist.barrier(groups[2], timeout=SHORT))
        limited = options(dist.AllreduceOptions, timeout=SHORT)
        yield times_out(groups[3].allreduce([torch.ones(1)], limited).wait)
        yield times_out(dist.irecv(torch.zeros(1), 1, groups[4]).wait, SHORT)
    meet(store, "late", rank, SIZE)


@program
def ranks_that_leave_early(rank, store):
    dist.barrier()
    if rank >= 2:
        dist.destroy_process_group()
    meet(store, "left", rank, SIZE)
    tensor = numbers(rank)
    if rank < 2:
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
    return tensor


@program
def odds_and_ends(rank, store):
    world = dist.group.WORLD
    world._enable_collectives_timing()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        _set_pg_timeout(timedelta(seconds=50))
    yield [str(each.message) for each in caught if each.category is UserWarning]
    yield world.group_name, world.group_desc, dist.get_process_group_ranks(world)
    if rank == 0:
        yield sorted(dist.recv(torch.zeros(SIZE), tag=3) for _ in range(SIZE - 1))
    else:
        world.send([numbers(rank)], 0, 3).wait()
