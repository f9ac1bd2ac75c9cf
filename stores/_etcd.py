"""A store on an etcd v3 cluster."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pgsdk._deadline import Timeout
from pgsdk._errors import UsageError
from pgsdk.stores._call import Call
from pgsdk.stores._channel import Channel, ProtocolError
from pgsdk.stores._etcd_wire import Json, Login, Wire, decode, encode, parsing
from pgsdk.stores._hosted import HostedStore
from pgsdk.stores._pieces import Note, needs_pieces
from pgsdk.stores._url import parse_server

_NAMESPACE = b"pgsdk/v1/key/"
# etcd refuses a request over 1.5 MiB unless it is configured otherwise.
_PIECE_BYTES = 1 << 20


class _Entry(NamedTuple):
    value: bytes | None
    revision: int  # Of the key's last change, or 0 if it is missing.


def _name(key: str) -> bytes:
    return _NAMESPACE + key.encode()


def _one(name: bytes) -> Json:
    return {"key": encode(name)}


def _all_under(folder: bytes) -> Json:
    return {"key": encode(folder), "range_end": encode(folder[:-1] + bytes([folder[-1] + 1]))}


def _greet(login: Login, channel: Channel) -> Wire:
    wire = Wire(login, channel)
    with parsing():
        wire.ask("kv/range", {**_one(_NAMESPACE), "count_only": True})
    return wire


class EtcdStore(HostedStore):
    """A store at `etcd://user:password@host:port`, or `etcds://` for TLS."""

    # etcd keeps old versions until it is compacted, and holds 2 GiB by default.
    max_value_bytes = 64 << 20

    def __init__(self, url: str, *, timeout: Timeout = 300) -> None:
        super().__init__(timeout=timeout)
        self._url = parse_server(url, "etcd")
        if self._url.password and not self._url.username:
            raise UsageError("An etcd URL with a password needs a user name too.")
        self._connect(functools.partial(_greet, Login(self._url)))

    @contextmanager
    def _wire(self, call: Call, *, reuse: bool = True) -> Iterator[Wire]:
        with self._pool.lease(call, reuse=reuse) as wire, parsing():
            yield wire

    def _read(self, key: str, call: Call) -> bytes | None:
        with self._wire(call) as wire:
            return self._load(wire, key).value

    def _swap(self, key: str, old: bytes | None, new: bytes | None, call: Call) -> bool:
        assert new is not None
        with self._wire(call) as wire:
            entry = _Entry(None, 0) if old is None else self._load(wire, key)
            if entry.value != old:
                return False
            stored = self._upload(wire, new)
            unchanged = {**_one(_name(key)), "target": "MOD", "mod_revision": entry.revision}
            put = {**_one(_name(key)), "value": encode(stored), "prev_kv": True}
            reply = wire.ask("kv/txn", {"compare": [unchanged], "success": [{"request_put": put}]})
            if not reply.get("succeeded"):
                self._discard(wire, put)
                return False
            self._discard(wire, reply["responses"][0]["response_put"].get("prev_kv", {}))
            return True

    def _keys(self, call: Call) -> list[str]:
        with self._wire(call) as wire:
            reply = wire.ask("kv/range", {**_all_under(_NAMESPACE), "keys_only": True})
            names = [decode(pair["key"]) for pair in reply.get("kvs", [])]
        return [name[len(_NAMESPACE) :].decode(errors="replace") for name in names]

    def _watch(self, key: str, call: Call) -> None:
        with self._wire(call, reuse=False) as wire:
            reply = wire.ask("kv/range", {**_one(_name(key)), "count_only": True})
            if not int(reply.get("count", 0)):
                wire.await_event(_name(key), int(reply["header"]["revision"]))

    def _set(self, key: str, value: bytes, call: Call) -> None:
        with self._wire(call) as wire:
            put = {**_one(_name(key)), "value": encode(self._upload(wire, value)), "prev_kv": True}
            self._discard(wire, wire.ask("kv/put", put).get("prev_kv", {}))

    def _check(self, keys: list[str], call: Call) -> bool:
        with self._wire(call) as wire:
            queries = ({**_one(_name(key)), "count_only": True} for key in keys)
            return all(int(wire.ask("kv/range", query).get("count", 0)) for query in queries)

    def _delete(self, key: str, call: Call) -> bool:
        with self._wire(call) as wire:
            reply = wire.ask("kv/deleterange", {**_one(_name(key)), "prev_kv": True})
            for pair in reply.get("prev_kvs", []):
                self._discard(wire, pair)
            return bool(int(reply.get("deleted", 0)))

    def _load(self, wire: Wire, key: str) -> _Entry:
        def fetch(name: bytes) -> _Entry:
            for pair in wire.ask("kv/range", _one(name)).get("kvs", []):
                return _Entry(decode(pair.get("value", "")), int(pair["mod_revision"]))
            return _Entry(None, 0)

        broken = None
        while True:
            entry = fetch(_name(key))
            note = Note.parse(entry.value or b"", self.max_value_bytes)
            if note is None:
                return entry
            if note == broken:
                raise ProtocolError("a piece of this large value is missing from the server")
            value = b"".join(fetch(name).value or b"" for name, _ in note.pieces(_PIECE_BYTES))
            if len(value) == note.size:
                return _Entry(value, entry.revision)
            broken = note  # It was replaced while it was being read.

    def _upload(self, wire: Wire, value: bytes) -> bytes:
        """What to store at a key for `value`."""
        if not needs_pieces(value, _PIECE_BYTES):
            return value
        note = Note.new(len(value))
        for name, part in note.pieces(_PIECE_BYTES):
            wire.ask("kv/put", {**_one(name), "value": encode(value[part])})
        return note.encode()

    def _discard(self, wire: Wire, pair: Json) -> None:
        """Deletes the pieces, if any, of a value that no key holds."""
        if note := Note.parse(decode(pair.get("value", "")), self.max_value_bytes):
            wire.ask("kv/deleterange", _all_under(note.folder))
