"""After a partition between two hosts, at most one side goes on."""

import subprocess

import pytest
from support.harness import assert_works, fails, group, meet
from support.networks import ADDRESSES, cut, enter, ip, two_hosts

import pgsdk
from pgsdk.testing import launch


def partitioned(_, rank, size, hosts, path, how):
    """The last two ranks are on the first host, with the store. The rest are on the second."""
    minority = rank >= size - 2
    enter(hosts[0 if minority else 1])
    files = pgsdk.FileStore(path, timeout=60)
    store = pgsdk.TCPStore(ADDRESSES[0], 29500, is_server=rank == size - 1, timeout=60)
    with store, group(store, rank, size, options={"heartbeat_timeout": 1}) as pg:
        pg.agree(True).wait()  # It opens every link, so that a reset leaves none to be opened.
        meet(files, "formed", rank, size)
        if rank == 0 and how == "silence":
            cut(hosts)
        elif rank == 0:  # Each side sees its connections end, just as if the other had died.
            subprocess.run(["ss", "-K", "dst", ADDRESSES[0]], check=True, capture_output=True)
        meet(files, "cut", rank, size)
        with fails((pgsdk.DeadlineError, pgsdk.PeerError)):
            pg.barrier().wait()
        survivors = None
        if minority or size == 4:
            with fails(pgsdk.DeadlineError, "needs a majority"):
                pg.shrink(timeout=3)
        else:
            survivors = pg.shrink()
            assert_works(pg)
        meet(files, "decided", rank, size)
        if rank == 0 and how == "silence":
            for name in hosts:
                ip("-n", name, "neighbour", "flush", "dev", "eth0", "nud", "all")
        if minority and how == "silence" and size == 5:
            with fails(pgsdk.PeerError, "voted out", within=30):
                pg.shrink()
        elif survivors:
            assert_works(pg)
        meet(files, "end", rank, size)
    return survivors


@pytest.mark.parametrize("how", ["silence", "reset"])
@pytest.mark.parametrize(
    ("size", "expected"), [(5, [[0, 1, 2]] * 3 + [None] * 2), (4, [None] * 4)], ids=["3-2", "2-2"]
)
def test_only_a_majority_goes_on(tmp_path, how, size, expected):
    with two_hosts() as hosts:
        assert launch(partitioned, size, args=(hosts, tmp_path / "store", how)) == expected
