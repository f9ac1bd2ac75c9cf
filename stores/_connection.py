"""A connection to a store's server. Every wait on it ends at the deadline, or on Ctrl-C."""

import encodings.idna  # noqa: F401  (imported on first use, it could hang a child forked meanwhile)
import errno
import os
import select
import socket
import ssl
from collections.abc import Callable
from typing import Any, TypeVar

from pgsdk._common import fork
from pgsdk._common.errors import UsageError
from pgsdk._common.text import printable
from pgsdk._common.threads import BackgroundCall
from pgsdk.stores._call import Call

T = TypeVar("T")
Address = tuple[socket.AddressFamily, tuple[Any, ...]]

# Probes keep a NAT from dropping an idle connection, and detect a dropped one within 30 s.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 15, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}


class ProtocolError(Exception):
    """The server sent something that this client cannot accept."""


def is_literal(host: str) -> bool:
    """Whether `host` is an IP address, and not a name."""
    try:
        socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)
    except (socket.gaierror, UnicodeError):
        return False
    return True


def check_name(host: str) -> None:
    try:
        host.encode("idna")
    except UnicodeError:
        raise UsageError(f'"{printable(host)}" is not a valid host name.') from None


def resolve(host: str, port: int, call: Call) -> list[Address]:
    def lookup(flags: int) -> list[Address]:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags)
        return list(dict.fromkeys((entry[0], entry[4]) for entry in found))

    if is_literal(host):
        return lookup(socket.AI_NUMERICHOST)
    check_name(host)
    resolving = BackgroundCall(lambda: lookup(0))
    while not resolving.wait(call.step()):
        pass
    return resolving.result()


class Connection:
    """A non-blocking socket. One thread uses it at a time, within the deadline of `call`."""

    def __init__(self, family: socket.AddressFamily) -> None:
        self.call: Call | None = None
        self.socket = socket.socket(family, socket.SOCK_STREAM)
        self.socket.setblocking(False)
        self._buffer = bytearray()
        fork.track(self)

    def connect(self, address: tuple[Any, ...], seconds: float) -> None:
        """Connects, or gives up on this address after `seconds`."""
        assert self.call is not None
        self.peer: Address = self.socket.family, address
        give_up_at = self.call.remaining() - seconds
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            self.socket.setsockopt(socket.IPPROTO_TCP, option, value)
        code = self.socket.connect_ex(address)
        if code == errno.EINPROGRESS:
            while not self._ready(select.POLLOUT, self.call.step()):
                if self.call.remaining() < give_up_at:
                    raise OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))
            code = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # Dialling a free local port often enough ends up connecting the socket to itself.
        if not code and self.socket.getsockname() == self.socket.getpeername():
            code = errno.ECONNREFUSED
        if code:
            raise OSError(code, os.strerror(code))

    def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self.socket = secured = context.wrap_socket(
            self.socket, server_hostname=host, do_handshake_on_connect=False
        )
        self._when_ready(select.POLLIN, secured.do_handshake)

    def sendall(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._when_ready(select.POLLOUT, self.socket.send, rest) :]

    def recv(self, size: int) -> bytes:
        """Reads between 1 and `size` bytes. It bypasses the buffer of `read` and `read_line`."""
        data = self._when_ready(select.POLLIN, self.socket.recv, size)
        if not data:
            raise ConnectionResetError("the server closed the connection")
        return data

    def read(self, size: int) -> bytes:
        """Reads exactly `size` bytes."""
        while len(self._buffer) < size:
            self._buffer += self.recv(1 << 16)
        with memoryview(self._buffer) as view:
            data = bytes(view[:size])
        del self._buffer[:size]
        return data

    def read_line(self, limit: int) -> bytes:
        """Reads up to the next CRLF, and returns what came before it."""
        while (end := self._buffer.find(b"\r\n", 0, limit)) < 0:
            if len(self._buffer) >= limit:
                raise ProtocolError(f"a line of the reply is past the limit of {limit:,} bytes")
            self._buffer += self.recv(1 << 16)
        return self.read(end + 2)[:end]

    def is_stale(self) -> bool:
        """Whether an idle connection was closed by the server."""
        return self._ready(select.POLLIN, 0)

    def close(self) -> None:
        # No shutdown(): after a fork that would end the other process's connection too.
        self.socket.close()

    _after_fork = close

    def _ready(self, event: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self.socket, event)
        return bool(poller.poll(seconds * 1000))

    def _when_ready(self, event: int, operation: Callable[..., T], *args: object) -> T:
        assert self.call is not None
        while True:
            seconds = self.call.step()
            try:
                return operation(*args)
            except BlockingIOError:
                self._ready(event, seconds)
            except ssl.SSLWantReadError:
                self._ready(select.POLLIN, seconds)
            except ssl.SSLWantWriteError:
                self._ready(select.POLLOUT, seconds)
