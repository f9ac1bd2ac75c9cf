"""Reads a process's rank, its job's size and its store from the variables of its launcher."""

import atexit
import contextlib
import os
import re
import socket
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pgsdk._common.deadline import Deadline, Timeout
from pgsdk._common.errors import DeadlineError, StoreError, UsageError
from pgsdk._common.limits import explain, shortage
from pgsdk._rendezvous.addresses import is_elsewhere
from pgsdk._rendezvous.restarts import SupervisedStore
from pgsdk._settings import from_environment
from pgsdk.stores import FileStore, Store, TCPStore, open_store
from pgsdk.stores._connection import is_literal
from pgsdk.stores._introspect import server_port
from pgsdk.stores._tcp_server import listens_on
from pgsdk.stores._url import parse

# The variables of rank and size. A launcher that runs inside another's job comes before it.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
# Together these tell one job from the next on a store that outlives both. torchrun's count of
# restarts is not among them, as each host keeps its own.
_RUN_NAMES = {
    "RANK": ("TORCHELASTIC_RUN_ID",),
    "OMPI_COMM_WORLD_RANK": ("PMIX_NAMESPACE",),
    "PMI_RANK": (),
    "SLURM_PROCID": ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
}
_DEFAULT_PORT = 29500
_NAME_TRIAL_SECONDS = 1.0
_SLURM_PORTS = range(20000, 29000)
# Slurm numbers a batch script, and salloc's shell, from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class _JobStore(TCPStore):
    """A store whose server `init_process_group` can share, if it comes later with this port."""

    _shared_with_torch = True

    def __repr__(self) -> str:
        return super().__repr__().replace(type(self).__name__, TCPStore.__name__, 1)


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    run: str
    url: str | None = None
    server: tuple[str, int] | None = None
    file: Path | None = None

    def open_store(self, prefix: str, timeout: Timeout) -> Store:
        try:
            store = self._serve_or_connect(timeout)
        except (StoreError, DeadlineError) as error:
            if self.file is None and not shortage(error):
                setting = "PGSDK_STORE" if self.url else "MASTER_ADDR and MASTER_PORT"
                error.args = (f"{error} To meet elsewhere, set {setting}.",)
            raise
        except OSError as error:
            raise StoreError(f"from_env could not open its store: {explain(error)}") from error
        store = store.prefix(self.run).prefix(prefix)
        # torchrun's default name says nothing of the job, so on a shared store it may be another's.
        named = from_environment("TORCHELASTIC_RUN_ID") not in (None, "none")
        return SupervisedStore(store) if named and self.url else as_launched(store)

    def _serve_or_connect(self, timeout: Timeout) -> Store:
        port = self._port_to_serve(timeout)
        if port is None:
            return self._open(False, timeout)
        if self.server is not None and is_elsewhere(self.server[0], Deadline(timeout)):
            return _serve_behind(*self.server, timeout)
        return _serve(port, lambda: self._open(True, timeout)) or self._open(False, timeout)

    def _port_to_serve(self, timeout: Timeout) -> int | None:
        """Rank 0 serves the store, unless torchrun's agent does, or a URL names another host."""
        port = self.server[1] if self.server else None
        if self.rank == 0 and self.url is not None and (url := parse(self.url)).scheme == "tcp":
            port = None if is_elsewhere(url.host, Deadline(timeout)) else url.port
        return port if self.rank == 0 and port != _agent_port() else None

    def _open(self, serves: bool, timeout: Timeout) -> Store:
        if self.url is not None:
            return open_store(self.url, is_server=serves, timeout=timeout)
        if self.server is not None:
            return _JobStore(*self.server, is_server=serves, timeout=timeout)
        assert self.file is not None
        return FileStore(self.file, timeout=timeout)


def _serve(port: int, start_server: Callable[[], Store]) -> Store | None:
    """Returns None if an earlier group of this process, ours or torch's, already serves `port`."""
    if listens_on(port):
        return None
    try:
        store = start_server()
    except StoreError:
        if listens_on(port):  # Another thread was faster.
            return None
        raise
    atexit.register(store.close)  # Later groups need it, whenever this one ends.
    return store


