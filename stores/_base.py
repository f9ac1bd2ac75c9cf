"""What all stores share: torch's store methods, built on three primitives."""

import operator
import re
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, NoReturn

import torch.distributed as dist
from typing_extensions import Self

from pgsdk._common.deadline import MAX_SECONDS, Timeout, to_seconds
from pgsdk._common.errors import StoreError, UsageError
from pgsdk._common.text import past_limit, printable
from pgsdk.stores import _keepalive
from pgsdk.stores._call import Call

Value = str | bytes | bytearray | memoryview

MAX_KEY_BYTES = 4096
MAX_KEYS_PER_CALL = 65536
MAX_VALUE_BYTES = 256 << 20
INT64 = range(-(2**63), 2**63)


class BaseStore(dist.Store):
    """`Store`, without the methods that make views, which are stores themselves."""

    max_value_bytes = MAX_VALUE_BYTES
    if TYPE_CHECKING:

        @property
        def timeout(self) -> timedelta: ...

    def __init__(self, *, timeout: Timeout = 300) -> None:
        super().__init__()
        self._closed = False
        self._made_from: BaseStore | None = None
        self.set_timeout(timeout)
        _keepalive.sweep()

    @property
    def closed(self) -> bool:
        """Whether this store, or one that it is a view of, was closed."""
        return self._closed or (self._made_from is not None and self._made_from.closed)

    def set(self, key: str, value: Value) -> None:
        self._set(checked_key(key), self._value(value), self._call("set", key))

    def get(self, key: str) -> bytes:
        """The key's value. Waits for the key to exist."""
        return self._get(checked_key(key), self._call("waiting for key", key))

    def add(self, key: str, value: int) -> int:
        """Adds to the decimal integer at `key`, or to 0 if it is missing. Returns the sum."""
        try:
            amount = operator.index(value)
        except TypeError:
            raise UsageError(f"add takes an integer, not {type(value).__name__}.") from None
        if amount not in INT64:
            raise UsageError("add takes an integer that fits in 64 bits.")
        return self._add(checked_key(key), amount, self._call("add", key))

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        """Sets `key` if it holds `expected_value`, and returns the value now held.

        An empty `expected_value` also matches a missing key. Any other leaves a missing key
        missing and, as in torch, is itself returned.
        """
        expected, desired = self._value(expected_value), self._value(desired_value)
        call = self._call("compare_set", key)
        return self._compare_set(checked_key(key), expected, desired, call)

    def append(self, key: str, value: Value) -> None:
        self._append(checked_key(key), self._value(value), self._call("append", key))

    def delete_key(self, key: str) -> bool:
        """Removes `key`. Returns whether it existed."""
        return self._delete(checked_key(key), self._call("delete_key", key))

    def check(self, keys: Iterable[str]) -> bool:
        """Whether all of `keys` exist. Does not wait."""
        names, call = _checked_keys(keys), self._call("check")
        return not names or self._check(names, call)

    def wait(self, keys: Iterable[str], timeout: Timeout | None = None) -> None:
        """Returns once each of `keys` has been seen to exist."""
        # torch's C++ passes a zero timedelta to say that it has no timeout of its own.
        if timeout is None or timeout == timedelta(0):
            timeout = seconds_of(self)
        names, call = _checked_keys(keys), Call(self, to_seconds(timeout), "waiting for key")
        if names:
            self._wait(names, call)

    def multi_get(self, keys: Iterable[str]) -> list[bytes]:
        names, call = _checked_keys(keys), self._call("waiting for key")
        return self._multi_get(names, call) if names else []

    def multi_set(self, keys: Iterable[str], values: Iterable[Value]) -> None:
        """Sets the keys in order. Others may see some set before the rest."""
        names, data = _checked_keys(keys), [self._value(v) for v in _listed(values, "values")]
        if len(names) != len(data):
            raise UsageError(f"multi_set got {len(names)} keys but {len(data)} values.")
        call = self._call("multi_set")
        for key, value in zip(names, data, strict=True):
            self._set(key, value, call)

    def list_keys(self) -> list[str]:
        return sorted(self._keys(self._call("list_keys")))

    def num_keys(self) -> int:
        return len(self.list_keys())

    def set_timeout(self, timeout: Timeout) -> None:
        """Sets how long each later call on this object may take. As in torch, a zero `timedelta`
        lifts the limit."""
        seconds = 0.0 if timeout == timedelta(0) else max(to_seconds(timeout), 0.001)
        # The C++ half keeps it, in whole milliseconds, because torch reads and sets it there.
        super().set_timeout(timedelta(seconds=seconds))

    def close(self) -> None:
        """Frees this object's resources and ends its blocked calls. Keys are not deleted."""
        if not self._closed:
            self._closed = True
            self._close()

    def has_extended_api(self) -> bool:
        return True

    def queue_push(self, key: str, value: Value) -> NoReturn:
        self._refuse_queue("queue_push")

    def queue_pop(self, key: str, block: bool = True) -> NoReturn:
        self._refuse_queue("queue_pop")

    def queue_len(self, key: str) -> NoReturn:
        self._refuse_queue("queue_len")

    # torch's C++ looks these two up under their C++ names.
    def deleteKey(self, key: str) -> bool:
        """:meta private:"""
        return self.delete_key(key)

    def getNumKeys(self) -> int:
        """:meta private:"""
        return self.num_keys()

    def __enter__(self) -> Self:
        self._call("entering")
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit this may run after the module's globals are gone, hence the default argument.
        if not is_finalizing():
            _keepalive.retain_if_used(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _read(self, key: str, call: Call) -> bytes | None:
        """The key's value, or None if it is missing."""
        raise NotImplementedError(f"{type(self).__name__} must define _read.")

    def _swap(self, key: str, old: bytes | None, new: bytes | None, call: Call) -> bool:
        """Atomically replaces `old` by `new`, if `old` is held. None stands for a missing key."""
        raise NotImplementedError(f"{type(self).__name__} must define _swap.")

    def _keys(self, call: Call) -> Iterable[str]:
        raise NotImplementedError(f"{type(self).__name__} must define _keys.")

    def _watch(self, key: str, call: Call) -> None:
        """Blocks while `key` is missing. It may return early."""
        call.pause()

    def _close(self) -> None:
        """Frees resources. Other threads may still be inside a primitive."""

    def _set(self, key: str, value: bytes, call: Call) -> None:
        while not self._swap(key, self._read(key, call), value, call):
            call.pause()

    def _get(self, key: str, call: Call) -> bytes:
        call.key = key
        while (value := self._read(key, call)) is None:
            call.step()
            self._watch(key, call)
        return value

    def _multi_get(self, keys: list[str], call: Call) -> list[bytes]:
        return [self._get(key, call) for key in keys]

    def _check(self, keys: list[str], call: Call) -> bool:
        return all(self._read(key, call) is not None for key in keys)

    def _wait(self, keys: list[str], call: Call) -> None:
        call.key = keys[0]
        if len(keys) > 1 and self._check(keys, call):
            return
        for key in keys:
            call.key = key
            while not self._check([key], call):
                call.step()
                self._watch(key, call)

    def _add(self, key: str, amount: int, call: Call) -> int:
        while True:
            old = self._read(key, call)
            total = checked_sum(old, amount, call)
            if self._swap(key, old, b"%d" % total, call):
                return total
            call.pause()

    def _compare_set(self, key: str, expected: bytes, desired: bytes, call: Call) -> bytes:
        while (held := self._read(key, call)) == expected or (held is None and not expected):
            if self._swap(key, held, desired, call):
                return desired
            call.pause()
        return expected if held is None else held

    def _append(self, key: str, value: bytes, call: Call) -> None:
        while True:
            old = self._read(key, call)
            if self._swap(key, old, self._value((old or b"") + value), call):
                return
            call.pause()

    def _delete(self, key: str, call: Call) -> bool:
        while (old := self._read(key, call)) is not None:
            if self._swap(key, old, None, call):
                return True
            call.pause()
        return False

    def _call(self, action: str, key: str | None = None) -> Call:
        return Call(self, seconds_of(self), action, key)

    def _value(self, value: object) -> bytes:
        if isinstance(value, str):
            value = _utf8(value, "value")
        if not isinstance(value, bytes | bytearray | memoryview):
            raise UsageError(f"A store value must be str or bytes, not {type(value).__name__}.")
        size = memoryview(value).nbytes
        if size > self.max_value_bytes:
            raise UsageError(past_limit("The value", size, self.max_value_bytes))
        return bytes(value)

    def _refuse_queue(self, method: str) -> NoReturn:
        raise UsageError(f"{self!r} has no queues, so no {method}. Number the items with add().")


def seconds_of(store: dist.Store) -> float:
    """Any store's timeout. torch spells "none" as zero."""
    timeout: timedelta = store.timeout  # type: ignore[attr-defined]
    return timeout.total_seconds() if timeout > timedelta(0) else MAX_SECONDS


def checked_key(key: object, what: str = "key") -> str:
    if isinstance(key, bytes) and what == "key":  # torch's stores take these too.
        key = key.decode(errors="surrogateescape")
    if not isinstance(key, str):
        raise UsageError(f"A store {what} must be a str, not {type(key).__name__}.")
    size = len(_utf8(key, what))
    if size > MAX_KEY_BYTES:
        raise UsageError(
            f'The {what} "{printable(key)}" is {size:,} bytes, '
            f"and the limit is {MAX_KEY_BYTES:,} bytes, prefixes included."
        )
    return key


def checked_sum(held: bytes | None, amount: int, call: Call) -> int:
    if held is not None and not re.fullmatch(rb"-?[0-9]{1,19}", held):
        raise StoreError(f"{call} failed: the key holds something other than an integer.")
    total = int(held or 0) + amount
    if total not in INT64:
        raise StoreError(f"{call} failed: the sum does not fit in 64 bits.")
    return total


def _checked_keys(keys: object) -> list[str]:
    names = [checked_key(key) for key in _listed(keys, "keys")]
    if len(names) > MAX_KEYS_PER_CALL:
        raise UsageError(f"Got {len(names):,} keys, and the limit is {MAX_KEYS_PER_CALL:,} a call.")
    return names


def _listed(items: object, what: str) -> list[object]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise UsageError(f"{what} must be a list, not {type(items).__name__}.")
    return list(items)


def _utf8(text: str, what: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"A store {what} must be valid Unicode, with no lone surrogate.") from None
