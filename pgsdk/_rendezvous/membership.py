"""A rank's hold on its place in a formed group, and on the group's prefix."""

from collections.abc import Sequence

from pgsdk._rendezvous.attempt import Formed
from pgsdk._rendezvous.claims import ClaimKey
from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import LIVE, Claim


class Membership:
    def __init__(self, formed: Formed, key: ClaimKey, presence: Presence) -> None:
        self.mesh = formed.mesh
        self.nonce = formed.claim.nonce
        self.presence = presence
        self._key = key
        self._founders = formed.claim.members
        self._claim = formed.claim
        self._claims = [formed.claim]  # each that may stand in the store

    @property
    def crowded(self) -> bool:
        """Whether the ranks on this machine outnumber the cores that they may use."""
        here = [m for m in self._claim.members if m.boot == self.presence.member.boot]
        cores = 0
        for member in here:
            cores |= int(member.cpus, 16)
        return len(here) > cores.bit_count()

    def keep(self, seats: Sequence[int]) -> None:
        """Makes the claim the survivors' own: a rank that is out may have freed it, or yet try.

        `seats` are their ranks when the group formed. It is harmless to repeat.
        """
        members = [self._founders[seat] for seat in seats]
        self._claim = Claim(LIVE, self._claim.nonce, tuple(members))
        if not self._claims:
            return
        if self._claim not in self._claims:
            self._claims.append(self._claim)
        if members[0].nonce == self.presence.member.nonce:
            self._key.renew(lambda: self._claims)

    def disown_prefix(self) -> None:
        """For a prefix that is used once, and cleared by the caller."""
        self._claims = []

    def release(self) -> None:
        """Frees the prefix. The first member to leave does so for all."""
        claims = self._claims
        try:
            self._claims = []
            self._key.release(claims, self.presence.member)
            self._key.retire(self.presence.close)
        except BaseException:
            self._key.withdraw(claims, self.presence, 0)
            raise
