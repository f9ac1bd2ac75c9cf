"""An error that blames a rank also says which process that is, and which rank of the job."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from support.harness import TIMEOUT, die, fails, form, group, launch_with_deaths, meet
from support.store_servers import reserved_port

import pgsdk
from pgsdk._native import Roster
from pgsdk.testing import launch, run


def processes(store, rank, size):
    store.set(f"pid{rank}", str(os.getpid()))
    return [f"pid {int(store.get(f'pid{each}'))} on {socket.gethostname()}" for each in range(size)]


def dying_one_by_one(store, rank, size):
    where, pg = processes(store, rank, size), group(store, rank, size)
    pair = pg.subgroup([3, 1]) if rank in (1, 3) else None
    meet(store, "made", rank, size)
    if rank == 1:
        die()
    if pair:
        legend = f"\n  rank 1 is {where[1]}."
        with fails(pgsdk.PeerError, 'group "g[3,1]": rank 1 died', legend, ranks=[1]):
            pair.barrier().wait()
    with fails(pgsdk.PeerError, f"\n  rank 1 is {where[1]}.", ranks=[1]):
        pg.barrier().wait()
    assert pg.shrink() == [0, 2, 3]
    meet(store, "shrunk", rank, [0, 2, 3])
    if rank == 3:
        die()
    with fails(
        pgsdk.PeerError, f"rank 2 of this group is rank 3 of the job ({where[3]}).", ranks=[2]
    ):
        pg.barrier().wait()


def test_a_dead_rank_is_named_by_its_process_also_after_a_shrink():
    launch_with_deaths(dying_one_by_one, 4, [1, 3])


def mistakes_in_subgroups(pg):
    process = f"(pid {os.getpid()} on {socket.gethostname()})."
    legend = f"\n  rank 0 of this group is rank 2 of the job {process}"
    is_odd = pg.rank() == 2
    with pg.subgroup([2, 0, 1]) as turned, fails(pgsdk.MismatchError, legend, ranks=[0]):
        turned.allreduce(torch.ones(1 + is_odd)).wait()
    with pg.subgroup([2, 0, 1]) as turned:
        if not is_odd:
            with fails(pgsdk.DeadlineError, legend, ranks=[0]):
                turned.recv(torch.ones(1), 0, timeout=0.01).wait()
        join = pgsdk.Join(turned, throw_on_early_termination=True)
        with fails(pgsdk.UnevenInputsError, legend, ranks=[0]), join:
            if not is_odd:
                turned.barrier().wait()
    with pg.scope():
        named = dist.new_group([2, 0, 1], group_desc=f"tp of {pg.rank()}", sort_ranks=False)
        named.barrier().wait()
        pg.barrier().wait()
        if is_odd:
            named.abort()
        with fails(pgsdk.AbortedError, f'group "tp of {pg.rank()}"', legend, ranks=[0]):
            named.barrier().wait()


def test_each_kind_of_error_gives_the_rank_in_the_job():
    run(mistakes_in_subgroups, 3, threads=True)


def under_torch(store, rank, size, backend):
    where = processes(store, rank, size)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    pgsdk.register_with_torch()
    timeout = timedelta(seconds=TIMEOUT)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    pair = dist.new_group([1, 2], backend="pgsdk", group_desc="tp")
    model = torch.nn.Linear(1, 1)
    if rank > 0:
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=pair)
    legend = "rank 1 of this group is rank 2 of the job"
    if rank == 1:
        # Only a default group of ours knows the process of a rank that has not arrived.
        ending = f"{legend} ({where[2]})." if backend == "pgsdk" else f"{legend}."
        with fails(pgsdk.DeadlineError, 'group "late": rank 1 did not arrive', ending, ranks=[1]):
            dist.new_group([1, 2], timedelta(seconds=0.3), "pgsdk", group_desc="late")
    meet(store, "ready", rank, size)
    if rank == 2:
        die()
    if rank == 1:
        # DDP passes on only the text of the error.
        with fails(RuntimeError, 'group "tp": rank 1 died', f"{legend} ({where[2]})."):
            model(torch.ones(1)).backward()
        assert pair.errored().ranks == (1,)


def test_torchs_groups_give_their_description_and_global_ranks():
    for backend in "pgsdk", "gloo":
        launch_with_deaths(under_torch, 3, [2], backend)


def test_a_long_list_of_processes_is_cut_short():
    roster = Roster("g", [(rank, rank, f"pid {rank} on h") for rank in range(20)])
    lines = roster.legend(range(5, 20)).splitlines()
    assert lines[1] == "  rank 5 is pid 5 on h." and lines[9:] == ["  and 7 more."]


def holding_in_turn(store, rank, size):
    pg = group(store, 0, 1) if rank == 0 else None
    meet(store, "held", rank, size)
    with fails(pgsdk.PrefixInUseError) as caught:
        group(store, 0, 1)
    meet(store, "tried", rank, size)
    return pg is not None, "this same process" in str(caught.value)


def test_a_prefix_that_this_process_holds_is_said_to_be_its_own():
    assert launch(holding_in_turn, 2) == [(True, True), (False, False)]
    store = pgsdk.MemoryStore()
    (pg,) = form([store])
    with pg, fails(pgsdk.PrefixInUseError, "notebook cell", "close that group first"):
        pgsdk.ProcessGroup(store, 0, 1)


def serving_in_turn(store, rank, size, port):
    server = pgsdk.TCPStore("127.0.0.1", port, is_server=True) if rank == 0 else None
    meet(store, "served", rank, size)
    with fails(pgsdk.StoreError, f"port {port} is already in use") as caught:
        pgsdk.TCPStore("127.0.0.1", port, is_server=True)
    meet(store, "tried", rank, size)
    return server is not None, "this same process" in str(caught.value)


def test_a_port_that_this_process_holds_is_said_to_be_its_own():
    with reserved_port() as port:
        assert launch(serving_in_turn, 2, args=(port,)) == [(True, True), (False, False)]
