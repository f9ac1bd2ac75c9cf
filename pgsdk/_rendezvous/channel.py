"""The handshake that opens every connection, and the messages that follow it."""

import contextlib
import hmac
import secrets
import struct
from typing import Any

from pgsdk._common.fields import Malformed, dump_json, load_json
from pgsdk._rendezvous.records import FORMAT_VERSION, MAX_RECORD_BYTES, sign
from pgsdk._rendezvous.sockets import Socket
from pgsdk._rendezvous.tasks import readable, writable

_HELLO = b"pgsdk\0" + struct.pack("<H", FORMAT_VERSION)
NONCE_BYTES = 16
PROOF_BYTES = 32
_LENGTH = struct.Struct("<I")

# What a connection can end in, if the other side is not a sound member.
BROKEN = (OSError, Malformed)


class Channel:
    """Each side proves that it knows `key`, for this `purpose`, before any message is read.

    It never reads ahead, so the socket can be handed on afterwards.
    """

    def __init__(self, sock: Socket) -> None:
        self.sock = sock

    async def introduce(self, key: bytes, purpose: str, message: dict[str, Any]) -> None:
        """The connecting side."""
        own = secrets.token_bytes(NONCE_BYTES)
        await self.write(_HELLO + own)
        reply = await self.read(NONCE_BYTES + PROOF_BYTES)
        transcript = (purpose.encode(), own, reply[:NONCE_BYTES])
        verify(reply[NONCE_BYTES:], sign(key, b"listener", *transcript))
        await self.write(sign(key, b"connector", *transcript) + _framed(message))

    async def admit(self, key: bytes, purpose: str) -> dict[str, Any]:
        """The listening side. Returns the other side's first message."""
        hello = await self.read(len(_HELLO) + NONCE_BYTES)
        if not hello.startswith(_HELLO):
            raise Malformed("the greeting is not pgsdk's")
        own = secrets.token_bytes(NONCE_BYTES)
        transcript = (purpose.encode(), hello[len(_HELLO) :], own)
        await self.write(own + sign(key, b"listener", *transcript))
        verify(await self.read(PROOF_BYTES), sign(key, b"connector", *transcript))
        return await self.receive()

    async def send(self, message: dict[str, Any]) -> None:
        await self.write(_framed(message))

    def send_last(self, message: dict[str, Any]) -> None:
        """Sends a short message if that can be done at once."""
        with contextlib.suppress(OSError):
            self.sock.send(_framed(message))

    async def receive(self) -> dict[str, Any]:
        (length,) = _LENGTH.unpack(await self.read(_LENGTH.size))
        if length > MAX_RECORD_BYTES:
            raise Malformed(f"a message of {length} bytes is over the limit of {MAX_RECORD_BYTES}")
        return load_json(await self.read(length))

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.sock.send(rest) :]
            except BlockingIOError:
                await writable(self.sock)

    async def read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            try:
                part = self.sock.recv(count - len(data))
            except BlockingIOError:
                await readable(self.sock)
                continue
            if not part:
                raise ConnectionResetError("the connection was closed")
            data += part
        return bytes(data)


def _framed(message: dict[str, Any]) -> bytes:
    body = dump_json(message)
    return _LENGTH.pack(len(body)) + body


def verify(proof: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(proof, expected):
        raise Malformed("the other side is not of this group")
