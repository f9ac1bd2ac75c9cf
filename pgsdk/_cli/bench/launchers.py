"""Finds Open MPI, MPICH and oneCCL, and says how each starts the workers."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from pgsdk._cli.bench.plan import Plan

# Each MPI's wheel has files of the same names, so all but Open MPI need a prefix of their own.
PREFIXES = {name: Path(sys.prefix, name) for name in ("mpich", "oneccl")}
HOW_TO_INSTALL = {
    "openmpi": "it or mpi4py is missing; install pgsdk's 'bench' extra",
    "mpich": "it or mpi4py is missing; install pgsdk's 'bench' extra, "
    f"then `pip install --prefix {PREFIXES['mpich']} mpich`",
    "oneccl": f"it is missing; `pip install --prefix {PREFIXES['oneccl']} oneccl-devel==2021.15.2`",
}
_HYDRA = "mpiexec.hydra"
_ON_LOOPBACK = ("-localhost", "127.0.0.1", "-hosts", "127.0.0.1")
_LAUNCHERS = {
    "openmpi": ("mpirun", r"\(Open MPI\) (\S+)"),
    "mpich": (_HYDRA, r"HYDRA build details:\s+Version:\s+(\S+)"),
}


class Launcher(NamedTuple):
    path: Path
    version: str


@functools.cache
def find(name: str) -> Launcher | None:
    """This environment's launcher of that MPI, or else one on PATH, if mpi4py can use it."""
    if name == "oneccl":
        found = metadata.distributions(name="oneccl-devel", path=[_packages_in(PREFIXES[name])])
        return next(
            (Launcher(PREFIXES[name] / "bin" / _HYDRA, each.version) for each in found), None
        )
    if not all(map(importlib.util.find_spec, ("mpi4py", "numpy"))):
        return None
    program, banner = _LAUNCHERS[name]
    for folder in (
        str(PREFIXES["mpich"] / "bin"),
        sysconfig.get_path("scripts"),
        *os.get_exec_path(),
    ):
        path = shutil.which(program, path=folder)
        if path is None or (name == "mpich" and not _mpich_library(Path(path)).exists()):
            continue
        said = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=60)
        if match := re.search(banner, said.stdout):
            return Launcher(Path(path), match[1])
    return None


def command(plan: Plan) -> tuple[list[str], dict[str, str]]:
    """What goes before a worker's command line, and into its environment."""
    launcher = find(plan.launcher)
    assert launcher is not None
    commands = {"openmpi": _open_mpi, "mpich": _mpich, "oneccl": _intel_mpi}
    words, variables = commands[str(plan.launcher)](launcher.path, plan)
    # This spares MPI the locks that it would take for callers on many threads.
    return words, {"MPI4PY_RC_THREADS": "0"} | variables


def _open_mpi(path: Path, plan: Plan) -> tuple[list[str], dict[str, str]]:
    settings = {
        "pml": "ob1",
        "btl": "self,tcp" if plan.transport == "tcp" else "self,sm",
        "btl_tcp_if_include": "lo",
        # A rank that spins on a shared core keeps its peer waiting for a whole time slice.
        "mpi_yield_when_idle": str(int(plan.oversubscribed)),
    }
    words = [str(path), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    words += ["--host", f"localhost:{plan.ranks}", "-n", str(plan.ranks)]
    for name, value in settings.items():
        words += ["--mca", name, value]
    return words, {}


def _mpich(path: Path, plan: Plan) -> tuple[list[str], dict[str, str]]:
    variables = {
        "MPI4PY_LIBMPI": str(_mpich_library(path)),
        "UCX_TLS": "self,sm",
        "MPIR_CVAR_CH4_CMA_ENABLE": "1",  # One copy for large messages, as Open MPI makes.
    }
    if plan.oversubscribed:
        # MPICH yields as it lets go of its lock, which it has only when set up for threads.
        variables |= {"MPI4PY_RC_THREADS": "1", "MPIR_CVAR_POLLS_BEFORE_YIELD": "1"}
    return [str(path), "-launcher", "fork", *_ON_LOOPBACK, "-n", str(plan.ranks)], variables


def _intel_mpi(path: Path, plan: Plan) -> tuple[list[str], dict[str, str]]:
    prefix = PREFIXES["oneccl"]
    libraries = filter(None, [str(prefix / "lib"), os.environ.get("LD_LIBRARY_PATH")])
    variables = {
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "I_MPI_ROOT": str(prefix),
        "I_MPI_FABRICS": "shm",
        "I_MPI_PIN": "0",
        "I_MPI_THREAD_YIELD": "2" if plan.oversubscribed else "0",
        "CCL_ROOT": str(prefix),
        "CCL_KVS_IFACE": "lo",
        # Its worker thread needs a core of its own for each rank.
        "CCL_WORKER_OFFLOAD": str(int(2 * plan.ranks <= len(plan.cpus))),
    }
    return [str(path), "-bootstrap", "fork", *_ON_LOOPBACK, "-n", str(plan.ranks)], variables


def _packages_in(prefix: Path) -> str:
    return sysconfig.get_path("purelib", "posix_prefix", {"base": str(prefix)})


def _mpich_library(launcher: Path) -> Path:
    return launcher.parent.parent / "lib" / "libmpi.so.12"