def _serve_behind(host: str, port: int, timeout: Timeout) -> Store:
    """Rank 0's store, where MASTER_ADDR is not an address of its own.

    That address may be forwarded to this host, or another host may serve the store. Like torch,
    this covers both: it serves on all addresses, and connects to MASTER_ADDR like any other rank.
    """
    everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    _serve(port, lambda: _JobStore(everywhere, port, is_server=True, timeout=timeout))
    if is_literal(host.strip("[]")):
        return _JobStore(host, port, timeout=timeout)
    # A name, such as that of a Kubernetes service, may lead here from all hosts but this one.
    with contextlib.suppress(StoreError, DeadlineError):
        _JobStore(host, port, timeout=_NAME_TRIAL_SECONDS).close()
        return _JobStore(host, port, timeout=timeout)
    return _JobStore("127.0.0.1", port, timeout=timeout)


def as_launched(store: Store) -> Store:
    """Marks the prefix of a group that each run of the job makes anew, if under torchrun."""
    port = _agent_port()
    return SupervisedStore(store) if port is not None and port == server_port(store) else store


def _agent_port() -> int | None:
    """Where torchrun's agent serves a store, which outlives the workers."""
    agent = (from_environment("TORCHELASTIC_USE_AGENT_STORE") or "").lower() in ("true", "1")
    return _number("MASTER_PORT", _DEFAULT_PORT) if agent else None


def find_launch() -> Launch:
    for rank_name, size_name in _RANK_VARIABLES:
        if from_environment(rank_name) and from_environment(size_name):
            break
    else:
        pairs = "; ".join(f"{rank} and {size}" for rank, size in _RANK_VARIABLES)
        raise UsageError(
            f"from_env found no launcher. Start with torchrun, mpirun or srun, or set: {pairs}."
        )
    rank, size = _number(rank_name), _number(size_name)
    # With --mpi=pmi2, srun sets MPICH's variables beside its own.
    if rank_name == "PMI_RANK" and size == _number("SLURM_STEP_NUM_TASKS", 0):
        rank_name = "SLURM_PROCID"
    slurm = rank_name == "SLURM_PROCID"
    if slurm and rank == 0 and size > 1 and _lacks_srun():
        raise UsageError(
            f"Slurm has allocated {size} tasks, but this process was not started by srun, so no "
            "other will come. Put srun before its command, or ask for one task."
        )
    run = "-".join(["pgsdk", *filter(None, map(from_environment, _RUN_NAMES[rank_name]))])
    if url := from_environment("PGSDK_STORE"):
        return Launch(rank, size, run, url=url)
    nodes = from_environment("SLURM_STEP_NODELIST") or from_environment("SLURM_JOB_NODELIST")
    host = from_environment("MASTER_ADDR") or (_first_node(nodes) if slurm and nodes else None)
    if host:
        port = _SLURM_PORTS[zlib.crc32(run.encode()) % len(_SLURM_PORTS)] if slurm else None
        return Launch(rank, size, run, server=(host, _number("MASTER_PORT", port or _DEFAULT_PORT)))
    # Open MPI gives each job a private folder, and removes it afterwards.
    folder = from_environment("PMIX_SERVER_TMPDIR")
    if folder and os.path.isdir(folder) and _number("OMPI_COMM_WORLD_LOCAL_SIZE", 0) == size:
        return Launch(rank, size, run, file=Path(folder, "pgsdk-store"))
    raise UsageError(
        "from_env does not know where the ranks should meet. Set MASTER_ADDR to rank 0's host, "
        "or PGSDK_STORE to a store's URL."
    )


def _lacks_srun() -> bool:
    """A batch script has the variables of a first task, but none of a step."""
    if from_environment("SLURM_STEP_ID") or from_environment("SLURM_STEP_NUM_TASKS"):
        return _number("SLURM_STEP_ID", 0) >= _FIRST_SPECIAL_STEP
    # A container may be handed only a task's rank and size, and where to meet.
    told = any(map(from_environment, ("MASTER_ADDR", "MASTER_PORT", "PGSDK_STORE")))
    return not told or from_environment("SLURMD_NODENAME") is not None


def _number(name: str, default: int | None = None) -> int:
    text = from_environment(name)
    if text is None and default is not None:
        return default
    if text is None or not re.fullmatch(r"\+?[0-9]{1,10}", text):
        raise UsageError(f"{name} must be a whole number, not {text!r}.")
    return int(text)


def _first_node(nodes: str) -> str:
    """The first host of a Slurm list such as `rack[1-2]node[007-010,3],login`."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodes).split(",")[0].strip()
