"""Stores a value that is too large for one request as chunks under hidden keys.

The value's own key holds a placeholder that names the chunks. The chunks are written first and the
placeholder last, so a reader sees all of a value or none of it.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from pgsdk._common.text import past_limit
from pgsdk.stores._connection import ProtocolError

MAGIC = b"<pgsdk large value, read it with pgsdk; "
_PLACEHOLDER = re.compile(re.escape(MAGIC) + rb"format=1 id=([0-9a-f]{32}) bytes=([0-9]{12})>")


@dataclass(frozen=True)
class Placeholder:
    """What a key holds in place of a chunked value."""

    name: bytes
    size: int

    @classmethod
    def new(cls, size: int) -> "Placeholder":
        return cls(os.urandom(16).hex().encode(), size)

    @classmethod
    def parse(cls, raw: bytes, limit: int) -> "Placeholder | None":
        """The placeholder that `raw` starts with, or None for an ordinary value."""
        if not raw.startswith(MAGIC):
            return None
        match = _PLACEHOLDER.match(raw)
        if match is None:
            raise ProtocolError("the value is damaged, or in the format of another pgsdk version")
        placeholder = cls(match[1], int(match[2]))
        if placeholder.size > limit:
            raise ProtocolError(past_limit("the stored value", placeholder.size, limit))
        return placeholder

    def encode(self) -> bytes:
        return MAGIC + b"format=1 id=%s bytes=%012d>" % (self.name, self.size)

    @property
    def key_prefix(self) -> bytes:
        """What the key of each chunk starts with."""
        return b"pgsdk/v1/piece/%s/" % self.name

    def chunks(self, chunk_bytes: int) -> Iterator[tuple[bytes, slice]]:
        """Each chunk's key, and its part of the value."""
        for start in range(0, self.size, chunk_bytes):
            yield self.key_prefix + b"%d" % start, slice(start, min(start + chunk_bytes, self.size))


PLACEHOLDER_BYTES = len(Placeholder(b"0" * 32, 0).encode())


def needs_chunks(value: bytes, chunk_bytes: int) -> bool:
    # A value that looks like a placeholder is chunked too, so that it reads back unchanged.
    return len(value) > chunk_bytes or value.startswith(MAGIC)
