"""pgsdk.testing's `run` and `launch`."""

import os
import threading
import time

import pytest
import torch
from support.harness import fails

import pgsdk
from pgsdk.testing import RankError, launch, run

either = pytest.mark.parametrize("threads", [False, True], ids=["processes", "threads"])


def describe(pg, word):
    return pg.rank(), pg.size(), word, os.environ["PGSDK_TEST_WORD"], torch.ones(2), os.getpid()


@either
def test_results_come_back_by_rank(threads, monkeypatch):
    monkeypatch.setenv("PGSDK_TEST_WORD", "set late")
    results = run(describe, 3, args=["given"], threads=threads)
    assert [result[:4] for result in results] == [(r, 3, "given", "set late") for r in range(3)]
    assert all(result[4].tolist() == [1, 1] for result in results)
    assert len({os.getpid(), *(result[5] for result in results)}) == (1 if threads else 4)


def one_raises(pg):
    if pg.rank() == 1:
        pg.abort()
        time.sleep(0.2)  # so that its peer reports first
        raise KeyError("the real cause")
    pg.barrier().wait()


@either
def test_a_traceback_comes_back_and_the_other_ranks_do_not_hang(threads):
    with fails(RankError, "rank 1 raised", "in one_raises", "the real cause", ranks=[0, 1]) as e:
        run(one_raises, 2, threads=threads)
    assert isinstance(e.value.__cause__, KeyError), "not the peer's error that it led to"


def each_ends_badly(store, rank, size):
    if rank == 1:
        os._exit(7)
    if rank == 2:
        return threading.Lock()
    return os.getpid()


def hangs(store, rank, size):
    threading.Event().wait()


def test_deaths_hangs_and_results_that_cannot_travel_are_reported():
    pid, died, unpicklable = launch(each_ends_badly, 3, check=False)
    (hung,) = launch(hangs, 1, check=False, timeout=1)  # Apart, as only it may run out of time.
    assert "exit code 7" in str(died) and died.ranks == (1,)
    assert "pickle" in str(unpicklable) and "did not finish in time" in str(hung)
    assert not os.path.exists(f"/proc/{pid}")


def test_bad_arguments_are_refused():
    with fails(pgsdk.UsageError, "module-level"):
        run(lambda pg: None, 2)
    with fails(pgsdk.UsageError, "size"):
        run(describe, 0)
