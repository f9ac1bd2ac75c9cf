"""Replies that no healthy server sends."""

import contextlib
import json
import random
import re
import socket
import struct

import pytest
import torch.distributed as dist
from support.store_servers import fake_server

from pgsdk import StoreError
from pgsdk.stores import open_store
from pgsdk.stores._chunks import MAGIC, Placeholder


def handshake_tcp(connection):
    connection.sendall(connection.recv(100)[-4:])


def handshake_redis(connection):
    connection.recv(1 << 16)
    connection.sendall(b"+PONG\r\n")


def http(body):
    data = json.dumps(body).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)


def handshake_etcd(connection):
    connection.recv(1 << 16)
    connection.sendall(http({"header": {}}))


HANDSHAKES = {"tcp": handshake_tcp, "redis": handshake_redis, "etcd": handshake_etcd}
PAIR = {"key": "aw==", "value": "MQ==", "mod_revision": "2"}
HEALTHY = {
    "tcp": [b"\0\0" + struct.pack("=q", 1) + b"1\0", struct.pack("=qq", 1, 2) + b"/k", b"\1"],
    "redis": [b"*1\r\n$1\r\n1\r\n", b":1\r\n", b"*2\r\n$1\r\n0\r\n*1\r\n$1\r\nk\r\n"],
    "etcd": [http({"header": {"revision": "2"}, "kvs": [PAIR], "count": "1", "deleted": "1"})],
}


@contextlib.contextmanager
def replying(scheme, replies):
    """A URL whose server greets properly, answers one request from `replies`, and hangs up.

    It answers later connections with nonsense, so that a client does not keep trying.
    """

    def serve(connection):
        if replies:
            reply = replies.pop()
            HANDSHAKES[scheme](connection)
            connection.recv(1 << 16)
            connection.sendall(reply)
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(1 << 16):  # Closing with data unread would discard the reply.
                pass
        while connection.recv(1 << 16):
            connection.sendall(b"nonsense\r\n" * 10)

    with fake_server(serve) as port:
        yield f"{scheme}://127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("scheme", "reply", "limit"),
    [
        ("tcp", b"\0\0" + struct.pack("=q", 1 << 40), "256 MiB"),
        ("redis", b"*1\r\n$%d\r\n" % (1 << 40), "256 MiB"),
        ("redis", b":%d\r\n" % (1 << 40), "256 MiB"),
        ("etcd", b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (1 << 40), "64 MiB"),
    ],
)
def test_a_length_past_the_limit_is_refused_unread(scheme, reply, limit):
    with replying(scheme, [reply]) as url, pytest.raises(StoreError, match=limit):
        open_store(url, timeout=30).get("k")


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (b"*1\r\n$1\r\nvalue\r\n", "a value has the wrong length"),
        (b"*1\r\n$-2\r\n", "not Redis protocol"),
        (b"*1\r\n" * 10_000, "not Redis protocol"),
        (b"+" + bytes(1 << 16), "past the limit of 65,536 bytes"),
        (b"-ERR \x1b[2J\xff\r\n", "the server refused: ERR \\x1b[2J"),
    ],
    ids=["overlong", "negative", "deep", "endless", "refusal"],
)
def test_a_bad_redis_reply_is_named(reply, text):
    with replying("redis", [reply]) as url, pytest.raises(StoreError, match=re.escape(text)):
        open_store(url, timeout=30).get("k")


@pytest.mark.parametrize(
    ("placeholder", "text"),
    [
        (Placeholder.new(1 << 39).encode(), "256 MiB"),
        (Placeholder.new(9 << 20).encode(), "missing"),
        (MAGIC + b"format=2>", "another pgsdk version"),
    ],
    ids=["too long", "no chunks", "newer"],
)
def test_a_bad_placeholder(tcp, placeholder, text):
    theirs = dist.TCPStore("127.0.0.1", tcp.port)
    theirs.compare_set("k", "", placeholder)
    with pytest.raises(StoreError, match=text):
        tcp.get("k")


@pytest.mark.parametrize("scheme", HANDSHAKES)
def test_another_kind_of_server_is_reported_at_once(scheme):
    def serve(connection):
        while connection.recv(1 << 16):
            connection.sendall(b"SSH-2.0-other\r\n")

    with fake_server(serve) as port, pytest.raises(StoreError, match="not"):
        open_store(f"{scheme}://127.0.0.1:{port}", timeout=30)


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(0, 3)):
        at = rng.randrange(len(data) + 1)
        junk = rng.choice([rng.randbytes(1), b"", b"-1", b"9" * 20, b"\r\n", b"*", b"[", b'"'])
        data[at : at + rng.randint(0, 2)] = junk
    return bytes(data)


def misshapen(rng, body):
    if isinstance(body, dict) and rng.random() < 0.9:
        return {name: misshapen(rng, item) for name, item in body.items() if rng.random() < 0.9}
    if isinstance(body, list) and rng.random() < 0.7:
        return [misshapen(rng, item) for item in body]
    return rng.choice([body, body, None, 1e999, "x", "\xe9", [], [1], {}])


@pytest.mark.parametrize("scheme", HANDSHAKES)
def test_fuzz_any_reply_gives_a_result_or_a_store_error(scheme):
    rng = random.Random(3)
    calls = [
        ("get", ["k"], bytes),
        ("add", ["k", 1], int),
        ("compare_set", ["k", "a", "b"], bytes),
        ("check", [["k"]], bool),
        ("delete_key", ["k"], bool),
        ("list_keys", [], list),
    ]
    answered = 0
    for _ in range(300):
        healthy = rng.choice(HEALTHY[scheme])
        reply = mutated(rng, healthy)
        if scheme == "etcd" and rng.random() < 0.5:
            reply = http(misshapen(rng, json.loads(healthy.partition(b"\r\n\r\n")[2])))
        method, args, kind = rng.choice(calls)
        with replying(scheme, [reply]) as url, open_store(url, timeout=30) as store:
            try:
                assert isinstance(getattr(store, method)(*args), kind)
                answered += 1
            except StoreError as error:
                assert str(error).isprintable()
    assert 10 < answered < 290
