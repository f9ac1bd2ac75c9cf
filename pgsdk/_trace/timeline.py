"""Merges traces into one timeline, in the Trace Event format that Perfetto opens."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pgsdk._trace.file import Origin, Trace
from pgsdk._trace.records import Record

TIMELINE_VERSION = 1

# Maps a collective (group, epoch, sequence) to its latest start and earliest end over some ranks.
_Spans = dict[tuple[str, int, int], tuple[float, float]]


def merge(traces: Sequence[Trace]) -> dict[str, Any]:
    """Each group is a process of the timeline, and each of its ranks one or more threads."""
    offsets = _clock_offsets(traces)
    starts = (r.start + offsets[t.clock] for t in traces for r in t.status.records)
    zero = min(starts, default=0.0)
    ranks: dict[Origin, list[Trace]] = defaultdict(list)
    for trace in sorted(traces, key=lambda t: (t.origin.group, t.origin.first_rank, t.status.now)):
        ranks[trace.origin].append(trace)
    events: list[dict[str, Any]] = []
    processes: dict[str, int] = {}
    thread = len(ranks)  # A thread with a process's number would be taken for its main thread.
    for origin, saved in ranks.items():
        if origin.identity not in processes:
            processes[origin.identity] = len(processes) + 1
            events.append(_name("process", f'group "{origin.group}"', len(processes), 0))
        latest, process = saved[-1], processes[origin.identity]
        shift = offsets[latest.clock] - zero
        # A rank may have saved its records many times.
        records = {(r.start, r.name): r for trace in saved for r in trace.status.records}
        for row in _rows(records.values()):
            thread += 1
            label = f"rank {origin.first_rank} ({latest.process})"
            events.append(_name("thread", label, process, thread))
            place = {"pid": process, "tid": thread}
            events += (_slice(record, latest.status.now, shift) | place for record in row)
    return {
        "traceEvents": events,
        "displayTimeUnit": "ns",
        "metadata": {"pgsdk_timeline": TIMELINE_VERSION},
    }


def _name(kind: str, name: str, pid: int, tid: int) -> dict[str, Any]:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def _slice(record: Record, saved_at: float, shift: float) -> dict[str, Any]:
    details = {"call": str(record), "state": record.state, "bytes": record.bytes}
    details |= {"sequence": record.sequence, "epoch": record.epoch, "error": record.error}
    seconds = max(0.0, (saved_at if record.end is None else record.end) - record.start)
    return {
        "ph": "X",
        "cat": "pgsdk",
        "name": record.name if record.state == "done" else f"{record.name} ({record.state})",
        "ts": round((record.start + shift) * 1e6, 3),
        "dur": round(seconds * 1e6, 3),
        "args": {key: value for key, value in details.items() if value is not None},
    }


def _rows(records: Iterable[Record]) -> list[list[Record]]:
    """Spreads a rank's operations over rows, because the slices of one row must not overlap."""
    rows: list[list[Record]] = []
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for record in sorted(records, key=lambda record: record.start):
        while busy and busy[0][0] < record.start - 2e-9:  # Rounding must not make two overlap.
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(rows))
            rows.append([])
        index = heapq.heappop(free)
        rows[index].append(record)
        heapq.heappush(busy, (math.inf if record.end is None else record.end, index))
    return rows


def _clock_offsets(traces: Sequence[Trace]) -> dict[str, float]:
    """The offset that converts each monotonic clock to the clock of the first trace.

    The time of day gives an estimate. But no collective ends before every rank has begun it, which
    bounds the offset from both sides. An estimate outside those bounds is replaced.
    """
    to_wall = {t.clock: t.status.wall - t.status.now for t in traces}
    spans: dict[str, _Spans] = {clock: {} for clock in to_wall}
    for trace in traces:
        _add_spans(spans[trace.clock], trace)
    offsets: dict[str, float] = {}
    placed: _Spans = {}
    while spans:
        clock = next((c for c in spans if not placed.keys().isdisjoint(spans[c])), None)
        clock = next(iter(spans)) if clock is None else clock
        own = spans.pop(clock)
        shared = own.keys() & placed.keys()
        low = max((placed[key][0] - own[key][1] for key in shared), default=-math.inf)
        high = min((placed[key][1] - own[key][0] for key in shared), default=math.inf)
        # Clock drift, or a backend whose calls are not checked, can make the bounds cross.
        low, high = sorted((low, high))
        offset = to_wall[clock] - to_wall[traces[0].clock]
        if not low <= offset <= high:
            middle = (low + high) / 2
            offset = middle if math.isfinite(middle) else min(max(offset, low), high)
        offsets[clock] = offset
        for key, (start, end) in own.items():
            _narrow(placed, key, start + offset, end + offset)
    return offsets


def _add_spans(spans: _Spans, trace: Trace) -> None:
    for record in trace.status.records:
        if record.sequence is not None:
            end = math.inf if record.end is None or record.error else record.end
            _narrow(
                spans, (trace.origin.identity, record.epoch, record.sequence), record.start, end
            )


def _narrow(spans: _Spans, key: tuple[str, int, int], start: float, end: float) -> None:
    known = spans.get(key, (start, end))
    spans[key] = max(start, known[0]), min(end, known[1])
