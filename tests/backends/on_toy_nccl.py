"""The backend "nccl", on the toy device. test_backend_devices.py runs these in a new process."""

import contextlib
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.harness import (
    TIMEOUT,
    background,
    die,
    fails,
    group,
    interrupted,
    launch_with_deaths,
    meet,
    until,
)
from torch import nn
from toy_device.installed import hold_stream, toy

import pgsdk
from pgsdk.testing import launch


def toy_group(store, rank, size, backend="nccl", name="g", timeout=TIMEOUT, **options):
    torch.toy.set_device(rank)
    backends = {"cpu": "native", "toy": backend}
    return group(store, rank, size, name, timeout, backend=backends, options=options)


def full(value, length=4, dtype=torch.float32):
    return torch.full((length,), value, dtype=dtype).to("toy")


def count(pg):
    pg.allreduce(tensor := full(1)).wait(TIMEOUT)
    assert tensor.tolist() == [pg.size()] * 4


def on_threads(size, backend="nccl", **options):
    """Makes a test of a function that takes a group, whose backend has been made."""

    def decorate(body):
        def main(store, rank, size):
            with toy_group(store, rank, size, backend, **options) as pg:
                count(pg)
                body(pg)

        return lambda: launch(main, size, threads=True) and None

    return decorate


def batch(pg, *operations):
    ops = [dist.P2POp(op, tensor, group=pg, group_peer=peer) for op, tensor, peer in operations]
    return dist.batch_isend_irecv(ops)


def wait_all(works):
    for work in works:
        work.wait()


@contextlib.contextmanager
def held_stream():
    released = hold_stream(torch.device("toy"))
    try:
        yield
    finally:
        released.set()


# Sends and receives.


@on_threads(3)
def test_a_batch_is_one_group_of_nccls_and_may_send_to_its_own_rank(pg):
    got, ranks = [full(-1) for _ in range(3)], range(3)
    sends = [(dist.isend, full(10 * pg.rank() + to), to) for to in ranks]
    toy.take_calls()
    wait_all(batch(pg, *sends, *((dist.irecv, got[each], each) for each in ranks)))
    assert toy.take_calls() == ["group"]
    assert [each[0].item() for each in got] == [10 * each + pg.rank() for each in ranks]
    with fails(pgsdk.UsageError, "cannot send to itself"):
        pg.send(got[0], pg.rank())


@on_threads(3)
def test_a_batch_may_receive_twice_into_one_tensor(pg):
    scratch, others = full(0), [each for each in range(3) if each != pg.rank()]
    sends = [(dist.isend, full(7), each) for each in others]
    wait_all(batch(pg, *sends, *((dist.irecv, scratch, each) for each in others)))
    assert scratch.tolist() == [7] * 4


@on_threads(3)
def test_a_batch_waits_for_its_peers_in_any_order(pg):
    got = full(-1)
    if pg.rank() == 0:
        wait_all(batch(pg, (dist.isend, full(0), 1), (dist.irecv, got, 2)))
    elif pg.rank() == 1:
        wait_all(batch(pg, (dist.irecv, full(-1), 2)) + batch(pg, (dist.irecv, got, 0)))
    else:
        wait_all(batch(pg, (dist.isend, got.fill_(2), 0)) + batch(pg, (dist.isend, got, 1)))
    assert got[0].item() == [2, 0, 2][pg.rank()]


@pytest.mark.parametrize("size", [2, 4])
def test_sendrecv_goes_around_a_ring(size):
    def main(store, rank, size):
        with toy_group(store, rank, size) as pg:
            sent, got = full(rank), full(-1)
            call = pg.prepare(pg.sendrecv, sent, (rank + 1) % size, got, (rank - 1) % size)
            for step in range(1, 4):
                call.run()
                assert sent.copy_(got)[0].item() == (rank - step) % size

    launch(main, size, threads=True)


def test_sendrecv_matches_plain_calls_and_they_need_no_third_rank():
    def main(store, rank, size):
        with toy_group(store, rank, size) as pg:
            got = full(-1)
            if rank == 0:
                pg.send(full(0), 1).wait()
            elif rank == 1:
                pg.sendrecv(full(1), 2, got, 0).wait()
            elif rank == 2:
                pg.recv(got, 1).wait()
            assert got[0].item() == [-1, 0, 1, -1][rank]
            pg.agree(True).wait()

    launch(main, 4, threads=True)


