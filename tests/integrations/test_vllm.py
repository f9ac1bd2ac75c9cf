"""pgsdk.vllm, with no vLLM installed."""

from fractions import Fraction

import pytest
import torch
from stateless_script import HOST, expected, meeting_place, script
from support.harness import background, fails, listeners
from support.store_servers import reserved_port

import pgsdk
from pgsdk.testing import launch
from pgsdk.vllm import (
    StatelessProcessGroup,
    stateless_destroy_torch_distributed_process_group,
    stateless_init_torch_distributed_process_group,
)


def test_the_script_that_the_real_vllm_runs_too():
    assert launch(script, 3, args=("pgsdk.vllm",)) == [expected(rank) for rank in range(3)]


def pair(**settings):
    store = pgsdk.MemoryStore()
    made = [background(StatelessProcessGroup, rank, 2, store, **settings) for rank in range(2)]
    return [future.result() for future in made]


def test_other_classes_need_consent(monkeypatch):
    for settings, insecure, allowed in [
        ({}, "0", False),
        ({}, " 1 ", True),
        ({"allow_pickle": True}, "", True),
        ({"allow_pickle": [Fraction]}, "", True),
    ]:
        monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", insecure)
        sender, receiver = pair(**settings)
        sender.send_obj(Fraction(1, 3), 1)
        if allowed:
            assert receiver.recv_obj(0) == Fraction(1, 3)
        else:
            with fails(pgsdk.UsageError, "fractions.Fraction", "allow_pickle"):
                receiver.recv_obj(0)
        sender.send_obj("text", 1)
        with fails(pgsdk.UsageError, "expected a tensor from rank 0"):
            receiver.recv(torch.ones(1), 0)
        sender.close()
        with fails(pgsdk.PeerError, ranks=[0]):
            receiver.broadcast_obj(None, 0)
        receiver.close()


def host_leaves_early(store, rank, size):
    listener, port = meeting_place(store, rank, "port")
    pg = StatelessProcessGroup.create(HOST, port, rank, size, listen_socket=listener)
    if rank == 0:
        pg.broadcast_obj("last words", 0)
        pg.close()
        return store.set("left", "")
    store.wait(["left"])
    pg.send_obj(pg.broadcast_obj(None, 0), 3 - rank)
    assert pg.recv_obj(3 - rank) == "last words"
    pg.close()


def test_the_others_go_on_when_the_stores_host_has_left():
    launch(host_leaves_early, 3, threads=True)


@pytest.fixture
def port():
    with reserved_port() as reserved:
        yield reserved


def test_destroying_frees_the_port_and_the_name(port):
    kept = []
    for _ in range(2):
        kept.append(stateless_init_torch_distributed_process_group(HOST, port, 0, 1, "gloo", "dp"))
        assert (HOST, port) in listeners() and kept[-1].group_name == "dp"
        with fails(pgsdk.UsageError, "has the name 'dp'"):
            stateless_init_torch_distributed_process_group(HOST, 0, 0, 1, "gloo", "dp")
        stateless_destroy_torch_distributed_process_group(kept[-1])
        assert (HOST, port) not in listeners()
    with fails(pgsdk.UsageError, "no-such"):
        stateless_init_torch_distributed_process_group(HOST, port, 0, 1, "no-such")
    assert (HOST, port) not in listeners()


def test_a_with_block_frees_the_port_and_the_name_too(port):
    kept = []
    for _ in range(2):
        with stateless_init_torch_distributed_process_group(HOST, port, 0, 1, "gloo", "ep") as pg:
            kept.append(pg)
            assert (HOST, port) in listeners()
        assert (HOST, port) not in listeners()
