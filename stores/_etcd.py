"""A store on an etcd v3 cluster."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from pgsdk._common.deadline import Timeout
from pgsdk._common.errors import UsageError
from pgsdk.stores._call import Call
from pgsdk.stores._chunks import Placeholder, needs_chunks
from pgsdk.stores._connection import Connection, ProtocolError
from pgsdk.stores._etcd_wire import Json, Login, Wire, decode, encode, parsing
from pgsdk.stores._external import ExternalStore, RequestId

T = TypeVar("T")

_NAMESPACE = b"pgsdk/v1/key/"
_REQUEST_IDS = b"pgsdk/v1/receipt/"
# The results that are stored under a request id: the write was made, or its conditions failed.
_OUTCOMES = (b"1", b"0")
# etcd refuses a request over 1.5 MiB unless it is configured otherwise.
_CHUNK_BYTES = 1 << 20


class _Entry(NamedTuple):
    value: bytes | None
    revision: int  # The revision of the key's last change, or 0 if it is missing.


class _Lease(NamedTuple):
    """The etcd lease under which request ids expire."""

    id: int
    end: float


def _name(key: str) -> bytes:
    return _NAMESPACE + key.encode()


def _one(name: bytes) -> Json:
    return {"key": encode(name)}


def _all_under(prefix: bytes) -> Json:
    return {"key": encode(prefix), "range_end": encode(prefix[:-1] + bytes([prefix[-1] + 1]))}


def _changed_at(name: bytes, revision: int, relation: str = "EQUAL") -> Json:
    """A condition on the revision of a key's last change, which is 0 for a missing key."""
    return {**_one(name), "target": "MOD", "result": relation, "mod_revision": revision}


def _count(reply: Json) -> int:
    return int(reply.get("count", 0))


def _fetch(wire: Wire, name: bytes) -> _Entry:
    for pair in wire.ask("kv/range", _one(name)).get("kvs", []):
        return _Entry(decode(pair.get("value", "")), int(pair["mod_revision"]))
    return _Entry(None, 0)


@parsing()
def _handshake(login: Login, connection: Connection) -> Wire:
    wire = Wire(login, connection)
    wire.ask("kv/range", {**_one(_NAMESPACE), "count_only": True})
    return wire


