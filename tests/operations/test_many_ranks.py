"""Hosts with many ranks: their segment, their NUMA nodes and their spare cores."""

import contextlib
import os
import resource
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.harness import LARGE, freeze, group, meet, until
from support.limits import limited, lowest_free_descriptor

import pgsdk
from pgsdk._group import context
from pgsdk._rendezvous import cores, endpoint
from pgsdk.testing import launch, run


def segments():
    return Path("/proc/self/maps").read_text().count("pgsdk-host")


def each_collective(pg, length):
    rank, size = pg.rank(), pg.size()
    pattern = (torch.arange(size * length) % 251).float().view(size, length)
    own, out = pattern + rank, torch.empty(size, length)
    total, ranks = size * pattern + sum(range(size)), torch.arange(size).view(size, 1)
    assert pg.allgather(out, own[0]).result()[0].equal(pattern[0] + ranks)
    assert pg.alltoall(out, own).result()[0].equal(pattern[rank] + ranks)
    assert pg.reduce_scatter(out[0], own).result()[0].equal(total[rank])
    assert pg.broadcast(out.copy_(own).T, 1).result()[0].T.equal(pattern + 1)
    assert pg.reduce(out.copy_(own), 2).result()[0].equal(total if rank == 2 else own)
    pg.sendrecv(own, (rank + 1) % size, out, (rank - 1) % size).wait()
    assert out.equal(pattern + (rank - 1) % size)
    assert pg.broadcast_object(own, 1).result().equal(pattern + 1)
    assert pg.allreduce(own).result()[0].equal(total)


def test_each_collective_on_seventeen_ranks(transport):
    run(each_collective, 17, args=(20_011,), threads=True)


def voted_out_while_reading(store, rank, size):
    with group(store, rank, size, options={"heartbeat_timeout": 1}) as pg:
        # It fits one slot, so the others can finish while the last rank has yet to read it.
        tensor = torch.full((50_000,), 1.0 * (rank == 0))
        store.set(f"pid/{rank}", str(os.getpid()))
        last = int(store.get(f"pid/{size - 1}"))
        pg.allreduce(torch.ones(1)).wait()
        work = None if rank == 0 else pg.broadcast(tensor, 0)
        meet(store, "called", rank, size)
        if rank == size - 1:
            store.wait(["thawed"])
            with contextlib.suppress(pgsdk.Error):
                work.wait()
            assert tensor.le(1).all() and (tensor.eq(1).all() or not work.is_success())
            return None
        if rank == 0:
            freeze(last)
            work = pg.broadcast(tensor, 0)
        work.wait()
        meet(store, "read", rank, size - 1)
        assert pg.shrink() == list(range(size - 1))
        for _ in range(3):
            assert pg.broadcast(tensor.fill_(2 * (rank == 0)), 0).result()[0].eq(2).all()
        if rank == 0:
            os.kill(last, signal.SIGCONT)
            store.set("thawed", "")
        return segments()


def test_a_rank_that_was_voted_out_never_reads_later_data():
    assert launch(voted_out_while_reading, 4)[:3] == [1, 1, 1]


def one_rank_without_descriptors(store, rank, size, starved):
    with group(store, rank, size) as pg:
        pg.barrier().wait()
        none_left = limited(resource.RLIMIT_NOFILE, lowest_free_descriptor())
        with none_left if rank == starved else contextlib.nullcontext():
            assert pg.allreduce(torch.ones(8)).result()[0].eq(size).all()
        meet(store, "restored", rank, size)  # Or a peer's outbox might come while none is left.
        each_collective(pg, 20_011)
        return segments()


@pytest.mark.parametrize("starved", [None, 0, 2])
def test_all_ranks_use_their_links_if_one_cannot_have_the_segment(starved):
    assert launch(one_rank_without_descriptors, 3, args=(starved,)) == [starved is None] * 3


def on_numa_nodes(store, rank, size):
    with (
        mock.patch.object(endpoint, "numa_node_of", lambda _: rank % 2),
        group(store, rank, size) as pg,
    ):
        each_collective(pg, LARGE // 8)
        # In rank order this sum is 1. Node by node, neither 1 is lost beside a large term.
        term = [2.0**30, 1.0, -(2.0**30), 1.0][rank]
        sums = [pg.allreduce(torch.full((n,), term)).result()[0].unique() for n in (8, LARGE)]
        return torch.cat(sums).tolist()


def test_a_large_sum_goes_by_numa_nodes():
    assert launch(on_numa_nodes, 4) == [[1, 2]] * 4


def helpers():
    return sum(f.read_text() == "pgsdk-helper\n" for f in Path("/proc/self/task").glob("*/comm"))


def with_spare_cores(store, rank, size):
    with (
        mock.patch.object(context, "cores_of", lambda *_: cores.Cores(False, 2)),
        group(store, rank, size) as pg,
    ):
        pg.allreduce(torch.ones(8)).wait()
        assert helpers() == 0
        each_collective(pg, LARGE)
        until(lambda: helpers() == 2)
    until(lambda: helpers() == 0)


def test_helpers_start_with_a_large_operation_and_end_with_the_group():
    launch(with_spare_cores, 3)
