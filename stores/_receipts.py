"""Makes a write safe to send again after its reply was lost.

The server applies a write only if its receipt is missing, and stores the receipt in the same atomic
step. So of several copies, in any order, one is applied and the rest get its result.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from pgsdk.stores._call import Call
from pgsdk.stores._pool import Client, Pool

T = TypeVar("T")

# How long a copy may still be on its way once its call has ended.
_TRANSIT_SECONDS = 120


class Receipt(NamedTuple):
    name: bytes
    seconds: int  # The server keeps it for at least this long, and then lets it expire.
    spent: bytes  # An earlier receipt, which the same step deletes.


class Receipts:
    """One client's. It needs no lock, and a forked child may go on with its copy."""

    def __init__(self) -> None:
        self._spent: list[bytes] = []

    def write(self, pool: Pool[Client], call: Call, send: Callable[[Client, Receipt], T]) -> T:
        spent, copies = b"none", 0
        with suppress(IndexError):
            spent = self._spent.pop()
        seconds = math.ceil(call.remaining()) + _TRANSIT_SECONDS
        receipt = Receipt(os.urandom(16).hex().encode(), seconds, spent)

        def request(client: Client) -> T:
            nonlocal copies
            copies += 1
            return send(client, receipt)

        result = pool.run(call, request)
        if copies == 1:  # Otherwise an earlier copy may yet arrive.
            self._spent.append(receipt.name)
        return result
