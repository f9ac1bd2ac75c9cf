"""pgsdk.vllm beside the real vLLM, which pins its own torch. Run by `make test-vllm`."""

import importlib.util
import inspect
import os
import re
import sys

import pytest
import torch
from stateless_script import HOST, expected, meeting_place, script
from support import ROOT
from support.harness import output_of

import pgsdk.vllm
from pgsdk.testing import launch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs `make test-vllm`"),
]


@pytest.fixture(autouse=True)
def on_loopback_only(monkeypatch):
    """Or else vLLM asks for the route to a public address, to learn its own."""
    monkeypatch.setenv("VLLM_HOST_IP", HOST)
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_every_call_takes_the_same_arguments():
    from vllm.distributed import utils

    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    theirs, ours = utils.StatelessProcessGroup, pgsdk.vllm.StatelessProcessGroup
    methods = [name for name, _ in inspect.getmembers(theirs, inspect.isfunction) if name[0] != "_"]
    assert len(methods) >= 11
    for name in methods:
        assert arguments(getattr(ours, name)) == arguments(getattr(theirs, name)), name
    assert arguments(ours) == arguments(theirs)[:4]
    for name in pgsdk.vllm.__all__[1:]:
        assert arguments(getattr(pgsdk.vllm, name)) == arguments(getattr(utils, name)), name


def both_scripts(store, rank, size):
    assert os.environ["VLLM_HOST_IP"] == HOST
    return [script(store, rank, size, name) for name in ("vllm.distributed.utils", "pgsdk.vllm")]


def test_one_script_gives_the_same_results_on_both():
    for rank, (theirs, ours) in enumerate(launch(both_scripts, 3, timeout=500)):
        assert theirs == ours == expected(rank)


def their_code(store, rank, size):
    from vllm.config import ParallelConfig
    from vllm.distributed import parallel_state, stateless_coordinator
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
    from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    assert os.environ["VLLM_HOST_IP"] == HOST
    for name in pgsdk.vllm.__all__:  # The one import that would change.
        setattr(stateless_coordinator, name, getattr(pgsdk.vllm, name))
    coordinator = stateless_coordinator.StatelessGroupCoordinator(
        [[0, 1]], rank, "gloo", False, store, host=HOST, global_rank=rank, global_world_size=size
    )
    assert isinstance(coordinator.cpu_group, pgsdk.ProcessGroup)
    tensors = {"a": torch.arange(6.0).view(2, 3), "none": torch.empty(0), "step": 7}
    got = coordinator.broadcast_tensor_dict(tensors if rank == 0 else None)
    torch.testing.assert_close(got, tensors)
    coordinator.send_tensor_dict(tensors)
    torch.testing.assert_close(coordinator.recv_tensor_dict(), tensors)
    assert coordinator.broadcast_object_list([rank, "x"], src=1) == [1, "x"]
    assert coordinator.is_last_rank == (rank == 1) and coordinator.next_rank == 1 - rank
    assert ParallelConfig.has_unfinished_dp(coordinator.cpu_group, rank == 1)
    assert ParallelConfig.sync_kv_cache_memory_size(coordinator.cpu_group, 5 + rank) == 5
    coordinator.barrier()
    coordinator.destroy()

    listener, port = meeting_place(store, rank, "port")
    pg = pgsdk.vllm.StatelessProcessGroup.create(HOST, port, rank, size, listen_socket=listener)
    assert parallel_state.in_the_same_node_as(pg, 1) == [True, True]
    assert parallel_state._node_count(pg) == 1
    queue = MessageQueue.create_from_process_group(pg, 1024, 2)
    assert queue.broadcast_object({"from": rank}) == {"from": 0}
    communicator = PyNcclCommunicator(pg, "cpu")  # With no NCCL, it stops once it has the ranks.
    assert (communicator.rank, communicator.world_size) == (rank, size)
    unique = ncclUniqueId()
    unique.internal[5] = 9 + rank
    assert pg.broadcast_obj(unique, src=0).internal[5] == 9
    pg.barrier()


def test_vllms_own_group_code_runs_on_pgsdk():
    launch(their_code, 2, timeout=500)


def test_the_benchmark_runs():
    benchmark = ROOT / "benchmarks" / "objects.py"
    out = output_of(sys.executable, benchmark, "--trials", "2", timeout=500)
    assert len(re.findall(r"^\S.* [\d.]+x", out, re.M)) == 4 and re.search("10x: (met|MISSED)", out)
