"""Links that open on demand, in groups too large for each rank to be linked to each other."""

import dataclasses
import math
import os
import signal
import time

import pytest
import torch
from support.harness import (
    CLAIM,
    PROMPT,
    TIMEOUT,
    assert_works,
    descriptors,
    die,
    fails,
    freeze,
    group,
    meet,
    shared_segments,
    until,
)

import pgsdk
from pgsdk._common.deadline import Deadline
from pgsdk._rendezvous.records import Claim
from pgsdk._trace.inspector import ask_status
from pgsdk.testing import RankError, launch

SLOW = [pytest.mark.slow, pytest.mark.timeout(300)]
# Up to 64 ranks of one host are all linked from the start.
SIZES = [("tcp", 18), pytest.param("tcp", 64, marks=SLOW), pytest.param("shm", 66, marks=SLOW)]


def sockets():
    return sum(target.startswith("socket:") for target in descriptors())


def connections_to_store(store):
    own, port = descriptors(), f":{store.port:04X}"
    with open("/proc/net/tcp") as table:
        return [
            r for r in map(str.split, table) if r[2].endswith(port) and f"socket:[{r[9]}]" in own
        ]


def sparse_then_dying(store, rank, size, transport):
    before = sockets() - len(connections_to_store(store))
    meet(store, "started", rank, size)
    pg = group(store, rank, size)

    def links():
        if transport == "shm":
            return len(shared_segments())
        return (sockets() - len(connections_to_store(store)) - before - 2) // 2

    pg.barrier().wait()
    assert_works(pg)
    assert pg.allreduce(torch.ones(1 << 18)).result()[0].eq(size).all()
    meet(store, "reduced", rank, size)
    until(lambda: 0 < links() <= 3 * math.log2(size))
    held = links()
    meet(store, "counted", rank, size)

    # The first and the last rank are in no team together.
    if rank in (0, size - 1):
        pg.send(torch.tensor(rank), size - 1 - rank)
        assert pg.recv(torch.tensor(-1), size - 1 - rank).result()[0] == size - 1 - rank
        until(lambda: links() == held + 1)
    meet(store, "sent", rank, size)
    pending = pg.recv(torch.zeros(1), tag=1)
    meet(store, "waiting", rank, size)

    victim, survivors = size // 2, [r for r in range(size) if r != size // 2]
    if rank == victim:
        store.set("death", str(time.monotonic()))
        die()
    with fails(pgsdk.PeerError, f"rank {victim} died", ranks=[victim], within=TIMEOUT):
        pending.wait()
    assert time.monotonic() - float(store.get("death")) < PROMPT
    assert links() <= held + 1
    meet(store, "told", rank, survivors)
    assert pg.shrink() == survivors
    assert_works(pg)
    pg.close()
    return held


@pytest.mark.parametrize(("transport", "size"), SIZES, indirect=["transport"])
def test_a_rank_holds_few_links_opens_more_on_demand_and_hears_of_any_death(transport, size):
    results = launch(sparse_then_dying, size, args=(transport,), check=False, timeout=280)
    assert "code -9" in str(results.pop(size // 2))
    assert not [str(result) for result in results if isinstance(result, RankError)]
    print(f"{size} ranks over {transport}: {min(results)} to {max(results)} links")


def unlinked_peers(store, rank, size):
    last = size - 1
    store.set(f"pid/{rank}", str(os.getpid()))

    pg = group(store, rank, size, "mismatch")
    with pg, fails(pgsdk.MismatchError, "different dtypes", ranks=[last]):
        if rank == last:  # A rank that is very late has no say in who is the odd one.
            store.wait([f"called/{r}" for r in range(last)])
        work = pg.allreduce(torch.ones(3, dtype=torch.int32 if rank == last else None))
        store.set(f"called/{rank}", "")
        work.wait()

    with group(store, rank, size, "frozen") as pg:
        meet(store, "formed", rank, size)
        if rank == 0:
            freeze(pid := int(store.get(f"pid/{last}")))
            try:
                with fails(pgsdk.DeadlineError, f"rank {last} did not answer", ranks=[last]):
                    pg.barrier(timeout=0.2).wait()
            finally:
                os.kill(pid, signal.SIGCONT)
        assert until(pg.errored).ranks == (last,)

    with group(store, rank, size, "left") as pg:
        if rank == 0:
            store.wait(["left"])
            with fails(pgsdk.PeerError, "closed the group", ranks=[last]):
                pg.recv(torch.zeros(1), last).wait()
        assert rank == last or until(pg.errored).ranks == (last,)
    if rank == last:
        store.set("left", "")

    # With all between them gone, there is nobody to pass the abort on.
    with group(store, rank, size, "cut off") as pg:
        if rank in (0, last):
            store.wait([f"gone/{r}" for r in range(1, last)])
            if rank == last:
                pg.abort()
            with fails(pgsdk.AbortedError, ranks=[last]):
                pg.recv(torch.zeros(1)).wait()
            meet(store, "aborted", rank, [0, last])
    store.set(f"gone/{rank}", "")


def test_ranks_that_have_no_link_still_name_each_other(monkeypatch):
    monkeypatch.setenv("PGSDK_TRANSPORT", "tcp")  # Over TCP, 10 ranks are already two teams.
    launch(unlinked_peers, 10)


def test_only_who_knows_the_secret_gets_a_status(tcp):
    with pgsdk.ProcessGroup(tcp, 0, 1, secret="s") as pg, pg.subgroup([0]):
        claim, _ = Claim.decode(tcp.get(CLAIM), b"s")
        (member,) = claim.members
        assert len(ask_status(claim, member, b"s", Deadline(10))) == 2
        impostor = dataclasses.replace(member, nonce="0" * 32)
        for whom, secret in ((member, b"a guess"), (impostor, b"s")):
            with fails(pgsdk.PeerError, "not of this group", ranks=[0]):
                ask_status(claim, whom, secret, Deadline(10))
        pg.close()
        assert len(ask_status(claim, member, b"s", Deadline(10))) == 1
    with fails(pgsdk.PeerError, "refused"):
        ask_status(claim, member, b"s", Deadline(10))
