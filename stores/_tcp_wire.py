"""The client side of the protocol of torch's TCPStore."""

import enum
import os
import secrets
import struct

from pgsdk._common.text import past_limit
from pgsdk.stores._base import MAX_VALUE_BYTES
from pgsdk.stores._connection import Connection, ProtocolError

# The server drops a connection that sends a longer value.
MAX_PAYLOAD_BYTES = 8 << 20
_MAX_LISTED_KEY_BYTES = 8 << 10
_MAX_LISTED_KEYS = 1 << 24
_VALIDATION = struct.pack("=I", 0x3C85F7CE)
_INT = struct.Struct("=q")
_LENGTH = struct.Struct("=Q")


class Op(enum.IntEnum):
    VALIDATE = 0
    SET = 1
    COMPARE_SET = 2
    GET = 3
    ADD = 4
    CHECK = 5
    WAIT = 6
    DELETE_KEY = 8
    APPEND = 9
    MULTI_GET = 10
    PING = 13
    QUEUE_PUSH = 14
    QUEUE_POP = 15
    LIST_KEYS = 17


def request(op: Op, *fields: bytes | int) -> bytes:
    """Encodes the opcode, then each integer as 8 bytes, and each string after its length."""
    parts = [bytes([op])]
    for field in fields:
        parts += [_INT.pack(field)] if isinstance(field, int) else [_INT.pack(len(field)), field]
    return b"".join(parts)


class Wire:
    """The protocol on one connection. The server answers requests in the order they were sent."""

    def __init__(self, connection: Connection, *requests: bytes) -> None:
        self._connection = connection
        self.sync(request(Op.VALIDATE) + _VALIDATION, *requests)

    def send(self, *requests: bytes) -> None:
        self._connection.sendall(b"".join(requests))

    def sync(self, *requests: bytes) -> None:
        """Sends requests that have no reply, and waits until the server has applied them."""
        nonce = os.urandom(4)
        self.send(*requests, request(Op.PING) + nonce)
        if self._connection.read(len(nonce)) != nonce:
            raise ProtocolError("what listens on that port is not a TCPStore server")

    def integer(self) -> int:
        return int(_INT.unpack(self._connection.read(_INT.size))[0])

    def ready(self) -> bool:
        """Reads the reply to CHECK or WAIT, which says whether the keys exist."""
        (code,) = self._connection.read(1)
        if code > 1:
            raise ProtocolError(f"the server sent the unknown status {code}")
        return code == 0

    def value(self, limit: int = MAX_VALUE_BYTES) -> bytes:
        (size,) = _LENGTH.unpack(self._connection.read(_LENGTH.size))
        if size > limit:
            raise ProtocolError(past_limit("the server's reply", size, limit))
        return self._connection.read(size)

    def listing(self) -> list[bytes]:
        count = self.integer()
        if not 0 <= count <= _MAX_LISTED_KEYS:
            raise ProtocolError(
                f"the server lists {count:,} keys, and the limit is {_MAX_LISTED_KEYS:,}"
            )
        return [self.value(_MAX_LISTED_KEY_BYTES) for _ in range(count)]


class Handshake:
    """Sets up each connection of one client, and refuses any server but the first one.

    A new server on the same port would have none of the keys, and belong to another job. To tell
    the two apart, the first connection leaves a marker on the server, and later ones look for it.
    """

    def __init__(self) -> None:
        self._marker = b"pgsdk/v1/client/" + secrets.token_hex(16).encode()
        # The marker is a queue, which is not listed among the keys. torch's older server has no
        # queues and hangs up, so the next attempt uses a key.
        self._marking: Op | None = Op.QUEUE_PUSH

    def __call__(self, connection: Connection) -> Wire:
        if (marking := self._marking) is not None:
            self._marking = Op.SET
            wire = Wire(connection, request(marking, self._marker, b""))
            self._marking = None
            return wire
        wire = Wire(connection)
        wire.send(request(Op.CHECK, 1, self._marker))
        if not wire.ready():
            raise ProtocolError("the server may be gone, as another one answers on its port")
        return wire
