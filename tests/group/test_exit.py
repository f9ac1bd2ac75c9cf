"""Exit is quiet and takes little time, whatever the groups are doing."""

import sys

import pytest
from support.harness import started

# One interpreter imports torch, then forks the ranks, which run the interpreter's whole shutdown.
FORKING = """
import atexit, os, signal, sys, threading, time, torch, pgsdk
import torch.distributed as dist
pgsdk.ProcessGroup
torch.set_num_threads(1)
connect = lambda name: pgsdk.TCPStore("127.0.0.1", int(sys.argv[1])).prefix(name)

def fork(main, *args):
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        main(*args)
        sys.exit()
    return pid

def await_exit(pid):
    assert os.waitpid(pid, 0)[1] == 0
"""

# Rank 0 serves torch's TCPStore, whose client prints each failure of a request.
LEAVING = """
def main(way, rank):
    global pg, store
    signals = connect(way)
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        signals.set("port", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(signals.get("port")))
    if way in ("kept", "closed"):
        backend = "gloo" if way == "closed" else "native"
        pg = pgsdk.ProcessGroup(dist.PrefixStore("job", store), rank, 2, backend=backend)
        others = [pg.subgroup([0, 1]), pg.device_mesh().get_group()]
    else:
        pgsdk.register_with_torch()
        dist.init_process_group("pgsdk", store=store, rank=rank, world_size=2)
        pg, others = dist.group.WORLD, [dist.new_group()]
    for each in (pg, *others):
        each.allreduce(torch.ones(1)).wait()
    if rank != first:
        signals.wait(["gone"])
    if way == "closed":
        pg.close()
    elif way == "destroyed":
        dist.destroy_process_group()
        assert rank or not [key for key in store.list_keys() if key.endswith("pgsdk.claim")]

first = int(sys.argv[2])
for way in sys.argv[3:]:
    pids = [fork(main, way, rank) for rank in range(2)]
    await_exit(pids[first])
    with connect(way) as signals:
        signals.set("gone", "")
    await_exit(pids[1 - first])
"""

# The deadline of the whole exit is checked in a handler that runs just after pgsdk's.
STUCK = """
def main(rank):
    global groups
    def check():
        assert time.monotonic() - began < 8, time.monotonic() - began
        assert all(work.is_completed() for work in works)
    if rank == 0:
        atexit.register(check)
    store = connect("g")
    groups = [pgsdk.ProcessGroup(store.prefix(str(n)), rank, 2, timeout=50) for n in range(10)]
    groups += [groups[0].subgroup([0, 1]) for _ in range(10)]
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP) if sys.argv[2] == "frozen" else None
        return store.wait(["gone"])
    works = [pg.barrier() for pg in groups]
    for pg in groups[:10] if sys.argv[2] == "hooked" else ():
        pg.on_failure(lambda _: threading.Event().wait())
    began = time.monotonic()

pids = [fork(main, rank) for rank in range(2)]
await_exit(pids[0])
os.kill(pids[1], signal.SIGKILL)
"""


def printed(script, *args):
    command = sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING + script
    with started(*command, *args) as ranks:
        return (*ranks.communicate(timeout=150), ranks.returncode)


@pytest.mark.parametrize(
    ("first", "ways"),
    [
        (0, "closed registered"),
        pytest.param(0, "kept destroyed", marks=pytest.mark.slow),
        pytest.param(1, "kept closed registered destroyed", marks=pytest.mark.slow),
    ],
)
def test_a_clean_exit_prints_nothing_whichever_rank_leaves_first(tcp, first, ways):
    assert printed(LEAVING, tcp.port, first, *ways.split()) == ("", "", 0)


@pytest.mark.parametrize("trouble", ["hooked", pytest.param("frozen", marks=pytest.mark.slow)])
def test_twenty_groups_with_pending_work_share_the_exit_s_two_seconds(tcp, trouble):
    assert printed(STUCK, tcp.port, trouble) == ("", "", 0)