@on_threads(2)
def test_sends_that_block_each_other_end_at_the_deadline_with_advice(pg):
    peer = 1 - pg.rank()
    pg.sendrecv(full(1), peer, full(0), peer).wait(TIMEOUT)
    pg.agree(True).wait()
    with fails(pgsdk.DeadlineError, "call sendrecv"):
        pg.send(full(1), peer, timeout=0.5)
        pg.recv(full(0), peer).wait(TIMEOUT)
    torch.toy.synchronize()


@on_threads(2)
def test_a_wait_inside_a_batch_starts_what_it_has_held_back(pg):
    pg._start_coalescing(torch.device("toy"))
    tensor = full(pg.rank())
    (pg.recv if pg.rank() else pg.send)(tensor, 1 - pg.rank()).wait()
    assert tensor.tolist() == [0] * 4
    assert pg._end_coalescing(torch.device("toy")).wait()


@on_threads(3)
def test_what_nccl_can_do_is_passed_on_and_the_rest_is_composed_in_groups(pg):
    own, pieces = pg.rank(), [full(1, 2 * each) for each in range(3)]
    toy.take_calls()
    pg.allgather(pieces, full(own, 2 * own)).wait()
    pg.reduce_scatter(summed := full(0, 2 * own), pieces).wait()
    pg.allreduce(some := full(own == 1, dtype=torch.bool)).wait()
    pg.allreduce(every := full(own == 1, dtype=torch.bool), "band").wait()
    pg.allreduce(mean := full(own * 1j, dtype=torch.complex64), "avg").wait()
    assert toy.take_calls() == ["allgather", "reduce_scatter", *["allreduce"] * 3]
    pg.allreduce(bits := full(1 << own, dtype=torch.int16), "bor").wait()
    assert toy.take_calls() == ["group", "group"]
    assert summed.tolist() == [3 * own] * 2 * own
    assert [each.tolist()[0] for each in (some, every, mean, bits)] == [True, False, 1j, 7]


@pytest.mark.parametrize("check", [False, True])
def test_calls_on_several_groups_launch_in_the_programs_order(check):
    def main(store, rank, size):
        with (
            toy_group(store, rank, size, name="a", check=check) as first,
            toy_group(store, rank, size, name="b", check=check) as second,
        ):
            for pg in (first, second, first):
                work = pg.allreduce(tensor := full(1))
                assert work.get_future().done(), "it has not been launched"
            assert work.wait() and tensor.tolist() == [2] * 4

    launch(main, 2, threads=True)


@on_threads(1)
def test_a_second_device_is_refused(pg):
    with fails(pgsdk.UsageError, '"toy:1"', 'used NCCL on "toy:0"'):
        pg.allreduce(torch.ones(1).to("toy:1"))
    count(pg)


# Streams and memory.


@pytest.mark.parametrize("call", ["coalesced", "send", "sendrecv"])
@pytest.mark.parametrize("way", ["future", "synchronize", "block_current_stream"])
def test_every_way_to_wait_orders_the_stream(call, way):
    def main(store, rank, size):
        with toy_group(store, rank, size) as pg:
            count(pg)
            peer, sent, got = 1 - rank, full(1), full(0)
            pg.sendrecv(sent, peer, got, peer).wait(TIMEOUT)
            with held_stream():
                if call == "coalesced":
                    pg._start_coalescing(sent.device)
                    pg.allreduce(sent)
                    if way == "future":  # A batch may span devices.
                        pg.allreduce(torch.ones(1))
                    work = pg._end_coalescing(sent.device)
                elif call == "send":
                    work = (pg.recv if rank else pg.send)(sent, peer)
                else:
                    work = pg.sendrecv(sent, peer, got, peer)
                with torch.Stream() as stream:
                    work.get_future().wait() if way == "future" else getattr(work, way)()
                    completed = []
                    toy.launch(sent.device, lambda: completed.append(work.is_completed()))
                    # A kernel that was launched later on an idle stream has had its time.
                    with torch.Stream():
                        full(0).add_(1).add_(1).tolist()
            stream.synchronize()
            assert completed == [True]

    launch(main, 2, threads=True)


