"""Values that are too large for one request: pieces under hidden keys, and a note that names them.

The pieces are written first and the note last, so a reader sees all of a value or none of it.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from pgsdk._common.text import past_limit
from pgsdk.stores._channel import ProtocolError

MAGIC = b"<pgsdk large value, read it with pgsdk; "
_NOTE = re.compile(re.escape(MAGIC) + rb"format=1 id=([0-9a-f]{32}) bytes=([0-9]{12})>")


@dataclass(frozen=True)
class Note:
    """Stands in the place of a value."""

    name: bytes
    size: int

    @classmethod
    def new(cls, size: int) -> "Note":
        return cls(os.urandom(16).hex().encode(), size)

    @classmethod
    def parse(cls, raw: bytes, limit: int) -> "Note | None":
        """The note that `raw` starts with, or None for an ordinary value."""
        if not raw.startswith(MAGIC):
            return None
        match = _NOTE.match(raw)
        if match is None:
            raise ProtocolError("the value is damaged, or in the format of another pgsdk version")
        note = cls(match[1], int(match[2]))
        if note.size > limit:
            raise ProtocolError(past_limit("the stored value", note.size, limit))
        return note

    def encode(self) -> bytes:
        return MAGIC + b"format=1 id=%s bytes=%012d>" % (self.name, self.size)

    @property
    def folder(self) -> bytes:
        """What the key of each piece starts with."""
        return b"pgsdk/v1/piece/%s/" % self.name

    def pieces(self, piece_bytes: int) -> Iterator[tuple[bytes, slice]]:
        """Each piece's key, and its part of the value."""
        for start in range(0, self.size, piece_bytes):
            yield self.folder + b"%d" % start, slice(start, min(start + piece_bytes, self.size))


NOTE_BYTES = len(Note(b"0" * 32, 0).encode())


def needs_pieces(value: bytes, piece_bytes: int) -> bool:
    # A value that looks like a note is stored behind a real one, so that it reads back unchanged.
    return len(value) > piece_bytes or value.startswith(MAGIC)
