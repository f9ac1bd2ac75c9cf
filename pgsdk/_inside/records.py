"""A rank's status, as csrc/core/status.cpp writes it. It may come from a peer or a file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pgsdk._fields import Malformed, checked, checked_list, checked_ranks, load_json
from pgsdk._native import MAX_RANKS, STATUS_VERSION
from pgsdk._text import printable

_ERRORS = (
    "UsageError",
    "MismatchError",
    "PeerError",
    "DeadlineError",
    "AbortedError",
    "ClosedError",
)
_COUNTS = range(1 << 64)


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
    issued: int  # collectives of this epoch
    closed: bool
    failure: str | None
    now: float
    wall: float  # the time of day at `now`
    awaited: list[int]
    stats: Stats
    records: list[Record]


def read_status(data: bytes) -> Status:
    return parse_status(load_json(data.decode(errors="replace").encode()))


def parse_status(fields: Any) -> Status:
    get = checked(fields, dict).get
    if (version := _count(get("version"))) != STATUS_VERSION:
        raise Malformed(f"it has format version {version}, and this pgsdk reads {STATUS_VERSION}")
    size = checked(get("size"), int, range(1, MAX_RANKS + 1))
    waited = tuple(map(_seconds, checked_list(get("waited"))))
    failure = get("failure")
    return Status(
        group=_text(get("group")),
        identity=_text(get("identity")),
        rank=checked(get("rank"), int, range(size)),
        size=size,
        epoch=_count(get("epoch")),
        issued=_count(get("issued")),
        closed=bool(_count(get("closed"))),
        failure=None if failure is None else _lines(checked(failure, str)),
        now=_seconds(get("now")),
        wall=_seconds(get("wall")),
        awaited=checked_ranks(get("awaited")),
        stats=Stats(_totals(get("totals")), _count(get("pending")), waited),
        records=[parse_record(each) for each in checked(get("records"), list)],
    )


def parse_record(fields: Any) -> Record:
    get = checked(fields, dict).get
    return Record(
        name=_text(get("name")),
        sequence=_count(get("sequence")) if "sequence" in fields else None,
        epoch=_count(get("epoch")),
        dtype=_text(get("dtype")) if "dtype" in fields else None,
        shape=tuple(map(_count, checked_list(get("shape")))) if "shape" in fields else None,
        bytes=_count(get("bytes")),
        peer=_count(get("peer")) if "peer" in fields else None,
        tag=_count(get("tag")) if "tag" in fields else None,
        start=_seconds(get("start")),
        end=_seconds(get("end")) if "end" in fields else None,
        error=_error(get("cause")) if "cause" in fields else None,
    )


def _totals(entries: Any) -> dict[str, Totals]:
    totals: dict[str, Totals] = {}
    for entry in checked_list(entries):
        get = checked(entry, dict).get
        name = _text(get("name"))
        earlier = totals.get(name, Totals())
        totals[name] = Totals(
            earlier.succeeded + _count(get("succeeded")),
            earlier.failed + _count(get("failed")),
            earlier.bytes + _count(get("bytes")),
            earlier.seconds + _seconds(get("time")),
        )
    return totals


def _count(value: Any) -> int:
    return checked(value, int, _COUNTS)  # type: ignore[no-any-return]


def _seconds(nanoseconds: Any) -> float:
    return _count(nanoseconds) / 1e9


def _text(value: Any) -> str:
    return printable(checked(value, str))


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")[:20]))


def _error(cause: Any) -> str:
    return _ERRORS[_count(cause)] if _count(cause) < len(_ERRORS) else "Error"
