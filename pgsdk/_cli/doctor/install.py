"""Describes the install. Each function gives one line of the report, or raises `Error`."""

import os
import platform
import shlex
import subprocess
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

import pgsdk
from _pgsdk_hooks.torch_private import is_gloo_replaced
from pgsdk import _build
from pgsdk._common.errors import Error
from pgsdk._common.text import printable

_COMPILER_SECONDS = 60


def package() -> str:
    try:
        version = metadata.version("pgsdk-torch")
    except metadata.PackageNotFoundError:
        version = "not installed,"
    return f"{version} in {Path(pgsdk.__file__).parent}"


def python() -> str:
    cores = len(os.sched_getaffinity(0))
    return f"{platform.python_version()} on {platform.platform()}, with {cores} cores"


def torch_build() -> str:
    gpus = f"{torch.cuda.device_count()} GPUs" if torch.version.cuda else "built without CUDA"
    return f"{torch.__version__} ({torch.version.git_version[:10]}), {gpus}"


def compiler() -> str:
    command = _build.find_compiler()
    try:
        output = subprocess.run(
            [*command, "--version"], capture_output=True, timeout=_COMPILER_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise Error(f"{shlex.join(command)} does not run: {error}") from None
    version = output.decode(errors="replace").partition("\n")[0]
    return f"{shlex.join(command)}: {printable(version)}"


def cache() -> str:
    root = _build.cache_root()
    nearest = next(folder for folder in (root, *root.parents) if os.path.exists(folder))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    access = "writable" if writable else "not writable (PGSDK_CACHE_DIR moves it)"
    built = "built" if _build.find_extension() else "not built yet"
    return f"{root}, {access}; the core for this torch is {built}"


def core() -> str:
    from pgsdk import _native  # noqa: F401

    return str(_build.built_extension())


def vectors() -> str:
    from pgsdk._native import instruction_set

    found = instruction_set()
    return "NEON" if found == "baseline" and platform.machine() == "aarch64" else found


def backends() -> str:
    others = {"gloo": dist.is_gloo_available(), "nccl": dist.is_nccl_available()}
    return ", ".join(["native", *(name for name, there in others.items() if there)])


def gloo_switch() -> str:
    from pgsdk._settings import checked_switch

    if not checked_switch("PGSDK_REPLACE_GLOO", default=False):
        return "torch's own; PGSDK_REPLACE_GLOO=1 replaces it"
    if not is_gloo_replaced():
        raise Error(
            "PGSDK_REPLACE_GLOO is on, but torch did not call pgsdk's entry point. Install pgsdk "
            "with pip, and leave TORCH_DEVICE_BACKEND_AUTOLOAD unset."
        )
    return "replaced by pgsdk, as PGSDK_REPLACE_GLOO asks"
