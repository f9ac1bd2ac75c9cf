"""The format of a FileStore's file: a header, then one record for each change."""

import os
import struct
import zlib
from typing import BinaryIO, NamedTuple

from pgsdk._common.text import past_limit
from pgsdk.stores._base import MAX_KEY_BYTES, MAX_VALUE_BYTES

_MAGIC = b"pgsdkfs\n"
_VERSION = 1
# The magic, the version, and a random name that changes whenever the file is rewritten.
_HEADER = struct.Struct("<8sI16s")
# Key length, value length, and their checksums. A checksum of these fields follows, so that a
# damaged length is not taken for a record that a killed writer left unfinished.
_FIELDS = struct.Struct("<IIII")
_RECORD_BYTES = _FIELDS.size + 4
_DELETED = 0xFFFFFFFF
_SLACK_BYTES = 64 << 10


class FormatError(Exception):
    """The file is not a store that this version can read."""


class _Span(NamedTuple):
    start: int
    size: int
    checksum: int


def header() -> bytes:
    return _HEADER.pack(_MAGIC, _VERSION, os.urandom(16))


def record(key: str, value: bytes | None) -> bytes:
    name, data = key.encode(), value or b""
    size = _DELETED if value is None else len(data)
    fields = _FIELDS.pack(len(name), size, zlib.crc32(name), zlib.crc32(data))
    return b"".join([fields, zlib.crc32(fields).to_bytes(4, "little"), name, data])


class Index:
    """Where each key's value lies in the file. It is used only while the file is locked."""

    def __init__(self) -> None:
        self.spans: dict[str, _Span] = {}
        self.end = 0
        self.header = b""

    def catch_up(self, file: BinaryIO) -> None:
        """Reads the records that are new. An unfinished last record is left beyond `end`."""
        length = file.seek(0, os.SEEK_END)
        file.seek(0)
        head = file.read(_HEADER.size)
        if len(head) < _HEADER.size or not head.startswith(_MAGIC):
            raise FormatError("the file is not a pgsdk FileStore")
        if (version := _HEADER.unpack(head)[1]) != _VERSION:
            raise FormatError(f"the file has format {version}, and this pgsdk reads {_VERSION}")
        if head != self.header or length < self.end:
            self.spans, self.end, self.header = {}, _HEADER.size, head
        while self.end + _RECORD_BYTES <= length:
            file.seek(self.end)
            fields, checksum = file.read(_FIELDS.size), file.read(4)
            if zlib.crc32(fields).to_bytes(4, "little") != checksum:
                raise FormatError(f"the file is damaged at byte {self.end:,}")
            key_size, stated, key_checksum, value_checksum = _FIELDS.unpack(fields)
            size = 0 if stated == _DELETED else stated
            if key_size > MAX_KEY_BYTES:
                raise FormatError(past_limit("a key in the file", key_size, MAX_KEY_BYTES))
            if size > MAX_VALUE_BYTES:
                raise FormatError(past_limit("a value in the file", size, MAX_VALUE_BYTES))
            start = self.end + _RECORD_BYTES + key_size
            if start + size > length:
                return
            name = file.read(key_size)
            if zlib.crc32(name) != key_checksum:
                raise FormatError(f"the file is damaged at byte {self.end:,}")
            key = name.decode(errors="replace")
            if stated == _DELETED:
                self.spans.pop(key, None)
            else:
                self.spans[key] = _Span(start, size, value_checksum)
            self.end = start + size

    def read(self, file: BinaryIO, key: str) -> bytes | None:
        span = self.spans.get(key)
        if span is None:
            return None
        file.seek(span.start)
        value = file.read(span.size)
        if zlib.crc32(value) != span.checksum:
            raise FormatError(f"the file is damaged at byte {span.start:,}")
        return value

    def needs_compaction(self) -> bool:
        """Whether most of the file is records that later ones replaced."""
        if self.end < _SLACK_BYTES:
            return False
        live = sum(_RECORD_BYTES + len(key.encode()) + s.size for key, s in self.spans.items())
        return self.end > 2 * live + _SLACK_BYTES
