"""Errors are what torch's callers catch."""

import pickle
from datetime import timedelta

import pytest
import torch.distributed as dist
from torch.distributed.elastic.utils import store as elastic_store

import pgsdk


@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        (pgsdk.Error, dist.DistError),
        (pgsdk.UsageError, ValueError),
        (pgsdk.PrefixInUseError, dist.DistStoreError),
        (pgsdk.RendezvousError, dist.DistNetworkError),
        (pgsdk.MismatchError, dist.DistBackendError),
        (pgsdk.PeerError, dist.DistBackendError),
        (pgsdk.AbortedError, dist.DistBackendError),
        (pgsdk.DeadlineError, dist.DistBackendError),
        (pgsdk.DeadlineError, TimeoutError),
        (pgsdk.StoreError, dist.DistStoreError),
        (pgsdk.StoreError, dist.DistNetworkError),
    ],
)
def test_an_error_is_torchs_too_and_survives_pickling(ours, torchs):
    error = ours("rank 2 did it.", [2])
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, torchs)
    assert (type(copy), str(copy), copy.ranks) == (ours, str(error), (2,))


def test_a_stores_deadline_is_caught_as_torchs_is():
    with pytest.raises(dist.DistStoreError, match="timeout"):
        pgsdk.MemoryStore().wait(["absent"], timedelta(seconds=0.01))


def test_torchs_store_barrier_names_who_is_missing():
    with pytest.raises(dist.DistStoreError, match="missing_ranks"):
        elastic_store.barrier(pgsdk.MemoryStore(), 2, "key", 0.05, 0, str, 0.05)
