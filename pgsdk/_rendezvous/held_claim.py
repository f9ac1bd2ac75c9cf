"""A formed group's claim on its prefix, as one of its ranks holds it."""

from collections.abc import Sequence

from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.endpoint import Endpoint
from pgsdk._rendezvous.participant import Formed
from pgsdk._rendezvous.records import LIVE, Claim


class HeldClaim:
    def __init__(self, formed: Formed, key: ClaimKey, endpoint: Endpoint) -> None:
        self.bootstrap = formed.bootstrap
        self.nonce = formed.claim.nonce
        self.members = formed.claim.members  # Those that formed the group, by rank.
        self.endpoint = endpoint
        self._key = key
        self._claims = [formed.claim]  # Each version of the claim that the store may hold.

    @property
    def crowded(self) -> bool:
        """Whether the ranks on this machine outnumber the cores that they may use."""
        here = [m for m in self.members if m.boot == self.endpoint.member.boot]
        cores = 0
        for member in here:
            cores |= int(member.cpus, 16)
        return len(here) > cores.bit_count()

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
