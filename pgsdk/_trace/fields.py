"""Reads a status or a trace, with errors that say which field is wrong, and how."""

import json
from collections.abc import Iterator
from typing import Any

from pgsdk._common.text import printable
from pgsdk._native import MAX_RANKS
from pgsdk._native.fields import Malformed

_COUNTS = range(1 << 64)
_MISSING = object()


class Fields:
    """A JSON object. `path` leads to it from the top, as in `status.records[3]`."""

    def __init__(self, values: Any, path: str = "") -> None:
        if type(values) is not dict:
            raise _wrong(path or "it", values, "an object")
        self._values = values
        self._prefix = path and f"{path}."

    @classmethod
    def load(cls, text: str) -> "Fields":
        try:
            values = json.loads(text)
        except json.JSONDecodeError as error:
            raise Malformed(
                f"it is not JSON at line {error.lineno}, column {error.colno}"
            ) from None
        except (ValueError, RecursionError):
            raise Malformed("it is nested too deeply, or a number in it is too long") from None
        return cls(values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def has_value(self, key: str) -> bool:
        return self._values.get(key) is not None

    def count(self, key: str, allowed: range = _COUNTS) -> int:
        return _count(self._prefix + key, self._values.get(key, _MISSING), allowed)

    def counts(self, key: str, allowed: range = _COUNTS) -> list[int]:
        return [_count(path, value, allowed) for path, value in self._items(key, MAX_RANKS)]

    def text(self, key: str) -> str:
        """Fit to be shown, on one line."""
        return printable(self.raw_text(key))

    def raw_text(self, key: str) -> str:
        value = self._values.get(key, _MISSING)
        if type(value) is not str:
            raise _wrong(self._prefix + key, value, "a string")
        return value

    def child(self, key: str) -> "Fields":
        return Fields(self._values.get(key, _MISSING), self._prefix + key)

    def children(self, key: str, limit: int | None = None) -> Iterator["Fields"]:
        return (Fields(value, path) for path, value in self._items(key, limit))

    def _items(self, key: str, limit: int | None) -> Iterator[tuple[str, Any]]:
        path, values = self._prefix + key, self._values.get(key, _MISSING)
        if type(values) is not list:
            raise _wrong(path, values, "a list")
        if limit is not None and len(values) > limit:
            raise Malformed(f"{path} has {len(values):,} items, and the limit is {limit:,}")
        return ((f"{path}[{index}]", value) for index, value in enumerate(values))


def _count(path: str, value: Any, allowed: range) -> int:
    if type(value) is not int or value not in allowed:
        last = "2**64 - 1" if allowed == _COUNTS else allowed[-1]
        raise _wrong(path, value, f"an integer from {allowed[0]} to {last}")
    return value


def _wrong(path: str, value: Any, expected: str) -> Malformed:
    if value is _MISSING:
        found = "missing"
    elif isinstance(value, list | dict):
        found = "a list" if isinstance(value, list) else "an object"
    else:
        found = f'"{printable(value)}"' if isinstance(value, str) else printable(json.dumps(value))
    return Malformed(f"{path} is {found}, but must be {expected}")
