"""Stores ride out what their servers survive, and apply each write once."""

import contextlib
import errno
import fcntl
import itertools
import os
import socket
import threading
import time
from concurrent.futures import wait
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from support.store_servers import Etcd, Redis, Relay
from torch.distributed.elastic.utils import store as torch_utils

from pgsdk import DeadlineError, StoreError
from pgsdk.stores import FileStore, _etcd_wire, _file, _redis_wire, open_store

WRITE = {"redis": b"pgsdk:receipt:", "etcd": b"kv/txn"}
# Each starts from "5". Then come its result, and what the key holds afterwards.
WRITES = {
    "add": (lambda store: store.add("k", 2), 7, b"7"),
    "append": (lambda store: store.append("k", "x"), None, b"5x"),
    "compare_set": (lambda store: store.compare_set("k", "5", "6"), b"6", b"6"),
    "set": (lambda store: store.set("k", "6"), None, b"6"),
    "delete_key": (lambda store: store.delete_key("k"), True, None),
}


def held(store):
    return store.get("k") if store.check(["k"]) else None


def until(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.005)


@pytest.fixture(params=WRITE)
def relayed(request):
    """A relay, a store behind it, a direct one with the same keys, and what marks a write."""
    url = request.getfixturevalue(f"{request.param}_server").url
    prefix = f"/outage-{os.urandom(4).hex()}"
    with (
        Relay(url) as relay,
        open_store(relay.url + prefix, timeout=30) as store,
        open_store(url + prefix, timeout=30) as direct,
    ):
        yield relay, store, direct, WRITE[request.param]


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("fault", ["lose_reply_to", "hold"])
def test_a_write_that_is_sent_twice_is_applied_once(relayed, name, fault):
    relay, store, direct, mark = relayed
    write, result, value = WRITES[name]
    store.set("k", "5")
    setattr(relay, fault, mark)
    assert write(store) == result
    assert getattr(relay, fault) is None
    assert held(direct) == value
    if fault == "hold":  # The first copy arrives after later writes.
        store.set("k", "5")
        relay.deliver()
        assert held(direct) == b"5"


def test_a_refused_write_stays_refused(relayed):
    relay, store, direct, mark = relayed
    relay.hold = mark
    assert not store.delete_key("k")
    direct.set("k", "5")
    relay.deliver()
    assert held(direct) == b"5"


def test_counts_are_exact_while_connections_keep_breaking(relayed, threads):
    relay, store, _, mark = relayed

    def add():
        for _ in range(20):
            relay.lose_reply_to = mark
            yield store.add("k", 1)

    adders = [threads.submit(list, add()) for _ in range(3)]
    assert sorted(n for adder in adders for n in adder.result()) == list(range(1, 61))
    assert sum(mark in data for data in relay.sent) > 70


def test_a_reset_ends_neither_an_idle_client_nor_a_wait(relayed, threads):
    relay, store, direct, _ = relayed

    def subscriptions():
        return sum(b"SUBSCRIBE" in data or b"v3/watch" in data for data in relay.sent)

    relay.reset()
    assert store.add("n", 1) == 1
    getting = threads.submit(store.get, "k")
    for count in (1, 2):
        until(lambda count=count: subscriptions() >= count or getting.done())
        relay.reset()
    direct.set("k", "v")
    assert getting.result() == b"v"


def test_a_key_that_is_set_just_before_a_subscription_ends_the_wait(relayed, monkeypatch):
    _, store, direct, _ = relayed

    def after_setting_the_key(method):
        def send(wire, verb, *args):
            if verb in ("SUBSCRIBE", "watch"):
                direct.set("k", "v")
            return method(wire, verb, *args)

        return send

    monkeypatch.setattr(_redis_wire.Wire, "ask", after_setting_the_key(_redis_wire.Wire.ask))
    monkeypatch.setattr(_etcd_wire.Wire, "_post", after_setting_the_key(_etcd_wire.Wire._post))
    store.set_timeout(10)
    assert store.get("k") == b"v"