@on_threads(2)
def test_a_future_does_not_wait_for_later_calls(pg):
    got = [full(0), full(0)]
    if pg.rank() == 0:
        first, second = pg.recv(got[0], 1), pg.recv(got[1], 1)
        assert first.get_future().wait()[0].tolist() == [1] * 4
        pg.agree(True).wait()
        second.wait()
    else:
        pg.send(full(1), 0).wait()
        pg.agree(True).wait()
        pg.send(full(1), 0).wait()


@pytest.mark.parametrize("backend", ["nccl", "native"])
def test_tensors_are_held_until_wait_and_no_longer(backend):
    def main(store, rank, size):
        with toy_group(store, rank, size, backend) as pg:
            count(pg)
            before = torch.toy.memory_allocated()
            output, input = full(0), full(1, 8)
            with held_stream() if backend == "nccl" else contextlib.nullcontext():
                work = pg.reduce_scatter(output, input)
                del input
                work.wait()
                assert torch.toy.memory_allocated() == before + output.nbytes
                copy = output.clone()
                del work, output
                assert torch.toy.memory_allocated() == before + copy.nbytes
            assert copy.tolist() == [2] * 4

            work = pg.reduce_scatter(copy, full(2, 8))  # Nobody waits for this one.
            until(lambda: torch.toy.memory_allocated() == before + copy.nbytes)
            assert work.result()[0].tolist() == [4] * 4

    launch(main, 2, threads=True)


@on_threads(2)
def test_a_wait_on_another_stream_does_not_free_an_input_for_its_own_stream_to_reuse(pg):
    output, input, earlier = full(0), full(1, 8), full(1)
    with torch.Stream():
        released = hold_stream(output.device)
        pg.allreduce(earlier)
    work = pg.reduce_scatter(output, input)
    del input
    with torch.Stream():
        work.wait()
    full(0, 8)
    released.set()
    assert work.result()[0].tolist() == [2] * 4


@on_threads(1)
def test_a_wait_on_the_host_queries_the_device_itself(pg):
    tensor = full(1)
    with held_stream():
        work, before = pg.allreduce(tensor), toy.event_queries()
        with fails(pgsdk.DeadlineError):
            work.wait(0.5)
    assert toy.event_queries() > before


def _uses_its_own_device(store, rank, size, backend):
    with toy_group(store, rank, size, backend) as pg:
        count(pg)
        tensor, devices = full(1), []
        with held_stream():
            future = pg.allreduce(tensor).get_future()
            future = future.then(lambda _: devices.append(torch.toy.current_device()))
        future.wait()
        pg.sendrecv(tensor, 1 - rank, full(0), 1 - rank).get_future().wait()
        # This thread has not chosen a device.
        background(lambda: pg.allreduce(tensor).wait(TIMEOUT)).result()
        devices += [each.device.index for each in pg.allgather_object(tensor).get_future().wait()]
        pg.barrier().wait()
        meet(store, "done", rank, size)
        pg.abort()
    assert devices == [rank] * 3
    assert [each for each in range(4) if toy.has_context(each)] == [rank]


@pytest.mark.parametrize("backend", ["nccl", "native"])
def test_no_thread_touches_another_device(backend):
    launch(_uses_its_own_device, 2, args=(backend,))


# Failures.


def _recovers_from_a_network_error(store, rank, size):
    with toy_group(store, rank, size) as pg:
        count(pg)
        assert os.system("printenv TORCH_NCCL_BLOCKING_WAIT") != 0
        meet(store, "summed", rank, size)
        if rank == 0:
            toy.fail_network()
        with fails(pgsdk.PeerError, "a network error", ranks=[0]):
            pg.allreduce(full(1)).wait(TIMEOUT)
        torch.toy.synchronize()
        assert pg.shrink() == [0, 1]
        count(pg)


def test_an_error_of_nccls_fails_the_group_at_once_and_the_process_lives_on():
    launch(_recovers_from_a_network_error, 2)


def _loses_a_rank_while_connecting(store, rank, size):
    with toy_group(store, rank, size) as pg:
        if rank == 2:
            toy.die_while_connecting()
        with fails(pgsdk.PeerError, "rank 2 died", ranks=[2]):
            pg.allreduce(full(1)).wait()
        assert pg.shrink() == [0, 1]
        count(pg)
    assert toy.open_communicators() == toy.unfinished_aborts() == 0


def test_a_death_while_nccl_connects_leaves_no_abort_waiting():
    launch_with_deaths(_loses_a_rank_while_connecting, 3, [2])


