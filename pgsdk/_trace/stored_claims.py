"""Lists, reads and deletes the claims in a store."""

import contextlib
import os
from collections.abc import Iterator

import torch.distributed as dist

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import PrefixInUseError, UsageError
from pgsdk._common.text import printable
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.records import RELEASING, Claim, Member
from pgsdk.stores import Store, open_store
from pgsdk.stores._store import CLAIM_KEY, View
from pgsdk.stores._url import parse


class StoredClaims:
    """Prefixes are written as in the store's keys: escaped names, joined with slashes."""

    def __init__(self, store: Store, secret: bytes, timeout: float) -> None:
        self._root = store.underlying_store if isinstance(store, View) else store
        self._path = store._path if isinstance(store, View) else ""
        self._secret = secret
        self._timeout = timeout

    def records(self) -> dict[str, bytes]:
        """The record of each claimed prefix under that of the store's URL."""
        keys: list[str] = self._root.list_keys()
        inside = (key.removeprefix(self._path) for key in keys if key.startswith(self._path))
        parts = (key.rpartition("/") for key in inside)
        prefixes = sorted(prefix for prefix, _, name in parts if name == CLAIM_KEY)
        return {prefix: record for prefix in prefixes if (record := self.read(prefix))}

    def read(self, prefix: str) -> bytes:
        return self._key(prefix).read(Deadline(self._timeout))

    def delete(self, prefix: str, record: bytes, own: Member) -> None:
        """Deletes the claim only if it is still `record`, as `ClaimKey.release` does."""
        mark = Claim(RELEASING, "0" * 32, (own,)).encode(self._secret)
        if self._key(prefix).swap(record, mark, Deadline(self._timeout)) != mark:
            raise PrefixInUseError("the claim changed meanwhile, so someone is using this prefix.")
        self._store(prefix).delete_key(CLAIM_KEY)

    def _store(self, prefix: str) -> dist.Store:
        path = (self._path + prefix).removesuffix("/")
        return dist.PrefixStore(path, self._root) if path else self._root

    def _key(self, prefix: str) -> ClaimKey:
        return ClaimKey(self._store(prefix), self._secret)


@contextlib.contextmanager
def open_claims(url: str, secret: bytes, timeout: float) -> Iterator[StoredClaims]:
    parsed = parse(url)
    if parsed.scheme == "file" and not os.path.exists(parsed.path):  # Opening would make it.
        raise UsageError(f"there is no store at {printable(parsed.path)}.")
    with open_store(url, timeout=timeout) as store:
        yield StoredClaims(store, secret, timeout)
