"""With no thread or descriptor left, a call that needs one names the limit, and can be repeated."""

import resource

import torch
from support.harness import assert_works, fails, group, meet
from support.limits import limited, lowest_free_descriptor, no_room_for_a_thread

import pgsdk
from pgsdk.testing import launch


def short_of_threads(store, rank, size):
    with group(store, rank, size) as pg:
        seen = []
        with no_room_for_a_thread():
            with fails(pgsdk.RendezvousError, "ulimit -u"):
                pgsdk.ProcessGroup(pgsdk.MemoryStore(), 0, 1)
            with fails(pgsdk.RendezvousError, "ulimit -u"):
                pg.subgroup([0])
            with fails(pgsdk.Error, "ulimit -u"):
                pg.on_start(seen.append)
        with pg.on_end(id), pg.subgroup([0]) as subgroup:
            assert_works(pg)
            assert_works(subgroup)
        assert not seen


def test_running_out_of_threads_names_the_limit():
    launch(short_of_threads, 1)


def short_of_descriptors(store, rank, size):
    with group(store, rank, size) as pg:
        for spare in range(2):
            if rank == 0:
                with (
                    limited(resource.RLIMIT_NOFILE, lowest_free_descriptor() + spare),
                    fails(pgsdk.RendezvousError, "ulimit -n"),
                ):
                    pg.subgroup([0, 1])
            meet(store, f"tried {spare}", rank, size)
            made = [pg.subgroup([0, 1]) for _ in range(2)]
            works = [each.allreduce(torch.tensor(10**n)) for n, each in enumerate(made)]
            assert [work.result()[0].item() for work in works] == [2, 20]


def test_a_subgroup_that_found_no_descriptor_is_matched_with_the_peer_s_first():
    launch(short_of_descriptors, 2)
