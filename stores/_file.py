"""A store in one file."""

import fcntl
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from pgsdk import _fork
from pgsdk._deadline import Timeout
from pgsdk._errors import Error, StoreError, UsageError
from pgsdk._text import printable
from pgsdk.stores._base import Store
from pgsdk.stores._call import Call
from pgsdk.stores._file_log import FormatError, Index, header, record

# Looking for waste takes a pass over the keys, so it is done each time the file passes a multiple.
_REVIEW_BYTES = 16 << 10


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
        _fork.track(self)
        with self._locked(self._call("opening"), os.O_CREAT):
            pass

    def __repr__(self) -> str:
        return f'{type(self).__name__}("{printable(self.path)}")'

    def _after_fork(self) -> None:
        # A child's copy would keep the lock held if the parent died inside a call.
        for fd in self._open.values():
            _fork.disarm(fd)
        self._open.clear()
        self._index = Index()

    def _read(self, key: str, call: Call) -> bytes | None:
        with self._locked(call) as file:
            return self._index.read(file, key)

    def _swap(self, key: str, old: bytes | None, new: bytes | None, call: Call) -> bool:
        with self._locked(call) as file:
            if self._index.read(file, key) != old:
                return False
            self._write(file, key, new)
            return True

    def _keys(self, call: Call) -> list[str]:
        with self._locked(call):
            return list(self._index.spans)

    def _set(self, key: str, value: bytes, call: Call) -> None:
        with self._locked(call) as file:
            self._write(file, key, value)

    def _check(self, keys: list[str], call: Call) -> bool:
        with self._locked(call):
            return all(key in self._index.spans for key in keys)

    @contextmanager
    def _locked(self, call: Call, flags: int = 0) -> Iterator[BinaryIO]:
        """The file, locked and indexed. It is opened each time, which is what makes NFS fresh."""
        thread = threading.get_ident()
        if thread in self._open:
            raise StoreError(f"{call} failed: it interrupted another call on the same thread.")
        try:
            while True:
                fd = os.open(self.path, os.O_RDWR | flags, 0o600)
                try:
                    self._open[thread] = fd
                    if not stat.S_ISREG(os.fstat(fd).st_mode):
                        raise FormatError("it is not a regular file")
                    _lock(fd, call)
                    if not os.path.samestat(os.fstat(fd), os.stat(self.path)):
                        continue  # It was rewritten while this call waited for the lock.
                    with open(fd, "r+b", closefd=False) as file:
                        if flags & os.O_CREAT and not file.seek(0, os.SEEK_END):
                            file.write(header())
                        self._index.catch_up(file)
                        yield file
                    return
                finally:
                    self._open.pop(thread, None)
                    with suppress(OSError):
                        fcntl.flock(fd, fcntl.LOCK_UN)  # A child may have a copy of `fd`.
                    os.close(fd)
        except Error:
            raise
        except (OSError, FormatError) as error:
            raise StoreError(f"{call} failed: {printable(error)}.") from None

    def _write(self, file: BinaryIO, key: str, value: bytes | None) -> None:
        start = self._index.end
        file.truncate(start)  # Drops what a killed writer left unfinished.
        file.seek(start)
        file.write(record(key, value))
        file.flush()
        self._index.catch_up(file)
        if start // _REVIEW_BYTES != self._index.end // _REVIEW_BYTES and self._index.is_wasteful():
            # The change is made either way, and a read-only folder only costs space.
            with suppress(OSError):
                self._rewrite(file)

    def _rewrite(self, file: BinaryIO) -> None:
        """Replaces the file by one with the live keys only. The lock is void afterwards."""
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
