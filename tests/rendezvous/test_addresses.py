"""Ranks on different hosts find each other, however the store is named and the hosts are wired."""

import contextlib
import os
import socket
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.harness import (
    LARGE,
    assert_works,
    background,
    claim_in,
    die,
    expiring_only_when,
    fails,
    group,
    in_child,
    listeners,
    meet,
    running,
)
from support.networks import (
    ADDRESSES,
    cable,
    cut,
    enter,
    hosts_apart,
    ip,
    name_host,
    sent_by,
    two_hosts,
)

import pgsdk
from pgsdk._rendezvous.follower import Follower
from pgsdk._rendezvous.leader import Leader
from pgsdk.stores import _pool
from pgsdk.testing import launch

HEAD, NODE = ADDRESSES
FAST = ("198.51.100.1", "198.51.100.2")
EVERYWHERE = {"0.0.0.0", "::"}


@pytest.fixture(scope="module")
def hosts():
    """Two hosts on two networks. Each also has a bridge, as Docker's, with the same address."""
    with hosts_apart(4) as (*pair, first_container, second_container):
        for host, container in zip(pair, (first_container, second_container), strict=True):
            cable((host, container), ("203.0.113.1", "203.0.113.2"), "docker0")
        cable(pair, ADDRESSES)
        cable(pair, FAST, "eth1")
        yield pair


def in_namespace(_, rank, size, function, hosts, path, *args):
    """The first half of the ranks is on the first host, and so on."""
    place = rank * len(hosts) // size
    enter(hosts[place])
    files = pgsdk.FileStore(path, timeout=60)
    function(files, rank, size, place, *args)
    meet(files, "end", rank, size)


@pytest.fixture
def across(tmp_path):
    def run(hosts, function, size, *args):
        launch(in_namespace, size, args=(function, hosts, tmp_path / "store", *args), timeout=60)

    return run


def start(how, rank, size, address, **variables):
    place = {"RANK": str(rank), "WORLD_SIZE": str(size)}
    os.environ.update(place, MASTER_ADDR=address, MASTER_PORT="29500", **variables)
    if how == "from_env":
        return pgsdk.ProcessGroup.from_env(timeout=30)
    pgsdk.register_with_torch()
    dist.init_process_group("pgsdk", timeout=timedelta(seconds=30))
    return dist.group.WORLD


def assert_all_pairs_work(pg):
    got = torch.empty(pg.size(), dtype=torch.int64)
    pg.alltoall(got, torch.full_like(got, pg.rank())).wait()
    assert got.tolist() == list(range(pg.size()))


def named(files, rank, size, place, how, addresses, entries):
    name_host(["head", "node"][place], *entries[place])
    assert_all_pairs_work(start(how, rank, size, addresses[place]))


DEBIAN = [["127.0.1.1 head"], ["127.0.1.1 node", f"{HEAD} head"]]


@pytest.mark.parametrize(
    ("how", "addresses", "entries"),
    [
        ("from_env", ["head"] * 2, DEBIAN),
        ("torch", ["head"] * 2, DEBIAN),
        ("torch", ["localhost", HEAD], DEBIAN),
        ("from_env", ["0.0.0.0", HEAD], DEBIAN),
        ("from_env", ["head"] * 2, [[], [f"{HEAD} head"]]),
        ("from_env", ["job"] * 2, [["192.0.2.99 job"], [f"{HEAD} job"]]),
        ("from_env", ["head"] * 2, [["203.0.113.1 head"], [f"{FAST[0]} head"]]),
    ],
    ids=[
        "own name is loopback",
        "own name is loopback, torch's store",
        "localhost on the first host, torch's store",
        "any address on the first host",
        "own name is not known yet",
        "the name of a service",
        "the hosts differ on the name",
    ],
)
def test_a_job_forms_whatever_the_store_is_called(hosts, across, how, addresses, entries):
    # A second rank on the first host is a client of the store, and needs a name that leads there.
    across(hosts, named, 4 if entries is DEBIAN else 2, how, addresses, entries)


def renamed(files, rank, size, place):
    """The store's name first means nothing, then another host, and then the right one."""
    name_host(["head", "node"][place])
    answers, resolve = iter([NODE, HEAD]), _pool.resolve

    def then_change(*args):
        try:
            return resolve(*args)
        finally:
            Path("/etc/hosts").write_text(f"{next(answers, HEAD)} head\n")

    if place == 1:
        _pool.resolve = then_change
    assert_works(start("from_env", rank, size, "head"))


def test_a_client_looks_the_stores_name_up_anew_until_it_gets_through(hosts, across):
    across(hosts, renamed, 2)


def either_gathers(files, rank, size, place):
    name_host(["head", "node"][place], *DEBIAN[place])
    store = pgsdk.TCPStore("head", 29500, is_server=rank == 0, timeout=30)
    for first in range(size):
        if rank != first:
            claim_in(store.prefix(f"{first}"))
        with group(store, rank, size, f"{first}", backend="gloo") as pg:
            assert_works(pg)
    with pgsdk.Elastic(store.prefix("job"), min_size=2, max_size=2, timeout=30) as job:
        for step in job.steps(1):
            with step:
                assert_works(job.group)

    def crash():
        own = pgsdk.TCPStore("head", 29500)
        with group(own, rank, size):
            meet(own, "formed", rank, size)
            die()

    assert in_child(crash) is None
    meet(files, "crashed", rank, size)
    with group(store, rank, size) as pg:
        assert_works(pg)
    meet(files, "closed", rank, size)


