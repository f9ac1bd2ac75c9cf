"""The three network stores against servers that start late, freeze and die."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import wait

import pytest
from support.store_servers import Etcd, Redis, Relay, Tcp, reserved_port

from pgsdk import DeadlineError, StoreError
from pgsdk.stores import EtcdStore, RedisStore, open_store
from pgsdk.stores._chunks import MAGIC, Placeholder
from pgsdk.stores._introspect import in_rendezvous


@pytest.fixture(params=["tcp", "redis", "etcd"])
def url(request):
    if request.param == "tcp":
        return f"tcp://127.0.0.1:{request.getfixturevalue('tcp').port}"
    return request.getfixturevalue(f"{request.param}_server").url


@pytest.mark.parametrize("kind", [Tcp, Redis, Etcd])
def test_a_server_that_starts_late_then_freezes_then_dies(kind, tmp_path, threads, monkeypatch):
    monkeypatch.setattr("pgsdk.stores._pool._RESTART_SECONDS", 0.2)
    with kind(tmp_path) as server:
        opening = threads.submit(server.open, 60)
        assert not wait([opening], timeout=0.1).done
        server.start()
        store = opening.result()
        store.set("k", "v")

        server.freeze()
        hasty = store.clone()
        hasty.set_timeout(0.1)
        start = time.monotonic()
        for call in (
            lambda: hasty.get("k"),
            lambda: hasty.set("large", bytes(20 << 20)),
            lambda: hasty.compare_set("other", "", "v"),
            lambda: hasty.wait(["missing"]),
            hasty.list_keys,
            lambda: server.open(0.1),
        ):
            with pytest.raises(DeadlineError, match=r"0\.1 s"):
                call()
        with in_rendezvous(store), pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            store.delete_key("other")
        assert time.monotonic() - start < 20

        server.thaw()
        assert store.get("k") == b"v"
        getting = threads.submit(store.get, "missing")
        assert not wait([getting], timeout=0.1).done
        server.kill()
        for call in (getting.result, lambda: store.add("n", 1)):
            with pytest.raises(StoreError, match="may be gone"):
                call()


@pytest.mark.parametrize("scheme", ["tcp", "redis", "etcd"])
def test_a_server_that_never_starts(scheme):
    with reserved_port() as port, pytest.raises(DeadlineError, match=f"{port}.*refused"):
        open_store(f"{scheme}://127.0.0.1:{port}", timeout=0.3)


def test_a_restarted_redis_is_used_again(tmp_path):
    with Redis(tmp_path) as server:
        store = server.start("--appendonly", "yes", "--appendfsync", "always").open()
        assert store.add("n", 1) == 1
        server.kill()
        server.start("--appendonly", "yes").open()
        assert store.add("n", 1) == 2


def test_a_wait_does_not_poll(url):
    with Relay(url) as relay, open_store(relay.url) as store:
        with pytest.raises(DeadlineError):
            store.wait(["missing"], 0.7)
        assert len(relay.sent) <= 8


def test_large_values_take_every_operation(url):
    first, second = os.urandom((8 << 20) + 1), os.urandom((8 << 20) + 2)
    with open_store(f"{url}/large") as store:
        assert store.compare_set("k", "", first) == first
        assert store.compare_set("k", "", "small") == first
        store.append("k", "tail")
        assert store.compare_set("k", first + b"tail", "head") == b"head"
        store.append("k", second)
        assert store.multi_get(["k"]) == [b"head" + second]
        assert store.delete_key("k")


def test_a_reader_never_sees_part_of_a_large_value(url, threads):
    values = [bytes([n]) * ((8 << 20) + 1) for n in range(3)]
    with open_store(f"{url}/torn") as store:
        store.set("k", values[0])
        writers = [threads.submit(store.set, "k", value) for value in values[1:]]
        while wait(writers, timeout=0).not_done:
            assert store.get("k") in values
        assert [writer.result() for writer in writers] == [None, None]
        assert store.get("k") in values[1:]
        store.delete_key("k")


def test_a_value_that_looks_like_a_placeholder_is_just_a_value(url):
    with open_store(f"{url}/note") as store:
        for value in (MAGIC, Placeholder.new(5).encode()):
            store.set("k", value)
            assert store.get("k") == store.compare_set("k", "other", "") == value
        store.delete_key("k")


@pytest.mark.slow
def test_a_value_at_the_limit(url):
    with open_store(f"{url}/limit") as store:
        value = os.urandom(store.max_value_bytes)
        store.set("k", value)
        assert store.get("k") == value
        store.delete_key("k")


def test_redis_reports_a_stored_value_past_the_limit(redis_server):
    with RedisStore(redis_server.url + "/3") as store:
        store.set("k", "x" * 100)
        store.max_value_bytes = 99
        for call in (lambda: store.get("k"), lambda: store.append("k", "x")):
            with pytest.raises(StoreError, match="limit is 99 bytes"):
                call()
        assert not RedisStore(redis_server.url).check(["k"])


def test_etcd_keeps_no_chunks_of_replaced_values(etcd_server):
    def chunks():
        return len(etcd_server.under(b"pgsdk/v1/piece/"))

    with EtcdStore(etcd_server.url) as store:
        before = chunks()
        store.set("chunks", bytes(2 << 20))
        store.set("chunks", bytes(2 << 20))
        store.append("chunks", "x")
        assert chunks() == before + 3
        store.delete_key("chunks")
        assert chunks() == before


def test_redis_needs_no_package(redis_server, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with open_store(f"{redis_server.url}/bare") as store:
        store.set("k", b"\r\n$1\r\n")
        assert store.get("k") == b"\r\n$1\r\n"
        assert store.delete_key("k")
