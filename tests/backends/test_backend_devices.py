"""Dispatch by device. Meta tensors stand in for a second device, and a toy device for streams."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.harness import assert_works, fails, group, output_of

import pgsdk
from pgsdk._cli.doctor import gpus
from pgsdk.testing import launch

HERE = Path(__file__).parent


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
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("tests", ["on_toy_device.py", "on_toy_nccl.py", "on_toy_doctor.py"])
def test_on_a_toy_device(tests):
    output_of(sys.executable, "-m", "pytest", "-q", HERE / tests, timeout=1700)


def _fails_on_the_last_rank(store, rank, size, *_):
    raise pgsdk.Error("the cause.") if rank == size - 1 else pgsdk.AbortedError("its effect.")


def test_the_doctor_reports_a_failures_cause_and_not_its_effect_on_peers(monkeypatch):
    monkeypatch.setattr(gpus, "_main", _fails_on_the_last_rank)
    with pytest.raises(pgsdk.Error, match=r"^results: the cause\.$"):
        gpus.run_check("results", gpus.setup_for("native", [torch.device("meta")]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("check", gpus.CHECKS)
@pytest.mark.parametrize("backend", ["nccl", "native"])
def test_the_doctors_checks_on_cuda(backend, check):
    setup = gpus.setup_for(backend, gpus.find_devices())
    if need := gpus.unmet_need(check, setup):
        pytest.skip(f"needs {need}")
    assert "passed" in gpus.run_check(check, setup)