def _gives_up_on_a_late_peer(store, rank, size):
    with toy_group(store, rank, size) as pg:
        if rank == 0:
            with interrupted():
                pg.send(full(1), 1).wait()
            pg.abort()
            until(lambda: not backend_threads())
        meet(store, "given up", rank, size)


def backend_threads():
    names = []
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as file:
            names.append(file.read().strip())
    return names.count("pgsdk-backend")


def test_a_first_send_to_a_rank_that_never_receives_can_be_interrupted_and_leaves_no_thread():
    launch(_gives_up_on_a_late_peer, 2)


def _closes_beside_a_dying_rank(store, rank, size):
    pg = toy_group(store, rank, size)
    count(pg)
    meet(store, "summed", rank, size)
    if rank == 1:
        store.get("looked")
        die()
    closed = background(pg.close)
    # The peer may still need what this rank has sent.
    until(lambda: any(key.endswith("closing") for key in store.list_keys()))
    assert toy.open_communicators() == 1
    store.set("looked", "")
    closed.result()
    until(lambda: toy.open_communicators() == 0 and not backend_threads())


def test_closing_waits_for_a_live_peer_and_not_for_a_dead_one():
    launch_with_deaths(_closes_beside_a_dying_rank, 2, [1])


def _aborts_several_communicators(store, rank, size):
    with toy_group(store, rank, size) as pg:
        count(pg)
        peer = 1 - rank
        pg.sendrecv(full(1), peer, full(0), peer).wait(TIMEOUT)
        meet(store, "connected", rank, size)
        if rank == 0:
            pg.recv(full(0), peer)
            pg.allreduce(full(1))
            pg.abort()
            torch.toy.synchronize()
        meet(store, "freed", rank, size)
    until(lambda: toy.open_communicators() == toy.unfinished_aborts() == 0)


def test_an_abort_frees_a_device_on_which_several_communicators_are_stuck():
    launch(_aborts_several_communicators, 2)


# Training. The doctor's checks have DDP and FSDP2 under `init_process_group`.


def layers(count):
    torch.manual_seed(0)
    return [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(count)]


def rows(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(1))


def assert_same_gradients(module, reference):
    for got, expected in zip(module.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(got.grad.cpu(), expected.grad)


def _pipelines(store, rank, size, under_torch):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    if under_torch:
        torch.toy.set_device(rank)
        pgsdk.register_with_torch(backend={"cpu": "native", "toy": "nccl"})
        timeout, device = timedelta(seconds=TIMEOUT), torch.device("toy", rank)
        dist.init_process_group(
            "pgsdk", store=store, rank=rank, world_size=size, timeout=timeout, device_id=device
        )
    with dist.group.WORLD if under_torch else toy_group(store, rank, size) as pg, pg.scope():
        whole, inputs, loss = nn.Sequential(*layers(size)), rows(12), nn.functional.mse_loss
        module = layers(size)[rank].to("toy")
        stage = PipelineStage(module, rank, size, torch.device("toy", rank), group=pg)
        schedule = Schedule1F1B(stage, 6, loss_fn=loss)
        for _ in range(2):
            module.zero_grad()
            given = [inputs.to("toy")] if rank == 0 else []
            schedule.step(*given, target=-inputs.to("toy") if rank == size - 1 else None)
        loss(whole(inputs), -inputs).backward()
        assert_same_gradients(module, whole[rank])


@pytest.mark.parametrize("under_torch", [False, True])
def test_a_1f1b_pipeline(under_torch):
    launch(_pipelines, 3, args=(under_torch,))


def _trains_on_after_a_death(store, rank, size):
    def step():
        ddp.zero_grad()
        ddp(inputs[pg.rank()].to("toy")).sum().backward()
        pg.barrier().wait()

    with toy_group(store, rank, size) as pg:
        (model,), (reference,), inputs = layers(1), layers(1), rows(size)
        ddp = nn.parallel.DistributedDataParallel(model.to("toy"), process_group=pg)
        step()
        meet(store, "stepped", rank, size)
        if rank == 1:
            die()
        with pytest.raises((pgsdk.PeerError, RuntimeError), match="rank 1 died"):
            step()
        assert pg.shrink() == [0, 2]
        pg.resync(ddp)
        step()
        (reference(inputs[:2]).sum() / 2).backward()
        assert_same_gradients(model, reference)


def test_ddp_goes_on_after_a_shrink():
    launch_with_deaths(_trains_on_after_a_death, 3, [1])
