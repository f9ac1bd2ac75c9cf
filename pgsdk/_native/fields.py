"""JSON from peers, stores and files, and the checks on its fields."""

import json
import re
from typing import Any

from pgsdk._native import MAX_RANKS

_ENCODER = json.JSONEncoder(separators=(",", ":"))


class Malformed(ValueError):
    """Bytes from a peer or a store are not what they should be."""


def dump_json(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def load_json(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data.decode())
    except (ValueError, RecursionError):
        raise Malformed("it is not JSON") from None
    return checked(value, dict)  # type: ignore[no-any-return]


def checked(value: Any, kind: type, allowed: range | re.Pattern[str] | None = None) -> Any:
    """`value`, if it is a `kind`, and lies in the range or matches the pattern."""
    if type(value) is not kind:
        raise Malformed(f"a field is not of type {kind.__name__}")
    if allowed is None:
        return value
    if isinstance(allowed, range):
        if value in allowed:
            return value
        raise Malformed(f"a number is outside the limits of {allowed[0]} to {allowed[-1]}")
    if allowed.fullmatch(value):  # type: ignore[call-overload]
        return value
    raise Malformed("a field has the wrong form")


def checked_list(value: Any) -> list[Any]:
    checked(len(checked(value, list)), int, range(MAX_RANKS + 1))
    return value  # type: ignore[no-any-return]


def checked_ranks(value: Any) -> list[int]:
    return [checked(rank, int, range(MAX_RANKS)) for rank in checked_list(value)]
