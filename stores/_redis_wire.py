"""redis-py's protocol code, run over our own channel. Importing this needs redis-py."""

import re
from typing import Any

import redis

from pgsdk._common.text import past_limit
from pgsdk.stores._base import MAX_VALUE_BYTES
from pgsdk.stores._channel import Channel, ProtocolError
from pgsdk.stores._url import Url

_MAX_REPLY_BYTES = MAX_VALUE_BYTES + (1 << 20)
_ANNOUNCED_LENGTH = re.compile(rb"(?:\*1\r\n)?\$([0-9]{1,30})\r\n")


class _ChannelError(Exception):
    """Carries an `OSError` past redis-py, which would reword it with an address of its own."""


class _Socket:
    """As much of a socket as redis-py uses. Timeouts and closing are left to the channel."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.received = 0

    def sendall(self, data: bytes | memoryview) -> None:
        try:
            self.channel.sendall(data)
        except OSError as error:
            raise _ChannelError(error) from None

    def recv(self, size: int) -> bytes:
        try:
            data = self.channel.recv(size)
        except OSError as error:
            raise _ChannelError(error) from None
        # redis-py would wait for a value of any length.
        match = None if self.received else _ANNOUNCED_LENGTH.match(data)
        if match and int(match[1]) > MAX_VALUE_BYTES:
            raise ProtocolError(past_limit("the server's reply", int(match[1]), MAX_VALUE_BYTES))
        self.received += len(data)
        if self.received > _MAX_REPLY_BYTES:
            raise ProtocolError(past_limit("the reply so far", self.received, MAX_VALUE_BYTES))
        return data

    def recv_into(self, buffer: bytearray) -> int:
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _ignore(self, *args: object) -> None:
        return None

    settimeout = gettimeout = shutdown = close = _ignore


def _skip_greeting(connection: Any) -> None:
    # redis-py's own greeting costs a round trip, and would come before the password.
    connection._parser.on_connect(connection)


class _Connection(redis.Connection):
    """redis-py's own sockets time each read apart, and reconnect unasked."""

    def __init__(self, socket: _Socket) -> None:
        super().__init__(protocol=2, redis_connect_func=_skip_greeting)  # type: ignore[no-untyped-call]
        self._unused = [socket]

    def _connect(self) -> _Socket:
        if not self._unused:
            raise ConnectionResetError("the connection was lost")
        return self._unused.pop()


class Wire:
    """A connection that is logged in. Its failures are `OSError` or `ProtocolError`."""

    def __init__(self, url: Url, channel: Channel) -> None:
        self._socket = _Socket(channel)
        self._connection: Any = _Connection(self._socket)
        if url.password or url.username:
            self.ask("AUTH", url.username or "default", url.password)
        if url.database:
            self.ask("SELECT", url.database)
        if self.ask("PING") != b"PONG":
            raise ProtocolError("what listens on that port is not a Redis server")

    def ask(self, *command: str | bytes | int) -> Any:
        self._translated(self._connection.send_command, *command)
        return self.reply()

    def reply(self) -> Any:
        self._socket.received = 0
        return self._translated(self._connection.read_response)

    def _translated(self, method: Any, *args: object) -> Any:
        try:
            return method(*args)
        except _ChannelError as error:
            raise error.args[0] from None
        except redis.AuthenticationError as error:
            raise ProtocolError(f"authentication failed: {error}") from None
        except redis.ConnectionError as error:
            raise ConnectionError(str(error)) from None
        except redis.ResponseError as error:
            if str(error).startswith("BUSY "):  # Another client's script is taking long.
                raise ConnectionError(str(error)) from None
            raise ProtocolError(f"the server refused: {error}") from None
        except (redis.RedisError, ValueError, OverflowError, RecursionError) as error:
            raise ProtocolError(f"the reply is not Redis protocol: {error}") from None
