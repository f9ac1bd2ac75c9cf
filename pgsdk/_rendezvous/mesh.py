"""Hands a rank's listeners to the core, and waits until it has linked the rank to its partners."""

from collections.abc import Sequence
from typing import NoReturn

from pgsdk._common.errors import RendezvousError
from pgsdk._common.limits import shortage
from pgsdk._native import GroupBootstrap
from pgsdk._rendezvous.addresses import REACH_ADVICE
from pgsdk._rendezvous.presence import Presence
from pgsdk._rendezvous.records import Member
from pgsdk._rendezvous.sockets import connect
from pgsdk._rendezvous.tasks import Loop, pause, readable

_PROBES_AT_ONCE = 16
# A peer that gives up stops listening too. Its reason comes through the lobby, a little later.
_SECONDS_TO_HEAR_WHY = 1.0


class MeshBuilder:
    """`mesh` is there once no rank is `missing`."""

    mesh: GroupBootstrap

    def __init__(self, loop: Loop, presence: Presence, members: Sequence[Member], key: bytes):
        self._loop, self._presence, self._members, self._key = loop, presence, members, key
        self._rank = [member.nonce for member in members].index(presence.member.nonce)
        self._routes: dict[tuple[str, ...], str] = {}
        # One rank of each other host that has several addresses shows which of them works.
        in_doubt = {
            member.addresses: rank
            for rank, member in enumerate(members)
            if member.others and not presence.is_beside(member)
        }
        peers = list(in_doubt.values())
        self.missing = set(peers)
        for first in range(min(len(peers), _PROBES_AT_ONCE)):
            loop.spawn(self._probe(peers[first::_PROBES_AT_ONCE]))
        if not peers:
            self._hand_over()

    async def _probe(self, peers: list[int]) -> None:
        for peer in peers:
            member = self._members[peer]
            try:
                with await connect(member.tcp) as sock:
                    self._routes[member.addresses] = sock.getpeername()[0]
            except OSError as error:
                await self._fail(peer, error)
            self.missing.remove(peer)
        if not self.missing:
            self._hand_over()

    def _hand_over(self) -> None:
        self.mesh = self._presence.hand_over(self._members, self._routes, self._rank, self._key)
        self._loop.spawn(self._watch(self._look()))

    def _look(self) -> dict[int, str]:
        """What has gone wrong with any links."""
        troubles = dict(self.mesh.missing())
        self.missing = set(troubles)
        return {peer: trouble for peer, trouble in troubles.items() if trouble}

    async def _watch(self, troubles: dict[int, str]) -> None:
        while self.missing and not troubles:
            await readable(self.mesh)
            troubles = self._look()
        for peer, trouble in troubles.items():
            await self._fail(peer, trouble)

    async def _fail(self, peer: int, trouble: object) -> NoReturn:
        if shortage(trouble):  # This rank's own, which is no fault of the peer's address.
            raise RuntimeError(trouble)
        await pause(_SECONDS_TO_HEAR_WHY)
        advice = "" if "ulimit" in str(trouble) else f" {REACH_ADVICE}"  # The peer has run out.
        raise RendezvousError(
            f"rank {self._rank} cannot connect to rank {peer} at "
            f"{self._members[peer].where}: {trouble}.{advice}",
            [peer],
        ) from None
