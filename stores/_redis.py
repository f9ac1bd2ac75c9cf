"""A store on a Redis or Valkey server."""

import functools
from typing import Any, TypeVar

from pgsdk._common.deadline import Timeout
from pgsdk._common.errors import StoreError
from pgsdk._common.text import past_limit
from pgsdk.stores._call import Call
from pgsdk.stores._external import ExternalStore, RequestId
from pgsdk.stores._redis_wire import Wire

T = TypeVar("T")

# Every key starts with this. Its creation is published on the pub/sub channel of the same name.
_NAMESPACE = b"pgsdk:v1:"
_REQUEST_IDS = b"pgsdk:receipt:"

# Redis runs each script atomically. A script gets the key as KEYS[1] and the size limit as ARGV[1].
# It returns its result in a list, or a bare number, the size, if a value is past the limit.
_PRELUDE = """
local key, limit = KEYS[1], tonumber(ARGV[1])
local size = redis.call('STRLEN', key)
"""
_READ = "if size > limit then return size end return {redis.call('GET', key)}"
# This wraps the body of a write, so that it is applied once. KEYS[2] is the request id, KEYS[3] an
# obsolete id to delete, and ARGV[2] the seconds for which the result is kept.
_ONCE = """
local function write(command, value)
  if redis.call('EXISTS', key) == 0 then redis.call('PUBLISH', key, '') end
  redis.call(command, key, value)
end
local function apply(value, expected) %s end
local result = redis.call('GET', KEYS[2])
if result then return {result} end
result = apply(ARGV[3], ARGV[4])
if type(result) == 'number' then return result end
redis.call('SET', KEYS[2], result, 'EX', ARGV[2])
redis.call('DEL', KEYS[3])
return {result}
"""
_SET = "write('SET', value) return ''"
# The sum is read back as text, because Lua would round it to a double.
_ADD = "write('INCRBY', value) return redis.call('GET', key)"
_APPEND = "if size + #value > limit then return size + #value end write('APPEND', value) return ''"
_SWAP = """
if redis.call('GET', key) ~= (expected or false) then return '0' end
write('SET', value) return '1'
"""
_DELETE = "return tostring(redis.call('DEL', key))"


def _name(key: str) -> bytes:
    return _NAMESPACE + key.encode()


def _wrong_type(call: Call) -> StoreError:
    return StoreError(f"{call} failed: the server's reply has the wrong type.")


def _expect(reply: object, kind: type[T], call: Call) -> T:
    if not isinstance(reply, kind):
        raise _wrong_type(call)
    return reply


class RedisStore(ExternalStore):
    """A store at `redis://user:password@host:port/database`, or `rediss://` for TLS."""

    def __init__(self, url: str, *, timeout: Timeout = 300) -> None:
        super().__init__(url, "redis", timeout)
        self._connect(functools.partial(Wire, self._url))

    def _ask(self, call: Call, *command: str | bytes | int) -> Any:
        """Sends a command that changes nothing, and so may be repeated."""
        return self._pool.run(call, lambda wire: wire.ask(*command))

    def _write(self, body: str, key: str, call: Call, *args: bytes | int) -> bytes | None:
        def send(wire: Wire, request_id: RequestId) -> Any:
            keys = _name(key), _REQUEST_IDS + request_id.name, _REQUEST_IDS + request_id.obsolete
            script, limit = _PRELUDE + _ONCE % body, self.max_value_bytes
            return wire.ask("EVAL", script, len(keys), *keys, limit, request_id.seconds, *args)

        return self._result(self._write_once(call, send), call)

    def _result(self, reply: object, call: Call) -> bytes | None:
        limit = self.max_value_bytes
        match reply:
            case int():
                raise StoreError(f"{call} failed: {past_limit('the value', reply, limit)}")
            case [bytes() | None as value]:
                return value
        raise _wrong_type(call)

    def _read(self, key: str, call: Call) -> bytes | None:
        reply = self._ask(call, "EVAL", _PRELUDE + _READ, 1, _name(key), self.max_value_bytes)
        return self._result(reply, call)

    def _swap(self, key: str, old: bytes | None, new: bytes | None, call: Call) -> bool:
        assert new is not None
        return self._write(_SWAP, key, call, new, *([] if old is None else [old])) == b"1"

    def _keys(self, call: Call) -> set[str]:
        names: set[bytes] = set()
        cursor = b"0"
        while True:
            match self._ask(call, "SCAN", cursor, "MATCH", _NAMESPACE + b"*", "COUNT", 1000):
                case [bytes() as cursor, list() as page]:
                    names.update(_expect(name, bytes, call) for name in page)
                case _:
                    raise _wrong_type(call)
            if cursor == b"0":
                return {name[len(_NAMESPACE) :].decode(errors="replace") for name in names}

    def _watch(self, key: str, call: Call) -> None:
        def listen(wire: Wire) -> None:
            wire.ask("SUBSCRIBE", _name(key))
            if not self._check([key], call):  # The key may have been set before the subscription.
                wire.reply()

        self._pool.run(call, listen, reuse=False)

    def _set(self, key: str, value: bytes, call: Call) -> None:
        self._write(_SET, key, call, value)

    def _check(self, keys: list[str], call: Call) -> bool:
        return _expect(self._ask(call, "EXISTS", *map(_name, keys)), int, call) == len(keys)

    def _add(self, key: str, amount: int, call: Call) -> int:
        total = self._write(_ADD, key, call, amount) or b""
        if not total.removeprefix(b"-").isdigit() or len(total) > 20:
            raise StoreError(f"{call} failed: the server's reply is not an integer.")
        return int(total)

    def _append(self, key: str, value: bytes, call: Call) -> None:
        self._write(_APPEND, key, call, value)

    def _delete(self, key: str, call: Call) -> bool:
        return self._write(_DELETE, key, call) == b"1"
