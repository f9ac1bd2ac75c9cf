"""A store served by one of the job's own processes."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from pgsdk._common.deadline import Timeout
from pgsdk._common.errors import Error, UsageError
from pgsdk._common.text import host_port, past_limit
from pgsdk.stores import _keepalive
from pgsdk.stores._base import checked_sum
from pgsdk.stores._call import Call
from pgsdk.stores._chunks import PLACEHOLDER_BYTES, Placeholder, needs_chunks
from pgsdk.stores._connection import ProtocolError
from pgsdk.stores._pool import Pool
from pgsdk.stores._store import Store
from pgsdk.stores._tcp_once import AtMostOnce
from pgsdk.stores._tcp_server import RENDEZVOUS_QUEUE, Server, bind, check_listener
from pgsdk.stores._tcp_wire import MAX_PAYLOAD_BYTES, Handshake, Op, Wire, request

T = TypeVar("T")

# Telling the server about a rendezvous is optional, and must not use up the caller's deadline.
_ANNOUNCE_SECONDS = 0.5


def _name(key: str) -> bytes:
    """A key as torch's client sends it. Names without the slash are hidden from users."""
    return b"/" + key.encode()


def _reply_lost(what: str) -> ProtocolError:
    return ProtocolError(f"the server carried it out, but the connection was lost before {what}")


def _placeholder_list(key: str) -> bytes:
    """The hidden key that lists the placeholders of `key` whose chunks are not deleted yet."""
    return b"pgsdk/v1/notes/" + key.encode()


