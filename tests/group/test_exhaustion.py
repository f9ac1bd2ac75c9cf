"""Formed groups that run out of threads, descriptors or memory, or lose a permission."""

import contextlib
import ctypes
import os
import resource

import pytest
import torch
from support.harness import LARGE, assert_works, descriptors, fails, group, meet, memory, until
from support.limits import limited, no_room_for_a_thread

import pgsdk
from pgsdk.testing import launch

PR_SET_DUMPABLE = 4


def threadless(store, rank, size):
    with group(store, rank, size) as pg:
        tensor, signal = torch.ones(4), torch.ones(1)
        if rank == 1:
            pg.recv(signal, 0).wait()
            return pg.allreduce(tensor).wait(), assert_works(pg)
        with no_room_for_a_thread():
            work = pg.allreduce(tensor)
            with fails(pgsdk.UsageError, "starting a thread", "ulimit -u", "pids.max"):
                work.get_future()
            pg.send(signal, 1)
            until(lambda: tensor.eq(2).all() and work.is_success())  # The progress thread ends it.
        assert work.get_future().wait()[0] is tensor
        assert_works(pg)


def test_with_no_thread_left_work_goes_on_and_a_future_names_the_limit():
    launch(threadless, 2)


def without_memory(store, rank, size):
    with group(store, rank, size) as pg:
        limit = resource.RLIM_INFINITY if rank else memory("VmSize") + (32 << 20)
        huge = torch.empty(64 * LARGE) if rank else None
        expected = fails(pgsdk.PeerError, "rank 0 ran out of memory", "ulimit -v", ranks=[0])
        with limited(resource.RLIMIT_AS, limit), expected:
            pg.broadcast_object(huge, 1).wait()


def test_running_out_of_memory_fails_the_group_and_names_the_limit(transport):
    launch(without_memory, 2)


def called_with_no_descriptor(store, rank, size):
    """The group is not flat, so rank 2 and the last have no link until they use it."""
    with group(store, rank, size, options={"transport": "tcp"} if rank == 0 else None) as pg:
        pg.barrier().wait()
        pending = pg.recv(torch.ones(1))
        meet(store, "waiting", rank, size)
        if rank == 2:
            store.wait(["none left"])
        with contextlib.ExitStack() as hoard:
            if rank == size - 1:
                hoard.enter_context(limited(resource.RLIMIT_NOFILE, len(descriptors()) + 20))
                with contextlib.suppress(OSError):
                    while True:
                        hoard.callback(os.close, os.dup(0))
                store.set("none left", "")
            with fails(pgsdk.PeerError, "cannot be linked to", "ulimit -n") as caught:
                (pg.send(torch.ones(LARGE), size - 1) if rank == 2 else pending).wait()
        assert "PGSDK_HOST" not in str(caught.value)
        meet(store, "told", rank, size)


def test_a_rank_with_no_descriptor_left_tells_the_rank_that_calls_it(transport):
    launch(called_with_no_descriptor, 4 if transport == "shm" else 10)


def unreadable(store, rank, size):
    with group(store, rank, size) as pg:
        pg.agree(True).wait()
        if rank < size - 2:
            return
        pg.shrink()
        peer, sent, received = 1 - pg.rank(), torch.ones(4 * LARGE), torch.empty(4 * LARGE)

        def swap():
            for work in [pg.recv(received, peer), pg.send(sent, peer)]:
                work.wait()

        swap(), swap()  # They find that they can read each other's memory.
        if os.getuid() == 0:
            os.seteuid(65534), os.setresuid(65534, 65534, 0)
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
        try:
            pg.barrier().wait()
            swap()
        except pgsdk.PeerError as error:
            return str(error), error.ranks
        finally:
            if os.getresuid()[2] == 0:
                os.setresuid(0, 0, 0)


def test_a_link_names_the_present_rank_after_a_shrink():
    *_, first, second = launch(unreadable, 5)
    if first is second is None:
        pytest.skip("this kernel lets no process read another's memory")
    for message, ranks in (first, second):
        assert "could not be read" in message and ranks in ((0,), (1,)), message