def test_an_address_in_doubt_serves_leaders_other_backends_elastic_and_takeovers(hosts, across):
    across(hosts, either_gathers, 2)


def star(files, rank, size, place):
    """The way to the store leads to no other worker. Each host's name stands for one that does."""
    name_host("own", f"{['192.0.2.1', *FAST][place]} own")
    address = ["0.0.0.0", "192.0.2.1", "203.0.113.1"][place]
    assert_all_pairs_work(start("from_env", rank, size, address))


def test_peers_that_the_stores_network_does_not_join_use_their_hosts_names(across):
    with hosts_apart(3) as (head, *workers):
        cable((head, workers[0]), ADDRESSES)
        cable((head, workers[1]), ("203.0.113.1", "203.0.113.2"), "eth1")
        cable(workers, FAST, "eth2")
        # The first address that is tried swallows packets.
        silent = ("203.0.113.2", "lladdr", "02:00:00:00:00:01", "dev", "eth0")
        ip("-n", workers[0], "route", "add", "203.0.113.0/24", "dev", "eth0")
        ip("-n", workers[0], "neighbour", "replace", *silent)
        across((head, *workers), star, 3)


def only_ipv6(files, rank, size, place):
    name_host(["head", "node"][place], ["127.0.1.1 head", "2001:db8::1 head"][place])
    assert_all_pairs_work(start("from_env", rank, size, "head"))


def test_hosts_that_have_only_ipv6_in_common(across):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    with hosts_apart(2) as pair:
        cable(pair, ("2001:db8::1", "2001:db8::2"))
        across(pair, only_ipv6, 2)


def listening(files, rank, size, place):
    name_host("head", "127.0.1.1 head")
    for host, expected in [(HEAD, {HEAD}), ("LocalHost", {"127.0.0.1"}), ("head", EVERYWHERE)]:
        with pgsdk.TCPStore(host, 0, is_server=True) as store, group(store, 0, 1):
            assert len(listeners()) == 2 and {address for address, _ in listeners()} <= expected
    with fails(pgsdk.StoreError, "an address of this machine"):
        pgsdk.TCPStore(NODE, 0, is_server=True)


def test_only_a_name_makes_a_store_and_its_ranks_listen_on_all_addresses(hosts, across):
    across(hosts[:1], listening, 1)


def served_elsewhere(files, rank, size, place):
    name_host("own", f"{HEAD} head")
    if place == 0:
        with pgsdk.TCPStore(HEAD, 29500, is_server=True):
            files.get("used")
    else:
        assert_works(start("from_env", 0, 1, "", PGSDK_STORE="tcp://head:29500"))
        assert 29500 not in {port for _, port in listeners()}
        files.set("used", "")


def test_rank_0_does_not_serve_a_url_that_names_another_host(hosts, across):
    across(hosts, served_elsewhere, 2)


def master_elsewhere(files, rank, size, place, address):
    """The ranks are on the second host. MASTER_ADDR is the first, whose process is in no group."""
    name_host("own", f"{HEAD} head")
    if place == 0:
        with pgsdk.TCPStore(HEAD, 29500, is_server=True):
            meet(files, "serving", rank, size)
            meet(files, "used", rank, size)
    else:
        meet(files, "serving", rank, size)
        with start("from_env", rank - 1, 2, address) as pg:
            assert_works(pg)
        meet(files, "used", rank, size)


@pytest.mark.parametrize("address", [HEAD, "head"])
def test_rank_0_uses_a_store_that_another_host_serves_at_master_addr(hosts, across, address):
    across([hosts[0], hosts[1], hosts[1]], master_elsewhere, 3, address)


def master_forwarded(files, rank, size, place):
    """Rank 0 is given an address that is forwarded to it, as by NAT."""
    if place == 0:
        meet(files, "forwarding", rank, size)
        assert_works(start("from_env", 0, 2, NODE))
    else:
        with forwarding(NODE, HEAD, 29500):
            meet(files, "forwarding", rank, size)
            assert_works(start("from_env", 1, 2, HEAD))
            files.get("used")
    files.set("used", "")


@contextlib.contextmanager
def forwarding(public, private, port):
    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)

    def serve():
        while True:
            near, far = listener.accept()[0], socket.create_connection((private, port))
            background(pump, near, far), background(pump, far, near)

    with socket.create_server((public, port)) as listener:
        background(serve)
        yield


def test_rank_0_serves_the_store_if_master_addr_is_forwarded_to_it(hosts, across):
    across(hosts, master_forwarded, 2)