class TCPStore(Store):
    """A client of a torch TCPStore server. With `is_server=True` it also runs the server.

    If `host` is an IP address or localhost, the server listens only there, and for any other name
    on all addresses. Port 0 picks a port, which `port` then holds. The server can instead take over
    a bound `listen_socket`. A client waits up to `timeout` for the server to start.
    """

    _shared_with_torch = False

    def __init__(
        self,
        host: str,
        port: int,
        *,
        is_server: bool = False,
        timeout: Timeout = 300,
        listen_socket: socket.socket | None = None,
    ) -> None:
        super().__init__(timeout=timeout)
        if not isinstance(host, str) or not host.strip("[] ") or not host.isprintable():
            raise UsageError(f"host must be a host name or an IP address, not {host!r}.")
        if not isinstance(port, int) or isinstance(port, bool) or not 0 <= port <= 65535:
            raise UsageError(f"port must be an integer from 0 to 65535, not {port!r}.")
        if not is_server and (port == 0 or listen_socket is not None):
            raise UsageError("Port 0 and listen_socket are for the server: pass is_server=True.")
        self.host, self.port = host.strip("[] "), port
        self._server = None
        if is_server:
            if listen_socket is None:
                listen_socket = bind(self.host, port, self._call("listening"))
            check_listener(listen_socket, port)
            self._server = Server(listen_socket, self._shared_with_torch)
            self.port = self._server.port
        address = self._server.address if self._server else self.host
        self._pool = Pool(address, self.port, Handshake(), durable=False)
        _keepalive.add_dependencies(self, self._pool, self._server)
        try:
            self._pool.await_server(self._call("connecting"))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Closes this client. A server first waits, briefly, for clients in a rendezvous."""
        try:
            if self._server is not None:
                self._server.linger()
        finally:
            super().close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({host_port(self.host, self.port)})"

    def _close(self) -> None:
        self._pool.close()
        if self._server is not None:
            self._server.stop()

    @contextmanager
    def _in_rendezvous(self) -> Iterator[None]:
        """Keeps a closing server up during the block. The next call reports any failure."""
        sent = answered = False
        try:
            with (
                suppress(Error),
                self._pool.without_retry(Call(self, _ANNOUNCE_SECONDS, "entering")) as wire,
            ):
                sent = True
                # torch's older server has no queues, and hangs up.
                try:
                    wire.sync(request(Op.QUEUE_PUSH, _name(RENDEZVOUS_QUEUE), b""))
                except ConnectionError:
                    sent = False
                    raise
                answered = True
            yield
        finally:
            # A server that was slow to answer has the item all the same, so it is removed too.
            seconds = _ANNOUNCE_SECONDS if answered else _ANNOUNCE_SECONDS / 2
            if sent:
                # This call is not tied to this store, which another thread may have closed.
                leaving = Call(Store(), seconds, "leaving")
                with suppress(Error), self._pool.without_retry(leaving) as wire:
                    wire.send(request(Op.QUEUE_POP, _name(RENDEZVOUS_QUEUE)))
                    if wire.integer():
                        wire.value()

    def _write(self, key: str, call: Call, attempt: Callable[[Wire, AtMostOnce], T]) -> T:
        once = AtMostOnce()

        def clean_up(wire: Wire) -> None:
            once.forget(wire, then=request(Op.CHECK, 1, _placeholder_list(key)))
            if wire.ready():
                self._delete_stale_chunks(wire, key)

        result = self._pool.run(call, lambda wire: attempt(wire, once))
        with suppress(Error):  # The write stands, even if it has made the server's process exit.
            self._pool.run(call, clean_up)
        return result

    def _read(self, key: str, call: Call) -> bytes | None:
        return self._pool.run(call, lambda wire: self._load(wire, key)[1])

    def _swap(self, key: str, old: bytes | None, new: bytes | None, call: Call) -> bool:
        assert new is not None

        def swap(wire: Wire, once: AtMostOnce) -> bool:
            if once.was_applied(wire):
                if self._load(wire, key)[1] != new:
                    raise _reply_lost("it said whether the value matched")
                return True
            raw = old or b""
            if needs_chunks(raw, MAX_PAYLOAD_BYTES):  # The server can compare only its placeholder.
                raw, held = self._load(wire, key)
                if held != old:
                    return False
            if len(raw) > MAX_PAYLOAD_BYTES:
                what = "this value, grown by append, cannot be compared by the server: it"
                raise ProtocolError(past_limit(what, len(raw), MAX_PAYLOAD_BYTES))
            stored, record = self._upload(wire, key, new)
            write = request(Op.COMPARE_SET, _name(key), raw, stored) + record
            return once.send(wire, write, wire.value) == stored

        return self._write(key, call, swap)

    def _keys(self, call: Call) -> list[str]:
        names = self._ask(call, request(Op.LIST_KEYS), Wire.listing)
        return [name[1:].decode(errors="replace") for name in names if name.startswith(b"/")]

    def _watch(self, key: str, call: Call) -> None:
        self._ask(call, request(Op.WAIT, 1, _name(key)), Wire.ready)

    def _set(self, key: str, value: bytes, call: Call) -> None:
        def put(wire: Wire, once: AtMostOnce) -> None:
            if not once.was_applied(wire):
                stored, record = self._upload(wire, key, value)
                once.send(wire, request(Op.SET, _name(key), stored) + record, lambda: None)

        self._write(key, call, put)

    def _multi_get(self, keys: list[str], call: Call) -> list[bytes]:
        self._wait(keys, call)
        question = request(Op.MULTI_GET, len(keys), *map(_name, keys))
        values = self._ask(call, question, lambda wire: [wire.value() for _ in keys])
        return [
            value if value and not needs_chunks(value, len(value)) else self._get(key, call)
            for key, value in zip(keys, values, strict=True)
        ]

    def _check(self, keys: list[str], call: Call) -> bool:
        return self._ask(call, request(Op.CHECK, len(keys), *map(_name, keys)), Wire.ready)

    def _add(self, key: str, amount: int, call: Call) -> int:
        def add(wire: Wire, once: AtMostOnce) -> int:
            if once.was_applied(wire):
                raise _reply_lost("it gave the sum")
            # The server hangs up on a value that is not a number, and wraps around on overflow.
            checked_sum(self._load(wire, key)[1], amount, call)
            return once.send(wire, request(Op.ADD, _name(key), amount), wire.integer)

        return self._write(key, call, add)

    def _append(self, key: str, value: bytes, call: Call) -> None:
        def append(wire: Wire, once: AtMostOnce) -> None:
            if not once.was_applied(wire):
                once.send(wire, request(Op.APPEND, _name(key), value), lambda: None)

        if needs_chunks(value, MAX_PAYLOAD_BYTES):
            super()._append(key, value, call)
        else:
            self._write(key, call, append)

    def _delete(self, key: str, call: Call) -> bool:
        def delete(wire: Wire, once: AtMostOnce) -> bool:
            if once.was_applied(wire):
                raise _reply_lost("it said whether the key existed")
            return once.send(wire, request(Op.DELETE_KEY, _name(key)), wire.integer) == 1

        return self._write(key, call, delete)

    def _ask(self, call: Call, question: bytes, read_reply: Callable[[Wire], T]) -> T:
        def ask(wire: Wire) -> T:
            wire.send(question)
            return read_reply(wire)

        return self._pool.run(call, ask)

    def _load(self, wire: Wire, key: str) -> tuple[bytes, bytes | None]:
        """Returns the bytes that the server holds at `key`, and the value that they stand for."""
        # For a missing key GET gives "", and torch's older server hangs up: hence the checks.
        check = request(Op.CHECK, 1, _name(key))
        broken = None
        while True:
            wire.send(check)
            if not wire.ready():
                return b"", None
            wire.send(check, request(Op.GET, _name(key)), check)
            before, raw, after = wire.ready(), wire.value(), wire.ready()
            placeholder = Placeholder.parse(raw, self.max_value_bytes)
            if placeholder is None:
                return raw, raw if raw or (before and after) else None
            if placeholder == broken:
                raise ProtocolError("a chunk of this large value is missing from the server")
            parts = []
            for name, _ in placeholder.chunks(MAX_PAYLOAD_BYTES):
                wire.send(request(Op.GET, name))
                parts.append(wire.value(MAX_PAYLOAD_BYTES))
            if sum(map(len, parts)) == placeholder.size:
                appended = raw[PLACEHOLDER_BYTES:]
                return raw, b"".join([*parts, appended])
            broken = placeholder  # It was replaced while it was being read.

    def _upload(self, wire: Wire, key: str, value: bytes) -> tuple[bytes, bytes]:
        """Writes any chunks. Returns what to store at `key`, and a request to send after that."""
        if not needs_chunks(value, MAX_PAYLOAD_BYTES):
            return value, b""
        placeholder = Placeholder.new(len(value))
        for name, part in placeholder.chunks(MAX_PAYLOAD_BYTES):
            wire.send(request(Op.SET, name, value[part]))
        stored = placeholder.encode()
        return stored, request(Op.APPEND, _placeholder_list(key), stored)

    def _delete_stale_chunks(self, wire: Wire, key: str) -> None:
        """Deletes the chunks of values that were replaced."""
        # A placeholder is listed after it was stored, so if the key lacks it now, it is stale.
        wire.send(request(Op.GET, _placeholder_list(key)), request(Op.GET, _name(key)))
        listed, held = wire.value(MAX_PAYLOAD_BYTES), wire.value()[:PLACEHOLDER_BYTES]
        starts = range(0, len(listed), PLACEHOLDER_BYTES)
        entries = [listed[at : at + PLACEHOLDER_BYTES] for at in starts]
        names = []
        for entry in entries:
            if entry != held and (stale := Placeholder.parse(entry, self.max_value_bytes)):
                names += [name for name, _ in stale.chunks(MAX_PAYLOAD_BYTES)]
        if held in entries:
            wire.send(request(Op.COMPARE_SET, _placeholder_list(key), listed, held))
            wire.value()
        else:
            names.append(_placeholder_list(key))
        wire.send(*(request(Op.DELETE_KEY, name) for name in names))
        for _ in names:
            wire.integer()
