"""A prefix names at most one live group."""

import contextlib
import dataclasses
import os
import random
import time

import pytest
import torch.distributed as dist
from support.harness import (
    CLAIM,
    assert_works,
    background,
    claim_in,
    die,
    fails,
    form,
    group,
    in_child,
    meet,
    use_and_close,
)

import pgsdk
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.records import Claim
from pgsdk.testing import launch


def second_group(store, rank, size):
    pg = group(store, rank, 2) if rank < 2 else None
    store.set(f"pid/{rank}", str(os.getpid()))
    holders = [f"rank {r} of 2 (pid {int(store.get(f'pid/{r}'))} on " for r in range(2)]
    for place in [(rank % 2, 2), (0, 1), (None, 5)]:
        with fails(pgsdk.PrefixInUseError, 'group "g"', *holders, "Use another prefix"):
            group(store, *place)
    meet(store, "refused", rank, size)
    if pg:
        with pg:
            assert_works(pg)


def test_a_prefix_in_use_is_refused_in_this_process_and_another(transport):
    launch(second_group, 3)


SPELLINGS = [
    lambda store: store.prefix("a").prefix("b"),
    lambda store: pgsdk.PrefixStore("b", pgsdk.PrefixStore("a", store.clone())),
    lambda store: dist.PrefixStore("b", dist.PrefixStore("a", store)),
    lambda store: dist.PrefixStore("a/b", store),
    lambda store: dist.PrefixStore("b", store.prefix("a")),
    lambda store: pgsdk.PrefixStore("b", dist.PrefixStore("a", store)),
    lambda store: pgsdk.open_store(f"tcp://127.0.0.1:{store.port}/a/b"),
    lambda store: dist.PrefixStore("a/b", dist.TCPStore("127.0.0.1", store.port)),
]


def test_a_prefix_is_one_however_it_is_spelled_or_wrapped(tcp):
    stores = [spell(tcp) for spell in SPELLINGS]
    groups = form(stores)
    for store in stores:
        with fails(pgsdk.PrefixInUseError):
            pgsdk.ProcessGroup(store, 0, 1)
    for neighbour in (tcp, tcp.prefix("a"), tcp.prefix("a/b"), stores[0].prefix("c")):
        use_and_close(form([neighbour]))
    use_and_close(groups)
    assert tcp.list_keys() == []


def again_and_again(store, rank, size):
    rng = random.Random(rank)
    for turn in range(40):
        time.sleep(rng.choice([0, 0, 0.002, 0.02]))
        with group(store, (rank + turn) % size, size) as pg:
            if turn % 3:
                assert_works(pg)
            time.sleep(rng.choice([0, 0, 0.002, 0.02]))


def test_close_then_create_again_whatever_the_ranks_speeds(transport):
    launch(again_and_again, 3)


def first_to_close(store, rank, size):
    with group(store, rank, size) as pg:
        if rank == 1:
            pg.close()
            assert not store.prefix("g").check([CLAIM])
            pg = group(store, 0, 1)
        meet(store, "taken again", rank, size)
    meet(store, "all closed", rank, size)
    assert store.prefix("g").check([CLAIM]), "the late closer freed its successor's claim"
    meet(store, "checked", rank, size)


def test_the_first_to_close_frees_the_prefix_and_the_rest_leave_it_alone():
    launch(first_to_close, 2)


def restarting(store, rank, size):
    def crash_when_formed():
        own = pgsdk.TCPStore(store.host, store.port)
        with group(own, rank, size):
            meet(own, "formed", rank, size)
            die()

    def crash_while_forming():
        own = pgsdk.TCPStore(store.host, store.port)
        background(group, own, 0, 9, "early")
        claim_in(own.prefix("early"))
        die()

    assert in_child(crash_when_formed) is None
    assert rank != 0 or in_child(crash_while_forming) is None
    meet(store, "crashed", rank, size)
    for name in ("g", "early"):
        assert store.prefix(name).check([CLAIM])
        with group(store, size - 1 - rank, size, name) as pg:
            assert_works(pg)


def test_a_restart_takes_over_from_holders_that_are_gone(transport):
    launch(restarting, 3)


def one_survives(store, rank, size):
    if rank == 0:
        with group(store, 0, 2):
            meet(store, "refused", rank, size)
    else:
        in_child(lambda: (group(pgsdk.TCPStore(store.host, store.port), 1, 2), die()))
        with fails(pgsdk.PrefixInUseError, "rank 0 of 2", "close that group", "delete_key"):
            group(store, 1, 2)
        meet(store, "refused", rank, size)
    meet(store, "closed", rank, size)
    with group(store, rank, size) as pg:
        assert_works(pg)


def test_a_restart_is_refused_while_an_old_holder_lives(transport):
    launch(one_survives, 2)


def test_a_live_leader_of_format_1_keeps_its_claim_and_both_versions_are_named(tcp):
    with contextlib.closing(Endpoint(0, 2, "native", ["127.0.0.1"], True)) as old:
        member = dataclasses.replace(old.member, protocol=4)
        record = Claim("forming", "0" * 32, (member,), lobby_port=member.port).encode(b"")
        assert record.startswith(b"pgsdk/1 ")
        tcp.set(CLAIM, record)
        with fails(pgsdk.RendezvousError, "differ in protocol", "version 4", ranks=[0, 1]):
            pgsdk.ProcessGroup(tcp, 1, 2)
        assert tcp.get(CLAIM) == record
    use_and_close(form([tcp]))


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (b"a user's own value", "not written by pgsdk"),
        (b"pgsdk/99 x {}", "format version 99"),
        (b"pgsdk/1 x " + b"[" * 100_000, "nested too deeply"),
        (b"pgsdk/1 " + bytes(3 << 20), "limit of 2097152 bytes"),
    ],
    ids=["foreign", "newer", "deep", "huge"],
)
def test_a_record_that_cannot_be_read_is_left_alone(tcp, record, reason):
    tcp.set(CLAIM, record)
    with fails(pgsdk.PrefixInUseError, reason, "delete_key"):
        pgsdk.ProcessGroup(tcp, 0, 1)
    assert tcp.get(CLAIM) == record
