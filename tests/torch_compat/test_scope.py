"""`scope`, and torch.distributed's own functions on our groups."""

import asyncio
import gc
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from support.harness import background, fails, group
from support.training import assert_close, seeded, trained, wrapped
from torch.distributed import _functional_collectives as functional
from torch.distributed import destroy_process_group
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import pgsdk
from pgsdk.testing import launch, run

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def single():
    return pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1)


def total(value, **settings):
    dist.all_reduce(tensor := torch.tensor(value), **settings)
    return tensor.item()


def scopes(pg):
    pair = pg.split(pg.rank() % 2)
    with fails(pgsdk.UsageError, "with pg.scope():"):
        total(1)
    with pg.scope() as entered:
        assert entered is pg is dist.group.WORLD
        assert (dist.get_rank(), dist.get_world_size()) == (pg.rank(), 4)
        assert dist.get_backend() == "pgsdk" and total(1) == 4
        assert not background(dist.is_initialized).result()
        with pytest.raises(KeyError), pair.scope():
            assert (dist.get_rank(), total(1)) == (pg.rank() // 2, 2)
            raise KeyError
        assert total(1) == 4
        for default in None, pg:  # As a library does when it is done.
            destroy_process_group(default)
            assert total(1) == 4
        with fails(pgsdk.UsageError, "refused inside scope()"):
            dist.distributed_c10d._abort_process_group()
    assert not dist.is_initialized() and total(1, group=pg) == 4


def ranks_in_a_scope_are_the_scope_s(pg):
    rank, pair = pg.rank(), pg.split(pg.rank() % 2)
    inner = pair.subgroup([pair.rank()])
    assert dist.get_process_group_ranks(pair) == [0, 1] and dist.get_rank(pair) == rank // 2
    with pg.scope(), single() as unrelated:
        assert dist.get_process_group_ranks(pair) == [rank % 2, rank % 2 + 2]
        assert dist.get_process_group_ranks(inner) == [rank]
        assert (dist.get_rank(pair), dist.get_rank(unrelated)) == (rank // 2, 0)
        dist.broadcast(value := torch.tensor(rank), src=rank % 2 + 2, group=pair)
        assert value == rank % 2 + 2
        with fails(pgsdk.UsageError, "wrong gradients"):
            differentiable.broadcast(torch.ones(1), rank % 2, pair)

        upper = dist.new_group([3, 2], timeout=timedelta(seconds=30))
        if rank < 2:
            assert upper == dist.GroupMember.NON_GROUP_MEMBER
        else:
            assert isinstance(upper, pgsdk.ProcessGroup) and total(rank, group=upper) == 5
            assert dist.get_global_rank(upper, 1) == 3
        dist.destroy_process_group(spare := dist.new_group())
        with fails(pgsdk.ClosedError):
            spare.barrier().wait()
        with fails(pgsdk.UsageError, "distinct ranks below 4"):
            dist.new_group([0, 4])
    assert dist.get_pg_count() == 0
    pg.close()
    if rank >= 2:
        with fails(pgsdk.ClosedError):
            upper.barrier().wait()


def functions_that_name_a_rank(pg):
    rank, on = pg.rank(), {"group": pg}
    after, before = (rank + 1) % 4, (rank - 1) % 4
    dist.broadcast(value := torch.tensor(rank), 2, **on)
    assert value == 2
    dist.reduce(value, 3, **on)
    assert value == (8 if rank == 3 else 2)
    pieces = list(torch.zeros(4, dtype=torch.int64)) if rank == 1 else None
    dist.gather(torch.tensor(10 * rank), pieces, 1, **on)
    dist.scatter(value, pieces and pieces[::-1], 1, **on)
    assert value == 10 * (3 - rank)
    if rank % 2:
        assert dist.recv(value, **on) == value == before
    else:
        dist.send(torch.tensor(rank), after, **on)
    pg.barrier().wait()

    sent, received = torch.full((1 << 18,), rank), torch.empty(1 << 18, dtype=torch.int64)
    batch = [dist.P2POp(dist.isend, sent, after, pg), dist.P2POp(dist.irecv, received, before, pg)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert (received == before).all()

    dist.all_gather_object(objects := [None] * 4, {"rank": rank}, **on)
    dist.broadcast_object_list(objects := [objects[rank]], 3, **on)
    assert objects == [{"rank": 3}]
    assert pg._get_sequence_number_for_group() > 0


def monitored_barrier(pg):
    dist.monitored_barrier(pg)
    assert dist.get_backend(pg) == "pgsdk"
    if pg.rank() == 0:
        with fails(pgsdk.DeadlineError, ranks=[1, 2, 3]):
            dist.monitored_barrier(pg, timedelta(seconds=0.05), wait_all_ranks=True)
    pg.agree(True).wait()


def autograd_aware(pg):
    """Each rank's loss weighs its output, so one process can work out the sum of the losses."""
    rank, zeros = pg.rank(), torch.zeros
    cases = [
        (lambda x: differentiable.all_reduce(x, group=pg), lambda xs, r: sum(xs)),
        (lambda x: differentiable.broadcast(x, 1, pg), lambda xs, r: xs[1]),
        (lambda x: torch.cat(differentiable.all_gather(x, pg)), lambda xs, r: torch.cat(xs)),
        (
            lambda x: differentiable.reduce_scatter(zeros(1, 2), list(x.chunk(4)), group=pg),
            lambda xs, r: sum(xs)[r : r + 1],
        ),
        (
            lambda x: differentiable.all_to_all_single(zeros(4, 2), x, group=pg),
            lambda xs, r: torch.stack([x[r] for x in xs]),
        ),
        (
            lambda x: differentiable.scatter(list(x), 2, pg),
            lambda xs, r: xs[2][r],
        ),
        (lambda x: functional.all_reduce(x, "sum", pg), lambda xs, r: sum(xs)),
        (lambda x: functional.all_gather_tensor_autograd(x, 0, pg), lambda xs, r: torch.cat(xs)),
    ]
    for on_ranks, in_one_process in cases:
        inputs = [seeded(4, 2, seed=r).requires_grad_() for r in range(4)]
        outputs = [in_one_process(inputs, r) for r in range(4)]
        loss = sum(
            (output * seeded(*output.shape, seed=9 + r)).sum() for r, output in enumerate(outputs)
        )
        (expected,) = torch.autograd.grad(loss, inputs[rank], materialize_grads=True)
        output = on_ranks(inputs[rank])
        assert_close(output + 0, outputs[rank])
        (output * seeded(*output.shape, seed=9 + rank)).sum().backward()
        assert_close(inputs[rank].grad, expected)
    moved = functional.permute_tensor(torch.tensor([rank]), [1, 2, 3, 0], pg)
    assert moved.item() == (rank - 1) % 4


def sync_batch_norm_never_skips_its_sync(pg):
    rows = seeded(4, 3, seed=0)
    with fails(ValueError, "to be on GPU"):
        torch.nn.SyncBatchNorm(3, process_group=pg)(rows)
    with fails(ValueError, "to be on GPU"), pg.scope():
        torch.nn.SyncBatchNorm(3)(rows)
    with fails(pgsdk.UsageError, "would not sync"):
        torch.nn.SyncBatchNorm(3)(rows)
    assert_close(torch.nn.SyncBatchNorm(3, process_group=pg).eval()(rows), rows)


@pytest.mark.parametrize(
    "check",
    [
        scopes,
        ranks_in_a_scope_are_the_scope_s,
        functions_that_name_a_rank,
        monitored_barrier,
        autograd_aware,
        sync_batch_norm_never_skips_its_sync,
    ],
)
def test_on_four_ranks(check):
    run(check, 4, threads=True, timeout=60)


def test_each_asyncio_task_has_its_own_scope():
    async def stays(pg):
        with pg.scope():
            await asyncio.sleep(0)
            return dist.group.WORLD is pg

    async def both():
        with single() as first, single() as second:
            return await asyncio.gather(stays(first), stays(second))

    assert asyncio.run(both()) == [True, True]


def gathered_mean(rows, pg):
    rows = functional.all_reduce(rows.sin(), "avg", pg) * dist.get_rank(pg)
    return functional.all_gather_tensor(rows, 0, pg) * 2


def summed_in_the_scope(rows):
    dist.all_reduce(rows := rows + 1)
    return rows


def times_size(rows, pg=None):
    return rows * dist.get_world_size(pg)


def compiled(pg, backend):
    """Each function is run on several groups, whose ranks and sizes its graph bakes in."""
    whole = torch.__version__ >= "2.12"  # Before, the compiler breaks the graph at our groups.
    gather, add, multiply = (
        torch.compile(function, backend=backend, fullgraph=whole)
        for function in (gathered_mean, summed_in_the_scope, times_size)
    )
    rows = [seeded(2, seed=rank) for rank in range(2)]
    for each in pg, pg.subgroup([pg.rank()]):
        members = [rows[rank] for rank in each.parent_ranks or range(2)]
        mean = sum(row.sin() for row in members) / each.size()
        expected = torch.cat([mean * rank * 2 for rank in range(each.size())])
        assert_close(gather(rows[pg.rank()], each), expected)
        assert_close(multiply(rows[0], each), rows[0] * each.size())
        with each.scope():
            assert_close(add(rows[pg.rank()]), sum(members) + each.size())
            assert_close(multiply(rows[0]), rows[0] * each.size())
    pg.barrier().wait()
    pg.reconfigure(pgsdk.MemoryStore(), 0, 1)
    assert_close(gather(rows[0], pg), torch.zeros(2))
    with pg.scope():
        assert_close(multiply(rows[0]), rows[0])


def compiled_on_torch_s_own_group(pg):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    theirs = dist.new_group()
    add = torch.compile(
        lambda x: x + dist.get_global_rank(theirs, 0), backend="eager", fullgraph=True
    )
    assert add(torch.ones(1)) == 1
    dist.destroy_process_group()


def test_torch_s_own_groups_still_compile(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run(compiled_on_torch_s_own_group, 1)


def test_compiled_collectives():
    run(compiled, 2, args=["eager"])


@pytest.mark.slow
def test_collectives_compiled_by_inductor(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    run(compiled, 2, args=["inductor"], timeout=170)


def dropped_together(store, rank, size):
    gc.freeze()
    for turn in range(4):
        pg = group(store, rank, size, name=f"turn-{turn}")
        ddp = wrapped(pg)
        if turn % 2:
            ddp.register_comm_hook(pg, default_hooks.fp16_compress_hook)
        trained(pg, ddp, 2)
        with pg.scope():
            name, mesh = pg.group_name, pg.device_mesh()
        references = weakref.ref(pg), weakref.ref(mesh.get_group())
        del pg, ddp, mesh
        while gc.collect():
            pass
        assert [reference() for reference in references] == [None, None]
        with fails(RuntimeError, "Could not resolve"):
            dist.distributed_c10d._resolve_process_group(name)


def test_torch_keeps_no_group_alive_and_one_can_be_dropped_with_its_ddp():
    launch(dropped_together, 2, timeout=60)
