"""Hands a rank's listeners to the core, and waits until it has linked the rank to its partners."""

from collections.abc import Sequence

from pgsdk._errors import RendezvousError
from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import Member
from pgsdk._rendezvous.tasks import Loop, readable

REACH_ADVICE = 'If that is the wrong address, set PGSDK_HOST or options={"host": ...} there.'


class MeshBuilder:
    def __init__(self, loop: Loop, presence: Presence, members: Sequence[Member], key: bytes):
        self._members = members
        self._rank = [member.nonce for member in members].index(presence.member.nonce)
        self.mesh = presence.hand_over(members, self._rank, key)
        self._look()
        loop.spawn(self._watch())

    def _look(self) -> None:
        troubles = dict(self.mesh.missing())
        self.missing = set(troubles)
        for peer, trouble in troubles.items():
            if trouble:
                raise RendezvousError(
                    f"rank {self._rank} cannot connect to rank {peer} at "
                    f"{self._members[peer].where}: {trouble}. {REACH_ADVICE}",
                    [peer],
                )

    async def _watch(self) -> None:
        while self.missing:
            await readable(self.mesh)
            self._look()
