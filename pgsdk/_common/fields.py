"""Reads JSON from peers, stores and files, with errors that say which field is wrong, and how."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pgsdk._common.text import printable

Allowed = range | re.Pattern[str] | None

# The default limit on a list's length. Most lists have one item for each rank of a group.
MAX_ITEMS = 1024

_COUNTS = range(1 << 64)
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_KINDS = {bool: "a boolean", int: "an integer", str: "a string", list: "a list", dict: "an object"}
_MISSING = object()


class Malformed(ValueError):
    """Data from a peer, a store or a file does not have the expected form."""


def dump_json(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def load_json(data: bytes | str) -> dict[str, Any]:
    """Parses a JSON object."""
    try:
        value = json.loads(data if isinstance(data, str) else data.decode())
    except UnicodeDecodeError:
        raise Malformed("it is not JSON, as it is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise Malformed(f"it is not JSON at line {error.lineno}, column {error.colno}") from None
    except (ValueError, RecursionError):
        raise Malformed("it is nested too deeply, or a number in it is too long") from None
    return checked(value, dict, name="it")  # type: ignore[no-any-return]


def checked(value: Any, kind: type, allowed: Allowed = None, *, name: str) -> Any:
    """Returns `value` if it is a `kind` that lies in the range, or matches the pattern."""
    if type(value) is kind and (
        allowed is None
        or (value in allowed if isinstance(allowed, range) else allowed.fullmatch(value))  # type: ignore[call-overload]
    ):
        return value
    expected = _KINDS[kind]
    if isinstance(allowed, range):
        expected += f" from {allowed[0]} to {'2**64 - 1' if allowed == _COUNTS else allowed[-1]}"
    elif allowed is not None:
        expected += f" that matches {allowed.pattern}"
    raise Malformed(f"{name} is {_shown(value)}, but must be {expected}")


class Fields:
    """A JSON object whose fields are checked as they are read.

    `path` is where the object lies in its document, as in `status.records[3]`.
    """

    def __init__(self, values: Any, path: str = "") -> None:
        self._values: dict[str, Any] = checked(values, dict, name=path or "it")
        self._prefix = path and f"{path}."

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def has_value(self, key: str) -> bool:
        """Whether the field is present and not null."""
        return self._values.get(key) is not None

    def get(self, key: str, kind: type, allowed: Allowed = None) -> Any:
        return checked(self._values.get(key, _MISSING), kind, allowed, name=self._prefix + key)

    def count(self, key: str, allowed: range = _COUNTS) -> int:
        return self.get(key, int, allowed)  # type: ignore[no-any-return]

    def counts(self, key: str, allowed: range = _COUNTS) -> list[int]:
        return [checked(value, int, allowed, name=path) for path, value in self.items(key)]

    def ranks(self, key: str) -> list[int]:
        return self.counts(key, range(MAX_ITEMS))

    def text(self, key: str) -> str:
        """A string, made safe to print on one line."""
        return printable(self.get(key, str))

    def child(self, key: str) -> "Fields":
        return Fields(self._values.get(key, _MISSING), self._prefix + key)

    def children(self, key: str, limit: int | None = MAX_ITEMS) -> Iterator["Fields"]:
        return (Fields(value, path) for path, value in self.items(key, limit))

    def items(self, key: str, limit: int | None = MAX_ITEMS) -> Iterator[tuple[str, Any]]:
        """The path and the unchecked value of each item of a list."""
        path = self._prefix + key
        values = self.get(key, list)
        if limit is not None and len(values) > limit:
            raise Malformed(f"{path} has {len(values):,} items, and the limit is {limit:,}")
        return ((f"{path}[{index}]", value) for index, value in enumerate(values))


def _shown(value: Any) -> str:
    if value is _MISSING:
        return "missing"
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    if isinstance(value, str):
        return f'"{printable(value)}"'
    return printable(json.dumps(value, default=repr))
