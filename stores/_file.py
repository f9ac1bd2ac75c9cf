"""A store in one file."""

import errno
import fcntl
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TypeVar

from pgsdk._common import fork
from pgsdk._common.deadline import Timeout
from pgsdk._common.errors import Error, StoreError, UsageError
from pgsdk._common.text import printable
from pgsdk.stores._call import Call
from pgsdk.stores._file_log import FormatError, Index, header, record
from pgsdk.stores._store import Store

T = TypeVar("T")

# Deciding whether to compact the file takes a pass over all keys, so it is done only when the
# file's length passes a multiple of this.
_COMPACTION_CHECK_BYTES = 16 << 10
_STALE_SECONDS = 0.01


class _Replaced(Exception):
    """The file was rewritten while a call waited for its lock."""


class FileStore(Store):
    """A store for processes that share a file system with working `flock`.

    The file is made if it is missing or empty, and is never deleted.
    """

    def __init__(self, path: str | os.PathLike[str], *, timeout: Timeout = 300) -> None:
        super().__init__(timeout=timeout)
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(name, str) or not name or "\0" in name:
            raise UsageError(f"path must be the name of a file, not {path!r}.")
        self.path = os.path.realpath(name)
        self._index = Index()
        self._open: dict[int, int] = {}  # Each thread's descriptor, while it is in a call.
        fork.track(self)
        self._run(self._call("opening"), lambda file: None, os.O_CREAT)

    def __repr__(self) -> str:
        return f'{type(self).__name__}("{printable(self.path)}")'

    def _after_fork(self) -> None:
        # A child's copy would keep the lock held if the parent died inside a call.
        for fd in self._open.values():
            fork.disarm(fd)
        self._open.clear()
        self._index = Index()

    def _read(self, key: str, call: Call) -> bytes | None:
        return self._run(call, lambda file: self._index.read(file, key))

    def _swap(self, key: str, old: bytes | None, new: bytes | None, call: Call) -> bool:
        return self._write(key, new, call, lambda file: self._index.read(file, key) == old)

    def _keys(self, call: Call) -> list[str]:
        return self._run(call, lambda file: list(self._index.spans))

    def _set(self, key: str, value: bytes, call: Call) -> None:
        self._write(key, value, call, lambda file: True)

    def _check(self, keys: list[str], call: Call) -> bool:
        return self._run(call, lambda file: all(key in self._index.spans for key in keys))

    def _run(self, call: Call, action: Callable[[BinaryIO], T], flags: int = 0) -> T:
        """Calls `action` on the locked and indexed file, and again if its handle goes stale."""
        stale = False
        while True:
            try:
                with self._locked(call, flags) as file:
                    if stale:  # It may have indexed a write that never reached the server.
                        self._index = Index()
                    self._index.catch_up(file)
                    return action(file)
            except Error:
                raise
            except _Replaced:
                call.step()
            except (OSError, FormatError) as error:
                stale = isinstance(error, OSError) and error.errno == errno.ESTALE
                if not stale or call.expired():
                    raise StoreError(f"{call} failed: {printable(error)}.") from None
                time.sleep(min(_STALE_SECONDS, call.remaining()))
                call.refuse_if_closed()

    @contextmanager
    def _locked(self, call: Call, flags: int) -> Iterator[BinaryIO]:
        """Opens and locks the file. NFS shows other hosts' writes only after a new open."""
        thread = threading.get_ident()
        if thread in self._open:
            raise StoreError(f"{call} failed: it interrupted another call on the same thread.")
        fd = os.open(self.path, os.O_RDWR | flags, 0o600)
        try:
            self._open[thread] = fd
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise FormatError("it is not a regular file")
            _lock(fd, call)
            if not os.path.samestat(os.fstat(fd), os.stat(self.path)):
                raise _Replaced
            with open(fd, "r+b", closefd=False) as file:
                if flags & os.O_CREAT and not file.seek(0, os.SEEK_END):
                    file.write(header())
                yield file
        finally:
            self._open.pop(thread, None)
            with suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_UN)  # A child may have a copy of `fd`.
            os.close(fd)

    def _write(
        self, key: str, value: bytes | None, call: Call, wanted: Callable[[BinaryIO], bool]
    ) -> bool:
        """Appends the change once, if it is `wanted`."""
        # The deletion of a random key changes nothing, but makes these bytes unique. So a retry can
        # tell this write from an equal one by another client.
        change = record(os.urandom(8).hex(), None) + record(key, value)
        tried: tuple[bytes, int] | None = None  # The file's header and the offset of the last try.
        compacted = False

        def append(file: BinaryIO) -> bool:
            nonlocal tried, compacted
            if compacted:
                return True
            if tried is not None:
                if tried[0] != self._index.header:
                    raise FormatError(
                        "the file's handle went stale in a write, and the file has been replaced. "
                        "The write may or may not have been applied"
                    )
                file.seek(tried[1])
                if file.read(len(change)) == change:
                    return True
            if not wanted(file):
                return False
            start = self._index.end
            tried = self._index.header, start
            file.truncate(start)  # Drops what a killed writer left unfinished.
            file.seek(start)
            file.write(change)
            file.flush()
            self._index.catch_up(file)
            due = start // _COMPACTION_CHECK_BYTES != self._index.end // _COMPACTION_CHECK_BYTES
            if due and self._index.needs_compaction():
                # The change is made either way, and a read-only folder only costs space.
                with suppress(OSError):
                    self._compact(file)
                    compacted = True
            return True

        return self._run(call, append)

    def _compact(self, file: BinaryIO) -> None:
        """Replaces the file by one with the live keys only. The lock is lost with the old file."""
        fresh = f"{self.path}.{os.urandom(8).hex()}.tmp"
        old = os.fstat(file.fileno())
        try:
            with open(fresh, "xb", opener=lambda name, mode: os.open(name, mode, 0o600)) as out:
                os.fchown(out.fileno(), old.st_uid, old.st_gid)
                os.fchmod(out.fileno(), stat.S_IMODE(old.st_mode))
                out.write(header())
                for key in self._index.spans:
                    out.write(record(key, self._index.read(file, key)))
            os.replace(fresh, self.path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(fresh)


def _lock(fd: int, call: Call) -> None:
    # A blocking flock has no timeout, and its holder may be frozen.
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            call.pause()
