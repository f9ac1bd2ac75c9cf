"""allreduce of sparse COO tensors."""

import copy

import torch
from support.harness import assert_works, fails, group, until

import pgsdk
from pgsdk.testing import launch, run

SHAPE = (40, 30, 5)


def entries(rank, sparse_dim, dtype):
    """Rank 1 has none, and the others have repeats."""
    generator = torch.Generator().manual_seed(rank)
    count = 0 if rank == 1 else 3000
    indices = torch.randint(5, (sparse_dim, count), generator=generator)
    values = torch.randint(4, (count, *SHAPE[sparse_dim:]), generator=generator).to(dtype)
    return torch.sparse_coo_tensor(indices, values, SHAPE, check_invariants=True)


def sums(pg):
    ranks = range(pg.size())
    for sparse_dim, dtype, op in [
        (1, torch.float32, "sum"),
        (2, torch.float64, "avg"),
        (3, torch.int32, "sum"),
        (1, torch.bfloat16, "sum"),
    ]:
        tensor = entries(pg.rank(), sparse_dim, dtype)
        (result,) = pg.allreduce(tensor, op).result()
        exact = sum(entries(rank, sparse_dim, torch.float64).to_dense() for rank in ranks)
        assert result is tensor and tensor.is_coalesced() and tensor.dtype == dtype
        assert tensor.to_dense().equal((exact / pg.size() if op == "avg" else exact).to(dtype))

    with torch.inference_mode():
        polled = torch.ones(2).to_sparse()
    until(pg.allreduce(polled).is_completed)
    assert polled.values().tolist() == [pg.size()] * 2
    empty = torch.zeros(3, 2).to_sparse(1)
    assert (
        pg.allreduce([empty], torch.distributed.AllreduceOptions()).get_future().wait()[0] is empty
    )
    assert empty._nnz() == 0

    torch.manual_seed(0)
    rounded = torch.rand(100).to_sparse()
    pg.allreduce(rounded).wait()
    return rounded.values().tolist()


def test_sums_are_right_and_the_same_on_every_rank():
    first, *others = run(sums, 3, threads=True)
    assert others == [first] * 2


def embeddings(pg):
    torch.manual_seed(0)
    alone = torch.nn.Sequential(torch.nn.EmbeddingBag(50, 4, sparse=True), torch.nn.Linear(4, 1))
    ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone), process_group=pg)
    for _ in range(3):
        batch = torch.randint(50, (pg.size() * 4, 6))
        for model, rows in ((alone, batch), (ddp, batch.chunk(pg.size())[pg.rank()])):
            model.zero_grad()
            model(rows).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert ddp.module[0].weight.grad.is_sparse
    torch.testing.assert_close(ddp.module.state_dict(), alone.state_dict())


def test_ddp_trains_sparse_embeddings():
    run(embeddings, 2)


def mistakes(store, rank, size):
    ones = torch.ones(4, 2)
    with group(store, rank, size) as pg:
        for phrase, *args in [
            ("sum and avg", ones.to_sparse(), "max"),
            ("avg needs floats", ones.long().to_sparse(), "avg"),
            ("one sparse COO tensor", [ones.to_sparse(), ones]),
        ]:
            with fails(pgsdk.UsageError, phrase):
                pg.allreduce(*args)
        stray = torch.sparse_coo_tensor([[4 * rank]], [1.0], (4,), check_invariants=False)
        with fails(pgsdk.UsageError, "outside its shape", ranks=[1]):
            pg.allreduce(stray).wait()
        assert stray._values().tolist() == [1]

        twice = ones.to_sparse()
        if rank:
            store.wait(["issued"])
            pg.allreduce(twice).wait()
            pg.allreduce(twice).wait()
        else:
            first, second = pg.allreduce(twice), pg.allreduce(twice)
            store.set("issued", "")
            first.wait()
            with fails(pgsdk.UsageError, "changed"):
                second.wait()
        assert_works(pg)
    for phrase, other in {
        "different collectives": ones,
        "different dtypes": ones.double().to_sparse(),
        "float32[2, 4]": ones.t().to_sparse(),
        "values of [2]": ones.to_sparse(1),
    }.items():
        with group(store, rank, size, phrase) as pg, fails(pgsdk.MismatchError, phrase):
            pg.allreduce(other if rank else ones.to_sparse()).wait()


def test_mistakes_are_errors():
    launch(mistakes, 2, threads=True)
