"""Decides which checks the GPUs at hand allow, and runs each in processes of its own."""

import signal
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import pgsdk
from pgsdk._cli.doctor import faults, resources, results, training
from pgsdk._cli.doctor.rank import TIMEOUT, Rank, Setup
from pgsdk._common.errors import AbortedError, Error, PeerError

# It prints the line that the function gives, and returns False if that raised.
_Report = Callable[[str, Callable[[], str]], bool]

CHECKS: dict[str, Callable[[Rank], None]] = {
    "results": results.collectives,
    "sends": results.transfers,
    "stream order": resources.stream_order,
    "memory release": resources.memory_release,
    "own GPU only": resources.contexts,
    "abort": faults.abort,
    "killed peer": faults.killed_peer,
    "DDP": training.ddp,
    "FSDP2": training.fsdp2,
}


def check_all(report: _Report) -> bool:
    def note(label: str, text: str) -> None:
        report(label, lambda: text)

    if not (devices := find_devices()):
        note("gpus", "none found, so nothing was checked on one")
        return True
    note("gpus", ", ".join(map(str, devices)))
    passed, unchecked = True, []
    for backend in ("nccl", "native"):
        if backend == "nccl" and not _has_nccl(devices[0]):
            unchecked.append("nccl, which this torch does not have for them")
            continue
        setup = setup_for(backend, devices)
        if len(setup.devices) == 1:
            unchecked.append(f"{backend} between ranks, which needs two GPUs")
        for name in CHECKS:
            if need := unmet_need(name, setup):
                unchecked.append(f"{backend}, {name}, which needs {need}")
            elif not report(backend, partial(run_check, name, setup)):
                passed = False
                if name == "results":  # Each of the others might take its whole timeout.
                    unchecked.append(f"the rest of {backend}, which needs right results")
                    break
    for text in (*unchecked, "GPUs on other hosts"):
        note("not checked", text)
    return passed


def find_devices() -> list[torch.device]:
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None:
        return []
    count = torch.get_device_module(found).device_count()
    return [torch.device(found.type, index) for index in range(count)]


def _has_nccl(device: torch.device) -> bool:
    from pgsdk._backends.specs import parse_backend  # It loads the core.

    served = [spec.device for spec in parse_backend("nccl") if spec.name == "nccl"]
    return dist.is_nccl_available() and device.type in served


def setup_for(backend: str, devices: list[torch.device]) -> Setup:
    """NCCL needs a GPU for each rank. Two ranks that go through host memory may share one."""
    return Setup(backend, tuple(devices) if backend == "nccl" else (devices[0], devices[-1]))


def unmet_need(name: str, setup: Setup) -> str | None:
    if name == "killed peer" and len(setup.devices) < 2:
        return "two GPUs"
    return "two GPUs" if name == "own GPU only" and len({*setup.devices}) < 2 else None


def run_check(name: str, setup: Setup) -> str:
    size = len(setup.devices)
    ends = pgsdk.testing.launch(_main, size, args=(name, setup), timeout=2 * TIMEOUT, check=False)
    if name == "killed peer" and f"exit code {-signal.SIGKILL}" in str(ends[-1]):
        ends.pop()
    if failures := [each for each in ends if isinstance(each, Error)]:
        raise Error(f"{name}: {_causes(failures)}")
    return f"{name}: passed on {size} rank{'s' * (size > 1)}"


def _causes(failures: list[Error]) -> str:
    """A rank's failure makes its peers fail too, so their errors are left out."""
    causes = [each for each in failures if not isinstance(each.__cause__, PeerError | AbortedError)]
    # Only what is unexpected needs its traceback.
    shown = [each.__cause__ if type(each.__cause__) is Error else each for each in causes]
    return "\n".join(dict.fromkeys(map(str, shown or failures)))


def _main(store: "pgsdk.Store", index: int, size: int, name: str, setup: Setup) -> None:
    rank = Rank(store, index, setup)
    rank.runtime.set_device(rank.device)
    CHECKS[name](rank)
