"""Sockets for the rendezvous, and the choice of the address that they listen on."""

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Callable

from pgsdk import _fork
from pgsdk._errors import RendezvousError
from pgsdk._rendezvous.tasks import Loop, Task, pause, readable, writable

# Connections that have not proved themselves, beyond those that the members need.
_MAX_STRANGERS = 64


class Socket(socket.socket):
    """Never blocks. A forked child loses it, so that a child cannot hide its parent's death."""

    def __init__(self, family: int, fileno: int | None = None) -> None:
        super().__init__(family, socket.SOCK_STREAM, 0, fileno)
        _fork.track(self)
        self.setblocking(False)
        if family != socket.AF_UNIX:
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _after_fork(self) -> None:
        if self.fileno() >= 0:
            _fork.disarm(self.fileno())


# An abstract Unix name, or an IP address and a port.
Address = str | tuple[str, int]


def local_address(nonce: str) -> Address:
    return f"\0pgsdk-{nonce}"


def socket_for(address: Address) -> Socket:
    if isinstance(address, str):
        return Socket(socket.AF_UNIX)
    return Socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)


def listen(address: Address) -> Socket:
    sock = socket_for(address)
    try:
        sock.bind(address)
        sock.listen(socket.SOMAXCONN)
    except BaseException:
        sock.close()
        raise
    return sock


async def connect(address: Address) -> Socket:
    sock = socket_for(address)
    try:
        # A Unix socket with a full backlog says EAGAIN, and has nothing to wait on.
        while (code := sock.connect_ex(address)) == errno.EAGAIN:
            await pause(0.005)
        if code == errno.EINPROGRESS:
            await writable(sock)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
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


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def choose_address(host: str | None, store_host: str | None) -> str:
    """The one address to listen on: the user's, or the one that leads to the store."""
    if host is not None:
        try:
            address = _resolve(host)
        except (OSError, UnicodeError) as error:
            raise RendezvousError(f"the host {host!r} has no address: {error}.") from None
        if ipaddress.ip_address(address).is_unspecified:
            raise RendezvousError(f"the host must be one that peers can reach, not {host!r}.")
        return address
    for target in filter(None, (store_host, socket.gethostname())):
        with contextlib.suppress(OSError, UnicodeError):
            address = _resolve(target)
            if not ipaddress.ip_address(address).is_unspecified:
                return _source_towards(address)
    return "127.0.0.1"


def _resolve(host: str) -> str:
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(host))
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def _source_towards(address: str) -> str:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # Only looks up the route: nothing is sent.
        return str(probe.getsockname()[0])
