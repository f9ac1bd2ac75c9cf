"""A rank's status, as csrc/core/trace/status.cpp writes it. It may come from a peer or a file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pgsdk._common.fields import Fields, Malformed, load_json
from pgsdk._common.text import printable
from pgsdk._native import MAX_RANKS, STATUS_VERSION

_ERRORS = (
    "UsageError",
    "MismatchError",
    "PeerError",
    "DeadlineError",
    "AbortedError",
    "ClosedError",
)


@dataclass(frozen=True)
class Record:
    """One operation of one rank. Times are those of `time.monotonic()`.

    `sequence` numbers the collectives from 0, alike on all ranks, and starts again with each
    `epoch`, that is, each shrink. `dtype` and `shape` are of the first tensor, and `bytes` of all
    inputs or all outputs, whichever are more. A send or a recv has a `peer` and a `tag`. `error`
    names the class of the error that it failed with.
    """

    name: str
    sequence: int | None
    epoch: int
    dtype: str | None
    shape: tuple[int, ...] | None
    bytes: int
    peer: int | None
    tag: int | None
    start: float
    end: float | None
    error: str | None

    @property
    def state(self) -> Literal["pending", "done", "failed"]:
        """Whether the operation had ended, and how, when this record was taken."""
        return "pending" if self.end is None else "failed" if self.error else "done"

    def __str__(self) -> str:
        words = [] if self.shape is None else [f"{self.dtype}{list(self.shape)}"]
        if self.peer is not None:
            words.append(f"{'dst' if self.name.startswith('send') else 'src'}={self.peer}")
        if self.tag is not None:
            words.append(f"tag={self.tag}")
        return f"{self.name}({', '.join(words)})"


@dataclass(frozen=True)
class Totals:
    """Operations that have ended. `bytes` counts those that succeeded, and `seconds` adds up the
    time from each call to its end."""

    succeeded: int = 0
    failed: int = 0
    bytes: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Stats:
    """What one rank has done in a group.

    `operations` has the totals by name, such as "allreduce", and `pending` counts the rest.
    `waited[rank]` is how many seconds its operations have spent waiting for that peer.
    """

    operations: Mapping[str, Totals]
    pending: int
    waited: tuple[float, ...]


@dataclass(frozen=True)
class Status:
    group: str
    identity: str
    rank: int
    size: int
    epoch: int
    issued: int  # The number of collectives that were issued in this epoch.
    closed: bool
    failure: str | None
    now: float
    wall: float  # The time of day at the monotonic time `now`.
    awaited: list[int]  # The peers that this rank is waiting for.
    stats: Stats
    records: list[Record]
    blocking: list[Record]  # The pending ones that the program waits for, polls or has a future of.
    root_ranks: Sequence[int]  # Each member's rank in the group that had the rendezvous.
    job_ranks: Sequence[int]


def read_status(data: bytes) -> Status:
    return parse_status(Fields(load_json(data.decode(errors="replace"))))


def read_record(text: str) -> Record:
    return _record(Fields(load_json(text)))


def parse_status(fields: Fields) -> Status:
    if (version := fields.count("version")) != STATUS_VERSION:
        raise Malformed(f"it has format version {version}, and this pgsdk reads {STATUS_VERSION}")
    size = fields.count("size", range(1, MAX_RANKS + 1))
    waited = tuple(map(_seconds, fields.counts("waited")))
    entries = list(fields.children("records", limit=None))
    records = list(map(_record, entries))
    return Status(
        group=fields.text("group"),
        identity=fields.text("identity"),
        rank=fields.count("rank", range(size)),
        size=size,
        epoch=fields.count("epoch"),
        issued=fields.count("issued"),
        closed=bool(fields.count("closed")),
        failure=_lines(fields.get("failure", str)) if fields.has_value("failure") else None,
        now=_seconds(fields.count("now")),
        wall=_seconds(fields.count("wall")),
        awaited=fields.ranks("awaited"),
        stats=Stats(_totals(fields.children("totals")), fields.count("pending"), waited),
        records=records,
        blocking=[r for r, entry in zip(records, entries, strict=True) if "awaited" in entry],
        root_ranks=_by_rank(fields, "root_ranks", size),
        job_ranks=_by_rank(fields, "job_ranks", size),
    )


def _by_rank(fields: Fields, key: str, size: int) -> Sequence[int]:
    """A closed group's status lacks these lists, as does one from an older pgsdk."""
    numbers = fields.counts(key) if key in fields else range(size)
    if len(numbers) != size:
        raise Malformed(f"{key} has {len(numbers)} items, but the group has {size} ranks")
    return numbers


def _record(fields: Fields) -> Record:
    return Record(
        name=fields.text("name"),
        sequence=fields.count("sequence") if "sequence" in fields else None,
        epoch=fields.count("epoch"),
        dtype=fields.text("dtype") if "dtype" in fields else None,
        shape=tuple(fields.counts("shape")) if "shape" in fields else None,
        bytes=fields.count("bytes"),
        peer=fields.count("peer") if "peer" in fields else None,
        tag=fields.count("tag") if "tag" in fields else None,
        start=_seconds(fields.count("start")),
        end=_seconds(fields.count("end")) if "end" in fields else None,
        error=_error(fields.count("cause")) if "cause" in fields else None,
    )


def _totals(entries: Iterable[Fields]) -> dict[str, Totals]:
    totals: dict[str, Totals] = {}
    for entry in entries:
        name = entry.text("name")
        earlier = totals.get(name, Totals())
        totals[name] = Totals(
            earlier.succeeded + entry.count("succeeded"),
            earlier.failed + entry.count("failed"),
            earlier.bytes + entry.count("bytes"),
            earlier.seconds + _seconds(entry.count("time")),
        )
    return totals


def _seconds(nanoseconds: int) -> float:
    return nanoseconds / 1e9


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")[:30]))


def _error(cause: int) -> str:
    return _ERRORS[cause] if cause < len(_ERRORS) else "Error"
