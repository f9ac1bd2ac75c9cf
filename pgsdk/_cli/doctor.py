"""`python -m pgsdk doctor`."""

import argparse
import os
import platform
import shlex
import subprocess
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

import pgsdk
from _pgsdk_hooks.torch_private import is_gloo_replaced
from pgsdk import _build
from pgsdk._cli import AddParser, add_command
from pgsdk._common.errors import Error
from pgsdk._common.text import printable

_CHECK_SECONDS = 60
# This fills several chunks of any transport.
_CHECK_ELEMENTS = 1 << 20


def add_parser(add: AddParser) -> None:
    add_command(add, "doctor", "report on this install, and try it on two ranks", run)


def run(args: argparse.Namespace) -> None:
    def report(label: str, find: Callable[[], str]) -> bool:
        try:
            text, passed = find(), True
        except Error as error:
            text, passed = f"FAILED: {error}", False
        print(f"{label:<12}{text}", flush=True)
        return passed

    report("pgsdk", _package)
    report("python", _python)
    report("torch", _torch)
    # A core that is built already needs neither of these two.
    report("compiler", _compiler)
    report("build cache", _cache)
    if not report("core", lambda: str(_load_core())):
        raise Error("the core is missing, so no group can be made.")
    report("vectors", _vectors)
    report("backends", _backends)
    checks = [report("gloo", _gloo_switch)]
    checks += [
        report("shm", lambda: _self_check("auto")),
        report("tcp", lambda: _self_check("tcp")),
    ]
    if not all(checks):
        raise Error("the self-check failed.")


def _package() -> str:
    try:
        version = metadata.version("pgsdk-torch")
    except metadata.PackageNotFoundError:
        version = "not installed,"
    return f"{version} in {Path(pgsdk.__file__).parent}"


def _python() -> str:
    cores = len(os.sched_getaffinity(0))
    return f"{platform.python_version()} on {platform.platform()}, with {cores} cores"


def _torch() -> str:
    gpus = f"{torch.cuda.device_count()} GPUs" if torch.version.cuda else "built without CUDA"
    return f"{torch.__version__} ({torch.version.git_version[:10]}), {gpus}"


def _compiler() -> str:
    command = _build.find_compiler()
    try:
        output = subprocess.run(
            [*command, "--version"], capture_output=True, timeout=_CHECK_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise Error(f"{shlex.join(command)} does not run: {error}") from None
    version = output.decode(errors="replace").partition("\n")[0]
    return f"{shlex.join(command)}: {printable(version)}"


def _cache() -> str:
    root = _build.cache_root()
    nearest = next(folder for folder in (root, *root.parents) if os.path.exists(folder))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    access = "writable" if writable else "not writable (PGSDK_CACHE_DIR moves it)"
    built = "built" if _build.find_extension() else "not built yet"
    return f"{root}, {access}; the core for this torch is {built}"


def _load_core() -> Path:
    from pgsdk import _native  # noqa: F401

    return _build.built_extension()


def _vectors() -> str:
    from pgsdk._native import instruction_set

    found = instruction_set()
    return "NEON" if found == "baseline" and platform.machine() == "aarch64" else found


def _backends() -> str:
    others = {"gloo": dist.is_gloo_available(), "nccl": dist.is_nccl_available()}
    return ", ".join(["native", *(name for name, there in others.items() if there)])


def _gloo_switch() -> str:
    from pgsdk._settings import checked_switch

    if not checked_switch("PGSDK_REPLACE_GLOO", default=False):
        return "torch's own; PGSDK_REPLACE_GLOO=1 replaces it"
    if not is_gloo_replaced():
        raise Error(
            "PGSDK_REPLACE_GLOO is on, but torch did not call pgsdk's entry point. Install pgsdk "
            "with pip, and leave TORCH_DEVICE_BACKEND_AUTOLOAD unset."
        )
    return "replaced by pgsdk, as PGSDK_REPLACE_GLOO asks"


def _self_check(transport: str) -> str:
    options = {"transport": transport, "host": "127.0.0.1"}
    shared = pgsdk.testing.run(_exercise, 2, timeout=_CHECK_SECONDS, options=options)
    if transport == "auto" and not all(shared):
        return "not usable here, so ranks on this host fall back to TCP"
    return "usable: two processes reduced, gathered and sent the right values"


def _exercise(pg: "pgsdk.ProcessGroup") -> bool:
    """Checks three operations, and returns whether the group used shared memory."""
    rank, terms = pg.rank(), torch.arange(_CHECK_ELEMENTS, dtype=torch.float32)
    total, ranks, message = terms * (rank + 1), torch.empty(2), torch.tensor([7 * rank])
    pg.allreduce(total).wait()
    pg.allgather(ranks, torch.tensor([float(rank)])).wait()
    (pg.send(message, 0) if rank else pg.recv(message, 1)).wait()
    if not (total.equal(3 * terms) and ranks.tolist() == [0, 1] and message.item() == 7):
        raise Error("an operation gave a wrong result.")
    shared = "memfd:pgsdk " in Path("/proc/self/maps").read_text()
    pg.barrier().wait()
    return shared