def test_redis_drops_a_subscriber_and_keeps_few_request_ids(tmp_path, threads):
    with Redis(tmp_path) as server:
        store = server.start().open()
        getting = threads.submit(store.get, "k")
        until(lambda: server.ask("CLIENT KILL TYPE pubsub") == [":1"])
        for _ in range(20):
            store.set("k", "v")
        assert getting.result() == b"v"
        count, _, receipt = server.ask("KEYS pgsdk:receipt:*")
        assert count == "*1" and 0 < int(server.ask(f"TTL {receipt}")[0][1:]) <= 150


def test_a_call_waits_for_another_clients_long_script(tmp_path, threads):
    with Redis(tmp_path) as server:
        store = server.start("--lua-time-limit", 1).open()
        with socket.create_connection(("127.0.0.1", server.port)) as other:
            other.sendall(b'EVAL "while true do end" 0\r\n')
            until(lambda: server.ask("PING")[0] == "-BUSY")
            adding = threads.submit(store.add, "n", 1)
            assert not wait([adding], timeout=0.2).done
            server.ask("SCRIPT KILL")
        assert adding.result() == 1


def test_etcd_keeps_few_request_ids_and_outlives_their_lease(tmp_path):
    with Etcd(tmp_path) as server:
        store = server.start().open()
        for _ in range(20):
            store.set("k", "5")
        (request_id,) = server.under(b"pgsdk/v1/receipt/")
        server.ask("lease/revoke", ID=request_id["lease"])
        assert store.add("k", 1) == 6


@pytest.mark.parametrize("kind", [Redis, Etcd])
def test_calls_wait_for_a_server_that_restarts(kind, tmp_path, threads):
    durable = ["--appendonly", "yes", "--appendfsync", "always"] if kind is Redis else []
    with kind(tmp_path) as server:
        store = server.start(*durable).open()
        assert store.add("n", 1) == 1
        getting = threads.submit(store.get, "k")
        server.kill()
        adding = threads.submit(store.add, "n", 1)
        hasty = store.clone()
        hasty.set_timeout(0.2)
        with pytest.raises(StoreError, match=r"refused.*may be gone.*not sent"):
            hasty.add("n", 1)
        server.start(*durable).open().set("k", "v")
        assert (getting.result(), adding.result()) == (b"v", 2)


def test_nothing_is_sent_on_a_connection_that_the_server_has_closed(tmp_path):
    with Redis(tmp_path) as server:
        store = server.start().open()
        server.kill()
        store.set_timeout(0.2)
        with pytest.raises(StoreError, match="The request was not sent"):
            store.add("n", 1)


@pytest.mark.timeout(120)
def test_an_etcd_cluster_elects_a_new_leader_under_load(tmp_path, threads):
    with contextlib.ExitStack() as stack:
        cluster = []
        for name in "abc":
            (tmp_path / name).mkdir()
            cluster.append(stack.enter_context(Etcd(tmp_path / name)))
        for member in cluster:
            member.start(cluster=cluster)
        stores = {member: member.open(60) for member in cluster}
        leaders = []
        until(lambda: leaders.extend(m for m in cluster if m.leads()) or leaders)
        leader = leaders[0]
        first, second = (stores[member] for member in cluster if member is not leader)
        getting = threads.submit(first.get, "done")
        stop, sums = threading.Event(), []

        def count(store):
            while not stop.is_set():
                sums.append(store.add("n", 1))

        counters = [threads.submit(count, store) for store in (first, second)]
        try:
            until(lambda: len(sums) > 10)
            leader.kill()
            before = len(sums)
            until(lambda: len(sums) > before + 10 or any(counter.done() for counter in counters))
        finally:
            stop.set()
        second.set("done", "yes")
        assert getting.result() == b"yes"
        assert [counter.result() for counter in counters] == [None, None]
        assert sorted(sums) == list(range(1, int(first.get("n")) + 1))

        next(member for member in cluster if stores[member] is second).kill()
        first.set_timeout(1)
        with pytest.raises(DeadlineError, match="timeout"):
            first.add("n", 1)