class EtcdStore(ExternalStore):
    """A store at `etcd://user:password@host:port`, or `etcds://` for TLS."""

    # etcd keeps old versions until it is compacted, and holds 2 GiB by default.
    max_value_bytes = 64 << 20

    def __init__(self, url: str, *, timeout: Timeout = 300) -> None:
        super().__init__(url, "etcd", timeout)
        if self._url.password and not self._url.username:
            raise UsageError("An etcd URL with a password needs a user name too.")
        self._lease = _Lease(0, 0)
        self._connect(functools.partial(_handshake, Login(self._url)))

    def _ask(self, call: Call, path: str, body: Json, read: Callable[[Json], T]) -> T:
        """Sends a request that does no harm if it is applied twice."""

        @parsing()
        def request(wire: Wire) -> T:
            return read(wire.ask(path, body))

        return self._pool.run(call, request)

    def _write(self, call: Call, conditions: list[Json], kind: str, change: Json) -> bool:
        """Makes `change` once, if `conditions` hold. Returns whether they did."""

        @parsing()
        def send(wire: Wire, request_id: RequestId) -> tuple[bool, list[Placeholder | None]]:
            name = _REQUEST_IDS + request_id.name
            entry = {**_one(name), "lease": self._lease_for(wire, request_id.seconds)}
            made, refused = ({"request_put": {**entry, "value": encode(v)}} for v in _OUTCOMES)
            success = [{f"request_{kind}": {**change, "prev_kv": True}}, made]
            attempt = {"compare": conditions, "success": success, "failure": [refused]}
            once = {
                "compare": [_changed_at(name, 0)],
                "success": [
                    {"request_txn": attempt},
                    {"request_delete_range": _one(_REQUEST_IDS + request_id.obsolete)},
                ],
                "failure": [{"request_range": _one(name)}],
            }
            try:
                first = wire.ask("kv/txn", once)["responses"][0]
            except ProtocolError as error:
                if "lease not found" not in str(error):
                    raise
                self._lease = _Lease(0, 0)
                raise ConnectionError(error) from None
            if "response_range" in first:
                return decode(first["response_range"]["kvs"][0]["value"]) == _OUTCOMES[0], []
            if not first["response_txn"].get("succeeded"):
                return False, []
            answer = first["response_txn"]["responses"][0][f"response_{kind}"]
            pairs = answer.get("prev_kvs", [answer.get("prev_kv", {})])
            return True, [self._placeholder(decode(pair.get("value", ""))) for pair in pairs]

        applied, replaced = self._write_once(call, send)
        for placeholder in replaced:
            self._discard(placeholder, call)
        return applied

    def _lease_for(self, wire: Wire, seconds: int) -> int:
        lease, now = self._lease, time.monotonic()
        if lease.end < now + seconds:
            granted = wire.ask("lease/grant", {"TTL": 2 * seconds})
            lease = self._lease = _Lease(int(granted["ID"]), now + 2 * seconds)
        return lease.id

    def _put(self, key: str, value: bytes, conditions: list[Json], call: Call) -> bool:
        placeholder = Placeholder.new(len(value)) if needs_chunks(value, _CHUNK_BYTES) else None
        for name, part in placeholder.chunks(_CHUNK_BYTES) if placeholder else ():
            self._ask(call, "kv/put", {**_one(name), "value": encode(value[part])}, bool)
        stored = placeholder.encode() if placeholder else value
        change = {**_one(_name(key)), "value": encode(stored)}
        if not (applied := self._write(call, conditions, "put", change)):
            self._discard(placeholder, call)
        return applied

    def _read(self, key: str, call: Call) -> bytes | None:
        return self._load(key, call).value

    def _swap(self, key: str, old: bytes | None, new: bytes | None, call: Call) -> bool:
        assert new is not None
        entry = _Entry(None, 0) if old is None else self._load(key, call)
        unchanged = _changed_at(_name(key), entry.revision)
        return entry.value == old and self._put(key, new, [unchanged], call)

    def _keys(self, call: Call) -> list[str]:
        def read(reply: Json) -> list[str]:
            names = [decode(pair["key"]) for pair in reply.get("kvs", [])]
            return [name[len(_NAMESPACE) :].decode(errors="replace") for name in names]

        return self._ask(call, "kv/range", {**_all_under(_NAMESPACE), "keys_only": True}, read)

    def _watch(self, key: str, call: Call) -> None:
        @parsing()
        def listen(wire: Wire) -> None:
            reply = wire.ask("kv/range", {**_one(_name(key)), "count_only": True})
            if not _count(reply):
                wire.await_event(_name(key), int(reply["header"]["revision"]))

        self._pool.run(call, listen, reuse=False)

    def _set(self, key: str, value: bytes, call: Call) -> None:
        self._put(key, value, [], call)

    def _check(self, keys: list[str], call: Call) -> bool:
        queries = ({**_one(_name(key)), "count_only": True} for key in keys)
        return all(self._ask(call, "kv/range", query, _count) for query in queries)

    def _delete(self, key: str, call: Call) -> bool:
        exists = _changed_at(_name(key), 0, "GREATER")
        return self._write(call, [exists], "delete_range", _one(_name(key)))

    def _load(self, key: str, call: Call) -> _Entry:
        @parsing()
        def load(wire: Wire) -> _Entry:
            broken = None
            while True:
                entry = _fetch(wire, _name(key))
                placeholder = self._placeholder(entry.value or b"")
                if placeholder is None:
                    return entry
                if placeholder == broken:
                    raise ProtocolError("a chunk of this large value is missing from the server")
                names = (name for name, _ in placeholder.chunks(_CHUNK_BYTES))
                value = b"".join(_fetch(wire, name).value or b"" for name in names)
                if len(value) == placeholder.size:
                    return _Entry(value, entry.revision)
                broken = placeholder  # It was replaced while it was being read.

        return self._pool.run(call, load)

    def _placeholder(self, stored: bytes) -> Placeholder | None:
        return Placeholder.parse(stored, self.max_value_bytes)

    def _discard(self, placeholder: Placeholder | None, call: Call) -> None:
        """Deletes the chunks of a value that no key holds."""
        if placeholder is not None:
            self._ask(call, "kv/deleterange", _all_under(placeholder.key_prefix), bool)
