"""A store served by one of the job's own processes."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pgsdk._deadline import Timeout
from pgsdk._errors import Error, UsageError
from pgsdk._text import host_port, past_limit
from pgsdk.stores import _keepalive
from pgsdk.stores._base import Store, checked_sum
from pgsdk.stores._call import Call
from pgsdk.stores._channel import ProtocolError
from pgsdk.stores._pieces import NOTE_BYTES, Note, needs_pieces
from pgsdk.stores._pool import Pool
from pgsdk.stores._tcp_server import VISITORS, Server, bind, check_listener
from pgsdk.stores._tcp_wire import MAX_PAYLOAD_BYTES, Op, Wire, request

# Telling the server about a rendezvous is a courtesy, and must not use up the caller's deadline.
_COURTESY_SECONDS = 0.5


def _name(key: str) -> bytes:
    """A key as torch's client sends it. Names without the slash are hidden from users."""
    return b"/" + key.encode()


def _ledger(key: str) -> bytes:
    """Holds the notes that were stored at `key` and whose pieces are not deleted yet."""
    return b"pgsdk/v1/notes/" + key.encode()


class TCPStore(Store):
    """A client of a torch TCPStore server. With `is_server=True` it also runs the server.

    The server listens on `host` only; port 0 picks a port, which `port` then holds. It can instead
    take over a bound `listen_socket`. A client waits up to `timeout` for the server to start.
    """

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
            self._server = Server(listen_socket)
            self.port = self._server.port
        address = self._server.address if self._server else self.host
        self._pool = Pool(address, self.port, Wire, durable=False)
        _keepalive.anchor(self, self._pool, self._server)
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
    def _visit(self) -> Iterator[None]:
        """Keeps a closing server up meanwhile. A failure is left for the next call to report."""
        sent = answered = False
        try:
            with (
                suppress(Error),
                self._pool.lease(Call(self, _COURTESY_SECONDS, "entering")) as wire,
            ):
                sent = True
                # torch's older server has no queues and hangs up, which is not its death.
                try:
                    wire.sync(request(Op.QUEUE_PUSH, _name(VISITORS), b""))
                except ConnectionError as error:
                    sent = False
                    raise ProtocolError(str(error)) from None
                answered = True
            yield
        finally:
            # A server that was slow to answer has the item all the same, so it is taken back too.
            seconds = _COURTESY_SECONDS if answered else _COURTESY_SECONDS / 2
            if sent:
                with suppress(Error), self._pool.lease(self._unstoppable(seconds)) as wire:
                    wire.send(request(Op.QUEUE_POP, _name(VISITORS)))
                    if wire.integer():
                        wire.value()

    @staticmethod
    def _unstoppable(seconds: float) -> Call:
        """A call that goes on even if another thread has closed this store meanwhile."""
        return Call(Store(), seconds, "leaving")

    def _read(self, key: str, call: Call) -> bytes | None:
        with self._pool.lease(call) as wire:
            return self._load(wire, key)[1]

    def _swap(self, key: str, old: bytes | None, new: bytes | None, call: Call) -> bool:
        # Only large values come here: the server cannot compare or append those itself.
        assert new is not None
        with self._pool.lease(call) as wire:
            raw, held = self._load(wire, key)
            if held != old:
                return False
            if len(raw) > MAX_PAYLOAD_BYTES:
                what = "this value, grown by append, cannot be compared by the server: it"
                raise ProtocolError(past_limit(what, len(raw), MAX_PAYLOAD_BYTES))
            stored, record = self._upload(wire, key, new)
            wire.send(request(Op.COMPARE_SET, _name(key), raw, stored), record)
            swapped = wire.value() == stored
            self._tidy(wire, key)
            return swapped

    def _keys(self, call: Call) -> list[str]:
        with self._pool.lease(call) as wire:
            wire.send(request(Op.LIST_KEYS))
            return [k[1:].decode(errors="replace") for k in wire.listing() if k.startswith(b"/")]

    def _watch(self, key: str, call: Call) -> None:
        with self._pool.lease(call) as wire:
            wire.send(request(Op.WAIT, 1, _name(key)))
            wire.ready()

    def _set(self, key: str, value: bytes, call: Call) -> None:
        with self._pool.lease(call) as wire:
            stored, record = self._upload(wire, key, value)
            wire.send(request(Op.SET, _name(key), stored), record)
            self._tidy(wire, key)

    def _multi_get(self, keys: list[str], call: Call) -> list[bytes]:
        self._wait(keys, call)
        with self._pool.lease(call) as wire:
            wire.send(request(Op.MULTI_GET, len(keys), *map(_name, keys)))
            values = [wire.value() for _ in keys]
        return [
            value if value and not needs_pieces(value, len(value)) else self._get(key, call)
            for key, value in zip(keys, values, strict=True)
        ]

    def _check(self, keys: list[str], call: Call) -> bool:
        with self._pool.lease(call) as wire:
            wire.send(request(Op.CHECK, len(keys), *map(_name, keys)))
            return wire.ready()

    def _add(self, key: str, amount: int, call: Call) -> int:
        with self._pool.lease(call) as wire:
            # The server hangs up on a value that is not a number, and wraps around on overflow.
            checked_sum(self._load(wire, key)[1], amount, call)
            wire.send(request(Op.ADD, _name(key), amount))
            return wire.integer()

    def _compare_set(self, key: str, expected: bytes, desired: bytes, call: Call) -> bytes:
        if not any(needs_pieces(value, MAX_PAYLOAD_BYTES) for value in (expected, desired)):
            with self._pool.lease(call) as wire:
                wire.send(request(Op.COMPARE_SET, _name(key), expected, desired))
                held = wire.value()
                if Note.parse(held, self.max_value_bytes) is None:
                    return held
        return super()._compare_set(key, expected, desired, call)

    def _append(self, key: str, value: bytes, call: Call) -> None:
        if needs_pieces(value, MAX_PAYLOAD_BYTES):
            super()._append(key, value, call)
            return
        with self._pool.lease(call) as wire:
            wire.sync(request(Op.APPEND, _name(key), value))

    def _delete(self, key: str, call: Call) -> bool:
        with self._pool.lease(call) as wire:
            wire.send(request(Op.DELETE_KEY, _name(key)))
            existed = wire.integer() == 1
            self._tidy(wire, key)
            return existed

    def _load(self, wire: Wire, key: str) -> tuple[bytes, bytes | None]:
        """What the server holds at `key`, and the value that this stands for."""
        # For a missing key GET gives "", and torch's older server hangs up: hence the checks.
        check = request(Op.CHECK, 1, _name(key))
        broken = None
        while True:
            wire.send(check)
            if not wire.ready():
                return b"", None
            wire.send(check, request(Op.GET, _name(key)), check)
            before, raw, after = wire.ready(), wire.value(), wire.ready()
            note = Note.parse(raw, self.max_value_bytes)
            if note is None:
                return raw, raw if raw or (before and after) else None
            if note == broken:
                raise ProtocolError("a piece of this large value is missing from the server")
            parts = []
            for name, _ in note.pieces(MAX_PAYLOAD_BYTES):
                wire.send(request(Op.GET, name))
                parts.append(wire.value(MAX_PAYLOAD_BYTES))
            if sum(map(len, parts)) == note.size:
                return raw, b"".join([*parts, raw[NOTE_BYTES:]])  # The tail was appended later.
            broken = note  # It was replaced while it was being read.

    def _upload(self, wire: Wire, key: str, value: bytes) -> tuple[bytes, bytes]:
        """What to store at `key` for `value`, and a request to send after that is done."""
        if not needs_pieces(value, MAX_PAYLOAD_BYTES):
            return value, b""
        note = Note.new(len(value))
        for name, part in note.pieces(MAX_PAYLOAD_BYTES):
            wire.send(request(Op.SET, name, value[part]))
        return note.encode(), request(Op.APPEND, _ledger(key), note.encode())

    def _tidy(self, wire: Wire, key: str) -> None:
        """Confirms the requests so far, and deletes the pieces of values that they replaced."""
        wire.send(request(Op.CHECK, 1, _ledger(key)))
        if not wire.ready():
            return
        # A note enters the ledger after its write, so one that is not held now never will be.
        wire.send(request(Op.GET, _ledger(key)), request(Op.GET, _name(key)))
        ledger, held = wire.value(MAX_PAYLOAD_BYTES), wire.value()[:NOTE_BYTES]
        entries = [ledger[at : at + NOTE_BYTES] for at in range(0, len(ledger), NOTE_BYTES)]
        dead = [Note.parse(entry, self.max_value_bytes) for entry in entries if entry != held]
        names = [name for note in dead if note for name, _ in note.pieces(MAX_PAYLOAD_BYTES)]
        if held in entries:
            wire.send(request(Op.COMPARE_SET, _ledger(key), ledger, held))
            wire.value()
        else:
            names.append(_ledger(key))
        wire.send(*(request(Op.DELETE_KEY, name) for name in names))
        for _ in names:
            wire.integer()