def by_interface(files, rank, size, place):
    store = pgsdk.TCPStore(HEAD, 29500, is_server=rank == 0, timeout=30)
    cases = [
        ({"GLOO_SOCKET_IFNAME": " eth1\n"}, {}),
        ({"GLOO_SOCKET_IFNAME": "eth0", "PGSDK_INTERFACE": "ib0, eth1,eth1"}, {}),
        ({"PGSDK_INTERFACE": "eth0", "PGSDK_HOST": FAST[place]}, {}),
        ({"PGSDK_HOST": ADDRESSES[place]}, {"interface": "eth1"}),
    ]
    for index, (variables, options) in enumerate(cases):
        os.environ.update(variables)
        tensor, slow, fast = torch.ones(LARGE), sent_by("eth0"), sent_by("eth1")
        with group(store, rank, size, f"{index}", options=options) as pg:
            assert {address for address, port in listeners() if port != 29500} == {FAST[place]}
            pg.allreduce(tensor).wait()
            pg.barrier().wait()
        assert sent_by("eth1") - fast > tensor.nbytes > 10 * (sent_by("eth0") - slow)
    del os.environ["PGSDK_HOST"], os.environ["PGSDK_INTERFACE"]
    os.environ["GLOO_SOCKET_IFNAME"] = "ib0"
    with fails(pgsdk.RendezvousError, "GLOO_SOCKET_IFNAME is 'ib0'", "eth0, eth1"):
        group(store, rank, size)
    with fails(pgsdk.UsageError, "not both"):
        group(store, rank, size, options={"host": HEAD, "interface": "eth0"})
    meet(files, "closed", rank, size)


def test_an_interface_is_chosen_by_name(hosts, across):
    across(hosts, by_interface, 2)


def over_both_interfaces(files, rank, size, place):
    for index, streams in enumerate([" 1", "3\n"]):
        os.environ.update(GLOO_SOCKET_IFNAME="eth0,eth1", PGSDK_STREAMS=streams)
        tensor, before = torch.arange(LARGE), [sent_by(name) for name in ("eth0", "eth1")]
        with group(files, rank, size, f"{index}") as pg:
            assert {address for address, _ in listeners()} == {ADDRESSES[place], FAST[place]}
            pg.allreduce(tensor).wait()
            pg.sendrecv(tensor, 1 - rank, incoming := torch.zeros_like(tensor), 1 - rank).wait()
            assert incoming.equal(2 * torch.arange(LARGE))
            connected = subprocess.check_output(["ss", "-Ht", "state", "established"], text=True)
            assert len(connected.splitlines()) == 2 * 2 * int(streams)
            pg.barrier().wait()
        for name, earlier in zip(("eth0", "eth1"), before, strict=True):
            assert 0.9 < (sent_by(name) - earlier) / tensor.nbytes < 1.2
        meet(files, f"closed/{index}", rank, size)


def test_several_interfaces_share_the_traffic(hosts, across):
    across(hosts, over_both_interfaces, 2)


@pytest.mark.parametrize(
    ("variable", "options", "words"),
    [
        ("many", {}, "PGSDK_STREAMS must be an integer, not 'many'"),
        ("9", {}, "PGSDK_STREAMS is 9, but must be from 1 to 8"),
        ("1", {"streams": 0}, "the option 'streams' is 0"),
        ("1", {"streams": "2"}, "must be an integer"),
        ("3", {"interface": "a,b,c"}, "names 3 interfaces, and PGSDK_STREAMS gives each 3"),
    ],
)
def test_a_wrong_number_of_streams_is_refused(monkeypatch, variable, options, words):
    monkeypatch.setenv("PGSDK_STREAMS", variable)
    with fails(pgsdk.UsageError, words):
        pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1, options=options)


SETTINGS = "PGSDK_INTERFACE or PGSDK_HOST"


def unreachable(files, rank, size, place, hosts):
    """Rank 0 gathers. First its address is one that rank 1 has no way to, and then it is silent."""
    for name, address in [("refused", "127.0.0.1"), ("silent", HEAD)]:
        os.environ["PGSDK_HOST"] = NODE if rank else address
        if rank == 0:
            if name == "silent":
                cut(hosts)
            due = lambda name=name: files.check([name]) and running(Leader._gather)  # noqa: E731
            kind, seconds = pgsdk.DeadlineError, 0.1
        else:
            claim_in(files.prefix(name))
            due = lambda: running(Follower.run)  # noqa: E731
            kind, seconds = pgsdk.DeadlineError, 0.1
            if name == "refused":
                kind, seconds = pgsdk.RendezvousError, 60
        with expiring_only_when(due, 0.1), fails(kind, f" at {address}:", SETTINGS):
            group(files, rank, size, name, timeout=seconds)
        files.set(name, "")
    if rank == 1:
        name_host("node", f"{FAST[0]} head")
        with fails(pgsdk.DeadlineError, "head:29500", FAST[0], "MASTER_ADDR"):
            os.environ.update(RANK="1", WORLD_SIZE="2", MASTER_ADDR="head")
            pgsdk.ProcessGroup.from_env(timeout=1)


def test_ranks_that_cannot_reach_each_other_are_told_the_address_and_the_setting(across):
    with two_hosts() as pair:
        across(pair, unreachable, 2, pair)
