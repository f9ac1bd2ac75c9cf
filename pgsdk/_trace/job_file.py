"""What a process keeps about each of its root groups, so that `inspect --pid` can find the job.

It is a file in memory, which the kernel shows in /proc/PID/fd to the process's own user. So it can
be read while the process or the store is frozen, and it vanishes with the process. Its first line
is JSON. The second is the claim's record, and is added once the group has formed.
"""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import torch.distributed as dist

from pgsdk._common.fields import Fields, Malformed, dump_json, load_json
from pgsdk._common.text import host_port
from pgsdk._native import MemoryFile
from pgsdk._rendezvous.records import MAX_RECORD_BYTES, Claim
from pgsdk.stores import FileStore
from pgsdk.stores._introspect import prefix_name, server_host, server_port
from pgsdk.stores._store import root_of

JOB_FILE_VERSION = 1
_LABEL = "pgsdk-job"


@dataclass(frozen=True)
class JobFile:
    prefix: str
    secret: bytes = field(repr=False)
    store_url: str | None
    claim: Claim | None  # It is None while the group forms.


def create_job_file(store: dist.Store, secret: bytes) -> MemoryFile:
    """The caller adds the second line with `add_record`, and closes the file."""
    head = {
        "version": JOB_FILE_VERSION,
        "prefix": prefix_name(store),
        "secret": secret.decode("latin-1"),
        "store": _url_of(store),
    }
    file = MemoryFile(_LABEL)
    file.append(dump_json(head) + b"\n")
    return file


def add_record(file: MemoryFile, record: bytes) -> None:
    file.append(record + b"\n")


def _url_of(store: dist.Store) -> str | None:
    """Only of stores that need no login, as no password is to be kept here."""
    root, host, port = root_of(store), server_host(store), server_port(store)
    if isinstance(root, FileStore):
        return Path(root.path).as_uri()
    return f"tcp://{host_port(host, port)}" if host and port else None


def read_job_files(pid: int) -> list[JobFile]:
    """Raises `OSError` if the process cannot be looked at, and `Malformed` for a bad file."""
    contents = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It may be closed at any moment.
            if os.readlink(link).startswith(f"/memfd:{_LABEL} "):
                with link.open("rb") as file:
                    contents.append(file.read(2 * MAX_RECORD_BYTES))
    # What follows the last newline is still being written.
    return [_parse(*lines) for data in contents if (lines := data.split(b"\n")[:-1])]


def _parse(head: bytes, record: bytes | None = None, *_: bytes) -> JobFile:
    fields = Fields(load_json(head))
    if (version := fields.count("version")) != JOB_FILE_VERSION:
        raise Malformed(f"it has format version {version}, and this pgsdk reads {JOB_FILE_VERSION}")
    secret = fields.get("secret", str).encode("latin-1", "replace")
    return JobFile(
        prefix=fields.text("prefix"),
        secret=secret,
        store_url=fields.get("store", str) if fields.has_value("store") else None,
        claim=None if record is None else Claim.decode(record, secret)[0],
    )
