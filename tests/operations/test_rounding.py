"""Floats at their edges: subnormals, overflow, infinities and NaN."""

import torch
from support.reference import FLOAT8, FLOATS, NARROW, reduced, values

from pgsdk.testing import run


def assert_same_numbers(got, wanted, what):
    differs = (got.double() != wanted.double()) & ~(got.double().isnan() & wanted.double().isnan())
    assert not differs.any(), f"{what}: {got[differs][:5]} for {wanted[differs][:5]}"


def every_bit_pattern(pg):
    every = torch.arange(1 << 16, dtype=torch.int32)
    results = []
    for dtype in NARROW:
        if dtype in FLOAT8:  # every pair
            terms = [bits.to(torch.uint8).view(dtype) for bits in (every, every >> 8)]
        else:
            terms = [bits.to(torch.int16).view(dtype) for bits in (every, every * 40503 % 65536)]
        terms = [*terms, values((1 << 16,), dtype, 0)][: pg.size()]
        for op in ("sum", "avg", "product", "min", "max"):
            tensor = terms[pg.rank()].clone()
            pg.allreduce(tensor, op).wait()
            assert_same_numbers(tensor, reduced(terms, op), (dtype, op))
            results.append(tensor.view(torch.uint8).numpy().tobytes())
    return b"".join(results)


def test_narrow_floats_accumulate_in_fp32_and_round_as_torch_does(transport):
    for size in (2, 3):
        assert len(set(run(every_bit_pattern, size))) == 1


def nan_on_each_rank(pg):
    for dtype in FLOATS:
        for op in ("min", "max"):
            for repeats in (1, 20_000):
                row = torch.ones(pg.size() + 1)
                row[pg.rank()] = torch.nan
                tensor = row.repeat(repeats, 1).to(dtype)
                pg.allreduce(tensor, op).wait()
                assert tensor.float()[:, :-1].isnan().all() and tensor.float()[:, -1].eq(1).all()


def test_nan_propagates_through_min_and_max_from_any_rank(transport):
    run(nan_on_each_rank, 3)
