"""A trace file: one rank's records, and the ids of its group and its clock."""

import contextlib
import os
import re
import socket
import threading
from dataclasses import dataclass
from pathlib import Path

from pgsdk._common.errors import UsageError
from pgsdk._common.fields import Fields, Malformed, dump_json, load_json
from pgsdk._common.limits import shortage
from pgsdk._common.text import past_limit, printable
from pgsdk._native import MAX_RANKS
from pgsdk._trace.records import Status, parse_status

TRACE_VERSION = 1
MAX_TRACE_BYTES = 256 << 20
SUFFIX = ".pgsdk.json"
_MARK = "pgsdk_trace"


@dataclass(frozen=True)
class Origin:
    """The group and the rank that a trace came from."""

    group: str
    identity: str  # All ranks of a group have the same one, and no other group has it.
    first_rank: int  # The rank that it had before any shrink.

    def file_name(self) -> str:
        group = re.sub(r"[^A-Za-z0-9_=]+", "-", self.group).strip("-")[-100:]
        return f"{group}-{self.identity[:12]}-rank{self.first_rank}{SUFFIX}"


@dataclass(frozen=True)
class Trace:
    origin: Origin
    process: str
    clock: str  # Processes that share a monotonic clock have the same id.
    status: Status


def write_trace(target: str | os.PathLike[str], origin: Origin, status: bytes) -> Path:
    path = Path(target).expanduser()
    if path.is_dir() or os.fspath(target).endswith("/"):
        path /= origin.file_name()
    head = {
        _MARK: TRACE_VERSION,
        "first_rank": origin.first_rank,
        "process": f"pid {os.getpid()} on {socket.gethostname()}",
        "clock": _clock(),
    }
    # The status is JSON already, and may be megabytes of it.
    write_atomically(path, b'%s,"status":%s}\n' % (dump_json(head)[:-1], status))
    return path


def write_atomically(path: Path, data: bytes) -> None:
    """Writes `path` so that a reader sees the old file or the new, even if the writer is killed."""
    real = Path(os.path.realpath(path))  # A symlink, such as /dev/stdout, must not be replaced.
    partial = real.parent / f".pgsdk-{os.getpid()}-{threading.get_native_id()}"
    try:
        if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
            path.write_bytes(data)
            return
        real.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(real)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        cause = f"{error.strerror}. {shortage(error) or ''}".rstrip()
        raise UsageError(f"cannot write {printable(path)}: {cause}") from None


def read_trace(path: Path) -> Trace:
    try:
        if (size := path.stat().st_size) > MAX_TRACE_BYTES:
            raise UsageError(past_limit(printable(path), size, MAX_TRACE_BYTES))
        fields = Fields(load_json(path.read_bytes().decode("utf-8-sig", "replace")))
        if _MARK not in fields:
            raise Malformed("it was not written by save_trace")
        if (version := fields.count(_MARK)) != TRACE_VERSION:
            raise Malformed(
                f"it has format version {version}, and this pgsdk reads {TRACE_VERSION}"
            )
        status = parse_status(fields.child("status"))
        origin = Origin(status.group, status.identity, fields.count("first_rank", range(MAX_RANKS)))
        return Trace(origin, fields.text("process"), fields.text("clock"), status)
    except OSError as error:
        raise UsageError(f"cannot read {printable(path)}: {error.strerror}.") from None
    except Malformed as error:
        raise UsageError(f"{printable(path)} is not a readable trace: {error}.") from None


def _clock() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        boot = socket.gethostname()
    with contextlib.suppress(OSError):  # A container may have a time namespace.
        return f"{boot} {os.readlink('/proc/self/ns/time')}"
    return boot
