"""What the command asks its workers to measure, and what they send back."""

from dataclasses import dataclass
from typing import TypedDict

OPS = (
    "allreduce",
    "broadcast",
    "reduce",
    "allgather",
    "reduce_scatter",
    "gather",
    "scatter",
    "alltoall",
    "barrier",
    "sendrecv",
)
MPI_DTYPES = ("float32", "float64", "int32", "int64")
DTYPES = (*MPI_DTYPES, "float16", "bfloat16")
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
# Every rank adds at least 1, and bfloat16 counts exactly only up to 256.
MAX_RANKS = 128


@dataclass(frozen=True)
class Plan:
    """The work of one set of worker processes."""

    ranks: int
    ops: list[str]
    sizes: list[int]
    dtype: str
    transport: str
    peers: list[str]
    seconds: float
    cpus: list[int]


class Timing(TypedDict):
    median_us: float
    p99_us: float
    calls: int


class Row(TypedDict):
    op: str
    ranks: int
    bytes: int
    timings: dict[str, Timing]


def library_names(peers: list[str]) -> list[str]:
    """The table's columns. `mpi-nb` is MPI's nonblocking call plus its wait."""
    return ["pgsdk", *peers, *(["mpi-nb"] if "mpi" in peers else [])]


def format_size(size: int) -> str:
    unit = next(name for name in reversed(UNITS) if size % UNITS[name] == 0) if size else "B"
    return f"{size // UNITS[unit]} {unit}"
