"""Applies a write at most once on torch's server, which has no transactions.

A write is sent between two increments of a hidden counter of its own. After a lost connection, the
counter shows how far the server got. If the counter is still missing, it is set to a word. The
server hangs up when asked to increment a word, so it drops the first copy of the write, however
late that arrives, and a second copy can be sent safely.
"""

import secrets
from collections.abc import Callable
from typing import TypeVar

from pgsdk.stores._connection import ProtocolError
from pgsdk.stores._tcp_wire import Op, Wire, request

T = TypeVar("T")

_COUNTERS = b"pgsdk/v1/ticket/"
_VOID = b"void"


class AtMostOnce:
    """The state of one write, which may take several connections."""

    def __init__(self) -> None:
        self._counter: bytes | None = None

    def was_applied(self, wire: Wire) -> bool:
        """Whether an earlier `send` has reached the server. If not, it never will."""
        if self._counter is None:
            return False
        wire.send(request(Op.COMPARE_SET, self._counter, b"", _VOID))
        count = wire.value()
        if count == _VOID:
            self._counter = None
        elif count != b"2":
            raise ProtocolError(
                "the connection was lost in mid-request. It may or may not have been applied"
            )
        return self._counter is not None

    def send(self, wire: Wire, write: bytes, read_reply: Callable[[], T]) -> T:
        self._counter = _COUNTERS + secrets.token_hex(16).encode()
        count = request(Op.ADD, self._counter, 1)
        wire.send(count, write, count)
        wire.integer()
        reply = read_reply()
        wire.integer()
        return reply

    def forget(self, wire: Wire, then: bytes) -> None:
        """Deletes the counter of a write that was applied, and sends the request `then` too."""
        wire.send(request(Op.DELETE_KEY, self._counter or _COUNTERS), then)
        wire.integer()
