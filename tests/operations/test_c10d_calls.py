"""What torch's own code asks of a c10d backend, beyond the collectives."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import pgsdk

CPU = torch.device("cpu")


def _coalesces(pg):
    peer = 1 - pg.rank()
    got, total = torch.zeros(3), torch.ones(2)
    pg._start_coalescing(CPU)
    pg.recv([got], peer, 0)
    pg.send([torch.full((3,), float(pg.rank()))], peer, 0)
    pg.allreduce(total)
    work = pg._end_coalescing(CPU)
    assert [each.tolist() for each in work.get_future().wait()] == [[peer] * 3, [2, 2]]
    assert work.wait() and work.is_completed()
    with pytest.raises(pgsdk.UsageError, match="has not started"):
        pg._end_coalescing(CPU)


def _premultiplies(pg):
    op = dist._make_nccl_premul_sum(0.5 + pg.rank())
    options, tensor = dist.AllreduceOptions(), torch.ones(4)
    options.reduceOp = op
    pg.allreduce([tensor], options).wait()
    options, part = dist.ReduceScatterOptions(), torch.zeros(2)
    options.reduceOp = op
    pg._reduce_scatter_base(part, tensor, options).wait()
    assert tensor.tolist() == [2] * 4 and part.tolist() == [4] * 2


def _calls(pg):
    _coalesces(pg)
    _premultiplies(pg)
    pg.monitored_barrier(timedelta(seconds=30))
    assert pg._get_sequence_number_for_group() == 4
    if pg.rank() == 0:
        with pytest.raises(pgsdk.DeadlineError) as caught:
            pg.monitored_barrier(timedelta(seconds=0.1))
        assert caught.value.ranks == (1,)
    pg.agree(True).wait()


def test_coalescing_premul_sum_monitored_barrier_and_sequence_number():
    pgsdk.testing.run(_calls, 2, threads=True)
