"""The doctor's checks of GPUs, on the toy device. test_backend_devices.py runs these in their own
process."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import toy_device.installed  # noqa: F401
from support.commands import command
from support.harness import background, fails

import pgsdk
from pgsdk._cli.doctor import gpus, torch_private

pytestmark = pytest.mark.timeout(900)
TWO = gpus.setup_for("nccl", [torch.device("toy", 0), torch.device("toy", 1)])
real_main = gpus._main


def main_with_fault(*args):
    """A rank imports this module to run it, and so has the toy device."""
    FAULTS.get(os.environ.get("TOY_FAULT"), lambda: None)()
    real_main(*args)


@pytest.fixture(autouse=True)
def on_the_toy_device(monkeypatch):
    monkeypatch.setattr(gpus, "_main", main_with_fault)


def doctor(monkeypatch, devices):
    monkeypatch.setenv("TOY_DEVICES", str(devices))
    code, text = command("doctor")
    lines = [(line[:12].strip(), line[12:]) for line in text.splitlines()]
    return code, text, lambda label: [rest for each, rest in lines if each == label]


def test_with_several_gpus_everything_is_checked(monkeypatch):
    code, text, lines = doctor(monkeypatch, 3)
    assert code == 0 and lines("gpus") == ["toy:0, toy:1, toy:2"], text
    assert lines("nccl") == [f"{name}: passed on 3 ranks" for name in gpus.CHECKS]
    assert lines("native") == [f"{name}: passed on 2 ranks" for name in gpus.CHECKS]
    assert lines("not checked") == ["GPUs on other hosts"]


def test_with_one_gpu_it_says_what_it_could_not_check(monkeypatch):
    code, text, lines = doctor(monkeypatch, 1)
    assert (code, len(lines("nccl")), len(lines("native"))) == (0, 7, 8), text
    assert lines("not checked") == [
        "nccl between ranks, which needs two GPUs",
        "nccl, own GPU only, which needs two GPUs",
        "nccl, killed peer, which needs two GPUs",
        "native, own GPU only, which needs two GPUs",
        "GPUs on other hosts",
    ]


def test_a_wrong_result_fails_the_command(monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "results")
    code, text, lines = doctor(monkeypatch, 2)
    assert code == 1, text
    assert lines("nccl") == lines("native") == ["FAILED: results: broadcast gave a wrong result."]
    assert "the rest of nccl, which needs right results" in lines("not checked")


def replace(method, wrapper, owner=pgsdk.ProcessGroup):
    """A fault: `owner.method` calls `wrapper(original, ...)`."""

    def install():
        original = getattr(owner, method)
        setattr(owner, method, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return install


def reading_too_early(original, pg, tensor):
    with torch.Stream():
        return original(pg, tensor)


def keeping_tensors(original, pg, *tensors):
    vars(pg)["kept"] = tensors
    return original(pg, *tensors)


def freeing_early(original, pg, output, input):
    input.zero_()  # The next tensor in its memory would do this.
    return original(pg, output, input)


def on_a_new_thread(original, pg):
    background(torch.empty, 1, device="toy").result()
    return original(pg)


def not_waiting(original, pg, *args):
    return mock.Mock(wraps=original(pg, *args), synchronize=lambda: None)


def without_sync(original, ddp, *args):
    with ddp.no_sync():
        return original(ddp, *args)


def with_summed_gradients():
    from torch.distributed import fsdp

    def shard(original, module, **kwargs):
        original(module, **kwargs).set_gradient_divide_factor(1)

    replace("fully_shard", shard, fsdp)()


def with_long_kernels(fault):
    """The fault shows only while the stream is busy, however slow this machine is."""

    def install():
        replace("keep_busy", lambda busy, device, n: busy(device, 4 * n), torch_private)()
        fault()

    return install


def never_raising(original, work, *args):
    with contextlib.suppress(pgsdk.Error):
        original(work, *args)


FAULTS = {
    "results": replace("broadcast", lambda original, pg, tensor, root: original(pg, tensor, 0)),
    "sends": replace("sendrecv", lambda original, pg, sent, *rest: original(pg, -sent, *rest)),
    "early read": with_long_kernels(replace("allreduce", reading_too_early)),
    "no wait": with_long_kernels(replace("allreduce", not_waiting)),
    "freed early": replace("reduce_scatter", freeing_early),
    "kept": replace("reduce_scatter", keeping_tensors),
    "device 0": replace("barrier", on_a_new_thread),
    "deaf": replace("wait", never_raising, pgsdk.Work),
    "unsynced": replace("forward", without_sync, torch.nn.parallel.DistributedDataParallel),
    "summed": with_summed_gradients,
}


@pytest.mark.parametrize(
    ("check", "fault", "words"),
    [
        ("sends", "sends", "sendrecv gave a wrong result"),
        ("stream order", "early read", "an allreduce, after wait(), gave a wrong result"),
        ("stream order", "no wait", "an allreduce, after synchronize(), gave a wrong result"),
        ("memory release", "freed early", "whose input was dropped gave a wrong result"),
        ("memory release", "kept", "bytes of input were still allocated"),
        ("own GPU only", "device 0", "the rank on toy:1 has used ['toy:0', 'toy:1']"),
        ("abort", "deaf", "a pending allreduce did not raise AbortedError"),
        ("killed peer", "deaf", "a pending allreduce did not raise PeerError"),
        ("DDP", "unsynced", "training gave a wrong result"),
        ("FSDP2", "summed", "training gave a wrong result"),
    ],
)
def test_each_check_can_fail(check, fault, words, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", fault)
    with fails(pgsdk.Error, words, within=300):
        gpus.run_check(check, TWO)
