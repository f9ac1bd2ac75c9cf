"""Groups that span two hosts, each a network namespace."""

import os

import pytest
import torch
from support.harness import (
    LARGE,
    assert_works,
    die,
    fails,
    group,
    in_child,
    listeners,
    meet,
    shared_segments,
    until,
)
from support.networks import ADDRESSES, cut, enter, sent_by, two_hosts
from support.reference import reduced, values

import pgsdk
from pgsdk.testing import launch


def on_host(_, rank, size, function, hosts, path):
    enter(hosts[rank // 2])
    files = pgsdk.FileStore(path, timeout=60)
    with pgsdk.TCPStore(ADDRESSES[0], 29500, is_server=rank == 0, timeout=60) as store:
        function(store, files, rank, size, hosts)
        meet(files, "end", rank, size)


def spanning(store, files, rank, size, hosts):
    with group(store, rank, size) as pg:
        assert len(shared_segments()) == 1
        assert {address for address, _ in listeners()} == {ADDRESSES[rank // 2]}
        for count in (3, LARGE + 1, 5 * LARGE + 1):  # The last goes in segments.
            terms = [values((count,), torch.bfloat16, r) for r in range(size)]
            (total,) = pg.allreduce(terms[rank].clone()).result()
            by_host = [reduced(terms[:2], "sum"), reduced(terms[2:], "sum")]
            assert torch.equal(total, reduced(terms if count == 3 else by_host, "sum"))
        with fails(pgsdk.PrefixInUseError):
            group(store, rank, size)
        meet(files, "refused", rank, size)


def counting(store, files, rank, size, hosts):
    """In tensors that leave the two hosts. Headers and acknowledgements add a few percent."""
    wide, narrow = torch.ones(LARGE), torch.ones(LARGE // size)
    cases = [
        (None, lambda pg: pg.allreduce(wide), (1, 1)),
        (None, lambda pg: pg.allgather(wide, narrow), (0.5, 0.5)),
        (None, lambda pg: pg.reduce_scatter(narrow, wide), (0.5, 0.5)),
        (None, lambda pg: pg.broadcast(wide, 1), (1, 0)),
        (None, lambda pg: pg.reduce(wide, 1), (0, 1)),
        ("bf16", lambda pg: pg.allreduce(wide), (0.5, 0.5)),
        ("int8", lambda pg: pg.allreduce(wide), (16 / 60, 16 / 60)),
    ]
    for index, (form, call, tensors) in enumerate(cases):
        with group(store, rank, size, f"{index}", options={"compression": form}) as pg:
            before = sent_by("eth0")
            meet(files, f"counting {index}", rank, size)  # The host's other rank sends too.
            call(pg).wait()
            pg.barrier().wait()
            extra = (sent_by("eth0") - before) / wide.nbytes - tensors[rank // 2]
            assert 0 <= extra < 0.1, (index, extra)


def restarting(store, files, rank, size, hosts):
    def crash(name):
        assert_works(pg := group(pgsdk.TCPStore(ADDRESSES[0], 29500), rank, size))
        meet(pgsdk.TCPStore(ADDRESSES[0], 29500), name, rank, size)
        if rank != 3:
            assert isinstance(until(pg.errored), pgsdk.PeerError)
        die()

    for name in ("first", "second"):
        assert in_child(lambda name=name: crash(name)) is None
        meet(files, name, rank, size)
    with group(store, rank, size) as pg:
        assert_works(pg)


def dropping(store, files, rank, size, hosts):
    with group(store, rank, size) as pg:
        assert_works(pg)
        meet(files, "formed", rank, size)
        if rank == 0:
            cut(hosts)
        meet(files, "cut", rank, size)
        tensor, beyond = torch.ones(LARGE), [2, 3] if rank < 2 else [0, 1]
        with fails(pgsdk.DeadlineError, "did not answer", "broken network", ranks=beyond):
            pg.allreduce(tensor, timeout=0.5).wait()
        assert tensor.eq(1).all()


@pytest.mark.parametrize("scenario", [spanning, counting, restarting, dropping])
def test_two_hosts_with_two_ranks_each(scenario, tmp_path):
    with two_hosts() as hosts:
        launch(on_host, 4, args=(scenario, hosts, tmp_path / "store"), timeout=60)


def test_a_link_that_drops_everything_in_a_group_that_is_all_tcp(tmp_path, monkeypatch):
    monkeypatch.setenv("PGSDK_TRANSPORT", "tcp")
    with two_hosts() as hosts:
        launch(on_host, 4, args=(dropping, hosts, tmp_path / "store"), timeout=60)


def unprovable(_, rank, size, hosts, path):
    """The holder listened on its own loopback, so nothing here can show that it is gone."""
    enter(hosts[rank])
    os.environ["PGSDK_HOST"] = "127.0.0.1"
    store = pgsdk.FileStore(path, timeout=60)
    if rank == 0:
        assert in_child(lambda: (group(pgsdk.FileStore(path), 0, 1), die())) is None
    meet(store, "crashed", rank, size)
    if rank == 1:
        with fails(pgsdk.PrefixInUseError, "rank 0 of 1", 'store.delete_key("pgsdk.claim")'):
            group(store, 0, 1)
        store.prefix("g").delete_key("pgsdk.claim")
        with group(store, 0, 1) as pg:
            assert_works(pg)


def test_a_holder_that_is_not_provably_gone_keeps_its_prefix_until_the_way_out_is_taken(tmp_path):
    with two_hosts() as hosts:
        launch(unprovable, 2, args=(hosts, tmp_path / "store"), timeout=60)
