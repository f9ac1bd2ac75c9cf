"""Forming a group: on any store, and with ranks that are wrong, late or lost."""

import os
import signal
import socket
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from support.harness import (
    CLAIM,
    PROMPT,
    assert_works,
    background,
    claim_in,
    die,
    expiring_only_when,
    fails,
    form,
    group,
    launch_with_deaths,
    listeners,
    meet,
    running,
    shared_segments,
    until,
    use_and_close,
)
from support.store_servers import Etcd, Redis

import pgsdk
from pgsdk._common import deadline as deadlines
from pgsdk._common.threads import within
from pgsdk._rendezvous import endpoint, follower, leader
from pgsdk._rendezvous.link_setup import LinkSetup
from pgsdk.testing import launch


@pytest.fixture(
    params=["memory", "file", "tcp", "redis", "etcd", "torch-hash", "torch-file", "torch-tcp"]
)
def connect(request, tmp_path):
    """Gives a new client of one store at each call."""
    kind, path = request.param, str(tmp_path / "store")
    if kind in ("redis", "etcd"):
        with (Redis if kind == "redis" else Etcd)(tmp_path) as server:
            yield server.start().open
    elif kind == "tcp":
        yield request.getfixturevalue("tcp").clone
    elif kind == "torch-tcp":
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        server = dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
        yield lambda: dist.TCPStore(*address)
    elif kind.endswith("file"):
        yield lambda: (pgsdk.FileStore if kind == "file" else dist.FileStore)(path)
    else:
        shared = pgsdk.MemoryStore() if kind == "memory" else dist.HashStore()
        yield lambda: shared


def test_every_kind_of_store_forms_guards_and_frees_a_group(connect):
    bare = [connect() for _ in range(3)]
    for stores in (bare, bare, [pgsdk.PrefixStore("a", store) for store in bare]):
        groups = form(stores)
        with fails(pgsdk.PrefixInUseError):
            pgsdk.ProcessGroup(stores[0], 0, 1)
        use_and_close(groups)
        assert not stores[0].check([CLAIM])


def any_rank(store, rank, size):
    with group(store, 1 if rank == 3 else None, size) as pg:
        assert_works(pg)
        return pg.rank()


def test_ranks_are_given_out_on_arrival_around_those_that_are_asked_for(transport):
    ranks = launch(any_rank, 5)
    assert sorted(ranks) == list(range(5)) and ranks[3] == 1


def one_too_many(store, rank, size):
    try:
        pg = group(store, None, size - 2)
    except pgsdk.PrefixInUseError:
        return meet(store, "decided", rank, size)
    with pg:
        meet(store, "decided", rank, size)
        assert_works(pg)
        return pg.rank()


def test_those_who_arrive_at_a_full_group_are_refused(transport):
    assert sorted(launch(one_too_many, 5), key=str) == [0, 1, 2, None, None]


def quarrelling(store, rank, size):
    for name, place, phrases, ranks in [
        ("rank", (1, 3), ["two processes claim rank 1"], [1]),
        ("size", (rank, 3 + rank), ["differ in size", "rank 0 of 3", "rank 1 of 4"], [0, 1]),
        ("protocol", (rank, 2), ["differ in protocol", "version 1000", "same version"], [0, 1]),
    ]:
        store.set(f"pid/{rank}", str(os.getpid()))
        pids = [f"pid {int(store.get(f'pid/{r}'))} " for r in range(size)]
        if name == "protocol" and rank == 1:
            endpoint.PROTOCOL_VERSION = 1000
        with fails(pgsdk.RendezvousError, *phrases, *pids, ranks=ranks):
            group(store, *place, name)
        assert not store.prefix(name).check([CLAIM])


def test_ranks_that_differ_in_rank_size_or_protocol_are_shown_both_claims(transport):
    launch(quarrelling, 2)


def absent(store, rank, size, first):
    """Rank 0 gathers the ranks. `first` gives up once rank 1 has come, and then the other does."""

    def due():
        if rank == first:
            return store.check(["admitted"])
        return store.check([f"gave up/{first}"]) and running(leader.Leader._gather)

    register = leader.Leader._register
    leader.Leader._register = lambda *args: (register(*args), store.set("admitted", ""))[0]
    follower._SECONDS_TO_ANSWER = PROMPT
    if rank != 2:
        if rank != 0:
            claim_in(store.prefix("g"))
        start = time.monotonic()
        with (
            expiring_only_when(due, 0.5),
            fails(pgsdk.DeadlineError, "rank 2 did not arrive", ranks=[2]),
        ):
            group(store, rank, size, timeout=0.5)
        assert time.monotonic() - start >= 0.5
    meet(store, "gave up", rank, size)
    with group(store, rank, size) as pg:
        assert_works(pg)


@pytest.mark.parametrize("first", [0, 1], ids=["leader first", "follower first"])
def test_a_rank_that_never_arrives_is_named_on_time_and_a_retry_works(transport, first):
    launch(absent, 3, args=(first,))


def test_with_ranks_given_on_arrival_a_deadline_counts_them(tcp):
    with (
        expiring_only_when(lambda: running(leader.Leader._gather), 0.3),
        fails(pgsdk.DeadlineError, "only 1 of 3 ranks arrived"),
    ):
        pgsdk.ProcessGroup(tcp, None, 3, timeout=timedelta(seconds=0.3))


