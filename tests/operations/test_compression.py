"""Float32 sums that cross between hosts in a shorter form."""

import pytest
import torch
from support.harness import LARGE, fails, group

import pgsdk
from pgsdk.testing import launch

COUNT = 60 * 17_000  # more than one segment, in whole blocks of int8


def terms_of(size):
    """Their sizes vary widely from block to block, which one scale for all would not survive."""
    scales = torch.logspace(-20, 20, COUNT // 60).repeat_interleave(60)
    seeds = [torch.Generator().manual_seed(rank) for rank in range(size)]
    return torch.stack([torch.randn(COUNT, generator=seed) * scales for seed in seeds])


def bound(terms, form):
    """As the manual states it, for up to 8 hosts."""
    sizes = terms.abs()
    if form == "int8":
        sizes = torch.nn.functional.max_pool1d(sizes, 119, 1, 59)
    return 2 * sizes.double().sum(0) / 250


def compressing(store, rank, size, form):
    options = {"transport": "auto" if rank < 2 else "tcp", "compression": f" {form.upper()} "}
    terms = terms_of(size)
    with group(store, rank, size, options=options) as pg:
        (total,) = pg.allreduce(terms[rank].clone()).result()
        (mean,) = pg.allreduce(terms[rank].repeat_interleave(2)[::2], "avg").result()
        errors = torch.stack([total.double(), mean.double() * size]) - terms.double().sum(0)
        assert rank > 0 or 0.1 < (errors.abs() / bound(terms, form)).max() <= 1

        exact = [terms[rank, :2048].clone(), terms[rank].double()]
        for tensor in pg.allreduce(exact).result():
            wanted = terms[:, : len(tensor)].to(tensor.dtype)
            assert ((tensor - wanted.sum(0)).abs() <= 1e-6 * wanted.abs().sum(0)).all()
        assert pg.allreduce(terms[rank].clone(), "max").result()[0].equal(terms.amax(0))

        broken = torch.ones(6000)
        broken[70] = torch.inf if rank == 1 else 1
        pg.allreduce(broken).wait()
        assert not broken[70].isfinite() and broken[:10].isfinite().all()

        with pg.subgroup([0, 1] if rank < 2 else [2, 3]) as pair:
            (inside,) = pair.allreduce(terms[rank].clone()).result()
            assert inside.equal(terms[rank] + terms[rank ^ 1]) == (rank < 2)
    return total.numpy().tobytes()


@pytest.mark.parametrize("form", ["bf16", "int8"])
def test_the_error_keeps_to_its_bound_and_all_ranks_get_the_same_bits(form):
    assert len(set(launch(compressing, 4, args=(form,)))) == 1


def disagreeing(store, rank, size):
    options = {"transport": "tcp", "compression": "int8" if rank else None}
    with group(store, rank, size, options=options) as pg:
        tensor = torch.ones(LARGE)
        with fails(pgsdk.MismatchError, "different ops", "compression=int8"):
            pg.allreduce(tensor).wait()
        assert tensor.eq(1).all()


def test_ranks_that_differ_in_it_are_told():
    launch(disagreeing, 2, threads=True)
    with fails(pgsdk.UsageError, "compression must be", "'fp4'"):
        pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1, options={"compression": "fp4"})
