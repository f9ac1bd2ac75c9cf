"""The store's side of a rendezvous: atomic changes to the one key that claims a prefix."""

import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from pgsdk._common.deadline import Deadline
from pgsdk._common.errors import AbortedError, Error, StoreError
from pgsdk._common.fields import Malformed
from pgsdk._common.text import printable
from pgsdk._common.threads import BackgroundCall, start, within
from pgsdk._native import GroupBootstrap
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.quiet_client import quiet_client
from pgsdk._rendezvous.records import LIVE, RELEASING, Claim, Member
from pgsdk.stores._store import CLAIM_KEY
from pgsdk.stores._tcp_server import listens_on

T = TypeVar("T")

# A group that ends must not hang on a store that is gone.
_RELEASE_SECONDS = 2.0
# A shrink needs no store, so it waits only this long for one. The write goes on in the background.
_RENEWAL_WAIT_SECONDS = 0.1
_RENEWAL_SECONDS = 10.0
_RENEWAL_PAUSE_SECONDS = 0.01
# How long a request that its caller gave up on is waited for, as it may yet be applied.
_SETTLE_SECONDS = 60.0


def is_this_process(member: Member) -> bool:
    """Containers may share a host name and a pid, so the member's port must be ours too."""
    own = os.getpid(), printable(socket.gethostname())
    return (member.pid, member.hostname) == own and listens_on(member.port)


class ClaimKey:
    """Each request runs on a thread of its own, as torch's stores ignore deadlines and Ctrl-C.

    Stores cannot compare and delete. So a rank first swaps the claim for a `RELEASING` mark with
    its own address, and keeps listening until the delete is done. Nobody takes the key over from a
    live holder, so the delete cannot remove another group's claim.
    """

    def __init__(self, store: dist.Store, secret: bytes) -> None:
        self._store: Any = store  # torch's stubs take only str.
        self._secret = secret
        self._deleting = threading.Lock()
        self._retired = self._withdrawn = False
        self._unanswered: set[object] = set()

    def swap(self, expected: bytes, desired: bytes, deadline: Deadline) -> bytes:
        """A compare-and-set. Returns what the key holds afterwards, where empty means missing."""
        return self._ask(deadline, lambda: self._swap(expected, desired), _SETTLE_SECONDS)

    def _ask(self, deadline: Deadline, request: Callable[[], T], linger: float) -> T:
        def call() -> T:
            self._unanswered.add(token := object())
            try:
                if self._withdrawn:  # Its caller gave up before this thread began.
                    raise AbortedError("the attempt was withdrawn.")
                return request()
            finally:
                self._unanswered.discard(token)

        return within(deadline, "the store", call, linger)

    def read(self, deadline: Deadline) -> bytes:
        """Unlike the store's `get`, it does not wait for a missing key."""
        return self._ask(deadline, lambda: self._swap(b"?", b"?"), 0)

    def delete(self) -> None:
        """Only for a prefix that no other group can have. A failure of the store is ignored."""
        with contextlib.suppress(RuntimeError, OSError):
            deadline = Deadline(_RELEASE_SECONDS)
            within(deadline, "the store", lambda: self._store.delete_key(CLAIM_KEY))

    def renew(self, claims: Callable[[], Sequence[Claim]]) -> None:
        """Writes the last of `claims()`, if the key is missing or holds an earlier one.

        It stops once `claims()` is empty, and waits for a former member that is releasing the key.
        """

        def write() -> None:
            patience, held = Deadline(_RENEWAL_SECONDS), b""
            while (known := claims()) and not patience.expired():
                *earlier, record = (claim.encode(self._secret) for claim in known)
                held = self._swap(held, record)
                if not held or held in earlier:
                    continue
                if not self._is_release_of(known[0], held):
                    return
                time.sleep(_RENEWAL_PAUSE_SECONDS)
                held = b""

        BackgroundCall(write).wait(_RENEWAL_WAIT_SECONDS)

    def _is_release_of(self, claim: Claim, record: bytes) -> bool:
        try:
            holder, _ = Claim.decode(record, self._secret)
        except Malformed:
            return False
        return (holder.state, holder.nonce) == (RELEASING, claim.nonce)

    def release(self, claims: Sequence[Claim], own: Member) -> bool:
        """Deletes the key if it still holds one of `claims`.

        Returns False if the store failed, or if an unanswered request may still write one of them.
        """
        if not claims:
            return True
        settled = not self._unanswered
        mark = Claim(RELEASING, claims[0].nonce, (own,)).encode(self._secret)
        records = [claim.encode(self._secret) for claim in claims]

        def delete() -> None:
            with quiet_client(self._store, _RELEASE_SECONDS) as store:
                if store is None:
                    return
                key = ClaimKey(store, self._secret)
                held = key._swap(records.pop(), mark)
                while held in records:
                    records.remove(held)
                    held = key._swap(held, mark)
                with self._deleting:
                    if held == mark and not self._retired:
                        store.delete_key(CLAIM_KEY)

        with contextlib.suppress(RuntimeError, OSError):
            # A delete is never cut short, as the store might still apply it after a takeover.
            self._ask(Deadline(_RELEASE_SECONDS), delete, math.inf)
            return settled
        return False

    def withdraw(self, claims: Sequence[Claim], endpoint: Endpoint, seconds: float) -> None:
        """After a failure: closes `endpoint`, and releases `claims` once the store has answered.

        The caller waits `seconds` for that. If it fails, the next group takes the claim over.
        """

        def release() -> None:
            patience = Deadline(_SETTLE_SECONDS)
            while self._unanswered and not patience.expired():
                time.sleep(_RENEWAL_PAUSE_SECONDS)
            own, key = endpoint.member, ClaimKey(self._store, self._secret)
            # The first endpoint is closed by now, and the mark needs one that listens.
            fresh = Endpoint(own.rank, own.size, own.backend, own.addresses, False)
            try:
                key.release([Claim(RELEASING, claims[0].nonce, (own,)), *claims], fresh.member)
            finally:
                key.retire(fresh.close)

        self._withdrawn = True
        self.retire(endpoint.close)
        if claims:
            with contextlib.suppress(RuntimeError):
                BackgroundCall(release).wait(seconds)

    def retire(self, stop_listening: Callable[[], None]) -> None:
        """Calls `stop_listening` once no delete can follow, as others may then take the key."""

        def after_delete() -> None:
            with self._deleting:
                stop_listening()

        self._retired = True
        if self._deleting.locked():
            try:
                start(after_delete)
            except Error:  # No thread is left.
                stop_listening()
        else:
            stop_listening()

    def _swap(self, expected: bytes, desired: bytes) -> bytes:
        try:
            held = bytes(self._store.compare_set(CLAIM_KEY, expected, desired))
        except Error:
            raise
        except (RuntimeError, OSError) as error:
            raise StoreError(f"the store failed: {printable(error)}") from error
        return b"" if held == expected else held  # That is how torch reports a missing key.


