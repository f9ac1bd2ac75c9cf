"""The client side of the protocol of torch's TCPStore."""

import enum
import os
import secrets
import struct

from pgsdk._common.text import past_limit
from pgsdk.stores._base import MAX_VALUE_BYTES
from pgsdk.stores._channel import Channel, ProtocolError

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
    """An opcode, then each integer as 8 bytes and each string after its length."""
    parts = [bytes([op])]
    for field in fields:
        parts += [_INT.pack(field)] if isinstance(field, int) else [_INT.pack(len(field)), field]
    return b"".join(parts)


class Wire:
    """A greeted connection. The server answers requests in the order that they were sent."""

    def __init__(self, channel: Channel, *requests: bytes) -> None:
        self.channel = channel
        self._buffer = bytearray()
        self.sync(request(Op.VALIDATE) + _VALIDATION, *requests)

    def send(self, *requests: bytes) -> None:
        self.channel.sendall(b"".join(requests))

    def sync(self, *requests: bytes) -> None:
        """Sends requests that have no reply, and waits until the server has applied them."""
        nonce = os.urandom(4)
        self.send(*requests, request(Op.PING) + nonce)
        if self._take(len(nonce)) != nonce:
            raise ProtocolError("what listens on that port is not a TCPStore server")

    def integer(self) -> int:
        return int(_INT.unpack(self._take(_INT.size))[0])

    def ready(self) -> bool:
        """The reply to CHECK or WAIT."""
        (code,) = self._take(1)
        if code > 1:
            raise ProtocolError(f"the server sent the unknown status {code}")
        return code == 0

    def value(self, limit: int = MAX_VALUE_BYTES) -> bytes:
        (size,) = _LENGTH.unpack(self._take(_LENGTH.size))
        if size > limit:
            raise ProtocolError(past_limit("the server's reply", size, limit))
        return self._take(size)

    def listing(self) -> list[bytes]:
        count = self.integer()
        if not 0 <= count <= _MAX_LISTED_KEYS:
            raise ProtocolError(
                f"the server lists {count:,} keys, and the limit is {_MAX_LISTED_KEYS:,}"
            )
        return [self.value(_MAX_LISTED_KEY_BYTES) for _ in range(count)]

    def _take(self, size: int) -> bytes:
        while len(self._buffer) < size:
            self._buffer += self.channel.recv(1 << 16)
        with memoryview(self._buffer) as view:
            data = bytes(view[:size])
        del self._buffer[:size]
        return data


class Greeter:
    """Greets one client's connections, and refuses any server but the one that it met first.

    A new server on the same port would have none of the keys, and belong to another job.
    """

    def __init__(self) -> None:
        self._mark = b"pgsdk/v1/client/" + secrets.token_hex(16).encode()
        # A queue does not count as a key. torch's older server has none, and hangs up.
        self._marking: Op | None = Op.QUEUE_PUSH

    def __call__(self, channel: Channel) -> Wire:
        if (marking := self._marking) is not None:
            self._marking = Op.SET
            wire = Wire(channel, request(marking, self._mark, b""))
            self._marking = None
            return wire
        wire = Wire(channel)
        wire.send(request(Op.CHECK, 1, self._mark))
        if not wire.ready():
            raise ProtocolError("the server may be gone, as another one answers on its port")
        return wire
