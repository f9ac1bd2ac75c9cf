"""Tests of streams and events, on the toy device. It changes torch for good, so
test_backend_devices.py runs these in a process of their own."""

import threading

import pytest
import torch
from support.harness import fails, group
from support.toy_backends import Rendezvous
from toy_device.installed import hold_stream, toy

import pgsdk
from pgsdk.testing import BackendConformance, launch


class OnStreams(Rendezvous):
    """Its sends and recvs are kernels, which hold up their stream until they meet."""

    on_device = True

    def queue(self, method, tensor, peer):
        memory = toy.peek(tensor)

        def kernel():
            try:
                method(memory, peer)
            except RuntimeError:
                assert self.aborted

        toy.launch(tensor.device, kernel)

    def send(self, tensor, dst):
        self.queue(super().send, tensor, dst)

    def recv(self, tensor, src):
        self.queue(super().recv, tensor, src)

    def broadcast(self, tensor, root):
        self.context.options.get("threads", []).append(threading.current_thread())
        return NotImplemented


class OnToyDevice(BackendConformance):
    device, sizes, large = "toy", (3,), 10000

    def device_of(self, rank):
        return torch.device("toy", rank)


class TestStagedOnNative(OnToyDevice):
    backend = "native"


class TestStagedOnGloo(OnToyDevice):
    backend = "gloo"


class TestAPlugInOnStreams(OnToyDevice):
    backend = OnStreams


class TestNccl(OnToyDevice):
    backend = "nccl"


def toy_group(store, rank, size, backend, **options):
    return group(store, rank, size, backend={"cpu": "native", "toy": backend}, options=options)


@pytest.mark.parametrize("backend", ["native", OnStreams])
def test_a_call_returns_at_once_and_sees_what_its_stream_writes_first(backend):
    def main(store, rank, size):
        device = torch.device("toy", rank)
        with toy_group(store, rank, size, backend) as pg:
            tensor, ones = torch.zeros(4).to(device), torch.ones(4).to(device)
            released = hold_stream(device)
            tensor.copy_(ones)
            work = pg.allreduce(tensor)
            pg.allreduce(torch.ones(1)).wait()  # The CPU's collectives are not held up.
            assert not work.is_completed()
            released.set()
            work.wait()
            assert tensor.cpu().tolist() == [2] * 4

    launch(main, 2, threads=True)


def test_unchecked_calls_launch_on_the_callers_thread_and_wait_only_orders_the_stream():
    def main(store, rank, size):
        device, threads = torch.device("toy", rank), []
        backend = {"cpu": "native", "toy": OnStreams}
        options = {"check": False, "backend": {"threads": threads}}
        with group(store, rank, size, backend=backend, options=options) as pg:
            tensor = torch.full((4,), rank).to(device)
            pg.broadcast(torch.zeros(1).to(device), 0).wait(60)
            released = hold_stream(device)
            work = pg.broadcast(tensor, 1)
            assert threads[-1] is threading.current_thread()
            work.wait()
            (result,) = work.get_future().wait()
            assert not work.is_completed() and toy.peek(tensor).tolist() == [rank] * 4
            barrier = pg.barrier()
            assert not barrier.is_completed()
            released.set()
            assert result.cpu().tolist() == [1] * 4
            barrier.wait()
            assert work.is_completed() and pg._get_sequence_number_for_group() == 3

            # Both send first, as in batch_isend_irecv.
            for _ in range(3):
                got = torch.zeros(4).to(device)
                mine = torch.full((4,), 5.0 + rank).to(device)
                for each in [pg.send(mine, 1 - rank), pg.recv(got, 1 - rank)]:
                    each.wait()
                assert got.cpu().tolist() == [6 - rank] * 4
            with fails(pgsdk.UsageError, "any rank"):
                pg.recv(got)

            pg.agree(True).wait()
            if rank == 0:  # Only an abort of the backend can free this stream.
                stuck = pg.broadcast(tensor, 1, timeout=0.2)
                stuck.wait()
                tensor.cpu()
                with fails(pgsdk.DeadlineError, "broadcast(toy int64[4]"):
                    stuck.wait()
            pg.agree(True).wait()

    launch(main, 2, threads=True)


@pytest.mark.parametrize("present", [False, True])
def test_an_objects_tensors_arrive_on_the_device_if_the_receiver_has_it(present, monkeypatch):
    monkeypatch.setattr(torch.toy, "is_available", lambda: present)

    def main(store, rank, size):
        tensor = torch.arange(4.0).view(2, 2).to("toy")
        with group(store, rank, size) as pg:
            got = pg.allgather_object([tensor, tensor.t(), tensor[:, 1]]).result()[1 - rank]
        assert [each.cpu().tolist() for each in got] == [[[0, 1], [2, 3]], [[0, 2], [1, 3]], [1, 3]]
        assert got[0].data_ptr() == got[1].data_ptr()
        assert {each.device.type for each in got} == {"toy" if present else "cpu"}

    launch(main, 2, threads=True)
