"""The client side of RESP2, the protocol of Redis.

redis-py would not do here: it times each read apart, so it cannot keep a call's deadline, and it
has no public way to run over a connection of ours.
"""

import re
from typing import Any

from pgsdk._common.text import past_limit
from pgsdk.stores._base import MAX_VALUE_BYTES
from pgsdk.stores._connection import Connection, ProtocolError
from pgsdk.stores._url import Url

_MAX_REPLY_BYTES = MAX_VALUE_BYTES + (1 << 20)
_MAX_LINE_BYTES = 64 << 10
# The reply to SCAN, a list inside a list, is the deepest one.
_MAX_DEPTH = 2
_HEADER = re.compile(rb"[-+].*|:-?[0-9]{1,30}|[$*](-1|[0-9]{1,30})", re.DOTALL)
# The server is loading its data, running another client's script, or full. Waiting may help.
_UNAVAILABLE = ("LOADING ", "BUSY ", "ERR max number of clients")
_NOT_AUTHENTICATED = ("NOAUTH ", "WRONGPASS ", "ERR AUTH ")


class Wire:
    """The protocol on one connection, logged in. It raises `OSError` or `ProtocolError`."""

    def __init__(self, url: Url, connection: Connection) -> None:
        self._connection = connection
        self._reply_bytes = 0
        if url.password or url.username:
            self.ask("AUTH", url.username or "default", url.password)
        if url.database:
            self.ask("SELECT", url.database)
        if self.ask("PING") != b"PONG":
            raise ProtocolError("what listens on that port is not a Redis server")

    def ask(self, *command: str | bytes | int) -> Any:
        parts = [b"*%d\r\n" % len(command)]
        for word in command:
            data = word if isinstance(word, bytes) else str(word).encode()
            parts += [b"$%d\r\n" % len(data), data, b"\r\n"]
        self._connection.sendall(b"".join(parts))
        return self.reply()

    def reply(self) -> Any:
        """The next reply, as bytes, an integer, None or a list of those."""
        self._reply_bytes = 0
        return self._read(_MAX_DEPTH)

    def _read(self, depth: int) -> Any:
        line = self._connection.read_line(_MAX_LINE_BYTES)
        if not _HEADER.fullmatch(line) or (line[:1] == b"*" and not depth):
            raise ProtocolError(f"the reply is not Redis protocol: {line[:80]!r}")
        kind, rest = line[:1], line[1:]
        self._count(len(line))
        if kind == b"-":
            raise _refusal(rest.decode(errors="replace"))
        if kind == b"+":
            return rest
        number = int(rest)
        if kind == b":":
            return number
        if number < 0:
            return None
        if kind == b"*":
            return [self._read(depth - 1) for _ in range(number)]
        self._count(number)
        value = self._connection.read(number)
        if self._connection.read(2) != b"\r\n":
            raise ProtocolError("the reply is not Redis protocol: a value has the wrong length")
        return value

    def _count(self, size: int) -> None:
        self._reply_bytes += size
        if self._reply_bytes > _MAX_REPLY_BYTES:
            raise ProtocolError(
                past_limit("the server's reply", self._reply_bytes, MAX_VALUE_BYTES)
            )


def _refusal(message: str) -> Exception:
    if message.startswith(_UNAVAILABLE):
        return ConnectionError(message)
    if message.startswith(_NOT_AUTHENTICATED):
        return ProtocolError(f"authentication failed: {message}")
    return ProtocolError(f"the server refused: {message}")
