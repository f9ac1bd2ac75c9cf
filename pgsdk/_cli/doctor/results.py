"""Checks what operations compute on a GPU."""

import functools

import torch
import torch.distributed as dist

from pgsdk._cli.doctor.rank import Rank, expect_values

# This is past the sizes that NCCL sends without waiting for the receiver.
_LARGE = 1 << 21
_REDUCTIONS = (
    (torch.float32, "sum", torch.add),
    (torch.bfloat16, "max", torch.maximum),
    (torch.int64, "product", torch.mul),
    (torch.complex64, "sum", torch.add),
    (torch.bool, "sum", torch.logical_or),
    (torch.bool, "min", torch.logical_and),
    (torch.int16, "bxor", torch.bitwise_xor),
)


def _values(seed: int, length: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Small whole numbers, so that a reduction is exact in any order."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 4, (length,), generator=generator).to(dtype)


def collectives(rank: Rank) -> None:
    own, ranks, put = rank.index, range(rank.size), rank.put
    with rank.group() as pg:
        for dtype, op, combine in _REDUCTIONS:
            terms = [_values(each, 1000, dtype) for each in ranks]
            pg.allreduce(tensor := put(terms[own]), op).wait()
            expect_values(tensor, functools.reduce(combine, terms), f"the {op} of {dtype}")

        terms = [_values(each, _LARGE) for each in ranks]
        tensor, expected = put(terms[own]), terms[own].clone()
        pg.allreduce(tensor[::2], "avg").wait()
        expected[::2] = torch.stack(terms).mean(0)[::2]
        expect_values(tensor, expected, "the average of a strided view")

        pg.broadcast(tensor := put(terms[own]), rank.size - 1).wait()
        expect_values(tensor, terms[-1], "broadcast")
        pg.reduce(tensor := put(terms[own]), 0).wait()
        expect_values(tensor, terms[own] if own else torch.stack(terms).sum(0), "reduce")

        for lengths in ([5] * rank.size, [1 + 3 * each for each in ranks]):
            # Rank r has the pieces `table[r]`, one for each rank.
            table = [[_values(10 * r + to, lengths[to]) for to in ranks] for r in ranks]
            mine, for_me = table[own], torch.stack([row[own] for row in table])
            wide, narrow = [put(each * 0) for each in mine], put(mine[own] * 0)
            pg.allgather(wide, put(table[0][own])).wait()
            expect_values(torch.cat(wide), torch.cat(table[0]), "allgather")
            pg.gather(None if own else wide, put(table[-1][own]), 0).wait()
            expect_values(torch.cat(wide), torch.cat(table[0 if own else -1]), "gather")
            pg.reduce_scatter(narrow, list(map(put, mine))).wait()
            expect_values(narrow, for_me.sum(0), "reduce_scatter")
            pg.scatter(narrow, None if own else list(map(put, mine)), 0).wait()
            expect_values(narrow, table[0][own], "scatter")
            received = put(for_me * 0)
            pg.alltoall(list(received), list(map(put, mine))).wait()
            expect_values(received, for_me, "alltoall")


def transfers(rank: Rank) -> None:
    """Passes tensors around a ring. Alone, a rank can send to itself only in a batch."""
    after, before = (rank.index + 1) % rank.size, (rank.index - 1) % rank.size
    sent, expected = rank.put(_values(rank.index, _LARGE)), _values(before, _LARGE)
    with rank.group() as pg:
        got = torch.zeros_like(sent)
        batch = [
            dist.P2POp(dist.isend, sent, group=pg, group_peer=after),
            dist.P2POp(dist.irecv, got, group=pg, group_peer=before),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        expect_values(got, expected, "batch_isend_irecv")
        if rank.size == 1:
            return
        pg.sendrecv(sent, after, got.zero_(), before).wait()
        expect_values(got, expected, "sendrecv")
        if rank.index > 0:
            pg.recv(got.zero_(), before).wait()
            expect_values(got, expected, "recv")
        if after > 0:
            pg.send(sent, after).wait()
