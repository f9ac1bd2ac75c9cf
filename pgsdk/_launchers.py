"""Reads a process's rank, its job's size and a place to meet from what its launcher set."""

import atexit
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

from pgsdk._deadline import Timeout
from pgsdk._errors import StoreError, UsageError
from pgsdk._settings import from_environment
from pgsdk.stores import FileStore, Store, TCPStore, open_store

# The variables of rank and size. A launcher that runs inside another's job comes before it.
_PLACES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
# Together these tell one run from the next on a store that outlives both.
_RUN_NAMES = {
    "RANK": ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    "OMPI_COMM_WORLD_RANK": ("PMIX_NAMESPACE",),
    "PMI_RANK": (),
    "SLURM_PROCID": ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
}
_DEFAULT_PORT = 29500
_SLURM_PORTS = range(20000, 29000)


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    run: str
    url: str | None = None
    server: tuple[str, int] | None = None
    file: Path | None = None

    def open_store(self, timeout: Timeout) -> Store:
        # torchrun's agent serves the store at MASTER_ADDR; otherwise that falls to rank 0.
        agent = (from_environment("TORCHELASTIC_USE_AGENT_STORE") or "").lower() in ("true", "1")
        serves = self.rank == 0 and not agent
        if self.url is not None:
            serves = self.rank == 0 and self.url.lower().startswith("tcp:")
        try:
            store = self._open(serves, timeout)
        except StoreError:
            if not serves:
                raise
            # An earlier group of this process, ours or torch's, may be serving that port.
            return self._open(False, timeout).prefix(self.run)
        if serves:
            atexit.register(store.close)  # Later groups need it, whenever this one ends.
        return store.prefix(self.run)

    def _open(self, serves: bool, timeout: Timeout) -> Store:
        if self.url is not None:
            return open_store(self.url, is_server=serves, timeout=timeout)
        if self.server is not None:
            return TCPStore(*self.server, is_server=serves, timeout=timeout)
        assert self.file is not None
        return FileStore(self.file, timeout=timeout)


def find_launch() -> Launch:
    for rank_name, size_name in _PLACES:
        if from_environment(rank_name) and from_environment(size_name):
            break
    else:
        pairs = "; ".join(f"{rank} and {size}" for rank, size in _PLACES)
        raise UsageError(
            f"from_env found no launcher. Start with torchrun, mpirun or srun, or set: {pairs}."
        )
    rank, size = _number(rank_name), _number(size_name)
    run = "-".join(["pgsdk", *filter(None, map(from_environment, _RUN_NAMES[rank_name]))])
    if url := from_environment("PGSDK_STORE"):
        return Launch(rank, size, run, url=url)
    slurm = rank_name == "SLURM_PROCID"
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


def _number(name: str, default: int | None = None) -> int:
    text = from_environment(name)
    if text is None and default is not None:
        return default
    if text is None or not re.fullmatch(r"\+?[0-9]{1,9}", text):
        raise UsageError(f"{name} must be a whole number, not {text!r}.")
    return int(text)


def _first_node(nodes: str) -> str:
    """The first host of a Slurm list such as `rack[1-2]node[007-010,3],login`."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodes).split(",")[0].strip()
