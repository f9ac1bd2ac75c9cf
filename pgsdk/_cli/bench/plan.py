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

MPIS = ("openmpi", "mpich")
# These have only an allreduce, and run only when asked for.
OPTIONAL_PEERS = ("deepspeed", "oneccl")
PEERS = ("gloo", *MPIS, *OPTIONAL_PEERS)
# Each of these brings an MPI, whose launcher must start the workers.
LAUNCHED = (*MPIS, "oneccl")
# "mpi" stands for whichever of the two is faster in a row.
TITLES = {
    "pgsdk": "pgsdk",
    "gloo": "Gloo",
    "openmpi": "Open MPI",
    "mpich": "MPICH",
    "mpi": "MPI",
    "deepspeed": "DeepSpeed",
    "oneccl": "oneCCL",
}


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
    tensors: str = "plain"
    calls: str = "plain"

    @property
    def oversubscribed(self) -> bool:
        return self.ranks > len(self.cpus)

    @property
    def launcher(self) -> str | None:
        return next((peer for peer in self.peers if peer in LAUNCHED), None)


class Timing(TypedDict):
    median_us: float
    p99_us: float
    calls: int
    form: str  # The fastest way to call a library that has several.


class Row(TypedDict):
    op: str
    ranks: int
    bytes: int
    timings: dict[str, Timing]
    ratios: dict[str, float]  # Each peer's median over pgsdk's in the same processes.


def format_size(size: int) -> str:
    unit = next(name for name in reversed(UNITS) if size % UNITS[name] == 0) if size else "B"
    return f"{size // UNITS[unit]} {unit}"
