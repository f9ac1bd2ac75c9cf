"""torch's libuv store server, on a socket of our choosing and safe across fork and exit."""

import atexit
import ctypes
import errno
import os
import socket
import stat
import sys
import time
import weakref
from contextlib import suppress
from datetime import timedelta

from pgsdk import _fork
from pgsdk._deadline import Deadline
from pgsdk._errors import Error, StoreError, UsageError
from pgsdk._text import printable
from pgsdk.stores import _torch
from pgsdk.stores._call import Call
from pgsdk.stores._channel import resolve

# One item for each client that is in a rendezvous. A queue is not a key, so it leaves none behind.
VISITORS = "pgsdk/v1/rendezvous"
LINGER_SECONDS = 3.0

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_running: "weakref.WeakSet[Server]" = weakref.WeakSet()


def bind(host: str, port: int, call: Call) -> socket.socket:
    """A listening socket on the first address of `host` that this machine has."""
    try:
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
        raise StoreError(
            f"{call} failed: {printable(error)}. The host must be an address of this machine, "
            "and only one process may pass is_server=True for a port."
        ) from None


def _listen(family: socket.AddressFamily, address: tuple[object, ...]) -> socket.socket:
    both = address[0] == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(address, family=family, dualstack_ipv6=both)


def check_listener(listener: object, port: int) -> None:
    if (
        not isinstance(listener, socket.socket)
        or listener.fileno() < 0
        or listener.family not in (socket.AF_INET, socket.AF_INET6)
        or listener.type != socket.SOCK_STREAM
        or listener.getsockname()[1] == 0
    ):
        raise UsageError("listen_socket must be an open TCP socket that is bound to a port.")
    if port not in (0, bound := listener.getsockname()[1]):
        raise UsageError(f"listen_socket is bound to port {bound}, but port is {port}.")


class Server:
    """Serves on `listener`, which it owns, until it is closed or collected."""

    def __init__(self, listener: socket.socket) -> None:
        self._torch: _torch.TCPStore | None = None
        self._listener = listener
        self._bound, self.port = listener.getsockname()[:2]
        self.address: str = _LOOPBACK_OF.get(self._bound, self._bound)
        try:
            self._torch = _torch.TCPStore(
                self.address,
                self.port,
                is_master=True,
                timeout=timedelta(seconds=10),
                wait_for_workers=False,
                master_listen_fd=os.dup(listener.fileno()),
                use_libuv=True,
            )
        except RuntimeError as error:
            listener.close()
            raise StoreError(f"The TCPStore server did not start: {printable(error)}") from error
        _running.add(self)
        _fork.track(self)

    def linger(self) -> None:
        """Waits, briefly, until no client is in a rendezvous."""
        deadline, store = Deadline(LINGER_SECONDS), self._torch
        with suppress(RuntimeError):
            while store and store.queue_len(VISITORS) and not deadline.expired():
                time.sleep(0.005)

    def stop(self) -> None:
        self._torch = None
        self._listener.close()

    def _after_fork(self) -> None:
        if self._torch is None:
            return
        # Its destructor would stop the parent's event loop, and join a thread that is not here.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._torch))
        self.stop()
        # libuv's copies would keep the port open, and hide the parent's death from its clients.
        with suppress(OSError):
            for fd in map(int, os.listdir("/dev/fd")):
                with suppress(OSError):
                    if self._serves_on(fd):
                        _fork.disarm(fd)

    def _serves_on(self, fd: int) -> bool:
        if not stat.S_ISSOCK(os.fstat(fd).st_mode):
            return False
        # Saying "non-blocking" keeps Python from changing the mode, which the parent shares.
        probe = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=fd)
        try:
            if probe.family != self._listener.family:
                return False
            host, port = probe.getsockname()[:2]
            return bool(
                probe.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
                and port == self.port
                and (host == self._bound or self._bound in _LOOPBACK_OF)
            )
        finally:
            probe.detach()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.linger()
            self.stop()


@atexit.register
def _linger_at_exit() -> None:
    # The servers go on until the process ends: later exit handlers may still need them.
    for server in list(_running):
        server.linger()
