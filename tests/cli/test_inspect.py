"""`inspect` finds the process at fault, and its line. The job's last process runs the command."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.commands import command, inspect_until, line_of, verdicts
from support.harness import TIMEOUT, background, form, freeze, group, meet, use_and_close
from support.networks import ADDRESSES, enter, two_hosts
from support.store_servers import reserved_port

import pgsdk
from _pgsdk_hooks.torch_private import replace_gloo
from pgsdk._trace.stacks import outline, parse_stacks, position
from pgsdk.testing import launch

HOST = socket.gethostname()
NOBODY = 65534


def _job_and_user(store, rank, size, program, user, args):
    if rank < size - 1:
        store.set(f"pid{rank}", str(os.getpid()))
        program(store, rank, size - 1, *args)
        return "the program was not stuck"
    pids = [int(store.get(f"pid{each}")) for each in range(size - 1)]
    try:
        return user(store, pids, *args)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)  # So that none of them sees another die.
        for pid in pids:
            os.kill(pid, signal.SIGKILL)


def while_stuck(program, size, user, *args):
    """Runs `user(store, pids)` beside `size` ranks of `program`, which it then kills."""
    results = launch(_job_and_user, size + 1, args=(program, user, args), check=False)
    errors = [str(result) for result in results if result and "code -9" not in str(result)]
    assert not errors, "\n".join(errors)


def url_of(store):
    return f"tcp://127.0.0.1:{store.port}"


def rank_at(rank, pids):
    return f"rank {rank} (pid {pids[rank]} on {HOST})"


def initialize(store, rank, size):
    replace_gloo()
    timeout = timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)


def load_batch():
    threading.Event().wait()  # loading


def chain(store, rank, size):
    """Rank 0 waits for rank 1, which waits for rank 2 in a group that rank 0 is not in."""
    initialize(store, rank, size)
    pair = dist.new_group([1, 2], group_desc="tp")
    if rank == 2:
        load_batch()
    if rank == 1:
        dist.all_reduce(torch.ones(3), group=pair)  # waiting
    dist.broadcast(torch.ones(5), src=1)


def blames_the_end_of_the_chain(store, pids):
    for job in url_of(store), pids[0], pids[2]:
        report = inspect_until(job, "rank 0: waiting", "rank 1: waiting", "holds up ranks 0, 1")
        (verdict,) = verdicts(report)
        assert verdict.startswith(f"=> {rank_at(2, pids)} has not reached operation 0")
        assert f"It is at {line_of(__file__, 'loading')}, in load_batch: threading.Ev" in report
        assert re.search(r"in chain\n.*in load_batch\n.*threading.py:\d+, in wait\n", report)
        assert 'group "tp", 2 ranks\n    rank 1: waiting in operation 0' in report


def test_waits_are_followed_across_groups_to_one_rank_and_its_line():
    while_stuck(chain, 3, blames_the_end_of_the_chain)


def crossed(store, rank, size):
    """Ranks 1 and 2 use two groups in different orders, and rank 0 only waits for them."""
    pg = group(store, rank, size)
    if rank == 0:
        pg.barrier().wait()
    first, second = pg.subgroup([1, 2]), pg.subgroup([2, 1])
    if rank == 1:
        first.allreduce(torch.ones(1)).get_future().wait()  # as DDP waits
    second.recv(torch.ones(2), 1, tag=7).wait()  # receiving


def finds_the_deadlock(store, pids):
    report = inspect_until(url_of(store), "rank 0: waiting", "deadlock")
    assert verdicts(report) == ["=> deadlock: ranks 1, 2 wait for each other."]
    assert (
        f"{rank_at(1, pids)} waits for rank 2 to reach operation 0, allreduce(float32[1]), "
        f'in group "g[1,2]".\n     It is at {line_of(__file__, "as DDP waits")}'
    ) in report
    assert (
        f"{rank_at(2, pids)} waits for rank 1 to reach the send for rank 2's recv(float32[2], "
        f'src=1, tag=7), in group "g[2,1]".\n     It is at {line_of(__file__, "receiving")}'
    ) in report


def test_a_cycle_is_called_a_deadlock():
    while_stuck(crossed, 3, finds_the_deadlock)


def posts_ahead_and_spins(store, rank, size):
    pg = group(store, rank, size)
    if rank == 1:
        pg.recv(torch.ones(1), 0)
        any(iter(lambda: False, True))  # spinning
    pg.barrier().wait()  # at the barrier


def blames_the_one_that_runs(store, pids):
    report = inspect_until(url_of(store), "rank 1: waiting in recv", "rank 0: waiting in op")
    assert verdicts(report) == [
        f'=> {rank_at(1, pids)} has not reached operation 0, barrier(), in group "g".'
    ]
    assert f"It is at {line_of(__file__, 'spinning')}" in report
    assert f"Rank 0 is at {line_of(__file__, 'at the barrier')}" in report


def test_an_operation_that_was_only_issued_makes_no_deadlock():
    while_stuck(posts_ahead_and_spins, 2, blames_the_one_that_runs)


def holds_the_gil(store, rank, size):
    pg = group(store, rank, size)
    if rank == 1:
        ctypes.PyDLL(None).sleep(100)  # holding the GIL
    pg.barrier().wait()


def sees_past_the_gil(store, pids):
    readable = sys.version_info[:2] in ((3, 11), (3, 12))
    found = line_of(__file__, "holding the GIL") if readable else "may be holding its GIL"
    threads = set()
    for _ in range(2):
        assert found in inspect_until(pids[1], "=> rank 1")
        tasks = f"/proc/{pids[1]}/task"
        threads |= {task for task in os.listdir(tasks) if is_named(f"{tasks}/{task}", "stacks")}
    assert len(threads) == 1, "threads that wait for the GIL must not pile up"


def is_named(task, name):
    try:
        with open(f"{task}/comm") as file:
            return file.read() == f"pgsdk-{name}\n"
    except OSError:  # It has just ended.
        return False


def test_a_rank_that_holds_the_gil_still_shows_its_line():
    while_stuck(holds_the_gil, 2, sees_past_the_gil)


def starts_without_ranks_1_and_3(store, rank, size, port):
    replace_gloo()
    if rank in (1, 3):
        load_batch()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)


def names_the_missing(store, pids, port):
    for job in pids[0], f"tcp://127.0.0.1:{port}":
        report = inspect_until(job, "forming, with 2 of its 4 ranks")
        assert f"{rank_at(0, pids)} has arrived" in report
        assert verdicts(report) == [
            '=> ranks 1, 3 have not reached the forming of group "default_pg".'
        ]


def test_the_ranks_that_are_missing_from_a_forming_job_are_named():
    with reserved_port() as port:
        while_stuck(starts_without_ranks_1_and_3, 4, names_the_missing, port)


def forms_a_subgroup_late(store, rank, size):
    initialize(store, rank, size)
    if rank == 2:
        load_batch()
    dist.new_group([1, 2], group_desc="tp")
    dist.barrier()


def blames_the_late_member(store, pids):
    report = inspect_until(pids[0], "It holds up ranks 0, 1", "forming, with 1 of its 2")
    (verdict,) = verdicts(report)
    assert verdict.startswith(f"=> {rank_at(2, pids)} has not reached")
    assert f"It is at {line_of(__file__, 'loading')}" in report


def test_a_rank_that_waits_for_a_new_group_to_form_is_not_blamed():
    while_stuck(forms_a_subgroup_late, 3, blames_the_late_member)


def serves_its_own_store(store, rank, size, port):
    own = pgsdk.TCPStore("127.0.0.1", port, is_server=rank == 0)
    pg = group(own, rank, size, secret="hush")
    meet(store, "formed", rank, size)
    if rank == 0:
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            store.set("child", str(child.pid))
            load_batch()
    pg.barrier().wait()


def needs_neither_store_nor_secret(store, pids, port):
    child = int(store.get("child"))
    freeze(pids[0])
    # The parent of all ranks stands for their launcher.
    for job in pids[0], child, os.getppid():
        (verdict,) = verdicts(inspect_until(job, "=> rank 0", timeout=0.2))
        assert verdict.startswith(f"=> {rank_at(0, pids)} is frozen")


def test_a_pid_leads_to_the_job_even_if_its_store_is_frozen():
    with reserved_port() as port:
        while_stuck(serves_its_own_store, 2, needs_neither_store_nor_secret, port)


def spans_hosts(store, rank, size, hosts, url):
    enter(hosts[rank > 0])
    shared, options = pgsdk.open_store(url), {"host": ADDRESSES[rank > 0]}
    others = group(shared, 0, 1, "another job", options=options) if rank == 3 else None
    if others:
        load_batch()
    pg = group(shared, min(rank, 1), 2, "outer", options=options) if rank < 2 else None
    if rank == 0:
        pg.barrier().wait()
    inner = group(shared, rank - 1, 2, "inner", options=options)
    if rank == 2:
        load_batch()
    inner.barrier().wait()


def follows_the_waits_to_the_other_host(store, pids, hosts, url):
    enter(hosts[0])
    inspect_until(url, "another job")
    report = inspect_until(pids[0], r'=> .* in group "inner"')
    (verdict,) = verdicts(report)
    assert f"(pid {pids[2]} on" in verdict and "another job" not in report
    assert f"It is at {line_of(__file__, 'loading')}, in load_batch\n" in report


def test_a_pid_leads_to_groups_on_other_hosts_and_not_to_other_jobs(tmp_path):
    with two_hosts() as hosts:
        url = f"file://{tmp_path}/store"
        while_stuck(spans_hosts, 4, follows_the_waits_to_the_other_host, hosts, url)


def two_ranks_as_threads(store, rank, size):
    groups = form([pgsdk.MemoryStore().prefix("threads")] * 2)
    waiting = background(groups[0].barrier().wait)
    (verdict,) = verdicts(inspect_until(os.getpid(), '=> .* in group "threads"'))
    assert verdict.startswith(f"=> rank 1 (pid {os.getpid()} on")
    groups[1].barrier().wait()
    waiting.result()
    use_and_close(groups)
    assert "threads" not in command("inspect", "--pid", os.getpid())[1]


def test_ranks_that_are_threads_of_one_process_are_told_apart():
    launch(two_ranks_as_threads, 1)


@pytest.mark.skipif(os.getuid() != 0, reason="starting another user's process needs root")
def test_a_pid_of_another_user_is_refused():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=NOBODY) as theirs:
        code, text = command("inspect", "--pid", theirs.pid)
    assert code == 2 and f"process {theirs.pid} is another user's" in text


def test_a_pid_that_leads_to_no_job_says_why():
    orphan = ["sh", "-c", "sleep 60 >/dev/null & echo $!"]
    pid = int(subprocess.run(orphan, stdout=subprocess.PIPE, check=True).stdout)
    try:
        code, text = command("inspect", "--pid", pid)
    finally:
        os.kill(pid, signal.SIGKILL)
    assert code == 2 and "has no pgsdk group" in text and "PGSDK_REPLACE_GLOO=1" in text
    for absent in 0, -1, 1 << 40:
        assert f"there is no process {absent}" in command("inspect", "--pid", absent)[1]


def test_a_stack_from_a_peer_stays_text_and_leads_to_the_programs_own_line():
    dump = (
        'Thread 0x2 (most recent call first):\n  File "/env/site-packages/a.py", line 1 in idle\n\n'
        "Current thread 0x3 (most recent call first):\n  <no Python frame>\n\n"
        "Thread 0x1 (most recent call first):\n"
        '  File "/usr/lib/python3.11/queue.py", line 171 in get\n'
        '  File "/home/zo\\xeb/\\x1b[2J.py", line 12 in \x1b[2Jstep\n'
        '  File "/env/site-packages/fit.py", line 3 in fit\n'
        '  File "<frozen runpy>", line 88 in _run_code\n'
    )
    (stack,) = parse_stacks(dump.encode(), is_local=True)
    assert [frame.line for frame in stack] == [88, 3, 12, 171]
    assert position(stack).with_source() == r"/home/zoë/\x1b[2J.py:12, in \x1b[2Jstep"
    folded, _, innermost = outline(stack)
    assert folded == "(2 calls in libraries)" and innermost.endswith("queue.py:171, in get")
    assert parse_stacks(b"\xff\n\n", is_local=True) == []