def test_a_store_is_not_blamed_for_time_that_had_run_out_before_it_was_asked(monkeypatch):
    now, asked = [0.0], threading.Event()
    monkeypatch.setattr(deadlines, "time", SimpleNamespace(monotonic=lambda: now[0]))
    deadline = deadlines.Deadline(60, check=asked.set)
    now[0] = 60.1
    assert within(deadline, "the store", lambda: asked.wait(PROMPT))
    now[0], thaw = 60.5, threading.Event()
    with fails(pgsdk.DeadlineError, "the store did not answer within 60 s"):
        within(deadline, "the store", thaw.wait)
    thaw.set()


def lost_while_connecting(store, rank, size, how, impatient):
    """Rank 0 gathers the ranks. Rank 3 arrives, learns its peers, and gets no further."""
    setups = []

    def noted(*args):
        setups.append(LinkSetup(*args))
        return setups[-1]

    def only_rank_3_is_missing():
        return any(setup.missing == {3} for setup in setups)

    follower.LinkSetup = leader.LinkSetup = noted
    if rank == 3:
        store.set("pid", str(os.getpid()))
        stop = lambda *_: die() if how == "dead" else signal.pause()  # noqa: E731
        follower.LinkSetup = stop
    meet(store, "started", rank, size)
    if rank != 0:
        claim_in(store.prefix("g"))
    kind = pgsdk.RendezvousError if how == "dead" else pgsdk.DeadlineError
    with expiring_only_when(only_rank_3_is_missing, 0.5), fails(kind, "rank 3", ranks=[3]):
        group(store, rank, size, timeout=0.5 if rank == impatient else 60)
    meet(store, "told", rank, 3)
    assert not store.prefix("g").check([CLAIM])
    if rank == 0 and how == "stuck":
        os.kill(int(store.get("pid")), signal.SIGKILL)


@pytest.mark.parametrize(("how", "impatient"), [("dead", None), ("stuck", 0), ("stuck", 1)])
def test_a_rank_that_is_lost_while_the_ranks_connect_is_named_by_all(transport, how, impatient):
    launch_with_deaths(lost_while_connecting, 4, [3], how, impatient)


def leader_replaced(store, rank, size):
    """Process 0 gathers the ranks and dies with a follower waiting. Process 2 takes its place."""
    if rank == 0:
        leader.Leader._register = lambda *_: die()
    elif rank == 1:
        claim_in(store.prefix("g"))
    else:
        pid = int(store.get("pid/0"))
        until(lambda: not os.path.exists(f"/proc/{pid}"))
    store.set(f"pid/{rank}", str(os.getpid()))
    with group(store, rank % 2, 2) as pg:
        assert_works(pg)


def test_a_follower_goes_on_when_its_leader_dies_and_is_restarted(transport):
    launch_with_deaths(leader_replaced, 3, [0])


@pytest.mark.parametrize("address", ["::1", "[::1]", "localhost", " 127.0.0.2\n"])
def test_ipv6_and_host_names(address, transport, monkeypatch):
    if "::" in address:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")
    monkeypatch.delenv("PGSDK_HOST")
    with pgsdk.TCPStore(address.strip(), 0, is_server=True) as server:
        use_and_close(form([server] * 2))
        before = listeners()
        groups = form([server] * 2, options={"host": address})
        bound = {"localhost": "127.0.0.1"}.get(address, address.strip("[] \n"))
        assert {where for where, _ in listeners() - before} == {bound}
        use_and_close(groups)


def test_names_and_environment_values_may_be_upper_case_or_padded(tcp, monkeypatch):
    before = shared_segments()
    monkeypatch.setenv("PGSDK_TRANSPORT", " TCP\n")
    monkeypatch.setenv("PGSDK_HOST", " LOCALHOST ")
    for backend in (" Native ", {"CPU": "NATIVE"}):
        groups = form([tcp] * 2, backend=backend)
        assert len(shared_segments()) <= len(before)
        use_and_close(groups)


@pytest.mark.parametrize(
    ("word", "settings"),
    [
        ("store", {"store": "tcp://127.0.0.1:1"}),
        ("rank", {"rank": 1}),
        ("rank", {"rank": -1}),
        ("rank", {"rank": 0.0}),
        ("size", {"size": None}),
        ("size", {"size": 0}),
        ("limit of 1024", {"size": 1025}),
        ("backend", {"backend": "carrier pigeon"}),
        ("timeout", {"timeout": 0}),
        ("secret", {"secret": " "}),
        ("option", {"options": {"trasnport": "tcp"}}),
        ("transport", {"options": {"transport": "udp"}}),
    ],
)
def test_bad_settings_are_refused_before_the_store_is_touched(word, settings):
    store = pgsdk.MemoryStore()
    with fails(pgsdk.UsageError, word):
        pgsdk.ProcessGroup(**{"store": store, "rank": 0, "size": 1} | settings)
    assert store.list_keys() == []


def large_values(store, rank, size):
    blocked = background(store.get, f"from {1 - rank}"), background(store.get, f"own {rank}")
    with group(store, rank, size) as pg:
        assert_works(pg)
    store.set(f"from {rank}", bytes([rank]) * (9 << 20))
    store.set(f"own {rank}", "set")
    assert [future.result() for future in blocked] == [bytes([1 - rank]) * (9 << 20), b"set"]


def test_a_store_serves_a_rendezvous_and_large_values_while_threads_block_in_get(transport):
    launch(large_values, 2)
