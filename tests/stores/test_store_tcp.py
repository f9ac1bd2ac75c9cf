"""TCPStore: listening, working with torch's, large values, and closing."""

import contextlib
import os
import socket
import threading
import time
from concurrent.futures import wait
from datetime import timedelta

import pytest
import torch.distributed as dist
from support.store_servers import Relay

from pgsdk import DeadlineError, StoreError, UsageError
from pgsdk.stores import TCPStore, _tcp_server
from pgsdk.stores._introspect import in_rendezvous


def torch_server(**options):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), **options
    )


def exchange(ours, theirs):
    ours.set("a", b"\xff")
    assert theirs.get("a") == b"\xff"
    theirs.set("b", "1")
    assert ours.get("b") == b"1"
    assert (ours.add("b", 2), theirs.add("b", 3)) == (3, 6)
    assert (theirs.compare_set("c", "", "x"), ours.compare_set("c", "", "y")) == (b"x", b"x")
    assert ours.list_keys() == sorted(theirs.list_keys()) == ["a", "b", "c"]
    assert ours.delete_key("c") and not theirs.check(["c"])


def test_torchs_client_on_our_server(tcp):
    exchange(tcp, dist.TCPStore("127.0.0.1", tcp.port, timeout=timedelta(seconds=30)))


@pytest.mark.parametrize("use_libuv", [True, False])
def test_our_client_on_torchs_server(use_libuv):
    theirs = torch_server(use_libuv=use_libuv)
    with TCPStore("127.0.0.1", theirs.port, timeout=30) as ours, in_rendezvous(ours):
        exchange(ours, theirs)


def test_listens_on_its_host_only(tcp):
    with socket.socket() as other:
        other.bind(("127.0.0.2", tcp.port))  # This fails if the server has every interface.
        assert other.getsockname()[1] == tcp.port


@pytest.mark.parametrize("host", ["::1", "[::1]", "localhost"])
def test_ipv6_and_host_names(host):
    if ":" in host:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")
    with TCPStore(host, 0, is_server=True) as server, TCPStore(host, server.port) as client:
        client.set("k", "v")
        assert server.get("k") == b"v"


def test_a_resolver_that_hangs_does_not_hold_the_deadline(monkeypatch):
    release = threading.Event()

    def getaddrinfo(*args, flags, **kwargs):
        if not flags:
            release.wait(30)
        raise socket.gaierror("unknown")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    with pytest.raises(DeadlineError, match="connecting"):
        TCPStore("localhost", 1, timeout=0.1)
    release.set()


