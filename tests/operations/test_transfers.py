"""send and recv."""

import torch
from support.harness import LARGE, assert_works, fails, group, meet, memory

import pgsdk
from pgsdk.testing import launch, run


def ordered(pg):
    counts = [1, 9000, 3, 100_000, 0, 2000] * 50
    if pg.rank() == 0:
        for index, count in enumerate(counts):
            pg.send(torch.full((count,), index), 1, tag=index % 3)
    assert_works(pg)
    for tag in (2, 0, 1) if pg.rank() == 1 else ():
        for index in range(tag, len(counts), 3):
            (got,) = pg.recv(torch.full((counts[index],), -1), 0, tag).result()
            assert got.eq(index).all()


def test_sends_keep_their_order_within_a_tag_and_never_hold_up_collectives(transport):
    run(ordered, 2)


def from_anyone(pg):
    for count in (1, LARGE):
        sources = []
        for _ in range(0 if pg.rank() else 3):
            tensor = torch.zeros(count)
            work = pg.recv(tensor, tag=5) if sources else pg.recv_anysource([tensor], 5)
            work.wait()
            sources.append(work._source_rank())
            assert tensor.eq(sources[-1]).all()
        if pg.rank():
            pg.send(torch.full((count,), float(pg.rank())), 0, 5).wait()
        assert pg.rank() or sorted(sources) == [1, 2, 3]
        pg.barrier().wait()


def test_recv_from_any_rank_says_which(transport):
    run(from_anyone, 4)


def crossed(pg):
    peer = 1 - pg.rank()
    sent = [torch.full((4 * LARGE,), float(tag + 10 * pg.rank())) for tag in range(4)]
    got = [torch.ones(4 * LARGE) for _ in sent]
    before = memory("VmRSS")
    works = [pg.send(tensor, peer, tag) for tag, tensor in enumerate(sent)]
    for tag in (3, 1, 2, 0):
        pg.recv(got[tag], peer, tag).wait()
        assert memory("VmRSS") - before < 16 << 20
    assert all(work.wait() for work in works)
    assert all(got[tag].eq(tag + 10 * peer).all() for tag in range(4))


def test_large_sends_both_ways_received_in_another_order_need_little_memory(transport):
    run(crossed, 2)


def withdrawn(pg):
    tensor = torch.zeros(3)
    if pg.rank() == 0:
        with fails(pgsdk.DeadlineError, "withdrawn", ranks=[1]):
            pg.recv(tensor, 1).wait(0.05)
        with fails(pgsdk.DeadlineError, "withdrawn", ranks=[]):
            pg.recv(tensor, timeout=0.05).wait()
    assert_works(pg)
    (got,) = pg.recv(torch.zeros(3), 1).result() if pg.rank() == 0 else [torch.ones(3)]
    if pg.rank() == 1:
        pg.send(got, 0).wait()
    assert got.eq(1).all() and not tensor.any() and pg.errored() is None


def test_a_recv_that_nothing_matched_is_just_withdrawn(transport):
    run(withdrawn, 2)


def sender_closes(store, rank, size):
    with group(store, rank, size) as pg:
        if rank == 0:
            pg.send(torch.ones(3), 1)
            pg.send(torch.ones(LARGE), 1, tag=1)
        else:
            assert pg.recv(torch.zeros(LARGE), 0, tag=1).result()[0].all()
            meet(store, "closed", rank, size)
            assert pg.recv(torch.zeros(3), 0).result()[0].all()
            with fails(pgsdk.PeerError, "rank 0 closed the group", ranks=[0]):
                pg.recv(torch.zeros(3), 0).wait()
    meet(store, "closed", rank, size)


def test_what_was_sent_before_close_arrives_and_no_more_is_awaited(transport):
    launch(sender_closes, 2)


def one_leaves(store, rank, size):
    with group(store, rank, size, options={"transport": "tcp" if rank == 2 else "auto"}) as pg:
        if rank != 0:
            store.wait(["left"])
            assert pg.errored() is None, pg.errored()
            pg.send(torch.ones(LARGE), 3 - rank)
            assert pg.recv(torch.zeros(LARGE), 3 - rank).result()[0].all()
    store.set("left", "")


def test_two_ranks_of_a_mixed_group_go_on_after_a_third_has_closed():
    launch(one_leaves, 3)


def lent_to_any_layout(store, rank, size):
    """Ordinary memory is read where it lies, in parts that need not match the reader's."""
    peer = 1 - rank
    layouts = [torch.zeros, lambda n, **kind: torch.zeros(n, 2, **kind)[:, 0]]
    with group(store, rank, size) as pg:
        for count in (100_003, 400_001, 1_400_003):
            values = [torch.arange(count, dtype=torch.int32) * (r + 1) for r in range(size)]
            for new in layouts:
                got = new(count, dtype=torch.int32)
                for work in [pg.recv(got, peer), pg.send(values[rank], peer)]:
                    work.wait()
                assert torch.equal(got, values[peer])
                gathered = pg.allgather(new(size * count, dtype=torch.int32), values[rank])
                assert torch.equal(gathered.result()[0], torch.cat(values))


def test_large_swaps_arrive_whole_in_any_layout():
    launch(lent_to_any_layout, 2)
