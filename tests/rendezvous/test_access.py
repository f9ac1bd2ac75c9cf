"""Who may join a group, and what strangers can do to it."""

import contextlib
import os
import random
import socket
import struct
from dataclasses import replace

import pytest
from support.harness import (
    CLAIM,
    assert_works,
    background,
    claim_in,
    descriptors,
    fails,
    group,
    listeners,
    meet,
    memory,
    shared_segments,
    use_and_close,
)
from support.relay import relay

import pgsdk
from pgsdk._rendezvous import follower
from pgsdk._rendezvous.records import Claim
from pgsdk.testing import launch

SECRET = "correct horse battery staple"


def test_the_secret_is_never_stored_sent_or_printed(tcp, transport, monkeypatch, capfd):
    first = background(pgsdk.ProcessGroup, tcp, 0, 2, secret=SECRET, timeout=60)
    connect = follower.connect
    with relay(claim_in(tcp)["members"][0]["port"]) as (port, sent):
        monkeypatch.setattr(follower, "connect", lambda m, key: connect(replace(m, port=port), key))
        groups = [pgsdk.ProcessGroup(tcp, 1, 2, secret=SECRET, timeout=60), first.result()]
    seen = sent.values()
    assert b'"member"' in sent["client"] and b'"formed"' in sent["server"]
    with fails(pgsdk.PrefixInUseError) as caught:
        pgsdk.ProcessGroup(tcp, 0, 1, secret=SECRET)
    printed = repr([groups, vars(groups[0]), caught.value, capfd.readouterr()])
    everything = b"".join([*seen, tcp.get(CLAIM), printed.encode()])
    assert SECRET.encode() not in everything and SECRET.encode().hex().encode() not in everything
    use_and_close(groups)


def wrong_secret(store, rank, size):
    if rank == 2:
        claim_in(store.prefix("g"))
        for secret in (None, "a guess"):
            with fails(pgsdk.PrefixInUseError, "a different secret"):
                group(store, 1, 2, secret=secret)
        # One that ignores the record's signature gets no further than the handshake.
        decode = Claim.decode
        Claim.decode = lambda *args: (decode(*args)[0], True)
        with fails(pgsdk.Error):
            group(store, 1, 2, secret="a guess", timeout=0.5)
        return store.set("refused", "")
    if rank == 1:
        store.wait(["refused"])
        os.environ["PGSDK_SECRET"] = f" {SECRET}\n"
    with group(store, rank, 2, secret=None if rank else SECRET) as pg:
        assert_works(pg)


def test_a_wrong_secret_is_turned_away_and_the_group_still_forms(transport):
    launch(wrong_secret, 3)


def test_write_access_to_the_store_cannot_lure_a_rank_elsewhere(tcp):
    first = background(pgsdk.ProcessGroup, tcp, 0, 2, secret=SECRET, timeout=60)
    own_port, genuine = claim_in(tcp)["members"][0]["port"], tcp.get(CLAIM)
    with socket.create_server(("127.0.0.1", 0)) as lure:
        port = lure.getsockname()[1]
        tcp.set(CLAIM, genuine.replace(b'"port":%d' % own_port, b'"port":%d' % port))
        with fails(pgsdk.PrefixInUseError, "a different secret"):
            pgsdk.ProcessGroup(tcp, 1, 2, secret=SECRET, timeout=60)
        lure.setblocking(False)
        with pytest.raises(BlockingIOError):
            lure.accept()
    tcp.set(CLAIM, genuine)
    use_and_close([pgsdk.ProcessGroup(tcp, 1, 2, secret=SECRET, timeout=60), first.result()])


def test_listeners_bind_only_the_interface_that_leads_to_the_store(tcp, monkeypatch):
    monkeypatch.delenv("PGSDK_HOST")
    before = listeners()
    first = background(pgsdk.ProcessGroup, tcp, 0, 2, timeout=60)
    claim_in(tcp)
    assert [address for address, _ in listeners() - before] == ["127.0.0.1"]
    use_and_close([pgsdk.ProcessGroup(tcp, 1, 2, timeout=60), first.result()])
    assert listeners() <= before
    with fails(pgsdk.RendezvousError, "0.0.0.0"):
        pgsdk.ProcessGroup(tcp, 0, 1, options={"host": "0.0.0.0"})


def as_two_users(store, rank, size):
    if rank == 1:
        os.seteuid(65534)
    with group(store, rank, size) as pg:
        os.seteuid(0)
        assert_works(pg)
        return len(shared_segments())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_gets_no_shared_memory():
    assert launch(as_two_users, 3) == [1, 0, 1]


def pester(stack, claim, crowd):
    """Leaves silent, noisy and half-introduced connections at each listener that `claim` names."""
    rng, hello = random.Random(0), b"pgsdk/2\n" + bytes(16)
    talk = [
        b"",
        hello,
        hello + bytes(56) + struct.pack("<I", 0xFFFFFFFF),
        b"GET / HTTP/1.1\r\n\r\n",
    ]
    addresses = []
    for member in claim["members"]:
        addresses += [("127.0.0.1", member["port"]), f"\0pgsdk-{member['nonce']}"]
    for address in addresses:
        for index in range(crowd):
            family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
            sock = stack.enter_context(socket.socket(family))
            sock.settimeout(0.05)
            with contextlib.suppress(OSError):
                sock.connect(address)
                sock.send(talk[index] if index < 4 else rng.choice([b"", rng.randbytes(50_000)]))


def pestered(store, rank, size):
    if rank == 3:
        with contextlib.ExitStack() as stack:
            pester(stack, claim_in(store.prefix("g")), 200)
            store.set("forming", "")
            store.wait(["assigned"])
            pester(stack, claim_in(store.prefix("g")), 100)
            store.set("connecting", "")
            store.wait([f"formed/{r}" for r in range(3)])
            pester(stack, claim_in(store.prefix("g")), 4)
            meet(store, "pestered", rank, size)
            return meet(store, "checked", rank, size)
    if rank == 2:  # It holds back, so that the others keep listening for it.
        setup = follower.LinkSetup

        def late_setup(*args):
            store.set("assigned", "")
            store.wait(["connecting"])
            return setup(*args)

        follower.LinkSetup = late_setup
    if rank != 0:
        store.wait(["forming"])
    before = memory("VmHWM")
    with group(store, rank, 3) as pg:
        store.set(f"formed/{rank}", "")
        meet(store, "pestered", rank, size)
        assert memory("VmHWM") - before < 32 << 20 and len(descriptors()) < 50
        assert_works(pg)
        meet(store, "checked", rank, size)


def test_strangers_at_every_listener_during_and_after_forming_do_no_harm(transport):
    launch(pestered, 4)
