"""Small programs for four ranks under `init_process_group`. Each returns what it saw."""

import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support.harness import PROMPT, meet
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _coalescing_manager, _set_pg_timeout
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
def a_group_with_options(rank, store):
    ignored = dist.ProcessGroupGloo._Options()
    return total(rank, dist.new_group(pg_options=ignored))


@program
def copies_of_one_tensor(rank, store):
    world = dist.group.WORLD
    for op in dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT, dist.ReduceOp.BXOR:
        copies = [numbers(rank + n, dtype=torch.int64) for n in range(3)]
        work = world.allreduce(copies, options(dist.AllreduceOptions, reduceOp=op))
        yield work.get_future().wait(), copies
    copies = [numbers(rank + n) for n in range(3)]
    world.broadcast(copies, options(dist.BroadcastOptions, rootRank=2, rootTensor=1)).wait()
    yield copies
    outputs = [zeros(2 * SIZE), zeros(2 * SIZE)]
    world.allgather(outputs, [numbers(rank), -numbers(rank)]).wait()
    yield outputs
    copies = [torch.eye(SIZE)[rank].to_sparse(), torch.eye(SIZE)[0].to_sparse()]
    world.allreduce(copies, dist.AllreduceOptions()).wait()
    yield [copy.to_dense() for copy in copies]


@program
def tensors_that_overlap(rank, store):
    twice, other = numbers(rank), numbers(rank + 1)
    with _coalescing_manager():
        for tensor in twice, other, twice, other[1:]:
            dist.all_reduce(tensor)
    yield twice, other
    wide = numbers(rank)
    dist.reduce_scatter_tensor(wide[:1], wide)
    yield wide
    wide = numbers(rank)
    dist.all_gather_into_tensor(wide, wide[:1])
    yield wide
    parts = [numbers(rank + n) for n in range(SIZE)]
    dist.all_gather(parts, parts[0])
    yield [part.clone() for part in parts]
    dist.all_to_all(parts, parts)
    yield [part.clone() for part in parts]
    dist.gather(parts[1].add_(rank), parts if rank == 0 else None, 0)
    yield parts


@program
def staged_calls_keep_their_turn(rank, store):
    """Gloo does not order its operations, so there each is waited for."""
    world, copies = dist.group.WORLD, [numbers(rank), numbers(rank + 1)]
    calls = [
        lambda: dist.broadcast(copies[1], 1, async_op=True),
        lambda: world.allreduce(copies, dist.AllreduceOptions()),
        lambda: world.allreduce_coalesced([copies[0], copies[0]]),
        lambda: world.broadcast(copies, options(dist.BroadcastOptions, rootTensor=0)),
        lambda: dist.all_reduce(copies[1], async_op=True),
    ]
    if dist.get_backend() == "gloo":
        return [call().wait() for call in calls], copies
    if rank > 0:
        store.wait(["issued"])
    works = [call() for call in calls]
    store.set("issued", "")
    return [work.wait() for work in works], copies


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

    groups = [dist.new_group() for _ in range(6)]
    if rank == 0:
        _set_pg_timeout(SHORT, groups[0])
        yield times_out(barrier, groups[0])
        groups[1].set_timeout(SHORT)
        yield times_out(barrier, groups[1])
        yield times_out(lambda: dist.barrier(groups[2], timeout=SHORT))
        limited = options(dist.AllreduceOptions, timeout=SHORT)
        yield times_out(groups[3].allreduce([torch.ones(1)], limited).wait)
        yield times_out(dist.irecv(torch.zeros(1), 1, groups[4]).wait, SHORT)
        backend = groups[5]._get_backend(torch.device("cpu"))
        yield backend.options._timeout
        backend._set_default_timeout(SHORT)
        yield times_out(barrier, groups[5])
    meet(store, "late", rank, SIZE)


@program
def a_wait_that_runs_out_leaves_a_collective_pending(rank, store):
    tensor = numbers(rank)
    if rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        yield times_out(work.wait, SHORT)
        store.set("waited", "")
        work.wait()
    else:
        store.wait(["waited"])
        dist.all_reduce(tensor)
    yield tensor


@program
def a_transfers_timeout_runs_from_its_wait(rank, store):
    group = dist.new_group()
    group.set_timeout(SHORT)
    large, received = torch.full((1 << 20,), rank), torch.zeros(1 << 20, dtype=torch.int64)
    start = [lambda: dist.irecv(received, 1, group), lambda: dist.isend(large, 0, group)]
    start += [lambda: dist.isend(large, 3, group), lambda: dist.irecv(received, None, group)]
    if rank % 2:
        store.wait([f"overdue {rank - 1}"])
    else:
        work = start[rank]()
        time.sleep(3 * SHORT.total_seconds())
        store.set(f"overdue {rank}", "")
    if rank % 2:
        group.set_timeout(timedelta(seconds=30))
        work = start[rank]()
    work.wait(timedelta(seconds=30))
    return received.unique()


@program
def a_receive_that_is_never_matched(rank, store):
    work = dist.irecv(torch.zeros(1), (rank + 1) % SIZE, tag=7)
    yield total(rank, None), work.is_completed()
    meet(store, "seen", rank, SIZE)
    if rank == 0:
        start = time.monotonic()
        dist.destroy_process_group()
        yield time.monotonic() - start < PROMPT
    meet(store, "left", rank, SIZE)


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
def collectives_in_flight_as_graph_inputs(rank, store):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(tensor := numbers(rank), async_op=True).wait()
        return tensor, torch._C._distributed_c10d._get_work_registry_size()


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