class StaleHandles:
    """Fails the `nth` system call of a FileStore with ESTALE, before or after it takes effect."""

    def __init__(self, monkeypatch, nth, after):
        self.calls, self.nth, self.after, self.fired = itertools.count(), nth, after, False
        for name in ("open", "fstat", "stat"):
            monkeypatch.setattr(os, name, self.wrap(getattr(os, name), after=False))
        monkeypatch.setattr(os, "close", self.wrap(os.close, after=True))
        monkeypatch.setattr(fcntl, "flock", self.wrap(fcntl.flock, after))
        monkeypatch.setattr(_file, "open", self.open, raising=False)

    def open(self, *args, **kwargs):
        file = open(*args, **kwargs, buffering=0)  # noqa: SIM115
        for name in ("read", "write", "truncate", "flush"):
            setattr(file, name, self.wrap(getattr(file, name), self.after))
        return file

    def wrap(self, function, after):
        def call(*args, **kwargs):
            if next(self.calls) != self.nth:
                return function(*args, **kwargs)
            if after:
                function(*args, **kwargs)
            self.fired = True
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

        return call


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_stale_handle_at_any_point_of_a_write(tmp_path, monkeypatch, name, after):
    write, result, value = WRITES[name]
    store = FileStore(tmp_path / "store", timeout=30)
    for nth in itertools.count():
        store.set("k", "5")
        with monkeypatch.context() as patches:
            handles = StaleHandles(patches, nth, after)
            outcome = write(store)
        assert (outcome, held(FileStore(tmp_path / "store"))) == (result, value), nth
        if not handles.fired:
            break
    assert nth > 10


def lose_the_next_write(monkeypatch, meanwhile):
    """The next write never reaches the file, and `meanwhile` runs before it is tried again."""

    def stale(data):
        monkeypatch.undo()
        monkeypatch.setattr(_file, "time", SimpleNamespace(sleep=lambda seconds: meanwhile()))
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    def open_stale(*args, **kwargs):
        file = open(*args, **kwargs, buffering=0)  # noqa: SIM115
        file.write = stale
        return file

    monkeypatch.setattr(_file, "open", open_stale, raising=False)


def test_an_equal_write_by_another_client_is_not_taken_for_a_lost_one(tmp_path, monkeypatch):
    store, other = FileStore(tmp_path / "store"), FileStore(tmp_path / "store")
    lose_the_next_write(monkeypatch, lambda: other.add("n", 1))
    assert store.add("n", 1) == 2


def test_a_write_is_not_repeated_in_a_file_that_was_replaced(tmp_path, monkeypatch):
    store = FileStore(tmp_path / "store")
    FileStore(tmp_path / "new")
    lose_the_next_write(monkeypatch, lambda: os.replace(tmp_path / "new", tmp_path / "store"))
    with pytest.raises(StoreError, match="may or may not have been applied"):
        store.add("n", 1)
    assert store.list_keys() == []


def test_a_handle_that_stays_stale_is_named(tmp_path, monkeypatch):
    def stale(*args):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    store = FileStore(tmp_path / "store", timeout=0.1)
    monkeypatch.setattr(fcntl, "flock", stale)
    with pytest.raises(StoreError, match="Stale"):
        store.add("n", 1)


def test_torchs_callers_catch_our_errors(tcp):
    with pytest.raises(dist.DistStoreError, match=r"missing_ranks=\[1\]"):
        torch_utils.barrier(tcp, 2, "barrier", 0.1, rank=0, trace_timeout=0.1)
    with pytest.raises(dist.DistStoreError, match="timeout"):
        dist.PrefixStore("a", tcp).wait(["k"], tcp.timeout / 300)
    client = open_store(f"tcp://127.0.0.1:{tcp.port}")
    tcp.close()
    with pytest.raises(dist.DistNetworkError):
        dist.PrefixStore("a", client).add("n", 1)
