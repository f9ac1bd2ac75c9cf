"""The connections to one server, and the errors that their failures become."""

import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from pgsdk import _fork
from pgsdk._errors import DeadlineError, Error, StoreError
from pgsdk._text import printable
from pgsdk.stores._call import Call
from pgsdk.stores._channel import Address, Channel, ProtocolError, resolve

Client = TypeVar("Client")

_MAX_IDLE = 8


class Pool(Generic[Client]):
    """Gives each call a connection to itself, so that a blocked call stalls no other.

    Thread-safe without a lock, so a finalizer or a signal handler may call in at any moment.
    Nothing is ever sent twice: a connection is checked before a request, and not retried after.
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
        _fork.track(self)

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
                    cause = printable(error, self._secrets)
                call.pause(0.1)
        except DeadlineError as error:
            raise DeadlineError(
                f"{error} Last result: {cause}. Check the address, and that the server is running."
            ) from None

    @contextmanager
    def lease(self, call: Call, *, reuse: bool = True) -> Iterator[Client]:
        """A connection for `call`. It is dropped if anything goes wrong meanwhile."""
        channel = None
        try:
            channel, client = self._take(call)
            yield client
            if reuse:
                kept, channel = channel, None
                self._give_back(kept, client)
        except Error:
            raise
        except ProtocolError as error:
            raise self._failure(call, error) from None
        except OSError as error:
            call.refuse_if_closed()
            if not self._durable and isinstance(error, ConnectionError):
                self._gone = True
            advice = "The request was not sent."
            if channel is not None:
                advice = "The request may or may not have been applied."
            raise self._failure(call, error, f" The server may be gone. {advice}") from None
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
            self._gone = not self._durable
        if self._gone:
            # A new server on the same port would have none of the keys, and belong to another job.
            raise ConnectionResetError("the connection to the server was lost")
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
            return channel, self._greet(channel)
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
                channel.connect(address, call.remaining() / (len(addresses) - index))
            except BaseException as error:
                if channel is not None:
                    channel.close()
                if isinstance(error, Error) or not isinstance(error, OSError):
                    raise
                failure = OSError(*error.args)
                continue
            if not self._durable:
                self._addresses = [(family, address)]
            return channel
        raise OSError(*failure.args)

    def _failure(self, call: Call, error: Exception, advice: str = "") -> StoreError:
        cause = printable(error, self._secrets).rstrip(".")
        return StoreError(f"{call} failed: {cause}.{advice}")
