"""Seeded damage to the store record, the handshake and the messages after it."""

import contextlib
import copy
import json
import random
import socket
import threading
from dataclasses import replace

import pytest
from support.harness import CLAIM, PROMPT, background, fails, form, until, use_and_close
from support.relay import relay

import pgsdk
from pgsdk._common.fields import Malformed
from pgsdk._rendezvous import channel as channels
from pgsdk._rendezvous.channel import BROKEN, ChannelServer, connect, receive, send, wait
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.records import Claim

ODD = [None, True, -1, 0, 1, 1 << 70, 1.5, float("nan"), "", "\ud800\x1b[2J", "x" * 5000, [], {}]
ODD += [[[]], [None], [1 << 70], {"a": 1}, [0] * 2000]


def damaged_bytes(rng, data):
    at = rng.randrange(len(data))
    flipped = bytes([data[at] ^ rng.randrange(1, 256)])
    return data[:at] + rng.choice([b"", flipped + data[at + 1 :], flipped + data[at:]])


def damaged_fields(rng, value):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(ODD)
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = damaged_fields(rng, value[key])
    if rng.random() < 0.1:
        del value[key]
    return value


def test_a_damaged_record_is_refused_or_at_least_not_trusted(tcp):
    groups = form([tcp] * 2, secret="s")
    record, rng = tcp.get(CLAIM), random.Random(0)
    use_and_close(groups)
    version, signature, body = record.split(b" ", 2)
    assert Claim.decode(record, b"s")[1]
    for _ in range(3000):
        fields = json.dumps(damaged_fields(rng, json.loads(body))).encode()
        for data in (damaged_bytes(rng, record), b" ".join([version, signature, fields])):
            with contextlib.suppress(Malformed):
                claim, trusted = Claim.decode(data, b"s")
                assert not trusted and all(str(m).isprintable() for m in claim.members)


@pytest.fixture
def served():
    """A member that accepts channels from those who know the key, and its server."""
    with contextlib.closing(Endpoint(0, 1, "native", ["127.0.0.1"], False)) as endpoint:
        yield endpoint.member, ChannelServer(endpoint.manager, b"key", 1)


def accepted(client, server):
    until(lambda: receive(client) or client.authenticated())
    return until(lambda: server.wait(0))[0]


def exchange(sock, data):
    """Sends `data`, and gives all that comes back before the other end hangs up."""
    reply = b""
    with sock, contextlib.suppress(ConnectionError):
        sock.settimeout(PROMPT)
        sock.sendall(data)
        with contextlib.suppress(OSError):  # It may have hung up already.
            sock.shutdown(socket.SHUT_WR)
        while part := sock.recv(4096):
            reply += part
    return reply


def test_no_damaged_or_replayed_handshake_is_accepted(served):
    member, server = served
    with relay(member.port) as (port, sent):
        client = connect(replace(member, port=port), b"key")
        send(client, {"a": 1})
        end = accepted(client, server)
        assert until(lambda: receive(end)) == {"a": 1}
        client.close()
    server.drop(until(lambda: server.wait(0))[0])
    rng = random.Random(0)
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        for turn in range(200):
            data = {side: damaged_bytes(rng, d) if turn else d for side, d in sent.items()}
            reply = exchange(socket.create_connection(("127.0.0.1", member.port)), data["client"])
            assert len(reply) < len(sent["server"]) and not server.wait(0)
            client = connect(replace(member, port=impostor.getsockname()[1]), b"key")
            receive(client)
            with impostor.accept()[0] as sock:
                sock.sendall(data["server"])
                sock.shutdown(socket.SHUT_WR)
                with pytest.raises(BROKEN):
                    while not client.authenticated():
                        wait([client], PROMPT)
                        receive(client)
            assert not client.authenticated()


def test_a_message_past_the_limit_is_refused_unread(served):
    member, server = served
    client = connect(member, b"key")
    end = accepted(client, server)
    client.send(bytes((2 << 20) + 1))
    with fails(ConnectionError, "limit of 2097152"):
        until(lambda: receive(end))


def test_a_damaged_message_from_a_member_ends_in_a_group_or_a_pgsdk_error(transport, monkeypatch):
    load, lock, plan, outcomes = channels.load_json, threading.Lock(), {}, set()

    def damaging(data):
        message = load(data)
        with lock:
            plan["countdown"] -= 1
            if plan["countdown"] != 0:
                return message
        rng = plan["rng"]
        if rng.random() < 0.4:
            key = rng.choice(["error", "present", "claim", "connected", "seen", "ranks"])
            return message | {"seen": [], "ranks": [], key: rng.choice(ODD)}
        # An address is left as it is, so that no rank is sent anywhere but to its peer.
        fields = damaged_fields(rng, message)
        if not isinstance(fields, dict):
            raise Malformed("not an object")
        if isinstance(member := fields.get("member"), dict) and member.get("port") == 1:
            member["port"] = 0
        return fields

    monkeypatch.setattr(channels, "load_json", damaging)
    for seed in range(60):
        store, rng = pgsdk.MemoryStore(), random.Random(seed)
        plan.update(rng=rng, countdown=rng.randrange(1, 7))
        made = [background(pgsdk.ProcessGroup, store, r, 2, timeout=0.15) for r in range(2)]
        for error in [future.exception(10) for future in made]:
            assert error is None or isinstance(error, pgsdk.Error), (seed, error)
            assert "\x1b" not in str(error)
            outcomes.add(error is None)
        for future in made:
            if not future.exception():
                future.result().close()
    assert False in outcomes
