"""Seeded damage to the store record, the handshake and the messages after it."""

import contextlib
import copy
import json
import random
import socket
import struct
import threading

import pytest
from support.harness import CLAIM, background, fails, form, use_and_close

import pgsdk
from pgsdk._common.deadline import Deadline
from pgsdk._common.fields import Malformed
from pgsdk._rendezvous.channel import BROKEN, Channel
from pgsdk._rendezvous.records import Claim
from pgsdk._rendezvous.sockets import Socket
from pgsdk._rendezvous.tasks import Loop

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


def finish(task):
    loop, results = Loop(), []

    async def main():
        results.append(await task)

    loop.spawn(main())
    assert loop.run(lambda: results, Deadline(10))
    return results[0]


@contextlib.contextmanager
def channel_fed(data):
    near, far = socket.socketpair()
    with far, Socket(socket.AF_UNIX, near.detach()) as sock:
        far.sendall(data)
        far.shutdown(socket.SHUT_WR)
        yield Channel(sock)


def test_no_damaged_or_replayed_handshake_is_accepted(monkeypatch):
    sent, write = {}, Channel.write

    async def record(channel, data):
        sent[channel] = sent.get(channel, b"") + data
        await write(channel, data)

    with monkeypatch.context() as patch:
        patch.setattr(Channel, "write", record)
        guest, host = (Channel(Socket(socket.AF_UNIX, s.detach())) for s in socket.socketpair())
        with guest.sock, host.sock:
            admitted = background(finish, host.admit(b"key", "lobby"))
            finish(guest.introduce(b"key", "lobby", {"a": 1}))
            assert admitted.result() == {"a": 1}
    rng = random.Random(0)
    for turn in range(500):
        for side in (guest, host):
            data = damaged_bytes(rng, sent[side]) if turn else sent[side]
            with channel_fed(data) as channel, pytest.raises(BROKEN):
                if side is guest:
                    finish(channel.admit(b"key", "lobby"))
                finish(channel.introduce(b"key", "lobby", {}))


def test_a_message_past_the_limit_is_refused_unread():
    with channel_fed(struct.pack("<I", 1 << 31)) as channel, fails(Malformed, "limit of 2097152"):
        finish(channel.receive())


def test_a_damaged_message_from_a_member_ends_in_a_group_or_a_pgsdk_error(transport, monkeypatch):
    receive, lock, plan, outcomes = Channel.receive, threading.Lock(), {}, set()

    async def damaging(channel):
        message = await receive(channel)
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

    monkeypatch.setattr(Channel, "receive", damaging)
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
