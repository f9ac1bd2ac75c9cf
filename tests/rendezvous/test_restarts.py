"""Under torchrun, a job forms again after a worker fails and after a host vanishes."""

import contextlib
import dataclasses
import os
import signal
import sys
from datetime import timedelta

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
    in_child,
    meet,
    started,
    until,
    use_and_close,
)
from support.networks import ADDRESSES, cable, cut, enter, hosts_apart, ip, name_host

import pgsdk
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.records import Claim
from pgsdk._rendezvous.restarts import SupervisedStore
from pgsdk.stores import _tcp_server
from pgsdk.testing import launch

HEAD = ADDRESSES[0]


@pytest.fixture
def hosts():
    """The first host, the second, and the second's replacement, which has another address."""
    with hosts_apart(3) as (head, node, spare):
        cable((head, node), ADDRESSES)
        cable((head, spare), ("198.51.100.1", "198.51.100.2"), "eth1")
        ip("-n", spare, "route", "add", "default", "via", "198.51.100.1")
        yield head, node, spare


def start(how):
    if how == "from_env":
        return pgsdk.ProcessGroup.from_env(timeout=30)
    pgsdk.register_with_torch()
    dist.init_process_group("pgsdk", timeout=timedelta(seconds=30))
    return dist.group.WORLD


def replaced(_, place, size, hosts, path, how, stage):
    """Each process stands in for the agent of one host, and its children for the workers."""
    enter(hosts[place])
    name_host(f"host{place}")
    files = pgsdk.FileStore(path, timeout=60)
    _tcp_server.LINGER_SECONDS = 0.01  # A worker dies in its rendezvous.
    agent = pgsdk.TCPStore("0.0.0.0", 29500, is_server=True) if place == 0 else None
    os.environ.update(
        RANK=str(min(place, 1)),
        WORLD_SIZE="2",
        MASTER_ADDR=HEAD,
        MASTER_PORT="29500",
        TORCHELASTIC_USE_AGENT_STORE="True",
        TORCHELASTIC_RUN_ID="job",
        TORCHELASTIC_RESTART_COUNT=str(place),
    )

    def first_run():
        if stage == "formed":
            pg = start(how)  # Dropping it would free the prefix.
            assert_works(pg)
            meet(pgsdk.FileStore(path), "formed", place, 2)
        elif place == 1:
            background(start, how)
            store = pgsdk.TCPStore(HEAD, 29500)
            until(lambda: any(key.endswith(CLAIM) for key in store.list_keys()))
        die()

    def refused():
        with fails(pgsdk.PrefixInUseError):
            start(how)
        return True

    if place < 2:
        assert in_child(first_run) is None
    meet(files, "killed", place, size)
    if place == 0:
        cut(hosts[:2])
    meet(files, "cut", place, size)
    if place != 1:
        pg = start(how)
        assert_works(pg)
        if how == "from_env":
            assert refused() and in_child(refused)
    meet(files, "end", place, size)
    del agent


@pytest.mark.parametrize(
    ("how", "stage"), [("from_env", "formed"), ("torch", "formed"), ("from_env", "gathering")]
)
def test_the_claim_of_a_vanished_host_is_taken_over(hosts, tmp_path, how, stage):
    launch(replaced, 3, args=(hosts, tmp_path / "store", how, stage), timeout=60)


def by_hand(_, rank, size, port):
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    store = pgsdk.TCPStore("127.0.0.1", port, timeout=60)
    if rank == 0:
        with pgsdk.ProcessGroup(store.prefix("own"), 0, 1):
            store.set("formed", "")
            store.get("refused")
    else:
        store.get("formed")
        with fails(pgsdk.PrefixInUseError):
            pgsdk.ProcessGroup(store.prefix("own"), 0, 1)
        assert claim_in(store.prefix("own"))["members"][0]["pid"] != os.getpid()
        store.set("refused", "")


def test_a_prefix_of_the_users_own_on_the_agents_store_is_never_taken_over(tcp):
    launch(by_hand, 2, args=(tcp.port,))