class HeldClaim:
    """A formed group's claim on its prefix, as one of its ranks holds it."""

    def __init__(
        self, claim: Claim, bootstrap: GroupBootstrap, key: ClaimKey, endpoint: Endpoint
    ) -> None:
        self.bootstrap, self.endpoint, self._key = bootstrap, endpoint, key
        self.nonce = claim.nonce
        self.members = claim.members  # Those that formed the group, by rank.
        self.first = claim  # As it was when the group formed.
        self._claims = [claim]  # Each version of the claim that the store may hold.

    def keep(self, initial_ranks: Sequence[int]) -> None:
        """Rewrites the claim to list only the survivors of a shrink. It is harmless to repeat.

        A rank that is out may have released the old claim already, or may still try to.
        """
        survivors = tuple(self.members[rank] for rank in initial_ranks)
        claim = Claim(LIVE, self.nonce, survivors)
        if not self._claims:
            return
        if claim not in self._claims:
            self._claims.append(claim)
        if survivors[0].nonce == self.endpoint.member.nonce:
            self._key.renew(lambda: self._claims)

    def disown_prefix(self) -> None:
        """For a prefix that is used only once, and whose key the caller deletes."""
        self._claims = []

    def release(self) -> None:
        """Frees the prefix. The first member to leave does so for all."""
        claims = self._claims
        try:
            self._claims = []
            self._key.release(claims, self.endpoint.member)
            self._key.retire(self.endpoint.close)
        except BaseException:
            self._key.withdraw(claims, self.endpoint, 0)
            raise
