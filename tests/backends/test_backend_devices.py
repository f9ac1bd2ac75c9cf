"""Dispatch by device. Meta tensors stand in for a second device, and a toy device for streams."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.harness import assert_works, fails, group

import pgsdk
from pgsdk import _build
from pgsdk.testing import launch

HERE = Path(__file__).parent
GPUS = torch.cuda.device_count()


class Logging(pgsdk.Backend):
    on_device = True

    def __init__(self, context):
        super().__init__(context)
        self.log = context.options["log"]
        self.log.append(("made", context.device, context.rank, context.size))

    def allreduce(self, tensor, op):
        self.log.append(("allreduce", tensor.device.type, tuple(tensor.shape), op))

    def close(self):
        self.log.append("closed")


def with_meta(store, rank, size, log, name="g", **options):
    backend = {"cpu": "native", " META ": Logging}
    options["backend"] = {"log": log}
    return group(store, rank, size, name, backend=backend, options=options)


@pytest.mark.parametrize("check", [True, False])
def test_each_device_has_its_backend_made_on_first_use_under_one_sequence_number(check):
    def main(store, rank, size):
        log, meta = [], torch.empty(2, 3, device="meta")
        with with_meta(store, rank, size, log, check=check) as pg:
            assert_works(pg)
            pg.barrier().wait()
            assert log == []
            works = [pg.allreduce(tensor, "max") for tensor in (meta, torch.ones(1), meta.t())]
            for work in works:
                assert isinstance(work, pgsdk.Work) and work.wait()
            assert works[0].result()[0] is meta
            assert pg._get_sequence_number_for_group() == 5
            assert log == [("made", "meta", rank, 2), *[("allreduce", "meta", (6,), "max")] * 2]
            assert {device.type for device in pg._device_types} == {"cpu", "meta"}

            with fails(pgsdk.UsageError, "one device", '"cpu"', '"meta"'):
                pg.allreduce([torch.ones(1), meta])
            with fails(pgsdk.UsageError, "one device"):
                pg.allgather(torch.empty(12), meta)
            with fails(pgsdk.UsageError, "overlaps"):
                pg.allreduce([meta, meta[0]])
            with fails(pgsdk.UsageError, "root is 2"):
                pg.broadcast(meta, 2)
            assert_works(pg)
        assert log[-1] == "closed"
        with fails(pgsdk.ClosedError):
            pg.allreduce(meta)

    launch(main, 2, threads=True)


def test_ranks_that_differ_in_device_or_in_their_count_of_unchecked_calls_get_a_mismatch():
    def main(store, rank, size):
        with with_meta(store, rank, size, []) as pg, fails(pgsdk.MismatchError, "meta float32[3]"):
            pg.allreduce(torch.ones(3, device=["cpu", "meta"][rank])).wait()
        with with_meta(store, rank, size, [], "unchecked", check=False) as pg:
            for _ in range(1 + rank):
                pg.allreduce(torch.ones(3, device="meta")).wait()
            with fails(pgsdk.MismatchError):
                pg.allreduce(torch.ones(3)).wait()

    launch(main, 2, threads=True)


def test_a_device_with_no_backend_is_refused_and_the_group_goes_on():
    def main(store, rank, size):
        with group(store, rank, size, backend={"meta": Logging}) as pg:
            with fails(pgsdk.UsageError, '"cpu"', 'only for "meta"'):
                pg.allreduce(torch.ones(1))
            with fails(pgsdk.UsageError, 'only for "meta"'):
                pg.allreduce([torch.ones(1)], dist.AllreduceOptions())
            pg.barrier().wait()
            assert pg.allgather_object(rank).result() == [0, 1]
            with pg.split(0) as half:
                assert half.size() == 2

    launch(main, 2, threads=True)


@pytest.mark.slow
def test_streams_and_events_on_a_toy_device(tmp_path):
    library, libraries = tmp_path / "toy.so", Path(torch.__file__).parent / "lib"
    flags = [*_build.compile_flags(), *_build.include_flags(), "-O0", "-fvisibility=default"]
    links = ["-shared", f"-L{libraries}", "-lc10", "-ltorch_cpu"]
    subprocess.run(["c++", *flags, HERE / "toy_device.cpp", *links, "-o", library], check=True)
    command = [sys.executable, "-m", "pytest", "-q", HERE / "on_toy_device.py"]
    subprocess.run(command, env={**os.environ, "TOY_DEVICE": str(library)}, check=True)


def _follows_cuda_streams(store, rank, size, backend):
    device = torch.device("cuda", rank % GPUS)
    torch.cuda.set_device(device)
    with group(store, rank, size, backend={"cpu": "native", "cuda": backend}) as pg:
        for _ in range(3):
            with torch.cuda.stream(torch.cuda.Stream()):
                tensor = torch.zeros(1 << 20, device=device)
                torch.cuda._sleep(100_000_000)
                tensor += 1
                pg.allreduce(tensor).wait()
                assert (tensor * 2).unique().tolist() == [2 * size]
        model = torch.nn.Linear(2, 1, bias=False).to(device)
        ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=pg)
        ddp(torch.full((1, 2), float(rank), device=device)).sum().backward()
        assert model.weight.grad.tolist() == [[0.5, 0.5]]
        pg.agree(True).wait()
        if rank == 0:
            stuck = pg.allreduce(tensor)
            pg.abort()
            with fails(pgsdk.AbortedError):
                stuck.wait(60)
        pg.reconfigure(store.prefix("again"), 1 - rank, size)
        pg.allreduce(tensor.fill_(1)).wait()
        assert tensor.unique().tolist() == [size]


@pytest.mark.parametrize(("backend", "gpus"), [("native", 1), ("nccl", 2)])
def test_cuda_streams_ddp_abort_and_reconfigure(backend, gpus):
    if gpus > GPUS:
        pytest.skip(f"needs {gpus} CUDA GPUs")
    launch(_follows_cuda_streams, 2, args=(backend,))
