"""Makes a write safe to send again after its reply was lost.

Each write carries a random request id. The server applies the write only if it has not stored that
id, and stores the id and the result in the same atomic step. So of several copies of a write, in
any order, one is applied and the others get its result.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from pgsdk.stores._call import Call
from pgsdk.stores._pool import Pool, W

T = TypeVar("T")

# How long a copy of a write may still be in the network after its call has ended.
_TRANSIT_SECONDS = 120


class RequestId(NamedTuple):
    name: bytes
    seconds: int  # The server keeps it for at least this long, and then lets it expire.
    obsolete: bytes  # The id of a finished write, which this write deletes from the server.


class RequestIds:
    """Issues one client's request ids. It needs no lock, and a forked child may use its copy."""

    def __init__(self) -> None:
        self._obsolete: list[bytes] = []

    def write(self, pool: Pool[W], call: Call, send: Callable[[W, RequestId], T]) -> T:
        obsolete, copies = b"none", 0
        with suppress(IndexError):
            obsolete = self._obsolete.pop()
        seconds = math.ceil(call.remaining()) + _TRANSIT_SECONDS
        request_id = RequestId(os.urandom(16).hex().encode(), seconds, obsolete)

        def request(wire: W) -> T:
            nonlocal copies
            copies += 1
            return send(wire, request_id)

        result = pool.run(call, request)
        if copies == 1:  # Otherwise an earlier copy may still arrive, so the id must stay.
            self._obsolete.append(request_id.name)
        return result
