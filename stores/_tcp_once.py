"""Applies a write at most once on torch's server, which has no transactions.

A write travels between two additions to a hidden ticket. After a lost connection, the ticket shows
how far the server got. A ticket that it has not reached is made void: the server hangs up on an
addition to what is not a number, so the write behind it is dropped, however late it arrives.
"""

import secrets
from collections.abc import Callable
from typing import TypeVar

from pgsdk.stores._channel import ProtocolError
from pgsdk.stores._tcp_wire import Op, Wire, request

T = TypeVar("T")

_TICKETS = b"pgsdk/v1/ticket/"
_VOID = b"void"


class Once:
    """One write, across the connections that it takes."""

    def __init__(self) -> None:
        self._ticket: bytes | None = None

    def was_applied(self, wire: Wire) -> bool:
        """Whether an earlier `send` has reached the server. If not, it never will."""
        if self._ticket is None:
            return False
        wire.send(request(Op.COMPARE_SET, self._ticket, b"", _VOID))
        count = wire.value()
        if count == _VOID:
            self._ticket = None
        elif count != b"2":
            raise ProtocolError(
                "the connection was lost in mid-request. It may or may not have been applied"
            )
        return self._ticket is not None

    def send(self, wire: Wire, write: bytes, read_reply: Callable[[], T]) -> T:
        self._ticket = _TICKETS + secrets.token_hex(16).encode()
        count = request(Op.ADD, self._ticket, 1)
        wire.send(count, write, count)
        wire.integer()
        reply = read_reply()
        wire.integer()
        return reply

    def forget(self, wire: Wire, then: bytes) -> None:
        """Deletes the ticket of a write that was applied. Request `then` goes along with that."""
        wire.send(request(Op.DELETE_KEY, self._ticket or _TICKETS), then)
        wire.integer()
