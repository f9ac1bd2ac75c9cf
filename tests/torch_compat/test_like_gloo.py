"""Under `init_process_group`, programs give what they give on Gloo, or else what is documented."""

import os
import traceback
import types
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from gloo_programs import PROGRAMS, SHORT, SIZE, numbers, options, times_out, total
from support.harness import TIMEOUT, fails, meet
from torch.distributed.distributed_c10d import _set_pg_timeout

import pgsdk
from _pgsdk_hooks.torch_private import replace_gloo
from pgsdk.testing import launch

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
OLD_TORCH = torch.__version__ < "2.12"
BEYOND_THIS_TORCH = {"tensors_that_overlap", "every_way_to_set_a_timeout"} if OLD_TORCH else ()


def initialize(backend, store, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", PGSDK_HOST="127.0.0.1")
    pgsdk.register_with_torch()
    if backend == "replaced":
        replace_gloo()
        backend = "gloo"
    timeout = timedelta(seconds=TIMEOUT)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def plain(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.tolist()
    is_sequence = isinstance(value, list | tuple | types.GeneratorType)
    return [plain(each) for each in value] if is_sequence else value


def run_each(store, rank, size, backend, names):
    warnings.simplefilter("ignore", FutureWarning)
    client = dist.TCPStore(store.host, store.port, timeout=timedelta(seconds=TIMEOUT / 2))
    results = {}
    for name in names:
        initialize(backend, own := dist.PrefixStore(name, client), rank, size)
        try:
            results[name] = "returned", plain(PROGRAMS[name](rank, own))
        except Exception:
            results[name] = "raised", traceback.format_exc()
            dist.group.WORLD.abort()
        meet(store, f"{name} ended", rank, size)
        if dist.is_initialized():
            dist.destroy_process_group()
        meet(store, f"{name} destroyed", rank, size)
    return results


@pytest.fixture(scope="module")
def results(request):
    names = [item.callspec.params["name"] for item in request.session.items if uses_results(item)]
    names = [name for name in names if name not in BEYOND_THIS_TORCH]
    backends = "gloo", "pgsdk", "replaced"
    return [launch(run_each, SIZE, args=(each, names), timeout=150) for each in backends]


def uses_results(item):
    return item.originalname == test_a_program_gives_what_it_does_on_gloo.__name__


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_it_does_on_gloo(results, name):
    if name in BEYOND_THIS_TORCH:
        pytest.skip("it makes a call that this torch or its Gloo does not have")
    expected, named, replaced = ([of_rank[name] for of_rank in each] for each in results)
    errors = [text for end, text in expected + named + replaced if end == "raised"]
    assert not errors, errors[0]
    assert named == expected and replaced == expected


def averaging_integers(store, rank, size, backend):
    initialize("pgsdk", store, rank, size)
    pgsdk.register_with_torch(backend=backend)
    group = dist.new_group()
    for dtype in torch.int8, torch.uint8, torch.int32, torch.int64:
        signed = -7 if dtype.is_signed else 7
        tensor = torch.tensor([rank * 2, signed * (rank == 0), 1 + (rank == 0)], dtype=dtype)
        dist.all_reduce(tensor, dist.ReduceOp.AVG, group)
        assert tensor.tolist() == [2, int(signed / 3), 1]
    for count in 1, 1 << 18:
        tensor = torch.full((size * count,), 2**60 + rank)
        dist.reduce_scatter_tensor(part := tensor[:count].clone(), tensor, dist.ReduceOp.AVG, group)
        group.allreduce(tensor, dist.ReduceOp.AVG).wait()
        assert part.unique().item() == tensor.unique().item() == 2**60 + 1
    with fails(pgsdk.UsageError, "int64", "ReduceOp.AVG"):
        group.allreduce(tensor, "avg")
    with fails(pgsdk.UsageError, "bool"):
        dist.all_reduce(tensor.bool(), dist.ReduceOp.AVG, group)
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["native", "gloo"])
def test_an_average_of_integers_rounds_toward_zero(backend):
    launch(averaging_integers, 3, args=(backend,))


def nesting(store, rank, size):
    initialize("pgsdk", store, rank, size)
    half, _ = dist.new_subgroups(2)
    alone, _ = dist.new_subgroups(1, group=half)
    pair, _ = dist.new_subgroups(2, group=half)
    across = dist.new_group([rank % 2, rank % 2 + 2], use_local_synchronization=True)
    return [total(rank, group).item() for group in (alone, pair, across)]


def test_groups_with_one_id_and_other_members_stay_apart():
    """Not compared with Gloo, which can sum over the wrong ranks here."""
    expected = [[1, 11, 101], [10, 11, 1010], [100, 1100, 101], [1000, 1100, 1010]]
    assert launch(nesting, 4) == expected


def splitting_and_merging(store, rank, size):
    initialize("pgsdk", store, rank, size)
    half = dist.group.WORLD.split_group([rank % 2, rank % 2 + 2], SHORT, group_name="half")
    assert (half.rank(), half.size(), half.group_name) == (rank // 2, 2, "half")
    merged = half.merge_remote_group(store.prefix("merged"), size, timedelta(seconds=TIMEOUT))
    assert total(rank, merged) == 1111
    assert rank >= 2 or times_out(half.barrier().wait)
    assert total(rank, dist.new_group(timeout=timedelta(0))) == 1111


def test_torchs_split_and_merge_and_a_timeout_of_zero():
    """Not compared with Gloo, whose split of a later default group can crash."""
    launch(splitting_and_merging, 4)


def mixed(store, rank, size, backend):
    initialize(backend, store, rank, size)
    world, other = dist.group.WORLD, dist.new_group()
    # From 2.14, torch takes the GPU's backend for the default one, which a split must keep.
    devices = [CPU] if torch.__version__ < "2.14" else [CPU, CUDA]
    half = world.split_group([rank], device_types=devices)
    assert [total(rank, group) for group in (world, other, half)] == [11, 11, 10**rank]
    for group in world, other:
        assert group._get_backend(CPU).name() == "pgsdk"
        # With no GPU, the other device's backend shows that it works on a CPU tensor.
        gloo = group._get_backend(CUDA)
        assert isinstance(gloo, dist.ProcessGroupGloo)
        gloo.allreduce([tensor := torch.ones(1)]).wait()
        assert tensor == 2
    dist.monitored_barrier()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([float(rank)])).backward()
    assert model.module.weight.grad == 0.5
    with fails(pgsdk.MismatchError):
        dist.all_reduce(torch.ones(1 + rank), group=other)
    if rank == 0:
        _set_pg_timeout(SHORT)
        assert times_out(dist.barrier)
    meet(store, "late", rank, size)
    cpu = world._get_backend(CPU)
    dist.destroy_process_group()
    with fails(pgsdk.ClosedError):
        cpu.barrier()


@pytest.mark.skipif(OLD_TORCH, reason="its split_group cannot choose device types")
@pytest.mark.parametrize("backend", ["cpu:pgsdk,cuda:gloo", "cuda:gloo,cpu:pgsdk"])
def test_it_serves_one_device_beside_another_backend(backend):
    launch(mixed, 2, args=(backend,))


def test_our_own_list_is_fused_and_torchs_is_refused_where_gloo_has_no_right_answer():
    with pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1) as pg:
        pair = [numbers(0), numbers(1)]
        pg.allreduce(pair).wait()
        average = options(dist.AllreduceOptions, reduceOp=dist.ReduceOp.AVG)
        for words, method, tensors, given in [
            ("copies", pg.allreduce, pair, average),
            ("copies", pg.allreduce, [pair[0], torch.ones(1)], dist.AllreduceOptions()),
            ("copies", pg.broadcast, [pair[0], pair[1].long()], dist.BroadcastOptions()),
            ("rootTensor", pg.broadcast, pair, options(dist.BroadcastOptions, rootTensor=2)),
            ("rootTensor", pg.reduce, pair[:1], options(dist.ReduceOptions, rootTensor=1)),
            ("one tensor", pg.reduce, pair, dist.ReduceOptions()),
        ]:
            with fails(pgsdk.UsageError, words):
                method(tensors, given)
        assert plain(pair) == plain([numbers(0), numbers(1)])
