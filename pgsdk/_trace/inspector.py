"""Finds the claims in a store, and checks the health of the processes that hold them."""

import contextlib
import enum
import errno
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch.distributed as dist

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import DeadlineError, PeerError, PrefixInUseError, UsageError
from pgsdk._common.fields import Malformed
from pgsdk._common.text import printable
from pgsdk._rendezvous.addresses import is_loopback
from pgsdk._rendezvous.channel import BROKEN, connect, wait
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.records import LIVE, RELEASING, Claim, Member
from pgsdk._settings import checked_secret
from pgsdk._trace.records import Status, read_status
from pgsdk.stores import Store, open_store
from pgsdk.stores._store import CLAIM_KEY, View
from pgsdk.stores._url import parse

_ASKED_AT_ONCE = 256
_MAX_STATUS_BYTES = 64 << 20


class Health(enum.Enum):
    ALIVE = "is alive"
    FROZEN = "is frozen: its process is there, but does not answer"
    GONE = "is gone: it died, or closed its groups"
    UNREACHABLE = "cannot be reached from here"


@dataclass(frozen=True)
class Holder:
    member: Member
    health: Health
    statuses: list[Status] = field(default_factory=list)
    trouble: str | None = None  # Why a holder that is alive gave no status.


class Inspector:
    """Prefixes are written as in the store's keys: escaped names, joined with slashes."""

    def __init__(self, store: Store, endpoint: Endpoint, timeout: float) -> None:
        self._root = store.underlying_store if isinstance(store, View) else store
        self._path = store._path if isinstance(store, View) else ""
        self._endpoint = endpoint
        self._timeout = timeout
        self._secret = checked_secret(None)

    def records(self) -> dict[str, bytes]:
        """The record of each claimed prefix under that of the store's URL."""
        keys: list[str] = self._root.list_keys()
        inside = (key.removeprefix(self._path) for key in keys if key.startswith(self._path))
        parts = (key.rpartition("/") for key in inside)
        prefixes = sorted(prefix for prefix, _, name in parts if name == CLAIM_KEY)
        return {prefix: record for prefix in prefixes if (record := self.read(prefix))}

    def read(self, prefix: str) -> bytes:
        return self._key(prefix).read(Deadline(self._timeout))

    def decode(self, record: bytes) -> tuple[Claim, bool]:
        return Claim.decode(record, self._secret)

    def holders(self, claim: Claim, trusted: bool) -> list[Holder]:
        check = functools.partial(self._check_health, claim, trusted)
        with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
            return list(pool.map(check, claim.members))

    def delete(self, prefix: str, record: bytes) -> None:
        """Deletes the claim only if it is still `record`, as `ClaimKey.release` does."""
        mark = Claim(RELEASING, "0" * 32, (self._endpoint.member,)).encode(self._secret)
        if self._key(prefix).swap(record, mark, Deadline(self._timeout)) != mark:
            raise PrefixInUseError("the claim changed meanwhile, so someone is using this prefix.")
        self._store(prefix).delete_key(CLAIM_KEY)

    def _store(self, prefix: str) -> dist.Store:
        path = (self._path + prefix).removesuffix("/")
        return dist.PrefixStore(path, self._root) if path else self._root

    def _key(self, prefix: str) -> ClaimKey:
        return ClaimKey(self._store(prefix), self._secret)

    def _check_health(self, claim: Claim, trusted: bool, member: Member) -> Holder:
        code = self._endpoint.check(member, trusted)
        if code == errno.ECONNREFUSED:
            return Holder(member, Health.GONE)
        listens = code == 0 or (code == errno.EAGAIN and self._endpoint.is_local(member))
        unproven = Health.ALIVE if listens else Health.UNREACHABLE
        if not trusted or claim.state != LIVE or (not listens and is_loopback(member.address)):
            return Holder(member, unproven)
        try:
            texts = ask_status(claim, member, self._secret, Deadline(self._timeout))
            return Holder(member, Health.ALIVE, [read_status(text) for text in texts])
        except Malformed as error:
            return Holder(member, Health.ALIVE, trouble=f"its status cannot be read: {error}")
        except DeadlineError:
            return Holder(member, Health.FROZEN if listens else Health.UNREACHABLE)
        except PeerError as error:
            # On another host, some other program may have taken a dead member's port.
            local = listens and self._endpoint.is_local(member)
            health = Health.ALIVE if local else Health.UNREACHABLE
            return Holder(member, health, trouble=printable(error))


@contextlib.contextmanager
def open_inspector(url: str, timeout: float) -> Iterator[Inspector]:
    parsed = parse(url)
    if parsed.scheme == "file" and not os.path.exists(parsed.path):  # Opening would make it.
        raise UsageError(f"there is no store at {printable(parsed.path)}.")
    with (
        open_store(url, timeout=timeout) as store,
        contextlib.closing(Endpoint(None, 1, "inspector", ["127.0.0.1"], False)) as endpoint,
    ):
        yield Inspector(store, endpoint, timeout)


def ask_status(claim: Claim, member: Member, secret: bytes, deadline: Deadline) -> list[bytes]:
    """Asks `member` for the state of its groups.

    It gives one text for the claim's group, unless `member` has closed it, and one for each
    subgroup, without taking its GIL. If it does not answer, the error is a `DeadlineError`. If it
    is gone, or is not of this claim and secret, the error is a `PeerError`.
    """
    texts: list[bytes] = []
    room = _MAX_STATUS_BYTES
    with contextlib.closing(connect(member, claim.key(secret), for_status=True)) as channel:
        while not deadline.expired():
            wait([channel], deadline.next_wait())
            try:
                text = channel.receive(room)
            except BROKEN as error:
                reason = f"{member} gave no status at {member.where}: {error}."
                raise PeerError(reason, member.ranks) from None
            if text == b"":
                return texts
            if text is not None:
                texts.append(text)
                room -= len(text)
    raise DeadlineError(f"{member} did not answer within {deadline.seconds:g} s.", member.ranks)