def test_listen_socket_is_taken_over():
    listener = socket.socket()
    listener.bind(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    with pytest.raises(UsageError, match=f"bound to port {port}"):
        TCPStore("127.0.0.1", port - 1, is_server=True, listen_socket=listener)
    with TCPStore("127.0.0.1", 0, is_server=True, listen_socket=listener) as server:
        assert server.port == port
        assert TCPStore("127.0.0.1", port).add("n", 1) == 1
    assert listener.fileno() == -1


def test_a_second_server_on_a_port_is_refused(tcp):
    with pytest.raises(StoreError, match="already in use"):
        TCPStore("127.0.0.1", tcp.port, is_server=True)


@pytest.mark.parametrize(
    ("host", "port", "options", "text"),
    [
        ("", 1, {}, "host"),
        (None, 1, {}, "host"),
        ("a..b", 1, {}, "host name"),
        ("127.0.0.1", "1", {}, "port"),
        ("127.0.0.1", 65536, {}, "port"),
        ("127.0.0.1", 0, {}, "is_server"),
        ("127.0.0.1", 0, {"is_server": True, "timeout": 0}, "timeout"),
        ("127.0.0.1", 0, {"is_server": True, "listen_socket": 3}, "listen_socket"),
    ],
)
def test_bad_arguments(host, port, options, text):
    with pytest.raises(UsageError, match=text):
        TCPStore(host, port, **options)


def test_an_old_client_does_not_join_a_new_server(tcp):
    client = TCPStore("127.0.0.1", tcp.port)
    tcp.close()
    with TCPStore("127.0.0.1", tcp.port, is_server=True) as successor:
        for _ in range(2):
            with pytest.raises(StoreError, match="may be gone"):
                client.set("k", "v")
        assert successor.list_keys() == []


def test_add_refuses_overflow(tcp):
    tcp.add("n", 2**63 - 1)
    with pytest.raises(StoreError, match="64 bits"):
        tcp.add("n", 1)


def test_replaced_large_values_leave_no_chunks(tcp):
    every_key = dist.TCPStore("127.0.0.1", tcp.port).num_keys
    large = os.urandom(9 << 20)
    for replace in (
        lambda: tcp.set("k", "small"),
        lambda: tcp.compare_set("k", large, "small"),
        lambda: (tcp.set("k", large[::-1]), tcp.set("k", "small")),
    ):
        tcp.set("k", large)
        replace()
        assert (tcp.get("k"), every_key()) == (b"small", 1)
    tcp.set("k", large)
    assert tcp.delete_key("k") and every_key() == 0


def test_close_waits_for_clients_in_a_rendezvous(tcp, threads, monkeypatch):
    monkeypatch.setattr(_tcp_server, "LINGER_SECONDS", 60)
    client = TCPStore("127.0.0.1", tcp.port)
    with in_rendezvous(dist.PrefixStore("b", client.prefix("a"))):
        with in_rendezvous(tcp):
            closing = threads.submit(tcp.close)
            assert not wait([closing], timeout=0.1).done
            assert tcp.compare_set("k", "", "1") == b"1"
        assert not wait([closing], timeout=0.1).done
        assert client.delete_key("k")
    closing.result(timeout=30)


def test_close_does_not_wait_once_everyone_has_left(tcp, monkeypatch):
    with pytest.raises(KeyError), in_rendezvous(tcp):
        raise KeyError
    client = TCPStore("127.0.0.1", tcp.port)
    with in_rendezvous(client):
        client.close()
    assert dist.TCPStore("127.0.0.1", tcp.port).num_keys() == 0
    with monkeypatch.context() as patch:
        patch.setattr(_tcp_server.time, "sleep", lambda _: pytest.fail("close() waited"))
        tcp.close()


def test_the_wait_is_bounded_and_leaving_never_raises(tcp, monkeypatch):
    monkeypatch.setattr(_tcp_server, "LINGER_SECONDS", 0.1)
    client = TCPStore("127.0.0.1", tcp.port)
    with in_rendezvous(client):
        tcp.close()
    with in_rendezvous(client), pytest.raises(StoreError):
        client.check(["k"])


@pytest.fixture(params=["libuv", "older"])
def relayed(request):
    """A server, a client of ours behind a relay, and that relay."""
    server = torch_server(use_libuv=request.param == "libuv")
    with (
        Relay(f"tcp://127.0.0.1:{server.port}") as relay,
        TCPStore("127.0.0.1", int(relay.url.rpartition(":")[2]), timeout=30) as client,
    ):
        yield server, client, relay


def test_a_client_rides_out_resets_while_idle_and_in_a_read(relayed, threads):
    server, client, relay = relayed
    for total in (1, 2):
        relay.reset()
        assert client.add("n", 1) == total
    relay.lose_reply_to = b"/n"
    assert client.get("n") == b"2" and relay.lose_reply_to is None
    waiting = threads.submit(client.get, "later")
    while not any(data.startswith(b"\6") for data in relay.sent) and not waiting.done():
        time.sleep(0.002)
    relay.reset()
    server.set("later", "here")
    assert waiting.result(timeout=30) == b"here"


# Each write, its result, and what it makes of a key that held "1".
WRITES = {
    "set": (lambda store: store.set("k", "2"), None, b"2"),
    "append": (lambda store: store.append("k", "2"), None, b"12"),
    "add": (lambda store: store.add("k", 2), 3, b"3"),
    "compare_set": (lambda store: store.compare_set("k", "1", "2"), b"2", b"2"),
    "delete_key": (lambda store: store.delete_key("k"), True, None),
}


def held(server):
    return server.get("k") if server.check(["k"]) else None


@pytest.mark.parametrize("name", WRITES)
def test_a_lost_write_is_sent_again_and_its_first_copy_is_dropped_if_it_arrives(relayed, name):
    (server, client, relay), (write, result, after) = relayed, WRITES[name]
    client.set("k", "1")
    relay.hold = b"ticket"
    assert (write(client), held(server)) == (result, after)
    client.set("k", "1")
    late, data = relay.held.pop()
    with late, contextlib.suppress(ConnectionResetError):
        late.settimeout(30)
        late.sendall(data)
        assert late.recv(1) == b""
    assert held(server) == b"1"


@pytest.mark.parametrize("relayed", ["libuv"], indirect=True)
@pytest.mark.parametrize("name", WRITES)
def test_a_write_whose_reply_is_lost_is_not_sent_again(relayed, name):
    (server, client, relay), (write, result, after) = relayed, WRITES[name]
    client.set("k", "1")
    relay.lose_reply_to = b"ticket"
    if name in ("add", "delete_key"):
        with pytest.raises(StoreError, match="the server carried it out"):
            write(client)
    else:
        assert write(client) == result
    assert relay.lose_reply_to is None and held(server) == after
    client.set("k", "usable")


def test_a_write_that_was_cut_in_two_is_not_sent_again(tcp):
    with Relay(f"tcp://127.0.0.1:{tcp.port}") as relay:
        client = TCPStore("127.0.0.1", int(relay.url.rpartition(":")[2]), timeout=30)
        relay.hold = b"the end"
        with pytest.raises(StoreError, match="may or may not have been applied"):
            client.append("k", bytes(1 << 20) + b"the end" * 2)
        relay.held.pop()[0].close()
    assert not tcp.check(["k"])
