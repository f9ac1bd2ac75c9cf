"""Sockets for the rendezvous."""

import contextlib
import errno
import math
import os
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pgsdk._common import fork
from pgsdk._common.limits import raise_if_shortage
from pgsdk._common.text import host_port
from pgsdk._rendezvous.addresses import family_of, source_towards
from pgsdk._rendezvous.tasks import Loop, Task, readable, writable

# How long one of several addresses is tried before the next. Each round doubles it.
_FIRST_TRY_SECONDS = 0.25
# Connections that have not proved themselves, beyond those that the members need.
_MAX_STRANGERS = 64


class Socket(socket.socket):
    """Never blocks. A forked child loses it, so that a child cannot hide its parent's death."""

    def __init__(self, family: int, fileno: int | None = None) -> None:
        super().__init__(family, socket.SOCK_STREAM, 0, fileno)
        fork.track(self)
        self.setblocking(False)
        if family != socket.AF_UNIX:
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _after_fork(self) -> None:
        if self.fileno() >= 0:
            fork.disarm(self.fileno())


class Endpoint(NamedTuple):
    """A TCP listener, and the addresses of its host that may lead to it."""

    addresses: tuple[str, ...]
    port: int

    def worth_trying(self) -> list[str]:
        """Hosts have some addresses in common, as for Docker's bridge. Those lead back here."""
        if len(self.addresses) == 1:
            return list(self.addresses)
        foreign = [address for address in self.addresses if source_towards(address) != address]
        return foreign or list(self.addresses)

    def __str__(self) -> str:
        return " or ".join(host_port(address, self.port) for address in self.addresses)


# An abstract Unix name, or an IP address and a port.
Address = str | tuple[str, int]


def local_address(nonce: str) -> Address:
    return f"\0pgsdk-{nonce}"


def socket_for(address: Address) -> Socket:
    return Socket(socket.AF_UNIX if isinstance(address, str) else family_of(address[0]))


def listen(address: Address) -> Socket:
    sock = socket_for(address)
    try:
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind(address)
        sock.listen(socket.SOMAXCONN)
    except BaseException:
        sock.close()
        raise
    return sock


def listen_at(addresses: Sequence[str]) -> Socket:
    """On a free port. For several addresses, it listens on all that the host has."""
    if len(addresses) == 1:
        return listen((addresses[0], 0))
    return listen(("::" if socket.AF_INET6 in map(family_of, addresses) else "0.0.0.0", 0))


async def connect(endpoint: Endpoint) -> Socket:
    """To the first of its addresses that answers. It fails once each of them has."""
    left, seconds = endpoint.worth_trying(), _FIRST_TRY_SECONDS
    troubles: list[str] = []
    while left:
        for address in list(left):
            try:
                patience = seconds if len(left) > 1 else math.inf
                if sock := await _try(address, endpoint.port, patience):
                    return sock
            except OSError as error:
                raise_if_shortage(error)
                left.remove(address)
                troubles.append(error.strerror or str(error))
        seconds *= 2
    raise ConnectionError(", ".join(dict.fromkeys(troubles)))


async def _try(address: str, port: int, seconds: float) -> Socket | None:
    """None if nothing has answered within `seconds`."""
    with contextlib.ExitStack() as unless_connected:
        sock = unless_connected.enter_context(Socket(family_of(address)))
        if (code := sock.connect_ex((address, port))) == errno.EINPROGRESS:
            await writable(sock, seconds)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            code = code or sock.connect_ex((address, port))
        if code == errno.EALREADY:
            return None
        if code not in (0, errno.EISCONN):
            raise OSError(code, os.strerror(code))
        unless_connected.pop_all()
        return sock


async def serve(
    loop: Loop, listener: Socket, expected: int, handshake: Callable[[Socket], Task]
) -> None:
    """Runs `handshake` on each connection. When too many are unfinished, the oldest is dropped."""
    pending: list[tuple[Task, Socket]] = []
    try:
        while True:
            await readable(listener)
            with contextlib.suppress(BlockingIOError, ConnectionError):
                sock = Socket(listener.family, listener.accept()[0].detach())
                pending = [entry for entry in pending if loop.running(entry[0])]
                pending.append((handshake(sock), sock))
                loop.spawn(pending[-1][0])
            if len(pending) > expected + _MAX_STRANGERS:
                _drop(loop, *pending.pop(0))
    finally:
        for entry in pending:
            _drop(loop, *entry)


def _drop(loop: Loop, task: Task, sock: Socket) -> None:
    if loop.running(task):
        loop.cancel(task)
        sock.close()
