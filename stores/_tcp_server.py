"""torch's libuv store server, on a socket of our choosing and safe across fork and exit."""

import atexit
import errno
import os
import re
import socket
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from datetime import timedelta

import torch.distributed as dist

from pgsdk._common import fork
from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import Error, StoreError, UsageError
from pgsdk._common.limits import shortage
from pgsdk._common.text import printable
from pgsdk.stores._call import Call
from pgsdk.stores._connection import check_name, is_literal, resolve

# One item for each client that is in a rendezvous. A queue is not a key, so it leaves none behind.
RENDEZVOUS_QUEUE = "pgsdk/v1/rendezvous"
LINGER_SECONDS = 3.0
# The server needs no more descriptors than this to start.
_DESCRIPTORS = 16

_FAMILIES = (socket.AF_INET, socket.AF_INET6)
_LOCALHOST = re.compile(r"(?i)(.+\.|ip6-)?localhost[46]?(\.localdomain[46]?)?\.?")
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_running: "weakref.WeakSet[Server]" = weakref.WeakSet()


def bind(host: str, port: int, call: Call) -> socket.socket:
    """A listening socket on `host`, or on all addresses if other hosts may differ on its name."""
    try:
        if not is_literal(host) and not _LOCALHOST.fullmatch(host):
            check_name(host)
            host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        *others, last = resolve(host, port, call)
        for family, address in others:
            try:
                return _listen(family, address)
            except OSError as error:
                # A port in use must not fall through: that would make two servers for one name.
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
        return _listen(*last)
    except Error:
        raise
    except OSError as error:
        if error.errno == errno.EADDRINUSE and listens_on(port):
            cause = (
                f"port {port} is already in use by this same process, as happens when a notebook "
                "cell is run again. Close the earlier store first, or choose another port."
            )
        elif error.errno == errno.EADDRINUSE:
            cause = f"port {port} is already in use. Choose another, or end what listens there."
        else:
            advice = shortage(error) or "The host must be a name, or an address of this machine."
            cause = f"{printable(error)}. {advice}"
        raise StoreError(f"{call} failed: {cause}") from None


def listens_on(port: int) -> bool:
    """Whether this process listens on `port`."""
    return any(own == port and listening for _, _, own, listening in _tcp_sockets())


def _tcp_sockets() -> Iterator[tuple[int, str, int, bool]]:
    """The descriptor, address and port of each TCP socket here, and whether it listens."""
    for fd in map(int, os.listdir("/dev/fd")):
        try:
            # Saying "non-blocking" keeps Python from changing the mode, which others share.
            probe = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=fd)
        except OSError:
            continue
        try:
            kind, listening = (
                probe.getsockopt(socket.SOL_SOCKET, option)
                for option in (socket.SO_TYPE, socket.SO_ACCEPTCONN)
            )
            if probe.family in _FAMILIES and kind == socket.SOCK_STREAM:
                host, port = probe.getsockname()[:2]
                yield fd, host, port, bool(listening)
        except OSError:  # Another thread has closed it.
            pass
        finally:
            probe.detach()


def _listen(family: socket.AddressFamily, address: tuple[object, ...]) -> socket.socket:
    both = address[0] == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(address, family=family, dualstack_ipv6=both)


def check_listener(listener: object, port: int) -> None:
    if (
        not isinstance(listener, socket.socket)
        or listener.fileno() < 0
        or listener.family not in _FAMILIES
        or listener.type != socket.SOCK_STREAM
        or listener.getsockname()[1] == 0
    ):
        raise UsageError("listen_socket must be an open TCP socket that is bound to a port.")
    if port not in (0, bound := listener.getsockname()[1]):
        raise UsageError(f"listen_socket is bound to port {bound}, but port is {port}.")


class Server:
    """Serves on `listener`, which it owns, until it is closed or collected.

    If it is `shared`, `init_process_group` in this process may use it for the same port.
    """

    def __init__(self, listener: socket.socket, shared: bool) -> None:
        self._torch: dist.TCPStore | None = None
        self._listener = listener
        self._bound, self.port = listener.getsockname()[:2]
        self.address: str = _LOOPBACK_OF.get(self._bound, self._bound)
        if self._bound == "::" and not listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
            self.address = "127.0.0.1"  # Containers often lack IPv6's loopback.
        try:
            # Out of descriptors, libuv aborts and torch's client tries again until its timeout.
            with ExitStack() as spare:
                for _ in range(_DESCRIPTORS):
                    spare.enter_context(listener.dup())
            self._torch = dist.TCPStore(
                self.address,
                self.port,
                is_master=True,
                timeout=timedelta(seconds=10),
                wait_for_workers=False,
                multi_tenant=shared,
                master_listen_fd=os.dup(listener.fileno()),
                use_libuv=True,
            )
        except (OSError, RuntimeError) as error:
            listener.close()
            cause = f"{printable(error)}. {shortage(error) or ''}".strip()
            raise StoreError(f"The TCPStore server did not start: {cause}") from error
        _running.add(self)
        fork.track(self)

    def linger(self) -> None:
        """Waits, briefly, until no client is in a rendezvous."""
        deadline, store = Deadline(LINGER_SECONDS), self._torch
        with suppress(RuntimeError):
            while store and store.queue_len(RENDEZVOUS_QUEUE) and not deadline.expired():
                time.sleep(0.005)

    def stop(self) -> None:
        self._torch = None
        self._listener.close()

    def _after_fork(self) -> None:
        if self._torch is None:
            return
        # Its destructor would stop the parent's event loop, and join a thread that is not here.
        fork.leak(self._torch)
        self.stop()
        # libuv's copies would keep the port open, and hide the parent's death from its clients.
        with suppress(OSError):
            for fd, host, port, _ in _tcp_sockets():
                if port == self.port and (host == self._bound or self._bound in _LOOPBACK_OF):
                    fork.disarm(fd)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit this may run after the module's globals are gone, hence the default argument.
        if not is_finalizing():
            self.linger()
            self.stop()


@atexit.register
def _linger_at_exit() -> None:
    # The servers go on until the process ends: later exit handlers may still need them.
    for server in list(_running):
        server.linger()
