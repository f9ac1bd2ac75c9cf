"""The connections to one server, and the errors that their failures become."""

import errno
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from pgsdk._common import fork
from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import DeadlineError, Error, StoreError
from pgsdk._common.limits import shortage
from pgsdk._common.text import printable
from pgsdk.stores._call import Call
from pgsdk.stores._channel import Address, Channel, ProtocolError, resolve

Client = TypeVar("Client")
T = TypeVar("T")

_MAX_IDLE = 8
_RETRY_SECONDS = 0.1
# A silent address is then given up for the next, or for whatever the name has come to mean.
_DIAL_SECONDS = 5.0
# A server that refuses connections for this long is not restarting, and a call fails early.
_RESTART_SECONDS = 10.0


def _may_pass(error: OSError) -> bool:
    """Whether a new connection may help. It does not with a bad certificate, or no descriptors."""
    if isinstance(error, ssl.SSLError):
        return isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError)
    return error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Pool(Generic[Client]):
    """Gives each call a connection to itself, so that a blocked call stalls no other.

    Thread-safe without a lock, so a finalizer or a signal handler may call in at any moment.
    """

    def __init__(
        self,
        host: str,
        port: int,
        greet: Callable[[Channel], Client],
        *,
        tls: ssl.SSLContext | None = None,
        secrets: Sequence[str] = (),
        durable: bool = True,
    ) -> None:
        """`durable` says that the keys outlive the server, so that a restarted one may be used."""
        self._idle: list[tuple[Channel, Client]] = []
        self._host, self._port, self._greet = host, port, greet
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
                    if not _may_pass(error):
                        raise self._failure(call, error) from None
                    cause = printable(error, self._secrets)
                call.pause(_RETRY_SECONDS)
        except DeadlineError as error:
            raise DeadlineError(
                f"{error} Last result: {cause}. Check the address, and that the server is running."
            ) from None

    def run(
        self, call: Call, request: Callable[[Client], T], *, reuse: bool = True, repeat: bool = True
    ) -> T:
        """Calls `request`, and again on a new connection each time that one is lost.

        With `repeat=False`, a request that has begun is not made again.
        """
        begun, lost, restart = False, None, None
        try:
            while True:
                try:
                    with self._borrow(call, reuse) as client:
                        begun, restart = True, None
                        return request(client)
                except Error:
                    raise
                except OSError as error:
                    lost = printable(error, self._secrets)
                    if isinstance(error, ConnectionRefusedError):
                        restart = restart or Deadline(_RESTART_SECONDS)
                    gone = self._gone or (restart is not None and restart.expired())
                    if gone or (begun and not repeat) or not _may_pass(error):
                        raise self._loss(call, error, begun) from None
                call.pause(_RETRY_SECONDS)
        except DeadlineError as error:
            if lost is None:
                raise
            if restart is not None:
                raise self._loss(call, lost, begun) from None
            raise DeadlineError(f"{error} Last result: {lost}.") from None

    @contextmanager
    def lease(self, call: Call, *, reuse: bool = True) -> Iterator[Client]:
        """One try, on one connection."""
        begun = False
        try:
            with self._borrow(call, reuse) as client:
                begun = True
                yield client
        except Error:
            raise
        except OSError as error:
            raise self._loss(call, error, begun) from None

    @contextmanager
    def _borrow(self, call: Call, reuse: bool) -> Iterator[Client]:
        """A connection for `call`. It is dropped if anything goes wrong meanwhile."""
        channel = None
        try:
            channel, client = self._take(call)
            yield client
            if reuse:
                kept, channel = channel, None
                self._give_back(kept, client)
        except ProtocolError as error:
            raise self._failure(call, error) from None
        except ConnectionRefusedError:
            self._gone = not self._durable
            raise
        finally:
            if channel is not None:
                channel.call = None
                channel.close()

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    def _after_fork(self) -> None:
        self._drop_idle()

    def __del__(self) -> None:
        self._drop_idle()

    def _drop_idle(self) -> None:
        while entry := self._pop():
            entry[0].close()

    def _pop(self) -> tuple[Channel, Client] | None:
        with suppress(IndexError):
            return self._idle.pop()
        return None

    def _take(self, call: Call) -> tuple[Channel, Client]:
        while not self._gone and (entry := self._pop()):
            if not entry[0].is_stale():
                entry[0].call = call
                return entry
            entry[0].close()
        if self._gone:
            # A new server on the same port would have none of the keys, and belong to another job.
            raise ConnectionRefusedError("the server has stopped")
        return self._connect(call)

    def _give_back(self, channel: Channel, client: Client) -> None:
        channel.call = None  # A call refers to its store, which an idle channel must not keep.
        if len(self._idle) >= _MAX_IDLE:
            channel.close()
            return
        self._idle.append((channel, client))
        if self._closed:
            self._drop_idle()

    def _connect(self, call: Call) -> tuple[Channel, Client]:
        channel = self._dial(call)
        try:
            if self._tls is not None:
                channel.start_tls(self._tls, self._host)
            client = self._greet(channel)
            if not self._durable:
                self._addresses = [channel.peer]
            return channel, client
        except BaseException:
            channel.close()
            raise

    def _dial(self, call: Call) -> Channel:
        addresses = self._addresses or resolve(self._host, self._port, call)
        failure = OSError("the host has no address")
        for index, (family, address) in enumerate(addresses):
            channel = None
            try:
                channel = Channel(family)
                channel.call = call
                share = call.remaining() / (len(addresses) - index)
                channel.connect(address, min(share, _DIAL_SECONDS))
            except BaseException as error:
                if channel is not None:
                    channel.close()
                if isinstance(error, Error) or not isinstance(error, OSError):
                    raise
                failure = OSError(*error.args)
                if failure.errno and addresses[0][1][0] != self._host:
                    tried = ", ".join(str(each[0]) for _, each in addresses)
                    failure = OSError(failure.errno, f"{failure.strerror} at {tried}")
                continue
            return channel
        raise OSError(*failure.args)

    def _loss(self, call: Call, error: OSError | str, begun: bool) -> StoreError:
        call.refuse_if_closed()
        fate = "may or may not have been applied" if begun else "was not sent"
        advice = f" The request {fate}."
        if isinstance(error, str) or _may_pass(error):
            advice = " The server may be gone." + advice
        return self._failure(call, error, advice)

    def _failure(self, call: Call, error: object, advice: str = "") -> StoreError:
        cause = printable(error, self._secrets).rstrip(".")
        limit = f" {words}" if isinstance(error, OSError) and (words := shortage(error)) else ""
        return StoreError(f"{call} failed: {cause}.{limit}{advice}")