def test_only_the_successor_of_a_silent_leader_takes_its_claim_over(monkeypatch):
    """Any other rank must assume that the leader is of its own run, and only slow."""
    monkeypatch.setattr("pgsdk._rendezvous.follower._SECONDS_TO_DOUBT", 0.01)
    monkeypatch.setattr("pgsdk._rendezvous._HANDOVER_SECONDS", 0.01)
    store = SupervisedStore(pgsdk.MemoryStore().prefix("job"))
    with contextlib.closing(Endpoint(0, 2, "native", ["127.0.0.1"], True)) as silent:
        leader = dataclasses.replace(silent.member, pid=2**31 - 1)
        store.set(CLAIM, record := Claim("forming", "0" * 32, (leader,)).encode(b""))
        with fails(pgsdk.DeadlineError, "did not answer"):
            pgsdk.ProcessGroup(store, 1, 2, timeout=0.5)
        assert store.get(CLAIM) == record
        use_and_close(form([store] * 2))


AGENT = """
import sys
from support import networks
from torch.distributed.run import main

networks.enter(sys.argv[1])
names = {"head": "192.0.2.1"} | {sys.argv[2]: "127.0.1.1"}  # As on Debian.
networks.name_host(sys.argv[2], *(f"{address} {name}" for name, address in names.items()))
main(sys.argv[3:])
"""

WORKER = """
import os, pathlib, signal, socket, sys, torch, torch.distributed as dist, pgsdk

pgsdk.register_with_torch()
dist.init_process_group("pgsdk")
alone = [dist.new_group([rank]) for rank in range(2)]
ours, totals = pgsdk.ProcessGroup.from_env(), torch.ones(2)
dist.all_reduce(totals[0])
ours.allreduce(totals[1]).wait()
assert totals.tolist() == [2, 2]
with open(pathlib.Path(sys.argv[1], socket.gethostname()), "a") as log:
    print(os.getpid(), os.environ["TORCHELASTIC_RESTART_COUNT"], file=log)
signal.pause()
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("backend", ["static", "c10d", "c10d unshared"])
def test_two_real_agents_go_on_after_a_worker_or_a_node_is_lost(hosts, tmp_path, backend):
    (tmp_path / "worker.py").write_text(WORKER)
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1" if backend == "c10d unshared" else "0"}
    static = backend == "static"
    options = [
        "--nnodes=2",
        "--max-restarts=2",
        f"--rdzv-backend={backend.split()[0]}",
        "--rdzv-id=job",
    ]
    options += ["--rdzv-endpoint=head:29400", "--rdzv-conf=keep_alive_interval=2"]

    def agent(host, name):
        command = [sys.executable, "-c", AGENT, host, name, *options]
        command += [f"--node-rank={int(name != 'head')}", tmp_path / "worker.py", tmp_path]
        (tmp_path / name).touch()
        agents[name] = stack.enter_context(started(*command, env=env))

    def worker(name, run):
        """The process id and the restart count of that host's worker, once it has its sums."""

        def lines():
            for process in agents.values():
                assert process.poll() is None, process.communicate()[1]
            return (tmp_path / name).read_text().split("\n")[run:-1]

        return tuple(map(int, until(lines, 120)[0].split()))

    agents = {}
    with contextlib.ExitStack() as stack:
        agent(hosts[0], "head")
        agent(hosts[1], "node")
        first, second = worker("head", 0)[0], worker("node", 0)[0]
        # A static agent restarts only for its own workers, which fail when they next use a group.
        for pid in [first, second] if static else [second]:
            os.kill(pid, signal.SIGKILL)
        (first, first_count), (second, second_count) = worker("head", 1), worker("node", 1)
        assert (first_count, second_count) == (int(static), 1)
        if backend == "c10d":  # torch 2.13 never tells a new agent where the shared store is.
            return
        cut(hosts[:2])
        agents.pop("node").kill()
        for pid in [first, second] if static else [second]:
            os.kill(pid, signal.SIGKILL)
        agent(hosts[2], "spare")
        assert (worker("head", 2)[1], worker("spare", 0)[1]) == (2 * static, 0)
