"""The connections to one server, and the errors that their failures become."""

import errno
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from pgsdk._common import fork
from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import DeadlineError, Error, StoreError
from pgsdk._common.limits import shortage
from pgsdk._common.text import printable
from pgsdk.stores._call import Call
from pgsdk.stores._connection import Address, Connection, ProtocolError, resolve

W = TypeVar("W")  # The class that speaks a server's wire protocol on one connection.
T = TypeVar("T")

_MAX_IDLE = 8
_RETRY_SECONDS = 0.1
# After this long without an answer, the next address is tried, or the name is resolved again.
_DIAL_SECONDS = 5.0
# A server that refuses connections for this long is not restarting, and a call fails early.
_RESTART_SECONDS = 10.0


def _is_transient(error: OSError) -> bool:
    """Whether a new connection may help. A bad certificate or a lack of descriptors persists."""
    if isinstance(error, ssl.SSLError):
        return isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError)
    return error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Pool(Generic[W]):
    """Gives each call a connection to itself, so that a blocked call stalls no other.

    It is thread-safe without a lock, so a finalizer or a signal handler may call in at any moment.
    """

    def __init__(
        self,
        host: str,
        port: int,
        handshake: Callable[[Connection], W],
        *,
        tls: ssl.SSLContext | None = None,
        secrets: Sequence[str] = (),
        durable: bool = True,
    ) -> None:
        """`durable` says that the keys outlive the server, so that a restarted one may be used."""
        self._idle: list[tuple[Connection, W]] = []
        self._host, self._port, self._handshake = host, port, handshake
        self._tls, self._secrets, self._durable = tls, secrets, durable
        self._addresses: list[Address] = []
        self._closed = False
        self._gone = False
        fork.track(self)

    def await_server(self, call: Call) -> None:
        """Makes the first connection, waiting for a server that has not started yet."""
        cause = "no answer"
        try:
            while True:
                try:
                    self._give_back(*self._connect(call))
                    return
                except Error:
                    raise
                except (ssl.SSLError, ProtocolError) as error:
                    raise self._failure(call, error) from None
                except OSError as error:
                    if not _is_transient(error):
                        raise self._failure(call, error) from None
                    cause = printable(error, self._secrets)
                call.pause(_RETRY_SECONDS)
        except DeadlineError as error:
            raise DeadlineError(
                f"{error} Last result: {cause}. Check the address, and that the server is running."
            ) from None

    def run(self, call: Call, request: Callable[[W], T], *, reuse: bool = True) -> T:
        """Calls `request`, and again on a new connection each time that one is lost.

        With `reuse=False`, the connection is closed afterwards, as a subscription needs.
        """
        begun, lost, restart = False, None, None
        try:
            while True:
                try:
                    with self._borrow(call, reuse) as wire:
                        begun, restart = True, None
                        return request(wire)
                except Error:
                    raise
                except OSError as error:
                    lost = printable(error, self._secrets)
                    if isinstance(error, ConnectionRefusedError):
                        restart = restart or Deadline(_RESTART_SECONDS)
                    gone = self._gone or (restart is not None and restart.expired())
                    if gone or not _is_transient(error):
                        raise self._loss(call, error, begun) from None
                call.pause(_RETRY_SECONDS)
        except DeadlineError as error:
            if lost is None:
                raise
            if restart is not None:
                raise self._loss(call, lost, begun) from None
            raise DeadlineError(f"{error} Last result: {lost}.") from None

    @contextmanager
    def without_retry(self, call: Call) -> Iterator[W]:
        """Gives a connection for a single attempt. Losing it raises `StoreError`."""
        begun = False
        try:
            with self._borrow(call, reuse=True) as wire:
                begun = True
                yield wire
        except Error:
            raise
        except OSError as error:
            raise self._loss(call, error, begun) from None

    @contextmanager
    def _borrow(self, call: Call, reuse: bool) -> Iterator[W]:
        """Gives `call` a connection, which is closed if the block raises."""
        connection = None
        try:
            connection, wire = self._take(call)
            yield wire
            if reuse:
                kept, connection = connection, None
                self._give_back(kept, wire)
        except ProtocolError as error:
            raise self._failure(call, error) from None
        except ConnectionRefusedError:
            self._gone = not self._durable
            raise
        finally:
            if connection is not None:
                connection.call = None
                connection.close()

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    def _drop_idle(self) -> None:
        while entry := self._pop():
            entry[0].close()

    _after_fork = __del__ = _drop_idle

    def _pop(self) -> tuple[Connection, W] | None:
        try:  # Not `suppress`: at exit, `__del__` may run after the module's globals are gone.
            return self._idle.pop()
        except IndexError:
            return None

    def _take(self, call: Call) -> tuple[Connection, W]:
        while not self._gone and (entry := self._pop()):
            if not entry[0].is_stale():
                entry[0].call = call
                return entry
            entry[0].close()
        if self._gone:
            # A new server on the same port would have none of the keys, and belong to another job.
            raise ConnectionRefusedError("the server has stopped")
        return self._connect(call)

    def _give_back(self, connection: Connection, wire: W) -> None:
        connection.call = None  # Through the call, an idle connection would keep the store alive.
        if len(self._idle) >= _MAX_IDLE:
            connection.close()
            return
        self._idle.append((connection, wire))
        if self._closed:
            self._drop_idle()

    def _connect(self, call: Call) -> tuple[Connection, W]:
        connection = self._dial(call)
        try:
            if self._tls is not None:
                connection.start_tls(self._tls, self._host)
            wire = self._handshake(connection)
            if not self._durable:
                self._addresses = [connection.peer]
            return connection, wire
        except BaseException:
            connection.close()
            raise

    def _dial(self, call: Call) -> Connection:
        addresses = self._addresses or resolve(self._host, self._port, call)
        failure = OSError("the host has no address")
        for index, (family, address) in enumerate(addresses):
            connection = None
            try:
                connection = Connection(family)
                connection.call = call
                share = call.remaining() / (len(addresses) - index)
                connection.connect(address, min(share, _DIAL_SECONDS))
            except BaseException as error:
                if connection is not None:
                    connection.close()
                if isinstance(error, Error) or not isinstance(error, OSError):
                    raise
                failure = OSError(*error.args)
                if failure.errno and addresses[0][1][0] != self._host:
                    tried = ", ".join(str(each[0]) for _, each in addresses)
                    failure = OSError(failure.errno, f"{failure.strerror} at {tried}")
                continue
            return connection
        raise OSError(*failure.args)

    def _loss(self, call: Call, error: OSError | str, begun: bool) -> StoreError:
        call.refuse_if_closed()
        fate = "may or may not have been applied" if begun else "was not sent"
        advice = f" The request {fate}."
        if isinstance(error, str) or _is_transient(error):
            advice = " The server may be gone." + advice
        return self._failure(call, error, advice)

    def _failure(self, call: Call, error: object, advice: str = "") -> StoreError:
        cause = printable(error, self._secrets).rstrip(".")
        limit = f" {words}" if isinstance(error, OSError) and (words := shortage(error)) else ""
        return StoreError(f"{call} failed: {cause}.{limit}{advice}")
