"""A store on a Redis or Valkey server."""

import functools
from typing import Any, TypeVar

from pgsdk._deadline import Timeout
from pgsdk._errors import StoreError, UsageError
from pgsdk._text import past_limit
from pgsdk.stores._call import Call
from pgsdk.stores._hosted import HostedStore
from pgsdk.stores._url import parse_server

T = TypeVar("T")

# Before every key. The creation of a key is announced on the channel of the same name.
_NAMESPACE = b"pgsdk:v1:"

# Scripts are atomic. Each gets the key, then the size limit as ARGV[1], and answers with a bare
# number where a value would be past the limit.
_PRELUDE = """
local key, limit = KEYS[1], tonumber(ARGV[1])
local size = redis.call('STRLEN', key)
local function write(command, value)
  if redis.call('EXISTS', key) == 0 then redis.call('PUBLISH', key, '') end
  redis.call(command, key, value)
end
"""
_READ = "if size > limit then return size end return {redis.call('GET', key)}"
_SET = "write('SET', ARGV[2]) return {''}"
_ADD = "write('INCRBY', ARGV[2]) return {redis.call('GET', key)}"  # Lua's numbers are doubles.
_APPEND = """
if size + #ARGV[2] > limit then return size + #ARGV[2] end
write('APPEND', ARGV[2]) return {''}
"""
_COMPARE_SET = """
if size > limit then return size end
local held = redis.call('GET', key)
if (held or '') ~= ARGV[2] then return {held or ARGV[2]} end
write('SET', ARGV[3]) return {ARGV[3]}
"""


def _name(key: str) -> bytes:
    return _NAMESPACE + key.encode()


def _wrong_type(call: Call) -> StoreError:
    return StoreError(f"{call} failed: the server's reply has the wrong type.")


def _expect(reply: object, kind: type[T], call: Call) -> T:
    if not isinstance(reply, kind):
        raise _wrong_type(call)
    return reply


class RedisStore(HostedStore):
    """A store at `redis://user:password@host:port/database`, or `rediss://` for TLS."""

    def __init__(self, url: str, *, timeout: Timeout = 300) -> None:
        super().__init__(timeout=timeout)
        self._url = parse_server(url, "redis")
        try:
            from pgsdk.stores._redis_wire import Wire
        except ImportError as error:
            raise UsageError(
                'RedisStore needs redis-py. In a clone of pgsdk, run: pip install ".[redis]"'
            ) from error
        self._connect(functools.partial(Wire, self._url))

    def _ask(self, call: Call, *command: str | bytes | int) -> Any:
        with self._pool.lease(call) as wire:
            return wire.ask(*command)

    def _run(self, script: str, key: str, call: Call, *args: bytes | int) -> bytes | None:
        limit = self.max_value_bytes
        reply = self._ask(call, "EVAL", _PRELUDE + script, 1, _name(key), limit, *args)
        match reply:
            case int():
                raise StoreError(f"{call} failed: {past_limit('the value', reply, limit)}")
            case [bytes() | None as value]:
                return value
        raise _wrong_type(call)

    def _read(self, key: str, call: Call) -> bytes | None:
        return self._run(_READ, key, call)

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
        with self._pool.lease(call, reuse=False) as wire:
            wire.ask("SUBSCRIBE", _name(key))
            if not self._check([key], call):  # It may have been made before the subscription.
                wire.reply()

    def _set(self, key: str, value: bytes, call: Call) -> None:
        self._run(_SET, key, call, value)

    def _check(self, keys: list[str], call: Call) -> bool:
        return _expect(self._ask(call, "EXISTS", *map(_name, keys)), int, call) == len(keys)

    def _add(self, key: str, amount: int, call: Call) -> int:
        total = self._run(_ADD, key, call, amount) or b""
        if not total.removeprefix(b"-").isdigit() or len(total) > 20:
            raise StoreError(f"{call} failed: the server's reply is not an integer.")
        return int(total)

    def _compare_set(self, key: str, expected: bytes, desired: bytes, call: Call) -> bytes:
        return _expect(self._run(_COMPARE_SET, key, call, expected, desired), bytes, call)

    def _append(self, key: str, value: bytes, call: Call) -> None:
        self._run(_APPEND, key, call, value)

    def _delete(self, key: str, call: Call) -> bool:
        return _expect(self._ask(call, "DEL", _name(key)), int, call) == 1
