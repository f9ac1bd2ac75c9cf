"""What the group promises, whatever its backend does."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from support.harness import (
    assert_works,
    die,
    fails,
    group,
    interrupted,
    launch_with_deaths,
    meet,
    until,
)
from support.toy_backends import OverTheStore

import pgsdk
from pgsdk.testing import launch


class Stuck(pgsdk.Backend):
    """Scribbles on its tensor, and then ignores even abort()."""

    def allreduce(self, tensor, op):
        tensor.fill_(-1)
        self.context.options["entered"].set()
        self.context.options["released"].wait(60)
        tensor.fill_(-2)


def stuck_group(store, rank, size, name="g"):
    events = {"entered": threading.Event(), "released": threading.Event()}
    pg = group(store, rank, size, name, backend=Stuck, options={"backend": events})
    return pg, *events.values()


@pytest.mark.parametrize("ending", ["abort", "deadline", "wait", "reconfigure"])
def test_a_backend_that_hangs_is_cut_off_from_the_tensors(ending):
    def main(store, rank, size):
        pg, entered, released = stuck_group(store, rank, size)
        with pg:
            tensor = torch.ones(3)
            work = pg.allreduce(tensor, timeout=2 if ending == "deadline" else 60)
            queued, barrier = pg.allreduce(tensor).get_future(), pg.barrier()
            assert entered.wait(60)
            meet(store, "inside", rank, size)
            assert ending == "deadline" or not barrier.is_completed()
            meet(store, "looked", rank, size)
            if ending == "abort" and rank == 0:
                pg.abort()
            if ending == "reconfigure" and rank == 0:
                pg.reconfigure(store.prefix("next"), 0, 1)
            kind = pgsdk.DeadlineError if ending in ("deadline", "wait") else pgsdk.AbortedError
            with fails(kind):
                work.wait(0.05 if ending == "wait" else None)
            with fails(kind):
                queued.wait()
            assert isinstance(work.exception(), kind) and "failed" in repr(work)
            released.set()
        assert tensor.tolist() == [1] * 3

    launch(main, 2, threads=True)


def _interrupted(store, rank, size):
    pg, entered, released = stuck_group(store, rank, size)
    with pg:
        work = pg.allreduce(tensor := torch.ones(1))
        assert entered.wait(60)
        with interrupted():
            work.wait()
        released.set()
        assert work.wait() and tensor.item() == -2


def _dies_inside_gloo(store, rank, size):
    def gloo_but_rank_2_dies(context):
        made = pgsdk._group.dispatch.builder._gloo(context)
        if context.size == 3:
            meet(store, "connected", rank, size)
        return die() if rank == 2 else made

    if rank == 0:
        _interrupted(store, 0, 1)
    with group(store, rank, size, "gloo", backend=gloo_but_rank_2_dies) as pg:
        tensor = torch.ones(1000)
        with fails(pgsdk.PeerError, "rank 2 died", ranks=[2], within=30):
            pg.allreduce(tensor).wait()
        assert tensor.tolist() == [1] * 1000
        assert pg.shrink() == [0, 1]
        assert_works(pg)


def test_ctrl_c_and_a_death_end_a_wait_and_gloo_is_made_anew_after_a_shrink():
    launch_with_deaths(_dies_inside_gloo, 3, [2])


def test_an_exception_in_a_backend_or_its_factory_fails_every_rank_and_says_why():
    class Fragile(OverTheStore):
        def send(self, tensor, dst):
            if self.rank == 1:
                raise OSError("the cable \x1b[2Jis loose")
            super().send(tensor, dst)

    def main(store, rank, size):
        cases = [
            (Fragile, "the cable"),
            (lambda context: OverTheStore(context) if rank == 0 else 7, "returned int"),
        ]
        for index, (backend, words) in enumerate(cases):
            with group(store, rank, size, str(index), backend=backend) as pg:
                with fails(pgsdk.PeerError, words, "allreduce(float32[4]", ranks=[1]) as caught:
                    pg.allreduce(torch.ones(4)).wait()
                assert "\x1b" not in str(caught.value) and pg.errored()

    launch(main, 2, threads=True)


def test_transfers_on_gloo_are_checked_and_need_no_third_rank():
    def main(store, rank, size):
        with group(store, rank, size, backend="gloo") as pg:
            tensor = torch.zeros(4)
            if rank == 0:
                with fails(pgsdk.DeadlineError, "withdrawn"):
                    pg.recv(tensor, 1).wait(0.05)
                meet(store, "withdrawn", rank, 2)
                until(pg.recv(tensor, 1).is_completed)
                assert tensor.tolist() == [7] * 4
                with fails(pgsdk.MismatchError, "sent float32[5]", "recv(float32[4]", ranks=[0, 1]):
                    pg.recv(tensor, 1).wait()
                assert tensor.tolist() == [7] * 4
            elif rank == 1:
                meet(store, "withdrawn", rank, 2)
                pg.send(torch.full((4,), 7.0), 0).wait()
                with fails(pgsdk.MismatchError):
                    pg.send(torch.ones(5), 0).wait()
            pg.agree(True).wait()

    launch(main, 3, threads=True)


def test_a_late_rank_is_named_and_close_lets_issued_work_end():
    def main(store, rank, size):
        with group(store, rank, size, backend="gloo") as pg:
            tensor = torch.nn.Parameter(torch.ones(2))
            with torch.inference_mode():
                other = torch.ones(2)
            pg.allreduce([tensor, other])
        assert tensor.tolist() == other.tolist() == [2, 2] and tensor._version == 0
        with group(store, rank, size, backend="gloo") as pg:
            if rank == 0:
                with fails(pgsdk.DeadlineError, ranks=[1]):
                    pg.allreduce(tensor, timeout=0.1).wait()
            pg.agree(True).wait()

    launch(main, 2, threads=True)


def test_a_send_to_a_rank_that_has_closed_fails_at_once():
    def main(store, rank, size):
        with group(store, rank, size, backend=OverTheStore) as pg:
            work = pg.send(torch.ones(1), 1) if rank == 0 else None
            pg.agree(True).wait()
            if work is not None:
                with fails(pgsdk.PeerError, "rank 1 has closed", ranks=[1]):
                    work.wait()

    launch(main, 2, threads=True)


def test_dropped_groups_leave_no_thread_descriptor_or_key():
    store = pgsdk.MemoryStore()

    def main(_, rank, size):
        for _ in range(3):
            pg = group(store, rank, size, backend="gloo")
            assert_works(pg)
            (pg.recv if rank else pg.send)(torch.ones(1), 1 - rank).wait()
            del pg

    def held():
        return [len(os.listdir(f"/proc/self/{folder}")) for folder in ("task", "fd")]

    launch(main, 2, threads=True)
    until(lambda: store.list_keys() == [])
    before = held()
    launch(main, 2, threads=True)
    until(lambda: store.list_keys() == [] and all(map(int.__le__, held(), before)))


EXITS = """
import time, torch, pgsdk

class Endless(pgsdk.Backend):
    def allreduce(self, tensor, op):
        while True:
            time.sleep(0.001)

groups = [pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1, backend=b) for b in (Endless, "gloo")]
works = [pg.allreduce(torch.ones(3)) for pg in groups]
"""


def test_a_process_exits_cleanly_while_a_backend_still_runs():
    run = subprocess.run([sys.executable, "-c", EXITS], capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, "")
